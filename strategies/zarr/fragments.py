"""How the parts of a chunk that straddles shards reach its one writer: through storage.

Each rank puts all its fragments into one file, at offsets that the plan knows, and then says so.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import Box, CheckpointCorruptError, FileWriter, Store, clock

from .arrays import Array

FOLDER = "fragments"

_READY = ".ready"
_CRC_BYTES = 4
_LONGEST_PAUSE = 0.2


class Fragment(NamedTuple):
    rank: int
    offset: int  # In that rank's file.
    region: Box


class Join(NamedTuple):
    """A chunk that is put together from fragments."""

    array: Array
    number: int
    fragments: list[Fragment]


def stored_bytes(array: Array, region: Box) -> int:
    return region.volume * array.itemsize + _CRC_BYTES


@contextmanager
def fragment_file(store: Store, rank: int, size_hint: int) -> Iterator[FileWriter]:
    with store.create(f"{FOLDER}/{rank}", size_hint) as file:
        yield file
    store.write_bytes(f"{FOLDER}/{rank}{_READY}", b"")


def append_fragment(file: FileWriter, array: Array, region: Box, values: np.ndarray) -> None:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    file.write([data, _checksum(array, region, data)])


def await_fragments(
    store: Store, joins: Sequence[Join], patience: float
) -> tuple[list[Join], list[Join]]:
    """The joins that can be done now, and those for which no rank came within `patience`."""
    absent = {fragment.rank for join in joins for fragment in join.fragments}
    deadline, pause = clock.now() + patience, 0.002
    while absent:
        names = set(store.list(FOLDER))
        if arrived := {rank for rank in absent if f"{rank}{_READY}" in names}:
            absent -= arrived
            deadline = clock.now() + patience
        if not absent or clock.now() > deadline:
            break
        clock.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    ready: list[Join] = []
    late: list[Join] = []
    for join in joins:
        (late if any(part.rank in absent for part in join.fragments) else ready).append(join)
    return ready, late


def assemble(store: Store, join: Join) -> np.ndarray:
    """The chunk's values, with their padding."""
    array, chunk = join.array, join.array.grid.padded(join.number)
    values = np.zeros(chunk.sizes, f"V{array.itemsize}")
    for rank, offset, region in join.fragments:
        name, stored = f"{FOLDER}/{rank}", np.empty(stored_bytes(array, region), np.uint8)
        store.read_into(name, offset, [stored.data])
        data, crc = stored[:-_CRC_BYTES], stored[-_CRC_BYTES:]
        if crc.tobytes() != _checksum(array, region, data.data):
            raise CheckpointCorruptError(
                f"Region {region} of {array.key!r} came back altered from {store.path(name)}, "
                f"which rank {rank} has just written; check the storage"
            )
        values[region.slices_in(chunk)] = data.view(values.dtype).reshape(region.sizes)
    return values


def _checksum(array: Array, region: Box, data: memoryview) -> bytes:
    # With the place in it, no fragment can pass for another.
    place = crc32(f"{array.name}{region}".encode())
    return int(crc32(data, place)).to_bytes(_CRC_BYTES, "little")
