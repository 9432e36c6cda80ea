"""Coalesced, parallel, verified reads of byte ranges, straight into their destinations."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from ..concurrency import NO_TURN, run_parallel
from ..errors import CheckpointCorruptError, abridge
from ..runtime import runtime
from .store import Store

# Bytes go into the given memory, or to a function that copies them out of a scratch buffer.
Target = memoryview | Callable[[memoryview], None]
Delivery = tuple[Callable[[memoryview], None], int, int]  # With its start and end in that buffer.

_ALIGNMENT = 16  # The largest element size.
_SMALLEST_REQUEST = 4096
_SHORT_BYTES = 64 << 10  # Checking or copying less takes no longer than passing the GIL on.
_LANES = 16  # Up to so many interleaved destinations each keep a run going.


class Extent(NamedTuple):
    """A stored item. `crcs[i]` covers its bytes from the start to the end of block i.

    Such running checksums verify any run of blocks in one pass. Without any, nothing is verified.
    """

    key: str
    file: str
    start: int
    length: int
    block_size: int = 1
    crcs: Sequence[int] = ()


class Slab(NamedTuple):
    """Wanted bytes of an extent. A function's slab is at most `RangeReader.slab_bytes` long."""

    start: int
    length: int
    target: Target


_Piece = tuple[int, Target | None]  # No target: read only to be verified.


@dataclass(slots=True)
class _Span:
    """Consecutive bytes of an extent: a run of whole blocks, or one request's part of a run."""

    extent: Extent
    start: int
    end: int
    pieces: list[_Piece]
    gap: int = 0  # The bytes that its request skips before it.
    crc: int = 0
    parts: list[_Span] | None = None


class _Request(NamedTuple):
    file: str
    offset: int
    spans: list[_Span]


class Scratch:
    """Where bytes wait that do not go straight to their destination. Each thread has its own."""

    is_quick = False  # Whether `empty` only starts the copies.

    def __init__(self) -> None:
        self._own = threading.local()

    def divide(self, store: Store, thread_count: int, budget: int) -> tuple[int, int]:
        """How many threads read, and how many bytes at a time."""
        thread_count, share = self._share(thread_count, budget)
        return thread_count, min(store.request_bytes, share)

    @contextmanager
    def lease(self, nbytes: int) -> Iterator[memoryview]:
        if not hasattr(self._own, "memory"):
            self._own.memory = memoryview(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE))
        yield self._own.memory

    def empty(self, memory: memoryview, deliveries: Sequence[Delivery]) -> None:
        for deliver, start, end in deliveries:
            deliver(memory[start:end])

    @staticmethod
    def _share(thread_count: int, budget: int) -> tuple[int, int]:
        thread_count = max(1, min(thread_count, budget // _SMALLEST_REQUEST))
        return thread_count, max(_SMALLEST_REQUEST, budget // thread_count)


class RangeReader:
    """Collects what is wanted with `add`, then fetches all of it with `read`."""

    def __init__(
        self,
        store: Store,
        thread_count: int,
        memory_budget: int,
        verify: bool,
        scratch: Scratch | None = None,
    ) -> None:
        self._store = store
        self._verify = verify
        self._scratch = scratch = scratch or Scratch()
        self._thread_count, self._request_bytes = scratch.divide(store, thread_count, memory_budget)
        self.slab_bytes = self._request_bytes - _ALIGNMENT
        self._runs: list[_Span] = []
        self._turn = threading.Lock()

    def add(self, extent: Extent, slabs: Sequence[Slab]) -> None:
        block = extent.block_size if self._verify and extent.crcs else 1
        run: _Span | None = None
        runs: list[_Span] = []
        for start, length, target in sorted(slabs, key=_start) if len(slabs) > 1 else slabs:
            if start < 0 or start + length > extent.length:
                raise CheckpointCorruptError(
                    f"{self._store.path(extent.file)} stores fewer bytes of {extent.key!r} than "
                    "its shape needs"
                )
            first = start - start % block
            # Bytes that two destinations want are read twice, in separate runs.
            if run is not None and start < run.end:
                run = next((old for old in reversed(runs[-_LANES:]) if old.end <= start), None)
            if run is None or first > run.end + -run.end % block:
                run = _Span(extent, first, first, [])
                runs.append(run)
            if start > run.end:
                run.pieces.append((start - run.end, None))
            run.pieces.append((length, target))
            run.end = start + length
        for run in runs:
            if rest := min(-run.end % block, extent.length - run.end):
                run.pieces.append((rest, None))
                run.end += rest
        self._runs += runs

    def read(self) -> None:
        runs, self._runs = self._runs, []
        with runtime.pausing_collector():
            runs.sort(key=lambda run: (run.extent.file, run.extent.start + run.start))
            requests = list(self._coalesce(runs))
        run_parallel(self._fetch, requests, self._thread_count)
        if self._verify:
            damaged = dict.fromkeys(
                f"{run.extent.key!r} in {self._store.path(run.extent.file)}"
                for run in runs
                if run.extent.crcs and not _is_intact(run)
            )
            if damaged:
                raise CheckpointCorruptError(
                    f"Checksum mismatch for {abridge(damaged)}: the stored bytes are not the ones "
                    "that were saved. Use another checkpoint, or verify=False to read them anyway"
                )

    def _coalesce(self, runs: Iterable[_Span]) -> Iterator[_Request]:
        request = _Request("", 0, [])
        position = room = 0
        for run in runs:
            extent = run.extent
            gap = extent.start + run.start - position
            position += gap
            if extent.file != request.file or not 0 <= gap <= self._store.gap_bytes:
                room = gap = 0
            room -= gap
            needed = run.end - run.start + _ALIGNMENT * len(run.pieces)
            if needed <= room:
                run.gap = gap
                request.spans.append(run)
                position, room = position + run.end - run.start, room - needed
                continue
            span, run.parts = None, []
            for left, target in run.pieces:
                while left:
                    divisible = target is None or isinstance(target, memoryview)
                    if room < (1 if divisible else left + _ALIGNMENT):
                        if request.spans:
                            yield request
                        request = _Request(extent.file, position, [])
                        room, gap, span = self._request_bytes, 0, None
                    if span is None:
                        start = position - extent.start
                        request.spans.append(span := _Span(extent, start, start, [], gap))
                        run.parts.append(span)
                    length = min(left, room)
                    if length < left and isinstance(target, memoryview):
                        span.pieces.append((length, target[:length]))
                        target = target[length:]
                    else:
                        span.pieces.append((length, target))
                    span.end += length
                    position += length
                    left -= length
                    room -= length if divisible else length + _ALIGNMENT
        if request.spans:
            yield request

    def _fetch(self, request: _Request) -> None:
        with self._scratch.lease(self._request_bytes) as scratch:
            self._fetch_through(scratch, request)

    def _fetch_through(self, scratch: memoryview, request: _Request) -> None:
        buffers, deliveries, whole = _lay_out(request.spans, scratch)
        try:
            self._store.read_into(request.file, request.offset, buffers)
        except CheckpointCorruptError as error:
            keys = dict.fromkeys(repr(span.extent.key) for span in request.spans)
            raise CheckpointCorruptError(f"{error}; it holds {abridge(keys)}") from error
        if self._verify and len(whole) > 1:
            _checksum_together(whole, scratch)
        are_short = sum(map(len, buffers)) < len(buffers) * _SHORT_BYTES
        if self._verify and not are_short:
            _checksum_each(request.spans, buffers)
        with self._turn if are_short or self._scratch.is_quick else NO_TURN:
            if self._verify and are_short:
                _checksum_each(request.spans, buffers)
            self._scratch.empty(scratch, deliveries)


def _start(slab: Slab) -> int:
    return slab.start


def _lay_out(
    spans: Iterable[_Span], scratch: memoryview
) -> tuple[list[memoryview], list[Delivery], list[tuple[_Span, int]]]:
    """Also returns the whole extents that lie in `scratch` in one piece, with their starts."""
    used = 0
    buffers: list[memoryview] = []
    deliveries: list[Delivery] = []
    whole = []
    for span in spans:
        if span.gap:
            buffers.append(scratch[used : used + span.gap])
            used += span.gap
        pieces, is_in_scratch = span.pieces, True
        if len(pieces) > 1 and pieces[0][1] is None and callable(pieces[1][1]):
            used += -(used + pieces[0][0]) % _ALIGNMENT  # Before a header, and not after it.
        start = used
        for length, target in pieces:
            if isinstance(target, memoryview):
                buffers.append(target)
                is_in_scratch = False
                continue
            if target is not None:
                used += -used % _ALIGNMENT
                deliveries.append((target, used, used + length))
            buffers.append(scratch[used : used + length])
            used += length
        is_whole = used - start == span.end - span.start == span.extent.length
        if is_whole and is_in_scratch and span.extent.crcs:
            whole.append((span, start))
    return buffers, deliveries, whole


def _checksum_together(whole: Sequence[tuple[_Span, int]], scratch: memoryview) -> None:
    """One pass in place of one for each. After a mismatch, those tell which is damaged."""
    expected = 0
    first = end = whole[0][1]
    for span, start in whole:
        expected = crc32(scratch[end:start], expected)
        expected = crc32_combine(expected, span.extent.crcs[-1], span.extent.length)
        end = start + span.extent.length
    if crc32(scratch[first:end]) == expected:
        for span, _ in whole:
            span.crc = span.extent.crcs[-1]


def _checksum_each(spans: Iterable[_Span], buffers: Sequence[memoryview]) -> None:
    end = 0
    for span in spans:
        first = end + bool(span.gap)
        end = first + len(span.pieces)
        if not span.crc and span.extent.crcs:
            for buffer in buffers[first:end]:
                span.crc = crc32(buffer, span.crc)


def _is_intact(run: _Span) -> bool:
    crcs, block = run.extent.crcs, run.extent.block_size
    crc = crcs[run.start // block - 1] if run.start else 0
    for span in run.parts or (run,):
        crc = crc32_combine(crc, span.crc, span.end - span.start) if crc else span.crc
    return crc == crcs[(run.end - 1) // block]
