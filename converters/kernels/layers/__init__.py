"""The kinds of layer that a region is made of. Each writes its own kernel."""
