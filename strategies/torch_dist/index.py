"""Our index of a torch_dist save: where each item lies, and its checksums. See docs/format.md."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from dist_ckpt.plugins.toolkit import (
    Box,
    CheckpointingException,
    CheckpointLayoutError,
    Extent,
    Shape,
    TensorInfo,
    check_fields,
    checked_name,
    checked_shape,
    encode_json,
    parse_json,
    parse_object_name,
    within_bounds,
)

INDEX_VERSION = 1

_HEADER = struct.Struct("<QQ")  # The lengths of the JSON and of the table.
_PLACE_COLUMNS = 5  # File, offset, length, start of the tensor's data, first checksum.
_FIELDS = {"files": [(str, int)], "tensors": [(str, str, list, int)], "objects": [str]}


def block_size(item_length: int) -> int:
    """64 KiB, doubled until the item has at most 128 blocks."""
    return 1 << max(16, (item_length - 1).bit_length() - 7)


class Item(NamedTuple):
    key: str
    box: Box | None  # None for an object.
    offset: int
    length: int
    data_start: int
    first_crc: int


class DataFile(NamedTuple):
    name: str
    size: int
    items: list[Item]
    crcs: bytes
    flat_cells: Mapping[str, Shape] = {}  # Of the keys whose items are framed as flattened ranges.


def encode_index(tensors: Mapping[str, TensorInfo], files: Sequence[DataFile]) -> bytes:
    for shape, key in {info.shape: key for key, info in tensors.items()}.items():
        try:
            checked_shape(shape)
        except ValueError as error:
            raise CheckpointLayoutError(f"{key!r} could not be loaded again: {error}") from error
    tensor_rows: dict[str, list[int]] = {key: [] for key in tensors}
    object_rows: dict[str, list[int]] = {}
    crc_count = 0
    for number, file in enumerate(files):
        for key, box, offset, length, data_start, first_crc in file.items:
            place = [number, offset, length, data_start, crc_count + first_crc]
            if box is None:
                object_rows[key] = place
            else:
                tensor_rows[key] += (*place, *box.offsets, *box.sizes)
        crc_count += len(file.crcs) // 4
    table = array("q")
    for rows in (*tensor_rows.values(), *object_rows.values()):
        table.fromlist(rows)
    contents = {
        "version": INDEX_VERSION,
        "files": [(file.name, file.size) for file in files],
        "tensors": [
            (key, dtype, shape, len(tensor_rows[key]) // (_PLACE_COLUMNS + 2 * len(shape)))
            for key, (dtype, shape) in tensors.items()
        ],
        "objects": list(object_rows),
    }
    text, numbers = encode_json(contents), table.tobytes()
    return b"".join(
        [_HEADER.pack(len(text), len(numbers)), text, numbers, *(f.crcs for f in files)]
    )


class StoredChunk(NamedTuple):
    extent: Extent
    data_start: int


class Index:
    """A parsed index. A tensor's rows are decoded only when they are asked for."""

    def __init__(self, data: bytes) -> None:
        text_length, table_length = _HEADER.unpack_from(data)
        table_start = _HEADER.size + text_length
        contents = parse_json(data[_HEADER.size : table_start])
        check_fields(contents, {"version": int})
        if contents["version"] > INDEX_VERSION:
            raise CheckpointingException(
                f"The torch_dist index has version {contents['version']}; upgrade dist_ckpt"
            )
        check_fields(contents, _FIELDS)
        self._table = memoryview(data)[table_start : table_start + table_length].cast("q")
        self._crcs = memoryview(data)[table_start + table_length :].cast("I")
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
        if len(self.tensors) < len(contents["tensors"]):
            raise ValueError("it lists a tensor twice")
        if not all(map(parse_object_name, self.objects)):
            raise ValueError("it lists an object under what is no object's name")

    def boxes(self, key: str) -> tuple[Box, ...]:
        rows, shape = self._rows[key], self.tensors[key].shape
        return tuple(
            _checked_box(self._table[row + _PLACE_COLUMNS : row + rows.step].tobytes(), shape)
            for row in rows
        )

    def tensor_chunk(self, key: str, number: int) -> StoredChunk:
        return self._chunk(key, self._rows[key][number])

    def object_extent(self, key: str) -> Extent:
        return self._chunk(key, self.objects[key]).extent

    def _chunk(self, key: str, row: int) -> StoredChunk:
        file, offset, length, data_start, first_crc = self._table[row : row + _PLACE_COLUMNS]
        name, size = self._files[file]
        block = block_size(length)
        crcs = self._crcs[first_crc : first_crc - (-length // block)]
        is_inside = min(file, offset, data_start, first_crc) >= 0 and 0 < length <= size - offset
        if not is_inside or len(crcs) * block < length:
            raise ValueError(f"it places {key!r} outside {name}")
        return StoredChunk(Extent(key, name, offset, length, block, crcs), data_start)


@lru_cache(maxsize=4096)
def _checked_box(row: bytes, shape: tuple[int, ...]) -> Box:
    numbers = tuple(memoryview(row).cast("q"))
    box = Box(numbers[: len(shape)], numbers[len(shape) :])
    if not within_bounds(box, shape) or 0 in box.sizes:
        raise ValueError(f"chunk {box} does not lie in shape {shape}")
    return box
