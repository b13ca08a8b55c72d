"""Models saved as .pdmodel, the format before PIR."""
