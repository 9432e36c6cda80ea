"""A load, from a location to filled tensors."""
