"""The dist-ckpt command, and its operations as functions."""
