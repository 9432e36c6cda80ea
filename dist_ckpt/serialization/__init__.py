"""Python values in the `torch.save` format, read through one allow-list."""
