"""The one write path: a rank's share of a save, on its way to storage. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..plugins.writing import Chunk, SaveShardedStrategy, TensorChunk, WriteJob
from ..serialization.packing import Members, rough_size, write_archive
from ..storage.commit import write_common
from ..storage.store import Checksum
from ..storage.watch import Watch, run_together


class Written(NamedTuple):
    receipt: Any
    common: Checksum | None


@dataclass(frozen=True)
class Share:
    strategy: SaveShardedStrategy
    folder: str
    rank: int
    tensors: Sequence[TensorChunk]
    objects: Sequence[Chunk]
    common: Members  # Empty except on the first rank.
    note: Any = None

    def write(self, watch: Watch, cancelled: Callable[[], bool] = bool) -> Written:
        """Returns once the share is durable."""
        store = watch.store.within(self.folder)
        fill = partial(write_archive, members=self.common)
        common = partial(write_common, store, fill, rough_size(self.common))

        def work() -> Written:
            job = WriteJob(store, self.rank, self.tensors, self.objects, self.note, watch.timeout)
            if not self.common:
                return Written(self.strategy.write(job), None)
            if store.is_remote:  # It spares a round trip.
                return Written(*run_together(partial(self.strategy.write, job), common))
            return Written(self.strategy.write(job), common())

        return watch.run(work, cancelled)
