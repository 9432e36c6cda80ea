"""A save, from a state dict to its commit."""
