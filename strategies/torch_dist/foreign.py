"""Reads the torch_dist checkpoints that Megatron-Core and PyTorch DCP write."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch

from dist_ckpt.errors import CheckpointCorruptError, CheckpointingException, parsing
from dist_ckpt.geometry import Box, Shape, row_major_strides
from dist_ckpt.planning.layout import parse_object_name
from dist_ckpt.plugins.delivery import TensorRead
from dist_ckpt.plugins.reading import ForeignReader, ReadJob
from dist_ckpt.serialization.allowlist import StorageType
from dist_ckpt.serialization.archive import PICKLE, Archive, StoredMember
from dist_ckpt.serialization.decoding import Decoder, unpickle_outline
from dist_ckpt.storage.ranged import Extent, RangeReader
from dist_ckpt.storage.record import COMMON, MARKER, METADATA, OWNER_MEMBER
from dist_ckpt.storage.store import MissingFileError, Store, open_range

from .dcp_outline import ForeignChunk, Place, parse_outline

_COMMON_ITEM = "common_state/shard_0_1"  # Where Megatron keeps the common state from 0.19 on.
_INTEGRITY = "integrity.json"
_SMALL_ITEM_BYTES = 64 << 10
_LONGEST_LIST = 1 << 24


class DcpReader(ForeignReader):
    def __init__(self, store: Store, thread_count: int) -> None:
        self._store = store
        self._thread_count = thread_count
        self._file_sizes: dict[str, int] = {}
        with parsing(store.path(METADATA)):
            self._outline = parse_outline(store.read_bytes(METADATA))
        self._boxes = {key: [c.box for c in chunks] for key, chunks in self._outline.chunks.items()}
        names = [name for name in self._outline.byte_items if name != _COMMON_ITEM]
        super().__init__(self._outline.tensors, dict.fromkeys(filter(parse_object_name, names)))

    def chunks(self, key: str) -> Sequence[Box]:
        return self._boxes[key]

    def can_be_rewritten(self) -> bool:
        is_megatrons = self._has_own_common_file() or _COMMON_ITEM in self._outline.byte_items
        return is_megatrons and self._store.size(MARKER) is not None

    def data_files(self) -> Collection[str]:
        data = (name for name in self._outline.files if name.endswith(".distcp"))
        return [*(name for name in data if "/" not in name), _INTEGRITY]

    def read(self, job: ReadJob) -> None:
        ranges = RangeReader(self._store, self._thread_count, job.memory_budget, job.verify)
        by_item: dict[tuple[str, Place], list[tuple[ForeignChunk, TensorRead]]] = defaultdict(list)
        for read in job.tensors:
            chunk = self._outline.chunks[read.key][read.chunk_index]
            by_item[read.key, chunk.place].append((chunk, read))
        for (key, place), reads in by_item.items():
            file = self._open(key, place)
            with parsing(self._describe(key, place)):
                data = _row_major_data(file, reads[0][0].item_shape, reads[0][1].dtype, job.verify)
            if data is None:
                self._read_whole(file, self._describe(key, place), reads, job.verify)
                continue
            crcs = (data.crc,) if data.crc else ()
            extent = Extent(key, place.file, place.offset + data.offset, data.size, data.size, crcs)
            slabs = [
                slab
                for chunk, read in reads
                for slab in read.slabs(chunk.start * read.dtype.itemsize, ranges.slab_bytes)
            ]
            ranges.add(extent, slabs)
        for wanted in job.objects:
            place = self._outline.byte_items[wanted.key]
            wanted.fill(self._open(wanted.key, place).read(), self._store.path(place.file))
        ranges.read()

    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        common: Any = {}
        items = self._outline.byte_items
        if self._has_own_common_file():
            common = decoder.decode(open_range(self._store, COMMON), self._store.path(COMMON))
        elif _COMMON_ITEM in items:
            with parsing(self._describe(_COMMON_ITEM, items[_COMMON_ITEM])):
                [common] = self._decode_item(_COMMON_ITEM, decoder)
        elif self._store.size(MARKER) is not None and self._store.size(COMMON) is None:
            raise CheckpointCorruptError(f"{self._store.path(COMMON)} is missing")
        plain = [key for key in items if key not in self.object_keys and key != _COMMON_ITEM]
        with parsing(self._store.path(METADATA)):
            for key in plain:
                path = self._outline.paths.get(key, (key,))
                _set_nested(common, path, self._decode_item(key, decoder))
        result: dict[Any, Any] = common
        return result

    def _has_own_common_file(self) -> bool:
        """A writer that keeps no such file leaves ours behind when it overwrites our save."""
        if self._store.size(COMMON) is None:
            return False
        with parsing(self._store.path(COMMON)):
            archive = Archive(open_range(self._store, COMMON), verify=True)
            folder = archive.read(OWNER_MEMBER).decode() if OWNER_MEMBER in archive else None
        if folder is None:
            return True
        if not self._outline.files:
            return self._outline.save_id == folder
        return all(name.startswith(f"{folder}/") for name in self._outline.files)

    def _decode_item(self, key: str, decoder: Decoder) -> Any:
        place = self._outline.byte_items[key]
        return decoder.decode(self._open(key, place), self._describe(key, place))

    def _describe(self, key: str, place: Place) -> str:
        return f"{key!r} in {self._store.path(place.file)}"

    def _open(self, key: str, place: Place) -> io.BufferedIOBase:
        if place.transforms:
            raise CheckpointingException(
                f"{self._describe(key, place)} is stored through {', '.join(place.transforms)}, "
                "which dist_ckpt cannot undo; load it with DCP and save it without extensions"
            )
        if place.file not in self._file_sizes:
            try:
                self._file_sizes[place.file] = self._store.existing_size(place.file)
            except MissingFileError as error:
                raise CheckpointCorruptError(f"{error}; it holds {key!r}") from error
        if place.offset + place.length > self._file_sizes[place.file]:
            raise CheckpointCorruptError(f"{self._describe(key, place)} is truncated")
        if place.length <= _SMALL_ITEM_BYTES:
            return io.BytesIO(self._store.read_bytes(place.file, place.offset, place.length))
        return open_range(self._store, place.file, place.offset, place.length)

    def _read_whole(
        self,
        file: io.BufferedIOBase,
        what: str,
        reads: Sequence[tuple[ForeignChunk, TensorRead]],
        verify: bool,
    ) -> None:
        """The slow way, for items that are compressed, strided, or views of a larger storage."""
        item = Decoder(verify=verify).decode(file, what)
        for chunk, read in reads:
            expected = (chunk.item_shape, read.dtype)
            if not isinstance(item, torch.Tensor) or (item.shape, item.dtype) != expected:
                raise CheckpointCorruptError(f"{what} is not the tensor that {METADATA} describes")
            values = item.detach()
            if chunk.box.sizes != chunk.item_shape:
                flat = values.reshape(-1)[chunk.start : chunk.start + chunk.box.volume]
                values = flat.reshape(chunk.box.sizes)
            read.fill_values(values[read.region.slices_in(chunk.box)])


def _row_major_data(
    file: io.BufferedIOBase, shape: Shape, dtype: torch.dtype, verify: bool
) -> StoredMember | None:
    """Where the item's values lie, if they are stored as nothing but their row-major bytes."""
    archive = Archive(file, verify=verify)
    key = _plain_storage_key(archive.read(PICKLE), shape, dtype)
    data = None if key is None else archive.locate(f"data/{key}")
    return data if data and data.size == prod(shape) * dtype.itemsize else None


@lru_cache(maxsize=1024)
def _plain_storage_key(pickled: bytes, shape: Shape, dtype: torch.dtype) -> str | None:
    tensor = unpickle_outline(pickled)
    version = tensor.type_name.removeprefix("torch._utils._rebuild_tensor_")
    if version not in ("v2", "v3"):
        return None
    (_, kind, key, *_), offset, sizes, strides, _, _, *rest = tensor.args
    stored = rest.pop(0) if version == "v3" else isinstance(kind, StorageType) and kind.dtype
    in_order = sizes == shape and all(
        size == 1 or stride == expected
        for size, stride, expected in zip(shape, strides, row_major_strides(shape), strict=True)
    )
    # What remains in `rest` marks the tensor as conjugated or negated.
    return str(key) if in_order and offset == 0 and stored is dtype and not any(rest) else None


def _set_nested(root: Any, path: Sequence[Any], value: Any) -> None:
    """DCP's paths have an int where the state dict had a list."""
    node = root
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(node, list) and isinstance(step, int):
            if step > _LONGEST_LIST:
                raise ValueError(f"the list position {step} is absurd")
            node += [None] * (step + 1 - len(node))
        if following is None:
            node[step] = value
        elif (node[step] if isinstance(node, list) else node.get(step)) is None:
            node[step] = [] if isinstance(following, int) else {}
        node = node[step]
