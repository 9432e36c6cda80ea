"""Reads parts of stored storages, each of which has at most one checksum for all its bytes."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..concurrency import run_parallel
from ..errors import CheckpointCorruptError, parsing
from ..runtime import runtime
from ..storage.ranged import Extent, RangeReader, Slab
from ..storage.store import Store
from .reading import ReadJob
from .streams import Layer, open_stream, read_some, skip
from .tensor_read import TensorRead
from .views import View

_IDLE_CURSORS = 8
_WIDE_GAP_BYTES = 128 << 10  # Worth a read of its own for each side of it.


class Blob(NamedTuple):
    """A range of a file or, if it has layers, of what they decompress to."""

    file: str
    offset: int
    size: int
    crc: int = 0  # Zero if there is none.
    layers: tuple[Layer, ...] = ()


Wanted = tuple[Blob, View, TensorRead]


class _Cursor:
    """A position in a compressed blob, with the checksum of all before it."""

    def __init__(self, store: Store, blob: Blob) -> None:
        self.blob = blob
        self.position = self.crc = 0
        self._stream = open_stream(store, blob.file, blob.layers)
        skip(self._stream, blob.offset)

    def advance(self, end: int, into: memoryview | None = None) -> None:
        start = self.position
        while self.position < end:
            piece = read_some(self._stream, end - self.position)
            if into is not None:
                into[self.position - start : self.position - start + len(piece)] = piece
            self.position, self.crc = self.position + len(piece), crc32(piece, self.crc)


class BlobReader:
    """Threads may share it, and reading a blob in many consecutive parts takes linear time.

    The first read of a blob goes through all of it for the checksum; later ones do not.
    """

    def __init__(self, store: Store, thread_count: int | None = None) -> None:
        self._store = store
        self._thread_count = thread_count or store.concurrency
        self._verified: set[Blob] = set()
        self._idle: list[_Cursor] = []
        self._lock = threading.Lock()

    def ranges(self, job: ReadJob) -> RangeReader:
        return job._ranges(self._store, self._thread_count)

    def read(self, wanted: Iterable[Wanted], job: ReadJob) -> None:
        ranges = self.ranges(job)
        gap_bytes = max(_WIDE_GAP_BYTES, self._store.gap_bytes)
        slabs: dict[Blob, list[Slab]] = defaultdict(list)
        keys: dict[Blob, str] = {}
        wanted = list(wanted)  # Finding them may read from the store.
        with runtime.pausing_collector():
            for blob, view, read in wanted:
                slabs[blob] += view.slabs(read, ranges.slab_bytes, gap_bytes)
                keys.setdefault(blob, read.key)
            unverified = {blob for blob in keys if job.verify and blob.crc} - self._verified
            for blob, key in keys.items():
                if blob.layers:
                    continue
                extent = Extent(key, blob.file, blob.offset, blob.size)
                if blob not in unverified:
                    ranges.add(extent, slabs[blob])
                    continue
                first, *others = _passes(slabs[blob])
                ranges.add(extent._replace(block_size=blob.size, crcs=(blob.crc,)), first)
                for later in others:
                    ranges.add(extent, later)
        ranges.read()

        def decompress(blob: Blob) -> None:
            with parsing(f"{keys[blob]!r} in {self._store.path(blob.file)}"):
                for number, ordered in enumerate(_passes(slabs[blob])):
                    self._stream(blob, ordered, verify=blob in unverified and not number)

        run_parallel(decompress, [blob for blob in keys if blob.layers], self._thread_count)
        self._verified |= unverified

    def read_whole(self, key: str, blob: Blob, memory: memoryview, job: ReadJob) -> None:
        self.read_part(key, blob, 0, memory, job)

    def read_part(self, key: str, blob: Blob, start: int, memory: memoryview, job: ReadJob) -> None:
        """To verify, each call goes through the whole blob."""
        slabs = [Slab(start, len(memory), memory)]
        if blob.layers:
            with parsing(f"{key!r} in {self._store.path(blob.file)}"):
                self._stream(blob, slabs, verify=job.verify and bool(blob.crc))
        elif blob.size:
            ranges, crcs = self.ranges(job), (blob.crc,) if blob.crc else ()
            ranges.add(Extent(key, blob.file, blob.offset, blob.size, blob.size, crcs), slabs)
            ranges.read()

    def _stream(self, blob: Blob, slabs: Sequence[Slab], *, verify: bool) -> None:
        cursor = self._take_cursor(blob, slabs[0].start) or _Cursor(self._store, blob)
        for start, length, target in slabs:
            cursor.advance(start)
            memory = target if isinstance(target, memoryview) else memoryview(bytearray(length))
            cursor.advance(start + length, memory)
            if not isinstance(target, memoryview):
                target(memory)
        if verify:
            cursor.advance(blob.size)
            if cursor.crc != blob.crc:
                raise ValueError("it fails its checksum")
        if cursor.position < blob.size:
            with self._lock:
                self._idle = [*self._idle, cursor][-_IDLE_CURSORS:]

    def _take_cursor(self, blob: Blob, start: int) -> _Cursor | None:
        """The nearest one. Threads that overtake each other end up with one each."""
        with self._lock:
            usable = [c for c in self._idle if c.blob == blob and c.position <= start]
            nearest = max(usable, key=lambda cursor: cursor.position, default=None)
            self._idle = [cursor for cursor in self._idle if cursor is not nearest]
        return nearest


def _passes(slabs: list[Slab]) -> list[list[Slab]]:
    """The slabs in as few lists as possible, each in order and without overlap."""
    passes: list[list[Slab]] = []
    for slab in sorted(slabs, key=lambda slab: slab.start):
        fitting = (p for p in passes if p[-1].start + p[-1].length <= slab.start)
        if found := next(fitting, None):
            found.append(slab)
        else:
            passes.append([slab])
    return passes


def fill_from_memory(data: memoryview, view: View, read: TensorRead) -> None:
    """Take a region from a small blob that has been read already."""
    for start, length, target in view.slabs(read, len(data) + read.dtype.itemsize, len(data)):
        if start + length > len(data):
            raise CheckpointCorruptError(f"{read.key!r} reaches beyond its stored bytes")
        if isinstance(target, memoryview):
            target[:] = data[start : start + length]
        else:  # The copy is aligned, which torch needs.
            target(memoryview(bytearray(data[start : start + length])))
