"""Gives a save the files of the one before it, where they still hold the same bytes.

It compares the bytes themselves. That needs no hash, stops at the first piece that has changed,
and finds an item that has been damaged since.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import (
    Box,
    Bytes,
    CheckpointCorruptError,
    CheckpointStorageError,
    Chunk,
    EarlierSave,
    TensorChunk,
    WriteJob,
    log,
    run_parallel,
)

from .receipts import DataFile, Item, crc_count
from .writer import frame_of

# A file stays whole, so each step that reuses it carries its outdated items along.
_LEAST_USE = 1 / 4
_FIRST_BYTES, _PIECE_BYTES = 4 << 10, 4 << 20
_MOST_FILES, _LEAST_FILE_BYTES = 32, 16 << 20


class Reused(NamedTuple):
    files: list[DataFile]
    chunks: set[int]  # By id.
    may_gain: bool = False  # Whether a later save is likely to reuse what this one writes.


def file_count(chunks: Sequence[Chunk]) -> int:
    """With more files, the frozen parts of a model lie apart from the rest."""
    return min(_MOST_FILES, sum(chunk.nbytes for chunk in chunks) // _LEAST_FILE_BYTES)


def reuse_files(job: WriteJob, earlier: EarlierSave, threads: int) -> Reused:
    if earlier.store.is_remote and not earlier.store.has_atomic_put:
        return Reused([], set())  # It can neither link nor copy by itself.
    chunks = {(chunk.key, chunk.box): chunk for chunk in job.tensors}
    unchanged: list[TensorChunk] = []
    reuse = partial(_reuse_file, job, earlier, chunks, unchanged)
    found = list(filter(None, run_parallel(reuse, list(enumerate(earlier.receipt)), threads)))
    kept = {id(chunk) for _, own in found for chunk in own}
    return Reused([file for file, _ in found], kept, bool(unchanged) or not earlier.receipt)


def _reuse_file(
    job: WriteJob,
    earlier: EarlierSave,
    chunks: Mapping[tuple[str, Box], TensorChunk],
    unchanged: list[TensorChunk],
    numbered: tuple[int, DataFile],
) -> tuple[DataFile, list[TensorChunk]] | None:
    """The file and its chunks, if it is kept. `unchanged` gets those that it finds in any case."""
    number, file = numbered
    source, prefix = f"{earlier.folder}/{file.name}", file.name.rpartition(f"__{job.rank}_")[0]
    name = f"{prefix}__{job.rank}_kept{number}.distcp"
    items, kept, crcs = list[Item](), [], bytearray()
    offset = first_crc = outdated = 0
    stored = _StoredBytes(earlier, source, file.size)
    try:
        if earlier.store.size(source) != file.size:
            return None
        for item in file.unpack():
            chunk = chunks.get((item.key, item.box)) if item.key is not None and item.box else None
            own_crcs = file.crcs[first_crc : (first_crc := first_crc + 4 * crc_count(item))]
            if chunk and _is_stored(job, chunk, item, own_crcs, partial(stored.holds, offset)):
                items.append(item)
                kept.append(chunk)
                unchanged.append(chunk)
                crcs += own_crcs
            elif (outdated := outdated + item.length) > file.size * (1 - _LEAST_USE):
                return None
            else:
                items.append(Item(None, None, item.length, 0))
            offset += item.length
        if not earlier.share(source, name):
            return None
    except (CheckpointCorruptError, CheckpointStorageError) as error:
        log.info("%s is written anew: %s", file.name, error)  # It may have been pruned.
        return None
    cells = {chunk.key: job.flat_cells[chunk.key] for chunk in kept if chunk.key in job.flat_cells}
    return DataFile.of(name, items, bytes(crcs), cells), kept


class _StoredBytes:
    """Reads little at first and after a difference, and more for as long as all is alike."""

    def __init__(self, earlier: EarlierSave, name: str, size: int) -> None:
        self._store, self._name, self._size = earlier.store, name, size
        self._memory = memoryview(np.empty(_PIECE_BYTES, np.uint8).data)
        self._window = range(0)
        # A request to a server costs as much as a large read.
        self._least = self._ahead = _PIECE_BYTES // 16 if self._store.is_remote else _FIRST_BYTES

    def holds(self, item_offset: int, start: int, data: Bytes) -> bool:
        offset, data = item_offset + start, memoryview(data)
        while data:
            if offset not in self._window:
                self._window = range(offset, min(offset + self._ahead, self._size))
                self._store.read_into(self._name, offset, [self._memory[: len(self._window)]])
                self._ahead = min(4 * self._ahead, _PIECE_BYTES)
            at, length = offset - self._window.start, min(len(data), self._window.stop - offset)
            if not _same(self._memory[at : at + length], data[:length]):
                self._ahead = self._least
                return False
            offset, data = offset + length, data[length:]
        return True


def _same(first: memoryview, second: memoryview) -> bool:
    """Views compare byte by byte, and numpy does so without the GIL and many at once."""
    kind = np.uint8 if len(first) % 8 else np.uint64
    return bool((np.frombuffer(first, kind) == np.frombuffer(second, kind)).all())


def _is_stored(
    job: WriteJob, chunk: TensorChunk, item: Item, crcs: bytes, holds: partial[bool]
) -> bool:
    """The frame has the dtype and shape, and DCP would trust it."""
    frame = frame_of(chunk, job.flat_cells)
    if frame.length != item.length:
        return False
    start = crc = 0
    for piece in chain([frame.head], chunk.pieces()):
        if not holds(start, piece):
            return False
        start, crc = start + len(piece), crc32(piece, crc)
    tail = frame.tail(crc)
    return holds(start, tail) and crc32(tail, crc) == int.from_bytes(crcs[-4:], "little")
