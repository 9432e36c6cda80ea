"""One `torch.save` file: its tensors by key, and all else as common state."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import (
    DEFAULT_MEMORY_BUDGET,
    MAX_INFLATED_BYTES,
    SUBCLASS_BUILDER,
    BlobReader,
    CheckpointingException,
    Decoder,
    Path,
    Placeholder,
    ReadJob,
    Store,
    TensorRef,
    allocate,
    as_dict,
    find_values,
    parsing,
    placeholders_within,
    storages_within,
    unpickle,
    unpickle_skeleton,
    without_tensors,
)

from ..foreign.pickled_tensors import describe_module, describe_tensor, wrapper_class
from .containers import open_container
from .parts import Held, held_parts

_PIECE_BYTES = 4 << 20


class SavedFile:
    """`held` has what the file holds of each tensor, or what it is if it cannot be read.

    Without `keyed`, its tensors stay in the common state.
    """

    def __init__(self, store: Store, name: str, *, keyed: bool = True) -> None:
        self.name = name
        self.held: dict[str, Held | str] = {}
        self.paths: dict[str, Path] = {}
        self._taken: dict[Path, Any] = {}  # What is not common state.
        with parsing(store.path(name)):
            self.container = open_container(store, name)
            root, storages = unpickle_skeleton(self.container.pickled)
            if isinstance(root, Placeholder) and storages and not _is_tensor(root):
                raise CheckpointingException(
                    f"{store.path(name)} holds a pickled {root.type_name}, not a state dict; "
                    "load it with its own code, and save its state_dict() or a plain dict"
                )
            self.container.lay_out(storages)
            skeleton = as_dict(root)
            if keyed:
                self._find_tensors(skeleton)
            self.rest = without_tensors(skeleton, self._taken)
            # torch and torchao allow their classes on import, but these values need none of them.
            wrappers = [value for value in self._taken.values() if isinstance(value, Placeholder)]
            self._inert = placeholders_within(wrappers) - {SUBCLASS_BUILDER}
        self._taken = dict.fromkeys(self._taken)  # A mesh for each rank of a large job adds up.

    def _find_tensors(self, skeleton: dict[Any, Any]) -> None:
        for key, (path, value) in tensors_by_key(
            skeleton, self.container.pickled, self.container.path
        ).items():
            self.paths[key] = path
            self.held[key] = held_parts(value)
            if isinstance(value, TensorRef) or wrapper_class(value):
                self._taken[path] = value
        # Further down, a module is a setting such as a loss, and not the model.
        for key, value in skeleton.items():
            if type(key) is str and key not in self.held and (module := describe_module(value)):
                self.held[key], self.paths[key] = module, (key,)

    def keys(self) -> Collection[str]:
        return self.held

    def read_common(self, decoder: Decoder, blobs: BlobReader) -> dict[Any, Any]:
        """Unpickles again, now with all allowed classes and the storages that they hold."""
        container = self.container
        job = ReadJob([], [], decoder.verify, DEFAULT_MEMORY_BUDGET)
        if not self.rest:
            return {}
        needed = storages_within(self.rest)
        container.find(needed, blobs.ranges(job))

        @cache
        def storage_bytes(key: str) -> torch.Tensor | None:
            if key not in needed:
                return None
            blob = container.blobs[key]
            if blob.size > container.size + MAX_INFLATED_BYTES:
                raise ValueError(f"a storage inflates by more than {MAX_INFLATED_BYTES} bytes")
            tensor, memory = allocate(blob.size)
            blobs.read_whole("the common state", blob, memory, job)
            return tensor

        with parsing(container.path):
            inert = self._inert - placeholders_within(self.rest) if self._inert else ()
            value, unknown = unpickle(container.pickled, storage_bytes, inert)
            decoder.unknown |= unknown
            return without_tensors(as_dict(value), self._taken)

    def signature(self, key: str, tensor: TensorRef, blobs: BlobReader) -> object:
        """Equal for views that hold the same bytes. Most take nothing but the zip's directory."""
        itemsize = tensor.dtype.itemsize
        axes = [(n, step) for n, step in zip(tensor.shape, tensor.strides, strict=True) if n > 1]
        length = itemsize * (1 + sum((n - 1) * step for n, step in axes))
        crc = self.container.stated_crc(tensor.storage.key)
        if not crc or length != tensor.storage.nbytes:
            crc = self.crc(key, tensor.storage.key, tensor.offset * itemsize, length, blobs)
        return crc, tuple(axes), tensor.is_conj, tensor.is_neg

    def crc(self, key: str, storage: str, start: int, length: int, blobs: BlobReader) -> int:
        job, crc = ReadJob([], [], False, DEFAULT_MEMORY_BUDGET), 0
        self.container.find([storage], blobs.ranges(job))
        blob, buffer = self.container.blobs[storage], bytearray(min(length, _PIECE_BYTES))
        for at in range(start, start + length, _PIECE_BYTES):
            piece = memoryview(buffer)[: start + length - at]
            blobs.read_part(key, blob, at, piece, job)
            crc = crc32(piece, crc)
        return crc


def tensors_by_key(
    skeleton: dict[Any, Any], pickled: bytes, origin: str
) -> dict[str, tuple[Path, Any]]:
    found: dict[str, tuple[Path, Any]] = {}
    for key, path, value in find_values(skeleton, 4 * len(pickled), _is_tensor):
        if key in found:
            raise CheckpointingException(
                f"The tensors at {found[key][0]} and {path} in {origin} would both have the key "
                f"{key!r}; rename one of them"
            )
        found[key] = path, value
    return found


def _is_tensor(value: Any) -> bool:
    return isinstance(value, TensorRef) or describe_tensor(value) is not None
