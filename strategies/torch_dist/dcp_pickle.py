"""Writes the pickle of DCP's `Metadata` that Megatron and `dcp.load` read from `.metadata`."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

from dist_ckpt.plugins.toolkit import DCP_METADATA, Box, Shape, TensorInfo

from . import opcodes
from .flattening import LOGICAL_SHAPE, flat_shape, flatten
from .index import DataFile
from .opcodes import dict_of, instance, integer, list_of

_DCP = "torch.distributed.checkpoint"


class _Slot(NamedTuple):
    definition: bytes  # What follows the value.
    reference: bytes


class _Memo:
    """Values that are built once, at the start of the pickle, and referred to after that."""

    def __init__(self) -> None:
        self.definitions: list[bytes] = []
        self._references: dict[bytes, bytes] = {}
        self._slots = 0

    def reserve(self) -> _Slot:
        number, self._slots = self._slots.to_bytes(4, "little"), self._slots + 1
        return _Slot(pickle.LONG_BINPUT + number + pickle.POP, pickle.LONG_BINGET + number)

    def share(self, value: bytes) -> bytes:
        if value not in self._references:
            slot = self.reserve()
            self.definitions.append(value + slot.definition)
            self._references[value] = slot.reference
        return self._references[value]

    def text(self, text: str) -> bytes:
        return self.share(opcodes.string(text))

    def template(self, name: str, *attributes: str, module: str = "metadata") -> bytes:
        """An instance of a DCP class, with `%b` in the place of each attribute's value."""
        cls = self.share(opcodes.named(f"{_DCP}.{module}", name)).replace(b"%", b"%%")
        fields = (self.text(attribute).replace(b"%", b"%%") + b"%b" for attribute in attributes)
        return instance(cls, dict_of(fields))


def encode_dcp_metadata(
    folder: str,
    tensors: Mapping[str, TensorInfo],
    files: Sequence[DataFile],
    values: Mapping[str, bytes] = MappingProxyType({}),
    paths: Mapping[str, Sequence[str | int]] = MappingProxyType({}),
) -> bytes:
    """`values` are archives that follow the pickle, as its byte items. `paths` give the nesting."""
    memo = _Memo()
    chunk = memo.template("ChunkStorageMetadata", "offsets", "sizes")
    tensor = memo.template("TensorStorageMetadata", "properties", "size", "chunks")
    tensor_index = memo.template("MetadataIndex", "fqn", "offset", "index")
    object_index = memo.template("MetadataIndex", "fqn", "index")
    place = memo.template("_StorageInfo", "relative_path", "offset", "length", module="filesystem")
    stored_bytes = memo.template("BytesStorageMetadata")
    save = memo.template("StorageMeta", "checkpoint_id", "save_id", "load_id", "modules")
    cells = {key: cell for file in files for key, cell in file.flat_cells.items()}
    fields = ["state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"]
    root = memo.template("Metadata", *fields, *(["mcore_data"] if cells else []))

    @cache
    def size(shape: Shape) -> bytes:
        cls = memo.share(opcodes.named("torch", "Size"))
        return memo.share(opcodes.call(cls, opcodes.integers(shape)))

    @cache
    def chunk_of(box: Box) -> bytes:
        return chunk % (size(box.offsets), size(box.sizes))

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

    names = {key: opcodes.string(key) for key in tensors}
    chunks: dict[str, list[bytes]] = {key: [] for key in tensors}
    entries: list[bytes] = []
    places: list[bytes] = []
    for file in files:
        path = memo.text(f"{folder}/{file.name}")
        for key, box, offset, length, _, _ in file.items:
            if box is None:
                entries += (opcodes.string(key), stored_bytes)
                places.append(object_index % (opcodes.string(key), pickle.NONE))
            else:
                box = flatten(box, cells[key]) if key in cells else box
                number = integer(len(chunks[key]))
                places.append(tensor_index % (names[key], size(box.offsets), number))
                chunks[key].append(chunk_of(box))
            places.append(place % (path, integer(offset), integer(length)))
    flattened: list[bytes] = []
    for key, (dtype, shape) in tensors.items():
        if key in cells:
            flattened += (names[key], dict_of([memo.text(LOGICAL_SHAPE), opcodes.integers(shape)]))
            shape = flat_shape(shape, cells[key])
        entries += (names[key], tensor % (properties(dtype), size(shape), list_of(chunks[key])))

    # Where an archive lies depends on the pickle's length, so its place is defined last.
    archives = {archive: memo.reserve() for archive in dict.fromkeys(values.values())}
    own_file = memo.text(DCP_METADATA) if values else b""
    for key, archive in values.items():
        name = opcodes.string(key)
        entries += (name, stored_bytes)
        places += (object_index % (name, pickle.NONE), archives[archive].reference)

    about = save % (pickle.NONE, opcodes.string(folder), pickle.NONE, pickle.EMPTY_LIST)
    nesting = opcodes.plain(dict(paths))  # Older releases of dcp_to_torch_save fail on None.
    mcore = [dict_of(flattened)] if cells else []
    version = opcodes.string("1.0.0")
    body = root % (dict_of(entries), nesting, dict_of(places), about, version, *mcore)

    def head(offset: int) -> bytes:
        """Its length does not depend on the offset of the first archive."""
        parts = [opcodes.START, *memo.definitions]
        for archive, slot in archives.items():
            where = place % (own_file, opcodes.wide_integer(offset), integer(len(archive)))
            parts.append(where + slot.definition)
            offset += len(archive)
        return b"".join(parts)

    return b"".join([head(len(head(0)) + len(body) + 1), body, pickle.STOP, *archives])
