"""Our index of a zarr save: its arrays and objects, and their checksums. See docs/zarr.md."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import (
    Bytes,
    CheckpointingException,
    Checksum,
    Extent,
    check_fields,
    checked_name,
    checked_numbers,
    encode_json,
    parse_json,
    parse_object_name,
)

from .arrays import CRC32C_BYTES, Array
from .grid import Grid

INDEX_VERSION = 1
LARGEST_CHUNK_BYTES = 1 << 30

_HEADER = struct.Struct("<Q")  # The length of the JSON.
_NUMBER = "<u4"
_FIELDS = {
    "arrays": [(str, str, str, int, list, list, int | None, (int, int))],
    "objects": [(str, str, int, int, int)],
}


class ObjectPlace(NamedTuple):
    key: str
    file: str
    offset: int
    size: int
    crc: int


class Entries(NamedTuple):
    """What one writer has stored."""

    arrays: list[tuple[Array, Checksum]]  # With the checksum of its document.
    chunks: list[tuple[str, int, bytes]]  # Key, number and row.
    objects: list[ObjectPlace]


def _block_size(array: Array) -> int:
    """64 KiB, doubled until a chunk has at most 32 blocks. A compressed chunk is one block."""
    if array.zstd_level is not None:
        return 2 * LARGEST_CHUNK_BYTES
    return 1 << max(16, (array.chunk_bytes - 1).bit_length() - 5)


def _row_width(array: Array) -> int:
    return 1 - (-(array.chunk_bytes + CRC32C_BYTES) // _block_size(array))


class ChunkRow:
    """A chunk file's size, and its running CRC at the end of each block."""

    def __init__(self, array: Array) -> None:
        self._block = _block_size(array)
        self._size = 0
        self._crcs: list[int] = []

    def add(self, piece: Bytes) -> None:
        data = memoryview(piece)
        while data:
            if not (used := self._size % self._block):
                self._crcs.append(self._crcs[-1] if self._crcs else 0)
            part, data = data[: self._block - used], data[self._block - used :]
            self._crcs[-1] = crc32(part, self._crcs[-1])
            self._size += len(part)

    def encode(self) -> bytes:
        return np.array([self._size, *self._crcs], _NUMBER).tobytes()


def encode_index(order: Iterable[str], written: Sequence[Entries]) -> bytes:
    by_key = {entry[0].key: entry for entries in written for entry in entries.arrays}
    rows = {(key, number): row for entries in written for key, number, row in entries.chunks}
    arrays = [by_key[key] for key in order]
    contents = {
        "version": INDEX_VERSION,
        "arrays": [
            (a.key, a.name, a.dtype, a.itemsize, a.grid.shape, a.grid.chunk, a.zstd_level, document)
            for a, document in arrays
        ],
        "objects": [place for entries in written for place in entries.objects],
    }
    text = encode_json(contents)
    table = (rows[array.key, number] for array, _ in arrays for number in range(array.grid.size))
    return b"".join([_HEADER.pack(len(text)), text, *table])


class Index:
    """Raises ValueError and the like on damage, so use it under `parsing`."""

    def __init__(self, data: bytes) -> None:
        table_start = _HEADER.size + _HEADER.unpack_from(data)[0]
        contents = parse_json(data[_HEADER.size : table_start])
        check_fields(contents, {"version": int})
        if contents["version"] > INDEX_VERSION:
            raise CheckpointingException(
                f"The zarr index has version {contents['version']}; upgrade dist_ckpt"
            )
        check_fields(contents, _FIELDS)
        self.arrays: dict[str, Array] = {}
        self.objects = {row[0]: ObjectPlace(*row) for row in contents["objects"]}
        self._documents: dict[str, Checksum] = {}
        self._first_rows: dict[str, int] = {}
        self._table = np.frombuffer(data, _NUMBER, offset=table_start)
        end = 0
        for key, name, dtype, itemsize, shape, chunk, level, document in contents["arrays"]:
            array = Array(
                key, checked_name(name), dtype, itemsize, checked_grid(shape, chunk), level
            )
            if not 0 < array.chunk_bytes <= LARGEST_CHUNK_BYTES:
                raise ValueError(f"the chunks of {key!r} have an absurd size")
            self.arrays[key], self._documents[key] = array, Checksum(*document)
            self._first_rows[key] = end
            end += array.grid.size * _row_width(array)
        if end != len(self._table):
            raise ValueError("its table does not have the stated number of rows")
        if len(self.arrays) + len(self.objects) < len(contents["arrays"] + contents["objects"]):
            raise ValueError("it lists a key twice")
        if not all(map(parse_object_name, self.objects)):
            raise ValueError("it lists an object under what is no object's name")

    def chunk_extent(self, array: Array, number: int) -> Extent:
        width = _row_width(array)
        start = self._first_rows[array.key] + number * width
        size, *crcs = self._table[start : start + width].tolist()
        return Extent(array.key, array.chunk_file(number), 0, size, _block_size(array), crcs)

    def document_extent(self, array: Array) -> Extent:
        size, crc = self._documents[array.key]
        return Extent(array.key, array.document_file, 0, size, size, [crc])

    def object_extent(self, key: str) -> Extent:
        _, file, offset, size, crc = self.objects[key]
        return Extent(key, checked_name(file), offset, size, size, [crc])


def checked_grid(shape: Any, chunk: Any) -> Grid:
    """A grid from stored JSON."""
    grid = Grid(checked_numbers(shape), checked_numbers(chunk))
    if len(shape) != len(chunk) or 0 in chunk:
        raise ValueError(f"shape {shape} and chunks {chunk} do not make a grid")
    return grid
