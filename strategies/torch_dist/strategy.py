"""The two strategy classes, and their tuning."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence

from dist_ckpt.plugins.toolkit import (
    COMMON_ITEM,
    COMMON_ITEM_FILE,
    DCP_METADATA,
    DEFAULT_COPY_AHEAD,
    CheckpointingException,
    CheckpointReader,
    Chunk,
    ForeignReader,
    LoadShardedStrategy,
    SaveShardedStrategy,
    SaveSummary,
    Store,
    WriteJob,
    checked_int,
    run_parallel,
)

from .dcp_pickle import encode_dcp_metadata
from .index import write_index
from .receipts import DataFile, Item, ItemTable
from .reuse import Reused, file_count, reuse_files
from .writer import SHORT_BLOCKS_UP_TO, write_data_file

BACKEND, VERSION = "torch_dist", 1

_BYTES_FOR_A_THREAD = 64 << 20
_THREADS_FOR_SHORT_BLOCKS = 6  # More only wait for each other.


class TorchDistSaveShardedStrategy(SaveShardedStrategy):
    """Writes torch_dist checkpoints. The positional arguments are Megatron's.

    Args:
        backend: The name that the checkpoint records.
        version: The version that the checkpoint records.
        keep_only_main_replica: Has no effect: every byte is stored once in any case.
        thread_count: Writer threads on each rank. Each writes one file. By default 2, or on a
            disk up to one for each of the rank's cores, if there is enough to write.
        cached_metadata: Has no effect: plans are always cached, and checked before reuse.
        separation_hint: Keys that begin with this go to files of their own, named after it.
        per_thread_copy_ahead: The most bytes of device or non-contiguous data that a thread
            stages at a time.
        spread_replicas: Whether copies of a shard share the writing.
        cpu_shm_mode: Has no effect: a snapshot is always in shared memory.
    """

    _reuses_files = True

    def __init__(
        self,
        backend: str = BACKEND,
        version: int = VERSION,
        keep_only_main_replica: bool = True,
        thread_count: int | None = None,
        cached_metadata: bool = False,
        separation_hint: str | None = None,
        *,
        per_thread_copy_ahead: int = DEFAULT_COPY_AHEAD,
        spread_replicas: bool = True,
        cpu_shm_mode: bool = False,
    ) -> None:
        if backend == BACKEND and version != VERSION:
            raise CheckpointingException(f"{BACKEND} has only version {VERSION}, not {version!r}")
        super().__init__(backend, version)
        self.thread_count = _thread_count(thread_count)
        self.per_thread_copy_ahead = checked_int("per_thread_copy_ahead", per_thread_copy_ahead)
        self.separation_hint = separation_hint
        self.spread_replicas = spread_replicas

    def write(self, job: WriteJob) -> list[DataFile]:
        chunks: list[Chunk] = [*job.tensors, *job.objects]
        count = threads = self.thread_count or _threads_for(chunks, job.store)
        reused = Reused([], set())
        if job._earlier:
            reused = reuse_files(job, job._earlier, max(threads, job.store.concurrency))
            chunks = [chunk for chunk in chunks if id(chunk) not in reused.chunks]
            if reused.may_gain:  # Otherwise more files only cost more syncs.
                count = max(threads, file_count(chunks))
        groups = {"": chunks}
        if hint := self.separation_hint:
            groups[""] = [chunk for chunk in chunks if not chunk.key.startswith(hint)]
            prefix = re.sub(r"[^\w.-]", "_", hint)
            groups[prefix] = [chunk for chunk in chunks if chunk.key.startswith(hint)]
        files = [
            (f"{prefix}__{job.rank}_{number}.distcp", part)
            for prefix, group in groups.items()
            for number, part in enumerate(_divide(group, count))
        ]
        turn = threading.Lock()
        return reused.files + run_parallel(
            lambda file: write_data_file(
                job.store, *file, self.per_thread_copy_ahead, job.flat_cells, turn
            ),
            files,
            threads,
        )

    def build_index(self, summary: SaveSummary) -> bytes:
        return write_index(summary.store, item_table(summary))

    def build_dcp_metadata(self, summary: SaveSummary) -> bytes:
        items = item_table(summary)
        if size := summary.common_item_bytes:
            common = DataFile.of(COMMON_ITEM_FILE, [Item(COMMON_ITEM, None, size, 0)], b"", {})
            items = ItemTable(summary.tensors, [*items.files, common])
        return encode_dcp_metadata(summary.folder, items)


class TorchDistLoadShardedStrategy(LoadShardedStrategy):
    """Reads our torch_dist checkpoints, Megatron's and DCP's, on `thread_count` threads.

    By default there are as many as suit the store: on a disk one for each of the rank's cores,
    from 2 to 16. The other arguments are Megatron's, and have no effect.
    """

    def __init__(
        self,
        *,
        thread_count: int | None = None,
        cache_metadata: bool = False,
        checkpoint_name: str | None = None,
        stream_ckpt_dequant: bool = False,
    ) -> None:
        super().__init__(BACKEND, VERSION)
        self.thread_count = _thread_count(thread_count)

    # The readers are imported late: they need torch, which a process that only writes does not.

    def open(self, store: Store, index: bytes) -> CheckpointReader:
        from .reader import IndexReader

        return IndexReader(store, index, self.thread_count or store.concurrency)

    def detect(self, store: Store) -> bool:
        return any(store.size(name) is not None for name in (DCP_METADATA, f"__0{DCP_METADATA}"))

    def open_foreign(self, store: Store) -> ForeignReader:
        from .foreign import DcpReader

        return DcpReader(store, self.thread_count or store.concurrency)


def _thread_count(value: int | None) -> int | None:
    return None if value is None else checked_int("thread_count", value)


def item_table(summary: SaveSummary) -> ItemTable:
    """The index and DCP's metadata are made from the same one."""
    if ItemTable not in summary._shared:
        files = [file for files in summary.receipts for file in files]
        summary._shared[ItemTable] = ItemTable(summary.tensors, files)
    table: ItemTable = summary._shared[ItemTable]
    return table


def _threads_for(chunks: Sequence[Chunk], store: Store) -> int:
    """Each makes a file, of which a large job has thousands, so a small share takes only two."""
    sizes = [chunk.nbytes for chunk in chunks]
    long = sum(size for size in sizes if size > SHORT_BLOCKS_UP_TO)
    short = min(sum(sizes) - long, _THREADS_FOR_SHORT_BLOCKS * _BYTES_FOR_A_THREAD)
    return min(store.file_streams, max(2, (long + short) // _BYTES_FOR_A_THREAD))


def _divide(chunks: Sequence[Chunk], count: int) -> list[list[Chunk]]:
    """Runs of about equal size. Neighbours stay together, since they are loaded together."""
    parts: list[list[Chunk]] = [[] for _ in range(count)]
    total, done = sum(chunk.nbytes for chunk in chunks), 0
    for chunk in chunks:
        parts[(done + chunk.nbytes // 2) * count // total].append(chunk)
        done += chunk.nbytes
    return [part for part in parts if part]
