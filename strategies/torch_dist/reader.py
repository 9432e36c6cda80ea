"""Reads our own torch_dist saves, from the index alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dist_ckpt.plugins.toolkit import (
    INDEX,
    Box,
    CheckpointCorruptError,
    CheckpointReader,
    Extent,
    ReadJob,
    Slab,
    Store,
    TensorRead,
    parsing,
    run_parallel,
    runtime,
    size_of,
)

from .index import Index, StoredItem, split_index
from .index_1 import Index1


class IndexReader(CheckpointReader):
    def __init__(self, store: Store, index: bytes, thread_count: int) -> None:
        self._store = store
        with runtime.pausing_collector():
            parts = split_index(index)
            self._index = Index1(parts) if parts.contents["version"] < 2 else Index(store, parts)
        self._thread_count = thread_count
        self._boxes: dict[str, Sequence[Box]] = {}
        self._checked_files: set[str] = set()
        super().__init__(self._index.tensors, self._index.objects)

    def chunks(self, key: str) -> Sequence[Box]:
        if key not in self._boxes:
            try:
                self._boxes[key] = self._index.boxes(key)
            except ValueError as error:
                raise CheckpointCorruptError(
                    f"{self._store.path(INDEX)} is damaged at {key!r}: {error}"
                ) from error
        return self._boxes[key]

    def files(self) -> Mapping[str, int]:
        return self._index.file_sizes

    def read(self, job: ReadJob) -> None:
        ranges = job._ranges(self._store, self._thread_count)
        by_chunk = defaultdict(list)
        with runtime.pausing_collector():
            for read in job.tensors:
                by_chunk[read.key, read.chunk_index].append(read)
        with parsing(self._store.path(INDEX)):
            items = self._index.find(list(by_chunk), [wanted.key for wanted in job.objects])
            with runtime.pausing_collector():
                for reads, item in zip(by_chunk.values(), items, strict=False):
                    ranges.add(item[0], _slabs(reads, item, ranges.slab_bytes, job.verify))
            by_file = {extent.file: extent for extent, _ in reversed(items[: len(by_chunk)])}
            run_parallel(self._check_file, list(by_file.values()), self._thread_count)
            for wanted, (extent, _) in zip(job.objects, items[len(by_chunk) :], strict=True):
                self._check_file(extent)
                memory = memoryview(bytearray(extent.length))
                wanted.fill(memory, self._store.path(extent.file))
                ranges.add(extent, [Slab(0, extent.length, memory)])
        ranges.read()

    def _check_file(self, extent: Extent) -> None:
        if extent.file in self._checked_files:
            return
        size = size_of(self._store, extent.file, extent.key)
        if size != (saved := self._index.file_sizes[extent.file]):
            raise CheckpointCorruptError(
                f"{self._store.path(extent.file)} has {size} bytes, but {saved} were saved; "
                f"it holds {extent.key!r}"
            )
        self._checked_files.add(extent.file)


def _slabs(reads: Sequence[TensorRead], item: StoredItem, limit: int, verify: bool) -> list[Slab]:
    extent, data_start = item
    slabs = [slab for read in reads for slab in read.slabs(data_start, limit)]
    # The zip's directory can lie in a block of its own, which DCP would trust.
    if verify and extent.length > (block := extent.block_size):
        end = data_start + reads[0].chunk.volume * reads[0].dtype.itemsize
        is_apart = (end - 1) // block != (extent.length - 1) // block
        if is_apart and any(slab.start + slab.length == end for slab in slabs):
            slabs.append(Slab(extent.length - 1, 1, memoryview(bytearray(1))))
    return slabs
