"""A checkpoint that one process opens once, to look into it and read it piece by piece."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from ..clock import DEFAULT_TIMEOUT
from ..commit.record import DCP_METADATA, INDEX, MEGATRON_JSON, common_name, megatron_common
from ..concurrency import run_parallel
from ..errors import CheckpointLayoutError, checked_int
from ..geometry import Box, find_cover_fault
from ..loading import discover
from ..loading.fill import ShardLoader, placeholder_warnings
from ..loading.late_reads import await_late_reads
from ..loading.source import CheckpointSource
from ..memory import cast_warnings, dtype_named
from ..planning.layout import TensorInfo
from ..planning.matching import StrictHandling
from ..plugins.reading import DEFAULT_MEMORY_BUDGET, ForeignReader, LoadShardedStrategy
from ..plugins.registry import StrategyName
from ..reporting import issue_warnings
from ..serialization.decoding import Decoder
from ..serialization.nesting import without_tensors
from ..state.leaves import ShardedObject, ShardedTensor, StateDict
from ..state.notes import Notes
from ..state.shards import LocalShards
from ..state.tree import StateTree
from ..storage.guarded_store import GuardedStore
from ..storage.location import Location, StorageOptions, open_store
from ..storage.store import Store, walk


class StoredFile(NamedTuple):
    name: str  # Relative to `OpenCheckpoint.store`.
    size: int | None  # None if it is missing.
    needed: int  # The least size that it must have.


def short_files(files: Iterable[StoredFile]) -> list[str]:
    """The names of those that are missing or cut short."""
    return [name for name, size, needed in files if size is None or size < needed]


class OpenCheckpoint:
    """What `open_checkpoint` returns. It involves no other rank, and threads may share it.

    Attributes:
        store: The checkpoint's files.
        backend: The name of its format.
        version: The version of that format.
        is_foreign: Whether another library wrote it.
        is_file: Whether the location is a file. `store` is then the folder that holds it.
        tensors: The dtype and global shape of each tensor, by key.
        object_keys: The `unique_key` of each ShardedObject.
        key_paths: Where tensors were in the saved state's nesting, if the format records that.
        common_keys: Those of `tensors` that are plain tensors of the common state.
        unsupported: Why a value cannot be read, by key. Such keys are not in `tensors`.
        metrics: What was saved as `metrics`.
    """

    def __init__(
        self,
        watch: GuardedStore,
        checkpoint: discover.Checkpoint,
        verify: bool,
        memory_budget: int,
        common_tensors: bool = False,
    ) -> None:
        self._store, self._checkpoint, self._reader = watch, checkpoint, checkpoint.reader
        self._verify, self._memory_budget = verify, memory_budget
        self.store: Store = watch.another()
        self.backend, self.version = checkpoint.located.format
        self.is_foreign = checkpoint.located.record is None
        self.is_file = checkpoint.located.is_file_itself
        self.tensors: Mapping[str, TensorInfo] = self._reader.tensors
        self.object_keys: Collection[str] = self._reader.object_keys
        self.key_paths: Mapping[str, tuple[Any, ...]] = self._reader.key_paths
        self.unsupported: Mapping[str, str] = self._reader.unsupported
        record = checkpoint.located.record
        self.metrics: Mapping[str, float] = record.metrics if record else {}
        self.common_keys: Collection[str] = ()
        if common_tensors and (file := checkpoint.common_file):
            self.common_keys = plain = self._store.run(lambda: file.tensors)
            self.tensors = {**self.tensors, **{key: own.info for key, own in plain.items()}}
            self.key_paths = {**self.key_paths, **{key: own.path for key, own in plain.items()}}

    @property
    def _notes(self) -> Notes:
        return self._store.run(lambda: self._checkpoint.notes)

    def chunks(self, key: str) -> Sequence[Box]:
        """The boxes in which a tensor is stored."""
        self._info(key)
        return self._store.run(lambda: self._chunks(key))

    def cover_faults(self) -> dict[str, str]:
        """For each tensor whose chunks do not hold every element once, what is wrong."""
        faults, chunks = {}, self._store.run(lambda: {k: self._chunks(k) for k in self.tensors})
        for key, (_, shape) in self.tensors.items():
            if 0 not in shape and (fault := find_cover_fault(Box.whole(shape), chunks[key])):
                kind = "overlapping chunks" if fault.holders else "no stored chunk"
                faults[key] = f"{kind} for region {fault.region}"
        return faults

    def files(self) -> list[StoredFile]:
        """The files that make up the checkpoint. None is read."""

        def work() -> list[StoredFile]:
            needed, record = self._reader.files(), self._checkpoint.located.record
            if record is None:
                needed = dict.fromkeys(walk(self._store, ""), 0) if needed is None else needed
            else:
                inside = {f"{record.folder}/{name}": size for name, size in (needed or {}).items()}
                needed = {
                    DCP_METADATA: record.dcp_metadata.size,
                    **{
                        name: 0
                        for name in (megatron_common(record)[0], MEGATRON_JSON)
                        if self._store.size(name) is not None
                    },
                    **(inside or dict.fromkeys(walk(self._store, record.folder), 0)),
                    f"{record.folder}/{INDEX}": record.index.size,
                    common_name(self._store, record): record.common.size,
                }
            sizes = run_parallel(self._store.size, list(needed), self._store.concurrency)
            return list(map(StoredFile, needed, sizes, needed.values()))

        return self._store.run(work)

    def read(self, sharded_state_dict: Mapping[Any, Any]) -> StateDict:
        """As `load`, for any selection of leaves and without the common state."""
        tree, decoder = StateTree(sharded_state_dict), Decoder(verify=self._verify)
        await_late_reads(tree.data, self._store.guard.timeout)

        def work() -> tuple[list[Any], ShardLoader]:
            shards = LocalShards(tree.leaves)
            loader = ShardLoader(self._checkpoint, shards, StrictHandling.RAISE_UNEXPECTED)
            return loader.fill(decoder, self._memory_budget), loader

        values, loader = self._store.run(work)
        loader.finish()
        issue_warnings(cast_warnings(loader.casts) + placeholder_warnings(decoder))
        return tree.assemble({}, values)

    def read_tensor(
        self, key: str, box: Box | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A box of a tensor, by default all of it; in `out`, or else in a new CPU tensor."""
        name, shape = self._info(key)
        offsets, sizes = Box.whole(shape) if box is None else box
        dtype = dtype_named(name) if out is None else out.dtype
        leaf = ShardedTensor(key, out, dtype, sizes, shape, offsets, None)
        tensor: torch.Tensor = self.read({key: leaf})[key]
        return tensor

    def read_object(self, unique_key: str) -> Any:
        return self.read({unique_key: ShardedObject.empty_from_unique_key(unique_key)})[unique_key]

    def read_common(self, *, whole: bool = False) -> StateDict:
        """All values that are not sharded. Only with `whole` are `common_keys` among them."""
        decoder, skipped = Decoder(verify=self._verify), () if whole else self.common_keys
        common = self._store.run(lambda: self._checkpoint.read_common(decoder, skipped))
        issue_warnings(placeholder_warnings(decoder))
        return without_tensors(common, [self.key_paths[k] for k in skipped]) if skipped else common

    def audit(self) -> list[str]:
        """Raise for damage that reading everything would not show. Says what cannot be checked."""
        reader = self._reader
        if record := self._checkpoint.located.record:
            self._store.run(lambda: discover.audit_top_common(self._store, record))
        if file := self._checkpoint.common_file:
            self._store.run(file.audit)
        return self._store.run(reader.audit) if isinstance(reader, ForeignReader) else []

    def _source(self) -> CheckpointSource:
        decoder = Decoder(verify=self._verify)
        return CheckpointSource(self._checkpoint, decoder, self._memory_budget)

    def _chunks(self, key: str) -> Sequence[Box]:
        return (self._checkpoint.extended if key in self.common_keys else self._reader).chunks(key)

    def _info(self, key: str) -> TensorInfo:
        if key not in self.tensors:
            raise CheckpointLayoutError(f"{key!r} {self._checkpoint.matcher.explain_absence(key)}")
        return self.tensors[key]


def open_checkpoint(
    checkpoint_dir: Location,
    strategy: LoadShardedStrategy | StrategyName | None = None,
    *,
    verify: bool = True,
    common_tensors: bool = False,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> OpenCheckpoint:
    """Read a checkpoint's metadata.

    With `common_tensors`, the plain tensors in the common state get keys, and can be read as the
    others can. The other arguments are those of `load`.
    """
    store = open_store(checkpoint_dir, storage_options, timeout)
    checkpoint = discover.open_checkpoint(store, strategy, verify=verify)
    budget = checked_int("memory_budget", memory_budget)
    return OpenCheckpoint(checkpoint.store, checkpoint, verify, budget, common_tensors)
