"""This folder goes on PYTHONPATH, so it holds nothing that could shadow a user's module."""
