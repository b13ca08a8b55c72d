"""Rewrites a float graph to int8. Unlike the other rewrites these change the answer, so only `tune` applies them."""
