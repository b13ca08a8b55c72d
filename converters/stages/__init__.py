"""The two stages that a model goes through in the worker."""
