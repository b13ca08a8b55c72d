"""Finding a model: files, folders and the hub."""
