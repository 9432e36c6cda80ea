"""Turns checkpoints into Hugging Face model folders, and such folders into Megatron's."""
