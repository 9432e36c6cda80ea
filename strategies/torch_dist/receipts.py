"""What the ranks report of their data files, and all of it as one table on the first rank."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dist_ckpt.plugins.toolkit import (
    NO_BOX,
    Box,
    PackedShards,
    Shape,
    ShardTable,
    TensorInfo,
    numbering,
    pack_shards,
)

OUTDATED = -1  # As the number of a key.
LEAST_BLOCK_BYTES = 64 << 10


def block_size(item_length: int) -> int:
    """The least size, doubled until the item has at most 128 blocks."""
    return max(LEAST_BLOCK_BYTES, 1 << (item_length - 1).bit_length() >> 7)


class Item(NamedTuple):
    key: str | None  # None for an outdated item of a reused file, which has no checksums.
    box: Box | None  # None for an object.
    length: int
    data_start: int


def crc_count(item: Item) -> int:
    return 0 if item.key is None else -(-item.length // block_size(item.length))


class DataFile(NamedTuple):
    name: str
    size: int
    items: PackedShards
    lengths: bytes
    data_starts: bytes
    crcs: bytes
    flat_cells: Mapping[str, Shape]  # Of the keys whose items are framed as flattened ranges.

    @classmethod
    def of(
        cls, name: str, items: Sequence[Item], crcs: bytes, flat_cells: Mapping[str, Shape]
    ) -> DataFile:
        keys, boxes, lengths, data_starts = zip(*items, strict=True)
        columns = array("q", lengths).tobytes(), array("i", data_starts).tobytes()
        return cls(name, sum(lengths), pack_shards(keys, boxes), *columns, crcs, flat_cells)

    def unpack(self) -> list[Item]:
        table = ShardTable[str | None]([self.items])
        keys = map(table.names.__getitem__, table.name.tolist())
        boxes = (None if box == NO_BOX else table.box_at(box) for box in table.box.tolist())
        numbers = memoryview(self.lengths).cast("q"), memoryview(self.data_starts).cast("i")
        return list(map(Item, keys, boxes, *numbers))


class ItemTable:
    """A row for each item, file after file. `keys` has the tensors' and then the objects'.

    The chunks of key `n` are `rows[starts[n] : starts[n + 1]]`. Tensors that are cut alike have
    them in the same order, whoever wrote them. The column `chunk` counts in that order.
    """

    def __init__(self, tensors: Mapping[str, TensorInfo], files: Sequence[DataFile]) -> None:
        self.tensors, self.files = tensors, files
        self.shards = shards = ShardTable[str | None]([file.items for file in files])
        keys = numbering(*tensors)
        numbers = (OUTDATED if name is None else keys[name] for name in shards.names)
        self.key = np.fromiter(numbers, np.int32)[shards.name]
        self.keys = list(keys)
        self.length = np.frombuffer(b"".join(file.lengths for file in files), np.int64)
        self.data_start = np.frombuffer(b"".join(file.data_starts for file in files), np.int32)
        outdated, *counts = np.bincount(self.key + 1, minlength=len(keys) + 1).tolist()
        self.rows = np.argsort(self.key.astype(np.int64) << 32 | shards.box)[outdated:]
        starts = np.cumsum([0, *counts])
        self.starts: list[int] = starts.tolist()
        self.chunk = np.zeros(len(self.key), np.int32)
        self.chunk[self.rows] = np.arange(len(self.rows)) - np.repeat(starts[:-1], counts)

    def offsets(self) -> np.ndarray:
        """Where each item begins in its file."""
        file_starts = np.cumsum([0, *(file.size for file in self.files)])
        offsets: np.ndarray = np.cumsum(self.length)
        offsets -= self.length
        offsets -= file_starts[self.shards.source]
        return offsets
