"""The first bytes by which the two kinds of `torch.save` file are known. It needs no torch."""

from dist_ckpt.plugins.toolkit import Store

# Before torch 1.6 a file began with this number, pickled.
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def first_bytes(store: Store, name: str) -> bytes:
    return store.read_bytes(name, 0, min(32, store.existing_size(name)))
