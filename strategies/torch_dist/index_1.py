"""Reads version 1 of our index, in which one table has all items. See docs/format.md."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from dist_ckpt.plugins.toolkit import (
    Box,
    Extent,
    TensorInfo,
    check_fields,
    checked_name,
    checked_shape,
)

from .index import IndexParts, StoredItem, check_keys, checked_box
from .receipts import block_size

_PLACE_COLUMNS = 5  # File, offset, length, start of the tensor's data, first checksum.
_FIELDS = {"files": [(str, int)], "tensors": [(str, str, list, int)], "objects": [str]}

_checked_box = lru_cache(maxsize=4096)(checked_box)


class Index1:
    """A tensor's rows are decoded only when they are asked for."""

    def __init__(self, parts: IndexParts) -> None:
        contents = parts.contents
        check_fields(contents, _FIELDS)
        self._table, self._crcs = parts.table.cast("q"), parts.rest.cast("I")
        self._files = [(checked_name(name), size) for name, size in contents["files"]]
        self.file_sizes: dict[str, int] = dict(self._files)
        self.tensors: dict[str, TensorInfo] = {}
        self._rows: dict[str, range] = {}
        end = 0
        for key, dtype, shape, count in contents["tensors"]:
            self.tensors[key] = TensorInfo(dtype, checked_shape(shape))
            width = _PLACE_COLUMNS + 2 * len(shape)
            self._rows[key] = range(end, end := end + count * width, width)
        starts = range(end, len(self._table), _PLACE_COLUMNS)
        self.objects: dict[str, int] = dict(zip(contents["objects"], starts, strict=True))
        if end + _PLACE_COLUMNS * len(self.objects) != len(self._table):
            raise ValueError("its table does not have the stated number of rows")
        check_keys(self.tensors, len(contents["tensors"]), self.objects)

    def boxes(self, key: str) -> tuple[Box, ...]:
        rows, shape = self._rows[key], self.tensors[key].shape
        return tuple(
            _checked_box(self._table[row + _PLACE_COLUMNS : row + rows.step].tobytes(), shape)
            for row in rows
        )

    def find(self, chunks: Sequence[tuple[str, int]], objects: Sequence[str]) -> list[StoredItem]:
        tensors = [self._item(key, self._rows[key][number]) for key, number in chunks]
        return tensors + [self._item(name, self.objects[name]) for name in objects]

    def _item(self, key: str, row: int) -> StoredItem:
        file, offset, length, data_start, first_crc = self._table[row : row + _PLACE_COLUMNS]
        name, size = self._files[file]
        block = block_size(length)
        crcs = self._crcs[first_crc : first_crc - (-length // block)]
        is_inside = min(file, offset, data_start, first_crc) >= 0 and 0 < length <= size - offset
        if not is_inside or len(crcs) * block < length:
            raise ValueError(f"it places {key!r} outside {name}")
        return Extent(key, name, offset, length, block, crcs), data_start
