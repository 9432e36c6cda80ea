"""The one write path: a rank's share of a save, on its way to storage. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..plugins.writing import Chunk, SaveShardedStrategy, TensorChunk, WriteJob
from ..storage.commit import write_common
from ..storage.store import Bytes, Checksum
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
    common: Sequence[Bytes]  # Empty except on the first rank.
    note: Any = None

    def write(self, watch: Watch, cancelled: Callable[[], bool] = bool) -> Written:
        """Returns once the share is durable."""
        store = watch.store.within(self.folder)

        def work() -> Written:
            job = WriteJob(store, self.rank, self.tensors, self.objects, self.note, watch.timeout)
            if store.is_remote and self.common:  # It spares a round trip.
                steps = partial(self.strategy.write, job), partial(write_common, store, self.common)
                return Written(*run_together(*steps))
            receipt = self.strategy.write(job)
            return Written(receipt, write_common(store, self.common) if self.common else None)

        return watch.run(work, cancelled)
