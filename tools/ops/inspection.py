"""What a checkpoint holds, from its metadata and common state alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from dist_ckpt import Box as Box
from dist_ckpt import CheckpointCorruptError, CheckpointLayoutError
from dist_ckpt.storage.location import Location, Storage, StorageOptions

from .locations import resolve
from .nested_paths import put
from .selection import array_key
from .source import DEFAULT_MEMORY, Source, piece_size
from .wording import nearest


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    chunks: list[Box]
    grid: tuple[int, ...] | None  # The number of parts on each axis; None if they form no grid.


@dataclass(frozen=True)
class Inspection:
    path: str
    format: str
    version: int
    foreign: bool  # Whether another library wrote it.
    nbytes: int  # Of its files.
    files: int
    parameters: int  # The elements of all tensors.
    problems: list[str]  # What makes it incomplete.
    tensors: dict[str, StoredTensor]
    objects: dict[str, int]  # How many are stored under each key.
    common: dict[Any, Any]
    notes: list[str]
    unsupported: dict[str, str] = field(default_factory=dict)  # Why a key cannot be read.

    @property
    def complete(self) -> bool:
        return not self.problems and not self.unsupported


def inspect(
    path: Location,
    key: str | None = None,
    *,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> Inspection:
    """Describe a checkpoint without reading sharded data. With `key`, list only that tensor."""
    storage = Storage(storage_options, timeout)
    return survey(path, key, storage, lambda source: source.read_common(whole=True))


def outline_common(source: Source) -> dict[Any, Any]:
    """The common state, in which plain tensors of several elements are on the meta device."""
    common = source.read_common()
    numbers = [source.whole(key) for key in source.plain if prod(source.shapes[key]) == 1]
    values = {
        piece.key: tensor
        for batch in source.batches(numbers)
        for piece, tensor in zip(batch, source.read(batch), strict=True)
    }
    for key, path in source.plain.items():
        empty = torch.empty(source.shapes[key], dtype=source.dtypes[key], device="meta")
        put(common, common, path, values.get(key, empty), key)
    return common


def survey(
    path: Location,
    key: str | None,
    storage: Storage,
    read_common: Callable[[Source], dict[Any, Any]],
) -> Inspection:
    resolved, notes = resolve(path, storage)
    source = Source(resolved, piece_size(DEFAULT_MEMORY), storage)
    checkpoint = source.checkpoint
    if key in source.unsupported:
        raise CheckpointLayoutError(f"{key!r} is unsupported: {source.unsupported[key]}")
    if key is not None and key not in source.shapes:
        raise CheckpointLayoutError(f"There is no tensor {key!r}{nearest(key, source.shapes)}")
    problems = source.file_faults()
    problems += [f"{name!r} has {fault}" for name, fault in checkpoint.cover_faults().items()]
    try:
        common = read_common(source)
    except CheckpointCorruptError as error:
        common = {}
        problems.append(str(error))
    files = checkpoint.files()
    return Inspection(
        path=source.path,
        format=checkpoint.backend,
        version=checkpoint.version,
        foreign=checkpoint.is_foreign,
        nbytes=sum(file.size or 0 for file in files),
        files=len(files),
        parameters=sum(map(prod, source.shapes.values())),
        problems=problems,
        tensors={n: _describe(source, n) for n in (source.shapes if key is None else [key])},
        objects=dict(Counter(map(array_key, checkpoint.object_keys))),
        common=common,
        notes=notes,
        unsupported=source.unsupported,
    )


def _describe(source: Source, key: str) -> StoredTensor:
    dtype, shape = source.checkpoint.tensors[key]
    chunks = sorted(source.stored_boxes(key))
    return StoredTensor(dtype, shape, source.tensor_bytes(key), chunks, _grid(chunks, shape))


def _grid(chunks: Sequence[Box], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    spans = [{(box.offsets[axis], box.sizes[axis]) for box in chunks} for axis in range(len(shape))]
    parts = tuple(map(len, spans))
    tiled = tuple(sum(size for _, size in axis) for axis in spans) == shape
    return parts if chunks and tiled and prod(parts) == len(chunks) else None
