"""Copies between CUDA devices and the host: lease a slab, submit copies, wait at the fence."""
