"""Joins each operator's nodes into the model's graph."""
