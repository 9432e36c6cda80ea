"""Our index of a torch_dist save: where each item lies, and its checksums. See docs/format.md.

All ranks read the boxes, which many tensors share. The rest grows with ranks x tensors, so it is
cut into a page for each data file, and a rank reads only the pages of the files that it needs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import (
    DEFAULT_MEMORY_BUDGET,
    INDEX,
    Box,
    Bytes,
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointLayoutError,
    Checksum,
    Extent,
    RangeReader,
    Shape,
    Slab,
    Store,
    TensorInfo,
    check_fields,
    checked_name,
    checked_shape,
    encode_json,
    parse_json,
    parse_object_name,
    runtime,
    unpack_box,
    within_bounds,
)

from .receipts import OUTDATED, ItemTable, block_size

INDEX_VERSION = 2
PAGES = "pages"
# Up to here the pages follow the table, which spares a load one round trip.
INLINE_PAGE_BYTES = 1 << 20

_HEADER = struct.Struct("<QQ")  # The lengths of the JSON and of the table.
_FILE = struct.Struct("<I")
_ROW = np.dtype([("key", "<i4"), ("chunk", "<i4"), ("data_start", "<i4"), ("length", "<i8")])
_FIELDS = {
    "files": [(str, int, int, int, int)],
    "tensors": [(str, str, [int], int, int, int)],
    "objects": [(str, int)],
    "inline": bool,
}


def write_index(store: Store, items: ItemTable) -> bytes:
    """Returns the index. Its pages go to the store, if they are large."""
    for shape, key in {info.shape: key for key, info in items.tensors.items()}.items():
        try:
            checked_shape(shape)
        except ValueError as error:
            raise CheckpointLayoutError(f"{key!r} could not be loaded again: {error}") from error
    rows = np.empty(len(items.key), _ROW)
    for column in _ROW.names or ():
        rows[column] = getattr(items, column)
    files, pages = [], list[Bytes]()
    for file, own in zip(items.files, items.shards.by_source(rows), strict=True):
        pages += (page := (own.view(np.uint8).data, file.crcs))
        files.append((file.name, file.size, len(own), *Checksum.of(page)))
    is_inline = sum(map(len, pages)) <= INLINE_PAGE_BYTES
    if not is_inline:
        with store.create(PAGES, sum(map(len, pages))) as writer:
            writer.write(pages, stable=True)
    table, tensors, objects = _table(items)
    contents = {"files": files, "tensors": tensors, "objects": objects, "inline": is_inline}
    text = encode_json({"version": INDEX_VERSION, **contents})
    return b"".join([_HEADER.pack(len(text), len(table)), text, table, *pages * is_inline])


def _table(items: ItemTable) -> tuple[bytearray, list[Any], list[Any]]:
    """Each different list of boxes or of files, and the keys that refer to them."""
    table, tensors, objects = bytearray(), [], []
    box_lists: dict[bytes, int] = {}
    file_lists: dict[bytes, int] = {}
    boxes, files = items.shards.box[items.rows], items.shards.source[items.rows]
    for key, (start, end) in zip(items.keys, pairwise(items.starts), strict=True):
        if key not in items.tensors:
            objects.append((key, files.item(start)))
            continue
        if (cut := boxes[start:end].tobytes()) not in box_lists:
            box_lists[cut] = len(table)
            table += b"".join(map(items.shards.packed_boxes.__getitem__, boxes[start:end].tolist()))
        if (holders := files[start:end].tobytes()) not in file_lists:
            file_lists[holders] = len(table)
            table += holders
        tensors.append((key, *items.tensors[key], end - start, box_lists[cut], file_lists[holders]))
    return table, tensors, objects


class IndexParts(NamedTuple):
    """What all versions have."""

    contents: dict[str, Any]
    table: memoryview
    rest: memoryview


def split_index(data: bytes) -> IndexParts:
    text_length, table_length = _HEADER.unpack_from(data)
    start = _HEADER.size + text_length
    contents = parse_json(data[_HEADER.size : start])
    check_fields(contents, {"version": int})
    if contents["version"] > INDEX_VERSION:
        raise CheckpointingException(
            f"The torch_dist index has version {contents['version']}; upgrade dist_ckpt"
        )
    view = memoryview(data)
    return IndexParts(contents, view[start : start + table_length], view[start + table_length :])


def check_keys(tensors: Mapping[str, object], listed: int, objects: Iterable[str]) -> None:
    if len(tensors) < listed:
        raise ValueError("it lists a tensor twice")
    if not all(map(parse_object_name, objects)):
        raise ValueError("it lists an object under what is no object's name")


def checked_box(data: Bytes, shape: Shape) -> Box:
    box = unpack_box(data)
    if not within_bounds(box, shape) or 0 in box.sizes:
        raise ValueError(f"chunk {box} does not lie in shape {shape}")
    return box


StoredItem = tuple[Extent, int]  # With the start of a tensor's bytes in it.


class _Page(NamedTuple):
    # By key and chunk: the item's offset, length, start of data, block size, range of checksums.
    places: dict[tuple[int, int], tuple[int, ...]]
    crcs: memoryview


class Index:
    """Boxes are decoded, and pages read, only when they are asked for."""

    def __init__(self, store: Store, parts: IndexParts) -> None:
        contents, self._table, rest = parts
        check_fields(contents, _FIELDS)
        self._store, self._files = store, contents["files"]
        self._inline = rest if contents["inline"] else None
        self._page_starts = [0, *accumulate(length for _, _, _, length, _ in self._files)]
        self.file_sizes: dict[str, int] = {checked_name(own[0]): own[1] for own in self._files}
        if self._inline is None:
            self.file_sizes[PAGES] = self._page_starts[-1]
        elif len(rest) != self._page_starts[-1]:
            raise ValueError("its pages do not have the stated length")
        self.tensors: dict[str, TensorInfo] = {}
        self._lists: dict[str, tuple[int, int, int, int]] = {}
        info = cache(lambda dtype, *shape: TensorInfo(dtype, checked_shape(shape)))
        for number, (key, dtype, shape, count, boxes, files) in enumerate(contents["tensors"]):
            self.tensors[key] = info(dtype, *shape)
            self._lists[key] = number, count, boxes, files
            if max(boxes + 16 * len(shape) * count, files + 4 * count) > len(self._table):
                raise ValueError(f"the chunks of {key!r} lie outside its table")
        numbered = enumerate(contents["objects"], len(self.tensors))
        self.objects = {name: (number, file) for number, (name, file) in numbered}
        check_keys(self.tensors, len(contents["tensors"]), self.objects)
        self._boxes: dict[tuple[Shape, int, int], tuple[Box, ...]] = {}
        self._pages: dict[int, _Page] = {}

    def boxes(self, key: str) -> tuple[Box, ...]:
        """Tensors that are cut alike get the very same tuple."""
        shape, (_, count, start, _) = self.tensors[key].shape, self._lists[key]
        if (way := (shape, count, start)) not in self._boxes:
            width = 16 * len(shape)
            rows = (self._table[start + n * width : start + (n + 1) * width] for n in range(count))
            self._boxes[way] = tuple(checked_box(row, shape) for row in rows)
        return self._boxes[way]

    def find(self, chunks: Sequence[tuple[str, int]], objects: Sequence[str]) -> list[StoredItem]:
        """The items of these chunks of tensors, and then those of the objects."""
        wanted = []
        with runtime.pausing_collector():
            for key, chunk in chunks:
                number, _, _, files = self._lists[key]
                [file] = _FILE.unpack_from(self._table, files + 4 * chunk)
                wanted.append((key, number, chunk, file))
        wanted += [(name, self.objects[name][0], 0, self.objects[name][1]) for name in objects]
        self._read_pages({file for _, _, _, file in wanted} - self._pages.keys())
        with runtime.pausing_collector():
            return list(starmap(self._item, wanted))

    def _item(self, key: str, number: int, chunk: int, file: int) -> StoredItem:
        name, (places, crcs) = self._files[file][0], self._pages[file]
        if (place := places.get((number, chunk))) is None:
            raise ValueError(f"it has no place for {key!r} in {name}")
        offset, length, data_start, block, first, end = place
        return Extent(key, name, offset, length, block, crcs[first:end]), data_start

    def _read_pages(self, files: set[int]) -> None:
        spans = {file: range(*self._page_starts[file : file + 2]) for file in files}
        if self._inline is not None:
            pages = {file: self._inline[span.start : span.stop] for file, span in spans.items()}
        else:
            if spans and self._store.existing_size(PAGES) != self._page_starts[-1]:
                raise CheckpointCorruptError(f"{self._store.path(PAGES)} has not the saved size")
            pages = {file: memoryview(bytearray(len(span))) for file, span in spans.items()}
            ranges = RangeReader(self._store, self._store.concurrency, DEFAULT_MEMORY_BUDGET, False)
            for file, page in pages.items():
                extent = Extent(self._files[file][0], PAGES, spans[file].start, len(page))
                ranges.add(extent, [Slab(0, len(page), page)])
            ranges.read()
        for file, page in pages.items():
            name, size, count, _, crc = self._files[file]
            if crc32(page) != crc:
                where = self._store.path(PAGES if self._inline is None else INDEX)
                raise CheckpointCorruptError(f"{where} fails its checksum for {name}")
            with runtime.pausing_collector():
                self._pages[file] = _parse_page(page, count, name, size)


def _parse_page(page: memoryview, count: int, name: str, size: int) -> _Page:
    rows, crcs = np.frombuffer(page, _ROW, count), page[count * _ROW.itemsize :].cast("I")
    keys, chunks, data_starts, lengths = (rows[column].tolist() for column in _ROW.names or ())
    if min(lengths) < 1 or min(data_starts) < 0 or sum(lengths) != size:
        raise ValueError(f"it places items outside {name}")
    blocks = list(map(block_size, lengths))
    ends = [
        *accumulate(
            0 if key == OUTDATED else -(-length // block)
            for key, length, block in zip(keys, lengths, blocks, strict=True)
        )
    ]
    if ends[-1] != len(crcs):
        raise ValueError(f"it has the wrong number of checksums for {name}")
    places = zip([0, *accumulate(lengths)], lengths, data_starts, blocks, [0, *ends], ends)  # noqa: B905
    return _Page(dict(zip(zip(keys, chunks, strict=True), places, strict=True)), crcs)
