"""Writes the pickle of DCP's `Metadata` that Megatron and `dcp.load` read from `.metadata`."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from dist_ckpt.plugins.toolkit import DCP_METADATA, Box, Shape, numbering, runtime

from . import opcodes
from .flattening import LOGICAL_SHAPE, flat_shape, flatten
from .opcodes import Piece, instance, integer, integer_column, rows
from .receipts import ItemTable

_DCP = "torch.distributed.checkpoint"


class _Template(NamedTuple):
    """An instance of a DCP class: what stands before, between and after its attributes' values."""

    gaps: list[bytes]

    def pieces(self, *values: Sequence[Piece]) -> list[Piece]:
        pieces: list[Piece] = [self.gaps[0]]
        for value, gap in zip(values, self.gaps[1:], strict=True):
            pieces += (*value, gap)
        return pieces

    def __call__(self, *values: bytes) -> bytes:
        return b"".join(chain.from_iterable(zip(self.gaps, (*values, b""), strict=True)))


class _Memo:
    """Values that are built once, at the start of the pickle, and referred to after that."""

    def __init__(self) -> None:
        self.definitions: list[bytes] = []
        self._slots: dict[object, int] = numbering()

    def reserve(self) -> int:
        return self._slots[object()]

    def slot(self, value: bytes) -> int:
        if value not in self._slots:
            self.definitions.append(opcodes.remember(value, self._slots[value]))
        return self._slots[value]

    def distinct(self, values: Sequence[bytes]) -> list[int]:
        """The slots of values that need not be looked for among the others."""
        slots = [self.reserve() for _ in values]
        self.definitions += map(opcodes.remember, values, slots)
        return slots

    def share(self, value: bytes) -> bytes:
        return opcodes.recall(self.slot(value))

    def text(self, text: str) -> bytes:
        return self.share(opcodes.string(text))

    def column(self, values: Iterable[bytes], numbers: np.ndarray) -> list[Piece]:
        """In each row, a reference to the value of that number."""
        return [pickle.LONG_BINGET, np.fromiter(map(self.slot, values), "<u4")[numbers]]

    def template(self, name: str, *attributes: str, module: str = "metadata") -> _Template:
        cls = self.share(opcodes.named(f"{_DCP}.{module}", name))
        gaps = [*map(self.text, attributes), pickle.SETITEMS + pickle.BUILD]
        start = cls + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK
        return _Template([start + gaps[0], *gaps[1:]])


@runtime.pausing_collector()
def encode_dcp_metadata(
    folder: str,
    items: ItemTable,
    values: Mapping[str, bytes] = MappingProxyType({}),
    paths: Mapping[str, Sequence[str | int]] = MappingProxyType({}),
) -> bytes:
    """`values` are archives that follow the pickle, as its byte items. `paths` give the nesting."""
    memo, tensors = _Memo(), items.tensors
    chunk = memo.template("ChunkStorageMetadata", "offsets", "sizes")
    tensor = memo.template("TensorStorageMetadata", "properties", "size", "chunks")
    index = memo.template("MetadataIndex", "fqn", "offset", "index")
    place = memo.template("_StorageInfo", "relative_path", "offset", "length", module="filesystem")
    stored_bytes = memo.template("BytesStorageMetadata")()
    save = memo.template("StorageMeta", "checkpoint_id", "save_id", "load_id", "modules")
    cells = {key: cell for file in items.files for key, cell in file.flat_cells.items()}
    fields = ["state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"]
    root = memo.template("Metadata", *fields, *(["mcore_data"] if cells else []))
    size_class = memo.share(opcodes.named("torch", "Size"))

    @cache
    def size(shape: Shape) -> bytes:
        return opcodes.call(size_class, opcodes.integers(shape))

    @cache
    def properties(dtype: str) -> bytes:
        strided = opcodes.call(
            opcodes.named("torch.serialization", "_get_layout"), opcodes.string("torch.strided")
        )
        encoding = opcodes.named(f"{_DCP}.metadata", "_MEM_FORMAT_ENCODING")
        contiguous = opcodes.call(encoding, integer(0))
        state = (
            opcodes.named("torch", dtype),
            strided,
            pickle.NEWFALSE,
            contiguous,
            pickle.NEWFALSE,
        )
        cls = opcodes.named(f"{_DCP}.metadata", "TensorProperties")
        return memo.share(instance(cls, opcodes.tuple_of(state)))

    @cache
    def before_chunks(dtype: str, shape: Shape) -> bytes:
        whole = tensor(properties(dtype), memo.share(size(shape)), b"")
        return whole.removesuffix(tensor.gaps[-1]) + pickle.EMPTY_LIST + pickle.MARK

    after_chunks = pickle.APPENDS + tensor.gaps[-1]
    boxes, box_numbers = _stored_boxes(items, cells)
    names = memo.distinct([*map(opcodes.string, items.keys)])
    files = (opcodes.string(f"{folder}/{file.name}") for file in items.files)
    corners = (size(box.offsets) if box else pickle.NONE for box in boxes)
    live = slice(None) if len(items.rows) == len(items.key) else items.rows
    offsets, lengths, numbers = (
        integer_column(own[live]) for own in (items.offsets(), items.length, items.chunk)
    )
    fqns: list[Piece] = [pickle.LONG_BINGET, np.array(names, "<u4")[items.key[live]]]
    keys = fqns, memo.column(corners, box_numbers[live]), numbers
    where = memo.column(files, items.shards.source[live]), offsets, lengths
    places: list[Piece] = [rows(index.pieces(*keys) + place.pieces(*where))]
    described = (
        chunk(*(memo.share(size(own)) for own in box)) if box else pickle.NONE for box in boxes
    )
    chunks = rows(memo.column(described, box_numbers[items.rows]))
    width = len(chunks) // max(1, len(items.rows))

    entries: list[Piece] = []
    flattened: list[bytes] = []
    for key, slot, (start, end) in zip(items.keys, names, pairwise(items.starts), strict=True):
        name = opcodes.recall(slot)
        if key not in tensors:
            entries += (name, stored_bytes)
            continue
        dtype, shape = tensors[key]
        if key in cells:
            flattened += (
                name,
                opcodes.dict_of([memo.text(LOGICAL_SHAPE), opcodes.integers(shape)]),
            )
            shape = flat_shape(shape, cells[key])
        own = chunks[start * width : end * width]
        entries += (name, before_chunks(dtype, shape), own, after_chunks)

    # Where an archive lies depends on the pickle's length, so its place is defined last.
    archives = {archive: memo.reserve() for archive in dict.fromkeys(values.values())}
    own_file = memo.text(DCP_METADATA) if values else b""
    for key, archive in values.items():
        name = opcodes.string(key)
        entries += (name, stored_bytes)
        places += (index(name, pickle.NONE, pickle.NONE), opcodes.recall(archives[archive]))

    about = save(pickle.NONE, opcodes.string(folder), pickle.NONE, pickle.EMPTY_LIST)
    nesting = opcodes.plain(dict(paths))  # Older releases of dcp_to_torch_save fail on None.
    mcore = [[opcodes.dict_of(flattened)]] if cells else []
    dicts = ([pickle.EMPTY_DICT + pickle.MARK, *own, pickle.SETITEMS] for own in (entries, places))
    version = opcodes.string("1.0.0")
    body: list[Any] = root.pieces(next(dicts), [nesting], next(dicts), [about], [version], *mcore)

    def head(offset: int) -> bytes:
        """Its length does not depend on the offset of the first archive."""
        parts = [opcodes.START, *memo.definitions]
        for archive, slot in archives.items():
            where = place(own_file, opcodes.wide_integer(offset), integer(len(archive)))
            parts.append(opcodes.remember(where, slot))
            offset += len(archive)
        return b"".join(parts)

    length = len(head(0)) + sum(map(len, body)) + len(pickle.STOP)
    return b"".join([head(length), *body, pickle.STOP, *archives])


def _stored_boxes(
    items: ItemTable, cells: Mapping[str, Shape]
) -> tuple[list[Box | None], np.ndarray]:
    """The different boxes as DCP's readers must see them, and the number of each item's."""
    shards = items.shards
    boxes = numbering(None, *map(shards.box_at, range(1, len(shards.packed_boxes))))
    numbers = shards.box.copy() if cells else shards.box
    for key, (start, end) in zip(items.keys, pairwise(items.starts), strict=True):
        if key in cells:
            own = items.rows[start:end]
            flat = (flatten(shards.box_at(number), cells[key]) for number in numbers[own].tolist())
            numbers[own] = list(map(boxes.__getitem__, flat))
    return list(boxes), numbers
