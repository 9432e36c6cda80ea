"""A rank's share of a save as it lies in a staging buffer. It needs no torch."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..commit.record import CLAIM
from ..errors import CheckpointStorageError
from ..geometry import Box, Shape
from ..planning.layout import TensorInfo
from ..plugins.writing import Chunk, SaveShardedStrategy, TensorChunk
from ..storage.location import StorageOptions, open_store
from .finite import FiniteCheck
from .rank_write import EarlierWrite, RankWrite

# Key, dtype, global shape, the box's offsets and sizes, and its start and end in the buffer.
TensorRow = tuple[str, str, Shape, Shape, Shape, int, int]


class BufferLayout(NamedTuple):
    """Where a share lies in its buffer."""

    tensor_rows: bytes  # Pickled once for each plan, not for each save.
    objects: list[tuple[str, int, int]]
    common: dict[str, tuple[int, int]]  # The members of its archive.
    flat_cells: Mapping[str, Shape]


@dataclass(frozen=True, repr=False)  # It holds credentials.
class StagedWrite:
    strategy: SaveShardedStrategy
    location: str
    storage_options: StorageOptions
    folder: str
    rank: int
    timeout: float
    cores: int
    note: Any
    layout: BufferLayout
    finite: FiniteCheck | None
    earlier: EarlierWrite | None

    def write(
        self, memory: memoryview, cancelled: Callable[[], bool] = bool
    ) -> tuple[bytes, float]:
        """Its receipt, pickled since only the first rank looks inside, and the time it took."""
        start_time = time.perf_counter()
        store = open_store(self.location, self.storage_options, self.timeout)
        store.use_cores(self.cores)
        # A file system that lives in the trainer's memory looks empty from a worker process.
        claim = f"{self.folder}/{CLAIM}"
        if store.is_remote and store.size(claim) is None:
            raise CheckpointStorageError(
                f"The writer does not see {store.path(self.folder)}. Either another job is saving "
                "there, or only the trainer's process can reach it, and it needs persistent=False"
            )
        rows: list[TensorRow] = pickle.loads(self.layout.tensor_rows)
        tensors = [
            TensorChunk(
                key,
                end - start,
                (memory[start:end],),
                TensorInfo(dtype, shape),
                Box(offsets, sizes),
            )
            for key, dtype, shape, offsets, sizes, start, end in rows
        ]
        objects = [
            Chunk(key, end - start, (memory[start:end],)) for key, start, end in self.layout.objects
        ]
        common = {name: memory[start:end] for name, (start, end) in self.layout.common.items()}
        share = RankWrite(
            self.strategy,
            self.folder,
            self.rank,
            tensors,
            objects,
            common,
            self.note,
            self.finite,
            self.layout.flat_cells,
            self.earlier,
        )
        return (pickle.dumps(share.write(store, cancelled)), time.perf_counter() - start_time)
