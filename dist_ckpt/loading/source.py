"""An opened checkpoint as the adapters use it, with a deadline on every read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..geometry import Box
from ..planning.layout import Copies, TensorInfo
from ..planning.matching import StrictHandling
from ..plugins.reading import DEFAULT_MEMORY_BUDGET, ReadJob
from ..serialization.decoding import Decoder
from ..state.kinds import Path
from ..state.leaves import InferredShard, ShardedTensor, StateDict
from ..state.notes import Notes
from ..state.shards import LocalShards
from .discover import Checkpoint
from .fill import ShardLoader


class CheckpointSource:
    def __init__(
        self,
        checkpoint: Checkpoint,
        decoder: Decoder,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        *,
        blocking_copies: bool = False,
    ) -> None:
        self._store, self._checkpoint, self.decoder = checkpoint.store, checkpoint, decoder
        self._memory_budget, self._is_blocking = memory_budget, blocking_copies
        reader = checkpoint.reader
        self.tensors, self.object_keys = reader.tensors, reader.object_keys
        self.unsupported = reader.unsupported
        self.is_foreign = checkpoint.located.record is None
        self.whole_values: StateDict | None = None  # If `plain_values` has read all there is.

    def notes(self) -> Notes:
        return self._store.run(lambda: self._checkpoint.notes)

    def placed_tensors(self) -> Mapping[str, tuple[Path, TensorInfo]]:
        if file := self._checkpoint.common_file:
            plain = self._store.run(lambda: file.tensors)
            return {key: (own.path, own.info) for key, own in plain.items()}
        paths = self._checkpoint.reader.key_paths
        return {
            key: (path, self.tensors[key]) for key, path in paths.items() if key in self.tensors
        }

    def plain_values(self) -> dict[Any, Any]:
        skipped = () if self.is_foreign else self.placed_tensors()
        values = self.read_common(skipped)
        self.whole_values = None if skipped else values
        return values

    def read_common(self, skipped: Collection[str] = ()) -> StateDict:
        if self.whole_values is not None:
            return self.whole_values
        return self._store.run(lambda: self._checkpoint.read_common(self.decoder, skipped))

    def chunks(self, key: str) -> Sequence[Box]:
        return self._store.run(lambda: self._checkpoint.reader.chunks(key))

    def strides(self, key: str) -> Sequence[int] | None:
        file = None if key in self.tensors else self._checkpoint.common_file
        return file.tensors[key].reference.strides if file and key in file.tensors else None

    def fill_plain(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Read our plain tensors into tensors of their shapes and dtypes."""
        if not (targets and (file := self._checkpoint.common_file)):
            return
        job = ReadJob([], [], self.decoder.verify, self._memory_budget)
        filled = self._store.run(lambda: file.read_in_place(targets, job))
        if rest := [
            InferredShard.of(key, own, tuple(own.shape), (0,) * own.ndim, 0, Copies.FIRST)
            for key, own in targets.items()
            if key not in filled
        ]:
            self.read(rest)

    def read(self, leaves: Sequence[ShardedTensor]) -> list[torch.Tensor]:
        def work() -> list[torch.Tensor]:
            shards = LocalShards(leaves)
            loader = ShardLoader(self._checkpoint, shards, StrictHandling.RAISE_UNEXPECTED)
            return loader.fill(self.decoder, self._memory_budget, blocking_copies=self._is_blocking)

        return self._store.run(work)
