"""Handles, what they hold, and whose inputs a run uses."""
