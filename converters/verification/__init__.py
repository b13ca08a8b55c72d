"""Compares a converted graph with native Paddle."""
