"""Reads `torch.save` files: their tensors by range, and all else as common state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from dist_ckpt.engine.filling import DEFAULT_MEMORY_BUDGET
from dist_ckpt.errors import CheckpointingException, parsing
from dist_ckpt.geometry import Box
from dist_ckpt.memory import allocate, dtype_name
from dist_ckpt.planning.layout import TensorInfo
from dist_ckpt.plugins.blobs import BlobReader
from dist_ckpt.plugins.reading import ForeignReader, ReadJob
from dist_ckpt.plugins.views import View
from dist_ckpt.serialization.decoding import Decoder, unpickle, unpickle_skeleton
from dist_ckpt.serialization.limits import MAX_INFLATED_BYTES
from dist_ckpt.serialization.nesting import (
    Path,
    as_dict,
    find_tensors,
    storages_within,
    without_tensors,
)
from dist_ckpt.serialization.placeholder import Placeholder
from dist_ckpt.serialization.references import TensorRef
from dist_ckpt.storage.store import Store

from ..foreign.weight_map import FileSet
from .containers import open_container


class _SavedFile:
    def __init__(self, store: Store, name: str) -> None:
        self.tensors: dict[str, TensorRef] = {}
        self.paths: dict[str, Path] = {}
        with parsing(store.path(name)):
            self.container = open_container(store, name)
            root, storages = unpickle_skeleton(self.container.pickled)
            if isinstance(root, Placeholder) and storages:
                raise CheckpointingException(
                    f"{store.path(name)} holds a pickled {root.type_name}, not a state dict; "
                    "load it with its own code, and save its state_dict() or a plain dict"
                )
            self.container.lay_out(storages)
            self._skeleton = as_dict(root)
            for key, path, tensor in find_tensors(self._skeleton, 4 * len(self.container.pickled)):
                if self.paths.setdefault(key, path) != path:
                    raise CheckpointingException(
                        f"The tensors at {self.paths[key]} and {path} in {store.path(name)} would "
                        f"both have the key {key!r}; rename one of them"
                    )
                self.tensors[key] = tensor

    def keys(self) -> Collection[str]:
        return self.tensors

    def read_common(self, decoder: Decoder, blobs: BlobReader) -> dict[Any, Any]:
        """Unpickles again, now with all allowed classes and the storages that they hold."""
        container, paths = self.container, self.paths.values()
        job = ReadJob([], [], decoder.verify, DEFAULT_MEMORY_BUDGET)
        if not (rest := without_tensors(self._skeleton, paths)):
            return {}
        needed = storages_within(rest)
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
            value, unknown = unpickle(container.pickled, storage_bytes)
            decoder.unknown |= unknown
            return without_tensors(as_dict(value), paths)


class TorchSaveReader(ForeignReader):
    def __init__(self, store: Store, name: str, indexed: bool) -> None:
        self._name = name
        self._blobs = BlobReader(store)
        found = FileSet(store, name, indexed, partial(_SavedFile, store))
        self._files, self._owners = found.files, found.owners
        stored = {key: file.tensors[key] for key, file in self._owners.items()}
        super().__init__(
            {k: TensorInfo(dtype_name(t.dtype), t.shape) for k, t in stored.items()}, ()
        )
        self.key_paths = {key: file.paths[key] for key, file in self._owners.items()}

    def files(self) -> Mapping[str, int]:
        return {self._name: 0, **{name: file.container.size for name, file in self._files.items()}}

    def chunks(self, key: str) -> Sequence[Box]:
        shape = self.tensors[key].shape
        return () if 0 in shape else (Box.whole(shape),)

    def read(self, job: ReadJob) -> None:
        storages: dict[_SavedFile, set[str]] = defaultdict(set)
        for read in job.tensors:
            file = self._owners[read.key]
            storages[file].add(file.tensors[read.key].storage.key)
        for file, keys in storages.items():
            file.container.find(keys, self._blobs.ranges(job))
        wanted = []
        for read in job.tensors:
            file = self._owners[read.key]
            tensor = file.tensors[read.key]
            wanted.append((file.container.blobs[tensor.storage.key], View.of(tensor), read))
        self._blobs.read(wanted, job)

    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        parts = [file.read_common(decoder, self._blobs) for file in self._files.values()]
        return parts[0] if len(parts) == 1 else {k: v for part in parts for k, v in part.items()}

    def audit(self) -> list[str]:
        return [
            f"{name} was saved without checksums, so altered values cannot be detected"
            for name, file in self._files.items()
            if not file.container.has_checksums
        ]
