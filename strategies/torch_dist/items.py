"""Finds the values in the items of other writers' data files, with few and coalesced reads."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import (
    DEFLATE,
    MAGIC,
    MAX_INFLATED_BYTES,
    PICKLE,
    PIECE_BYTES,
    ZSTD,
    Archive,
    Blob,
    BlobReader,
    Box,
    Bytes,
    CheckpointCorruptError,
    CheckpointingException,
    Extent,
    Layer,
    ReadJob,
    Shape,
    Slab,
    Store,
    TensorRef,
    View,
    dtype_name,
    open_stream,
    parsing,
    read_some,
    run_parallel,
    size_of,
    skip,
    unpickle_skeleton,
)

from ..foreign.pickled_tensors import describe_tensor
from ..safetensors.header import Header
from .dcp_metadata import FileSpan

_EDGE_BYTES = 2 << 10  # Enough for all of a tensor's archive but its data.
_SMALL_ITEM_BYTES = 64 << 10
_BATCH_BYTES = 8 << 20
_PLAIN_OVERHEAD_BYTES = 1750  # The most that the archive of a plain tensor adds to its data.
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_DESCRIPTOR = b"PK\7\x08"


class TensorItem(NamedTuple):
    key: str
    place: FileSpan
    offsets: Shape
    shape: Shape
    dtype: torch.dtype


class Values(NamedTuple):
    blob: Blob
    view: View
    data: memoryview | None = None  # The blob's bytes, verified, if they were read on the way.


class _UnsupportedError(CheckpointingException):
    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class _Edges(io.BufferedIOBase):
    """An item whose first and last bytes are in memory. `fetch` gets any others."""

    def __init__(
        self, head: bytes | bytearray, tail: Bytes, length: int, fetch: Callable[[int, int], bytes]
    ) -> None:
        self.head, self.length = head, length
        self._tail, self._fetch, self._position = tail, fetch, 0

    def part(self, start: int, size: int) -> bytes:
        size = max(0, min(size, self.length - start))
        if start + size <= len(self.head):
            return bytes(self.head[start : start + size])
        if (in_tail := start - self.length + len(self._tail)) >= 0:
            return bytes(self._tail[in_tail : in_tail + size])
        return self._fetch(start, size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.length)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        data = self.part(self._position, self.length if size is None or size < 0 else size)
        self._position += len(data)
        return data


class _Pattern(NamedTuple):
    """Items that begin with the same bytes differ only in their data and its checksum."""

    head: bytes
    size: int
    view: View


class ItemReader:
    def __init__(self, store: Store, blobs: BlobReader) -> None:
        self._store = store
        self._blobs = blobs
        self._small_bytes = max(_SMALL_ITEM_BYTES, 2 * store.gap_bytes)
        self._file_sizes: dict[str, int] = {}
        self._known: dict[TensorItem, Values] = {}
        self._patterns: dict[tuple[Shape, torch.dtype, int], _Pattern] = {}
        self._headers: dict[tuple[str, int], Header | None] = {}

    def describe(self, key: str, place: FileSpan) -> str:
        return f"{key!r} in {self._store.path(place.file)}"

    def check_places(self, places: Iterable[tuple[str, FileSpan]]) -> None:
        places = list(places)
        new = {place.file: key for key, place in places if place.file not in self._file_sizes}
        store = self._store
        sizes = run_parallel(lambda own: size_of(store, *own), [*new.items()], store.concurrency)
        self._file_sizes.update(zip(new, sizes, strict=True))
        for key, place in places:
            if place.offset + place.length > self._file_sizes[place.file]:
                raise CheckpointCorruptError(f"{self.describe(key, place)} is truncated")
            if place.transforms not in ((), (ZSTD,)):
                raise CheckpointingException(
                    f"{self.describe(key, place)} is stored through {', '.join(place.transforms)}, "
                    "which dist_ckpt cannot undo; load it with DCP and save it without extensions"
                )

    def read_bytes(self, places: Sequence[tuple[str, FileSpan]], job: ReadJob) -> list[Bytes]:
        """The archives of byte items."""
        self.check_places(places)
        ranges = self._blobs.ranges(job)
        archives: list[Bytes] = []
        for key, place in places:
            if place.transforms:
                with parsing(self.describe(key, place)):
                    archives.append(b"".join(self._decompressed(place, MAX_INFLATED_BYTES)))
            else:
                archives.append(memory := memoryview(bytearray(place.length)))
                ranges.add(Extent(key, *place[:3]), [Slab(0, place.length, memory)])
        ranges.read()
        return archives

    def find(
        self, items: Iterable[TensorItem], job: ReadJob, use: Callable[[TensorItem, Values], None]
    ) -> None:
        """Call `use` for each item, perhaps on another thread."""
        plain: list[TensorItem] = []
        compressed: list[TensorItem] = []
        items = sorted(items, key=lambda item: item.place)
        self.check_places((item.key, item.place) for item in items)
        for item in items:
            if values := self._known.get(item) or self._in_safetensors(item):
                use(item, values)
            else:
                (compressed if item.place.transforms else plain).append(item)
        for item, edges in self._fetch_edges(plain, job):
            use(item, self._parse(item, job.verify, edges))
        run_parallel(
            lambda item: use(item, self._parse(item, job.verify)),
            compressed,
            self._store.concurrency,
        )

    def find_unsupported(
        self, items: Iterable[tuple[str, FileSpan, Box, torch.dtype]], job: ReadJob
    ) -> dict[str, str]:
        """The metadata describes a subclass or a sparse tensor as it does a plain one.

        Only an item's length can give it away, and one item is read of each kind that it does.
        """
        suspects: dict[object, list[TensorItem]] = defaultdict(list)
        for key, place, box, dtype in items:
            overhead = place.length - box.volume * dtype.itemsize
            is_odd = not place.transforms and not 0 <= overhead <= _PLAIN_OVERHEAD_BYTES
            if is_odd or dtype in _QUANTIZED:
                suspects[box.sizes, dtype, place.length].append(TensorItem(key, place, *box, dtype))

        def reason(alike: list[TensorItem]) -> dict[str, str]:
            try:
                self.find(alike[:1], job, lambda item, values: None)
            except _UnsupportedError as error:
                return {item.key: error.reason for item in alike}
            except CheckpointCorruptError:
                return {}  # A read of that key reports it, and the other keys can still be loaded.
            return {}

        found = run_parallel(reason, list(suspects.values()), self._store.concurrency)
        return {key: text for reasons in found for key, text in reasons.items()}

    def _in_safetensors(self, item: TensorItem) -> Values | None:
        """With `serialization_format=SAFETENSORS`, all tensors of a file point at its header."""
        file, offset, length, transforms = item.place
        if transforms or length != prod(item.shape) * item.dtype.itemsize:
            return None
        if (file, offset) not in self._headers:
            is_zip = self._store.read_bytes(file, offset, len(MAGIC)) == MAGIC
            self._headers[file, offset] = None if is_zip else Header(self._store, file, offset)
        if (header := self._headers[file, offset]) is None:
            return None
        entry = header.entries.get(item.key)
        if entry is None or entry[:2] != (dtype_name(item.dtype), (item.offsets, item.shape)):
            raise self._mismatch(item)
        return Values(entry.blob, View())

    def _fetch_edges(
        self, items: Iterable[TensorItem], job: ReadJob
    ) -> Iterator[tuple[TensorItem, _Edges]]:
        ranges, batch, taken = self._blobs.ranges(job), [], 0
        for item in items:
            file, offset, length, _ = item.place
            is_small = length <= self._small_bytes
            head = bytearray(length if is_small else _EDGE_BYTES)
            tail = memoryview(bytearray(0 if is_small else _EDGE_BYTES))
            slabs = [Slab(0, len(head), memoryview(head))]
            slabs += [] if is_small else [Slab(length - len(tail), len(tail), tail)]
            ranges.add(Extent(item.key, file, offset, length), slabs)
            batch.append((item, _Edges(head, tail, length, partial(self._part, item.place))))
            taken += len(head) + len(tail)
            if taken >= min(_BATCH_BYTES, job.memory_budget // 2):
                ranges.read()
                yield from batch
                batch, taken = [], 0
        ranges.read()
        yield from batch

    def _part(self, place: FileSpan, start: int, size: int) -> bytes:
        if not place.transforms:
            return self._store.read_bytes(place.file, place.offset + start, size)
        stream, data = open_stream(self._store, place.file, _layers(place)), bytearray()
        skip(stream, start)
        while len(data) < size:
            data += read_some(stream, size - len(data))
        return bytes(data)

    def _decompressed(self, place: FileSpan, limit: int) -> Iterator[bytes]:
        stream, length = open_stream(self._store, place.file, _layers(place)), 0
        while piece := stream.read(PIECE_BYTES):
            if (length := length + len(piece)) > limit:
                raise ValueError(f"it decompresses to more than {limit} bytes")
            yield piece

    def _scan(self, item: TensorItem) -> _Edges:
        """A zip's directory is at its end, so a compressed item takes a pass of its own."""
        limit = prod(item.shape) * item.dtype.itemsize + MAX_INFLATED_BYTES
        head, tail, length = b"", b"", 0
        for piece in self._decompressed(item.place, limit):
            head += piece[: PIECE_BYTES - len(head)]
            tail, length = (tail + piece[-_EDGE_BYTES:])[-_EDGE_BYTES:], length + len(piece)
        return _Edges(head, tail, length, partial(self._part, item.place))

    def _parse(self, item: TensorItem, verify: bool, edges: _Edges | None = None) -> Values:
        place, data = item.place, None
        try:
            edges = edges or self._scan(item)
            start, size, crc, deflated_size, view = self._locate(item, edges, verify)
            if deflated_size is None and start + size <= len(edges.head):
                data = memoryview(edges.head)[start : start + size]
                if verify and crc and crc32(data) != crc:
                    raise ValueError("it fails its checksum")
        except Exception:
            with parsing(self.describe(item.key, place)):  # Only now, since it takes time.
                raise
        layers = _layers(place)
        start += 0 if layers else place.offset
        if deflated_size is not None:
            start, layers = 0, (*layers, Layer(DEFLATE, start, deflated_size))
        values = Values(Blob(place.file, start, size, crc, layers), view, data)
        if data is None:
            self._known[item] = values
        return values

    def _locate(
        self, item: TensorItem, edges: _Edges, verify: bool
    ) -> tuple[int, int, int, int | None, View]:
        """The data's start, size, checksum and deflated size, and the tensor's view of it."""
        kind = (item.shape, item.dtype, edges.length)
        pattern = self._patterns.get(kind)
        if pattern and edges.head.startswith(pattern.head):
            crc = _described_crc(edges, len(pattern.head) + pattern.size)
            if crc is not None:
                return len(pattern.head), pattern.size, crc, None, pattern.view
        archive = Archive(edges, verify=verify)
        if archive.size(PICKLE) > _SMALL_ITEM_BYTES:
            tensor = unpickle_skeleton(archive.read(PICKLE))[0]
        else:
            tensor = _unpickled(archive.read(PICKLE))
        if what := describe_tensor(tensor):
            reason = f"it is {what}"
            message = f"{self.describe(item.key, item.place)} is unsupported: {reason}"
            raise _UnsupportedError(message, reason)
        if not isinstance(tensor, TensorRef) or (tensor.shape, tensor.dtype) != kind[:2]:
            raise self._mismatch(item)
        member = archive.member(f"data/{tensor.storage.key}")
        if member.size != tensor.storage.nbytes:
            raise ValueError(f"{member.name} does not have the size that the pickle states")
        start, view = archive.data_offset(member), View.of(tensor)
        if (
            member.deflated_size is None
            and archive.member(PICKLE).header_offset < start <= _EDGE_BYTES
            and _described_crc(edges, start + member.size) == member.crc
        ):
            self._patterns[kind] = _Pattern(bytes(edges.head[:start]), member.size, view)
        return start, member.size, member.crc, member.deflated_size, view

    def _mismatch(self, item: TensorItem) -> CheckpointCorruptError:
        return CheckpointCorruptError(
            f"{self.describe(item.key, item.place)} is not the tensor that the metadata describes"
        )


def _layers(place: FileSpan) -> tuple[Layer, ...]:
    return (Layer(ZSTD, place.offset, place.length),) if place.transforms else ()


def _described_crc(edges: _Edges, data_end: int) -> int | None:
    """The checksum in the data descriptor that follows a member, if there is one."""
    descriptor = edges.part(data_end, 8)
    return int.from_bytes(descriptor[4:], "little") if descriptor[:4] == _DESCRIPTOR else None


@lru_cache(maxsize=256)
def _unpickled(pickled: bytes) -> Any:
    return unpickle_skeleton(pickled)[0]
