"""Knows safetensors checkpoints by their names and first bytes."""

from __future__ import annotations

import re

from dist_ckpt.plugins.toolkit import CheckpointCorruptError, FileLoadStrategy, ForeignReader, Store

SUFFIX = ".safetensors"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DCP_SHARD = re.compile(r"shard-(\d{5,})-model-(\d{5,})-of-(\d{5,})\.safetensors")


class SafetensorsLoadStrategy(FileLoadStrategy):
    usual_names = (SINGLE, INDEX)
    suffixes = sole_suffixes = (SUFFIX,)

    def __init__(self) -> None:
        super().__init__("safetensors", 1)

    def recognizes(self, store: Store, name: str) -> bool:
        if self.is_index(name):
            return True
        start = store.read_bytes(name, 0, min(9, store.existing_size(name)))
        # Files in the Hugging Face cache's `blobs` have no suffix.
        return start[4:] == b"\0\0\0\0{" or (name.endswith(SUFFIX) and start[:4] != b"PK\3\4")

    def detect(self, store: Store) -> bool:
        return bool(_dcp_shards(store))

    def open_file(self, store: Store, name: str) -> ForeignReader:
        from .reader import open_weights  # Late, since it needs torch.

        # One rank's shards would pass for smaller tensors.
        if DCP_SHARD.fullmatch(name):
            return self.open_foreign(store)
        return open_weights(store, name, self.is_index(name))

    def open_foreign(self, store: Store) -> ForeignReader:
        from .reader import open_shards

        names = _dcp_shards(store)
        if len({name.rpartition("-of-")[2] for name in names}) != 1:
            raise CheckpointCorruptError(f"{store.path()} does not hold the shards of one save")
        return open_shards(store, names)


def _dcp_shards(store: Store) -> list[str]:
    return sorted(filter(DCP_SHARD.fullmatch, store.list()))
