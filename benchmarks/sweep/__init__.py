"""Runs small models on empty, too-small and extreme inputs, beside Paddle."""
