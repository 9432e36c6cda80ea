"""The one write path: a rank's share of a save, on its way to storage. It needs no torch."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..commit.rename import write_common
from ..geometry import Shape
from ..plugins.writing import Chunk, EarlierSave, SaveShardedStrategy, TensorChunk, WriteJob
from ..serialization.packing import Members, rough_size, write_archive
from ..storage.guarded_store import GuardedStore
from ..storage.prefetch import overlap_round_trips
from ..storage.store import Checksum
from .finite import FiniteCheck


class WriteReceipt(NamedTuple):
    receipt: Any
    common: Checksum | None


class EarlierWrite(NamedTuple):
    """What a rank has written to a location beside the one of a new save."""

    folder: str = ""  # That location's name, and its save's.
    receipt: WriteReceipt | bytes | None = None  # Pickled, if it was written in the background.


@dataclass(frozen=True)
class RankWrite:
    strategy: SaveShardedStrategy
    folder: str
    rank: int
    tensors: Sequence[TensorChunk]
    objects: Sequence[Chunk]
    common: Members  # Empty except on the first rank.
    note: Any = None
    finite: FiniteCheck | None = None
    flat_cells: Mapping[str, Shape] = field(default_factory=dict)
    earlier: EarlierWrite | None = None  # None if the run does not reuse files.

    def write(self, store: GuardedStore, cancelled: Callable[[], bool] = bool) -> WriteReceipt:
        """Returns once the share is durable."""
        folder = store.child(self.folder)
        fill = partial(write_archive, members=self.common)
        common = partial(write_common, folder, fill, rough_size(self.common))

        def work() -> WriteReceipt:
            if self.finite:
                self.finite.run(self.tensors, self.common, store.guard.note_progress)
            job = WriteJob(
                folder,
                self.rank,
                self.tensors,
                self.objects,
                self.note,
                store.guard.timeout,
                self.flat_cells,
                self._earlier_save(store),
            )
            if not self.common:
                return WriteReceipt(self.strategy.write(job), None)
            shards = partial(self.strategy.write, job)
            return WriteReceipt(*overlap_round_trips(store, shards, common))

        return store.run(work, cancelled)

    def _earlier_save(self, store: GuardedStore) -> EarlierSave | None:
        if self.earlier is None or (above := store.above()) is None:
            return None
        (run, name), (folder, receipt) = above, self.earlier
        own = pickle.loads(receipt) if isinstance(receipt, bytes) else receipt
        return EarlierSave(run, folder, own.receipt if own else (), f"{name}/{self.folder}")
