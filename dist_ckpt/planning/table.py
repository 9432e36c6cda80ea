"""The shards of a whole job, as columns of numbers.

A large job has millions of shards, but few different names and boxes. Each rank sends those
once, so the first rank's Python loops run over them, and only numpy's run over the shards.
"""

from __future__ import annotations

import pickle
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import count, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from zlib_ng import zlib_ng

from ..errors import CheckpointLayoutError
from ..geometry import Box, Shape
from .layout import Layout

Name = TypeVar("Name", bound=Hashable)
# The start of a ShardSpec: key, dtype, item size and global shape.
TensorName = tuple[str, str, int, Shape]

NO_BOX = 0


class PackedShards(NamedTuple):
    """One source's shards. A source is a rank, or a data file."""

    names: bytes  # Ranks that hold parts of the same tensors send the same bytes.
    boxes: list[bytes]  # The different ones, from number 1.
    box_numbers: bytes
    roles: bytes = b""


def numbering(*first: Name) -> dict[Name, int]:
    """Looking something up gives it the next number, unless it has one."""
    return defaultdict(count(len(first)).__next__, zip(first, count()))


def pack_shards(names: Iterable[Hashable], boxes: Iterable[Box | None]) -> PackedShards:
    known_names: dict[Hashable, int] = numbering()
    known_boxes: dict[Box | None, int] = numbering(None)
    name_numbers = array("i", map(known_names.__getitem__, names)).tobytes()
    box_numbers = array("i", map(known_boxes.__getitem__, boxes)).tobytes()
    return PackedShards(
        zlib_ng.compress(pickle.dumps((list(known_names), name_numbers)), 1),
        [pack_box(box) for box in known_boxes if box is not None],
        box_numbers,
    )


def pack_layout(layout: Layout) -> PackedShards:
    packed = pack_shards([spec[:4] for spec in layout], [spec.box for spec in layout])
    return packed._replace(roles=bytes([spec.is_main | spec.copies << 1 for spec in layout]))


def pack_box(box: Box) -> bytes:
    try:
        return array("q", box.offsets + box.sizes).tobytes()
    except OverflowError:
        raise CheckpointLayoutError(f"The region {box} is beyond 64-bit numbers") from None


def unpack_box(data: bytes | memoryview) -> Box:
    numbers = tuple(memoryview(data).cast("B").cast("q"))
    return Box(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :])


class ShardTable(Generic[Name]):
    """A row for each shard, source after source.

    The columns `name` and `box` count into `names` and `packed_boxes`, which are in the order of
    their first rows. A source's rows begin at its place in `starts`.
    """

    def __init__(self, sources: Sequence[PackedShards]) -> None:
        names: dict[Name, int] = numbering()
        boxes = numbering(b"none")

        @cache
        def name_column(packed: bytes) -> np.ndarray:
            own, numbers = pickle.loads(zlib_ng.decompress(packed))
            return _renumber(map(names.__getitem__, own), numbers)

        self.name = _joined([name_column(own.names) for own in sources])
        self.box = _joined(
            [
                _renumber([NO_BOX, *map(boxes.__getitem__, own.boxes)], own.box_numbers)
                for own in sources
            ]
        )
        self.role = np.frombuffer(b"".join(own.roles for own in sources), np.uint8)
        counts = [len(own.box_numbers) // 4 for own in sources]
        self.starts = np.cumsum([0, *counts])
        self.source = np.repeat(np.arange(len(sources), dtype=np.int32), counts)
        self.names, self.packed_boxes = list(names), list(boxes)
        self.source_count = len(sources)
        self._boxes: dict[int, Box] = {}

    def box_at(self, number: int) -> Box:
        if number not in self._boxes:
            self._boxes[number] = unpack_box(self.packed_boxes[number])
        return self._boxes[number]

    def by_source(self, column: np.ndarray) -> list[np.ndarray]:
        return [column[start:end] for start, end in pairwise(self.starts.tolist())]


def group_rows(column: np.ndarray, groups: int) -> tuple[np.ndarray, list[int]]:
    """The rows in the order of their numbers in the column, and where each number's begin."""
    narrow = column.astype(np.min_scalar_type(groups))  # Up to 16 bits, numpy sorts in linear time.
    starts = np.cumsum(np.bincount(column, minlength=groups))
    return np.argsort(narrow, kind="stable"), [0, *starts.tolist()]


def _renumber(new: Iterable[int], old: bytes) -> np.ndarray:
    return np.fromiter(new, np.int32)[np.frombuffer(old, np.int32)]


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int32), *columns])
