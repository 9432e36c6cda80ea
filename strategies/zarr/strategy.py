"""The two strategy classes, and their tuning."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dist_ckpt.plugins.toolkit import (
    Box,
    CheckpointingException,
    CheckpointReader,
    ForeignReader,
    Format,
    LoadShardedStrategy,
    SaveShardedStrategy,
    SaveSummary,
    Store,
    TensorInfo,
    WriteJob,
    read_marker,
)

from . import fragments
from .arrays import DOCUMENT, GROUP, Array, group_document
from .index import LARGEST_CHUNK_BYTES, Entries, encode_index
from .writer import Note, Writer

# Version 1 is Megatron's own, and its readers refuse any other.
BACKEND, MEGATRON_VERSION, VERSION = "zarr", 1, 2

_LONGEST_PATIENCE = 10.0
_MEMORY_BUDGET = 96 << 20
_DISK_THREADS = 8  # Most of them are waiting for a file to become durable.


class _Receipt(NamedTuple):
    entries: Entries
    late_joins: list[fragments.Join]
    has_fragments: bool


class ZarrSaveShardedStrategy(SaveShardedStrategy):
    """Writes each global tensor as a Zarr v3 array.

    Args:
        zstd_level: Compress the chunks at this level, from 1 to 22. By default they are raw.
        chunk_bytes: The most bytes in a chunk, before compression.
        thread_count: Writer threads on each rank. By default as many as suit the store, as far as
            their copies of chunks fit in 96 MiB.
        spread_replicas: Whether copies of a shard share the writing.
    """

    def __init__(
        self,
        *,
        zstd_level: int | None = None,
        chunk_bytes: int = 8_000_000,  # With its checksum, still one request to S3.
        thread_count: int | None = None,
        spread_replicas: bool = True,
    ) -> None:
        super().__init__(BACKEND, VERSION)
        self.zstd_level = _optional("zstd_level", zstd_level, 22)
        self.chunk_bytes = _within("chunk_bytes", chunk_bytes, LARGEST_CHUNK_BYTES)
        self.thread_count = _optional("thread_count", thread_count, 1024)
        self.spread_replicas = spread_replicas

    def plan(
        self, tensors: Mapping[str, TensorInfo], shares: Sequence[Sequence[tuple[str, Box]]]
    ) -> list[Note]:
        from .planning import plan_arrays  # It needs torch, which a process that only writes lacks.

        return plan_arrays(tensors, shares, self.chunk_bytes, self.zstd_level)

    def write(self, job: WriteJob) -> _Receipt:
        staged = any(source.is_staged for source in job.tensors)
        writer = self._writer(job.store, job.note.arrays.values(), staged=staged)
        late = writer.write_share(job, min(_LONGEST_PATIENCE, job.timeout / 4))
        return _Receipt(writer.entries, late, bool(job.note.straddling))

    def build_index(self, summary: SaveSummary) -> bytes:
        receipts: Sequence[_Receipt] = summary.receipts
        late = [join for receipt in receipts for join in receipt.late_joins]
        writer = self._writer(summary.store, (join.array for join in late), staged=False)
        writer.write_joins(late)
        if any(receipt.has_fragments for receipt in receipts):
            summary.store.delete(fragments.FOLDER)
        summary.store.write_bytes(f"{GROUP}/{DOCUMENT}", group_document())
        return encode_index(summary.tensors, [writer.entries, *(r.entries for r in receipts)])

    def _writer(self, store: Store, arrays: Iterable[Array], *, staged: bool) -> Writer:
        largest = max((array.chunk_bytes for array in arrays), default=0)
        # A thread holds a fragment, or a staged band and the last one, which malloc keeps.
        source = 2 * self.chunk_bytes if staged else largest
        fitting = _MEMORY_BUDGET // max(1, source + largest * (2 if self.zstd_level else 1))
        useful = max(_DISK_THREADS, store.concurrency)
        return Writer(store, self.thread_count or max(1, min(useful, fitting)))


class ZarrLoadShardedStrategy(LoadShardedStrategy):
    """Reads our zarr checkpoints and Megatron's, on `thread_count` threads.

    By default there are as many as suit the store.
    """

    def __init__(self, *, thread_count: int | None = None) -> None:
        super().__init__(BACKEND, VERSION)
        self.thread_count = _optional("thread_count", thread_count, 1024)

    # The readers are imported late: they need torch, which a process that only writes does not.

    def open(self, store: Store, index: bytes) -> CheckpointReader:
        from .reader import ZarrReader

        return ZarrReader(store, index, self.thread_count or store.concurrency)

    def open_foreign(self, store: Store) -> ForeignReader:
        from .megatron import MegatronZarrReader

        if read_marker(store) != Format(BACKEND, MEGATRON_VERSION):
            return super().open_foreign(store)
        return MegatronZarrReader(store, self.thread_count or store.concurrency)


def _optional(name: str, value: int | None, most: int) -> int | None:
    return None if value is None else _within(name, value, most)


def _within(name: str, value: int, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise CheckpointingException(f"{name} must be an int from 1 to {most}, not {value!r}")
    return value
