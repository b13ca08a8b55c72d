"""Both stages' results on disk, and their keys."""
