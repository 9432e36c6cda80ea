"""The `Metadata` that a save returns."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from ..commit.record import DCP_METADATA, current_record
from ..errors import CheckpointCorruptError, CheckpointNotFoundError, parsing
from ..saving.job import SaveJob
from ..storage.guarded_store import GuardedStore
from ..storage.store import Checksum

_DCP = "torch.distributed.checkpoint"
_OTHER_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    (f"{_DCP}.filesystem", "_StorageInfo"),
}


class LazyMetadata(Metadata):
    """It reads the checkpoint's file when it is first used, and is a plain `Metadata` from then on.

    Few callers look at it, and building its objects can take longer than the save.
    """

    def __init__(self, job: SaveJob) -> None:
        self._source = job.prepared.store, job.prepared.folder

    def __getattribute__(self, name: str) -> Any:
        if name != "__class__":  # Which `isinstance` asks for.
            fields = object.__getattribute__(self, "__dict__")
            if source := fields.get("_source"):
                fields.update(vars(_read(*source)))
                fields.pop("_source", None)
            object.__setattr__(self, "__class__", Metadata)
        return object.__getattribute__(self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metadata) and vars(self) == vars(other)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in _OTHER_GLOBALS:
            return super().find_class(module, name)
        if module == f"{_DCP}.metadata":
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise ValueError(f"it names {module}.{name}")


def _read(store: GuardedStore, folder: str) -> Any:
    store = store.another()  # The save's own may still be deleting what it replaced.
    record = current_record(store)
    if record is None or record.folder != folder:
        raise CheckpointNotFoundError(
            f"The save's Metadata is read when it is first used, but the checkpoint at "
            f"{store.path()} has been replaced, moved or deleted since"
        )
    data = store.read_bytes(DCP_METADATA, 0, record.dcp_metadata.size)
    if Checksum.of([data]) != record.dcp_metadata:
        raise CheckpointCorruptError(f"{store.path(DCP_METADATA)} fails its checksum")
    with parsing(store.path(DCP_METADATA)):
        metadata = _Unpickler(io.BytesIO(data)).load()
    metadata.storage_meta.checkpoint_id = store.path()
    return metadata
