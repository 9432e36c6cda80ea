"""Reads our own zarr saves, from the index alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from dist_ckpt.plugins.toolkit import (
    INDEX,
    Box,
    CheckpointCorruptError,
    CheckpointReader,
    Extent,
    ObjectRead,
    RangeReader,
    ReadJob,
    Slab,
    Store,
    TensorInfo,
    TensorRead,
    flat_span,
    parsing,
    run_parallel,
    size_of,
)

from .arrays import CRC32C_BYTES, DOCUMENT, GROUP, Array
from .grid import Grid
from .index import Index

ChunkReads = tuple[str, int, list[TensorRead]]


@lru_cache(maxsize=256)
def cells(grid: Grid) -> tuple[Box, ...]:
    return tuple(map(grid.cell, range(grid.size)))


def reads_by_chunk(reads: Iterable[TensorRead], grids: Mapping[str, Grid]) -> list[ChunkReads]:
    """Each wanted chunk's key and number, with reads that know of the chunk's padding."""
    grouped = defaultdict(list)
    for read in reads:
        read.chunk = Box(read.chunk.offsets, grids[read.key].chunk)
        grouped[read.key, read.chunk_index].append(read)
    return [(key, number, group) for (key, number), group in grouped.items()]


class ZarrReader(CheckpointReader):
    def __init__(self, store: Store, index: bytes, thread_count: int) -> None:
        self._store = store
        self._index = Index(index)
        self._arrays = self._index.arrays
        self._grids = {key: array.grid for key, array in self._arrays.items()}
        self._thread_count = thread_count
        tensors = {key: TensorInfo(a.dtype, a.grid.shape) for key, a in self._arrays.items()}
        super().__init__(tensors, self._index.objects)

    def array_paths(self) -> dict[str, str]:
        return {key: self._store.path(array.folder) for key, array in self._arrays.items()}

    def chunks(self, key: str) -> Sequence[Box]:
        return cells(self._grids[key])

    def files(self) -> Mapping[str, int]:
        index = self._index
        extents = list(map(index.object_extent, index.objects))
        for array in self._arrays.values():
            extents.append(index.document_extent(array))
            extents += (index.chunk_extent(array, number) for number in range(array.grid.size))
        # The objects of a file are listed in order, so the last one gives its size.
        return {f"{GROUP}/{DOCUMENT}": 0} | {e.file: e.start + e.length for e in extents}

    def read(self, job: ReadJob) -> None:
        ranges = job._ranges(self._store, self._thread_count)
        compressed = []
        with parsing(self._store.path(INDEX)):
            for key, number, reads in reads_by_chunk(job.tensors, self._grids):
                array = self._arrays[key]
                if array.zstd_level is None:
                    self._add_chunk(ranges, array, number, reads, job.verify)
                else:
                    compressed.append((array, number, reads))
                # We could do without the document, but other libraries would trust it.
                if job.verify and not number and any(not any(r.region.offsets) for r in reads):
                    ranges.add(self._index.document_extent(array), [Slab(0, 1, _ignore)])
            self._add_objects(ranges, job.objects)
        ranges.read()
        if compressed:
            fitting = job.memory_budget // (3 * max(a.chunk_bytes for a, _, _ in compressed))
            thread_count = max(1, min(self._thread_count, fitting))
            run_parallel(lambda work: self._read_compressed(*work, job), compressed, thread_count)

    def _add_chunk(
        self, ranges: RangeReader, array: Array, number: int, reads: list[TensorRead], verify: bool
    ) -> None:
        extent, step = self._index.chunk_extent(array, number), ranges.slab_bytes
        if extent.length != array.chunk_bytes + CRC32C_BYTES:
            raise ValueError(f"the size of {extent.file} is not that of a raw chunk")
        slabs = [slab for read in reads for slab in read.slabs(0, step)]
        end = flat_span(self.chunks(array.key)[number], reads[0].chunk)[1] * array.itemsize
        if verify and any(slab.start + slab.length == end for slab in slabs):
            # Whoever reads the last value also checks the padding and Zarr's own checksum.
            starts = range(end, extent.length, step)
            slabs += (Slab(start, min(step, extent.length - start), _ignore) for start in starts)
        ranges.add(extent, slabs)

    def _add_objects(self, ranges: RangeReader, objects: Sequence[ObjectRead]) -> None:
        sizes: dict[str, int] = {}
        for wanted in objects:
            extent = self._index.object_extent(wanted.key)
            if extent.file not in sizes:
                sizes[extent.file] = size_of(self._store, extent.file, extent.key)
            memory = self._add_whole(ranges, extent, sizes[extent.file])
            wanted.fill(memory, self._store.path(extent.file))

    def _add_whole(self, ranges: RangeReader, extent: Extent, file_size: int) -> memoryview:
        if not 0 <= extent.start < extent.start + extent.length <= file_size:
            raise CheckpointCorruptError(
                f"{self._store.path(extent.file)} is truncated; it holds {extent.key!r}"
            )
        memory = memoryview(bytearray(extent.length))
        ranges.add(extent, [Slab(0, extent.length, memory)])
        return memory

    def _read_compressed(
        self, array: Array, number: int, reads: list[TensorRead], job: ReadJob
    ) -> None:
        ranges = RangeReader(self._store, 1, job.memory_budget, job.verify)
        extent = self._index.chunk_extent(array, number)
        # Zstd adds less than this to what it cannot compress.
        file = self._add_whole(ranges, extent, 2 * array.chunk_bytes + 1024)
        ranges.read()
        with parsing(f"{array.key!r} in {self._store.path(extent.file)}"):
            values = array.decompress(file)
        for read in reads:
            read.fill(values)


def _ignore(data: memoryview) -> None:
    """For bytes that are read only to be verified."""
