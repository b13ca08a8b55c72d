"""Finds the fastest way to run a model that is still accurate enough."""
