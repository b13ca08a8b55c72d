"""A Paddle model's program and weights, and native Paddle. In the worker only."""
