"""Writes the zip container of `torch.save` in one pass over its members. It needs no torch."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from queue import SimpleQueue
from typing import Protocol

from zlib_ng.zlib_ng import crc32, crc32_combine

from ..concurrency import alongside
from ..device.streaming import DeviceBytes, streaming
from ..storage.store import Bytes, Checksum, FileWriter

FIXED_MEMBERS = {"byteorder": b"little", "version": b"3\n"}
CRC_FOLLOWS_DATA = 0x08
ALIGNMENT = 64

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_DESCRIPTOR, _DESCRIPTOR_64 = struct.Struct("<4sIII"), struct.Struct("<4sIQQ")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END, _END_64 = struct.Struct("<4sHHHHIIH"), struct.Struct("<4sQHHIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_VERSION, _VERSION_64 = 20, 45
_EPOCH = (0, 0x21)  # Midnight, 1 January 1980.
# In a field of 32 or of 16 bits, these say that the number is in a zip64 record.
_HUGE, _MANY = 0xFFFFFFFF, 0xFFFF
_PADDINGS = [b"FB" + count.to_bytes(2, "little") + bytes(count) for count in range(ALIGNMENT)]
_BATCH_BYTES = 1 << 20
# Copying a staged piece this small is cheaper than a system call of its own.
_SMALL_PIECE_BYTES = 64 << 10
_ROUGH_FRAME_BYTES = 256


class Source(Protocol):
    """Bytes that may not lie in one piece in this process's memory."""

    def __len__(self) -> int: ...

    def memory(self) -> Bytes | None:
        """The bytes in place, if they do."""

    def pieces(self) -> Iterable[Bytes]:
        """Otherwise copies, each of which is valid only until the next one is taken."""


Members = Mapping[str, Bytes | Source]


def whole_member(name: bytes, data: bytes) -> bytes:
    """A small member with its header."""
    fields = (_VERSION, 0, 0, *_EPOCH, crc32(data), len(data), len(data), len(name), 0)
    return _LOCAL.pack(b"PK\3\4", *fields) + name + data


def aligned_header(name: bytes, size: int, offset: int) -> bytes:
    """The header at `offset` of a member whose `descriptor` follows its data."""
    version, unknown, extra = _VERSION, 0, b""
    if size >= _HUGE:
        version, unknown, extra = _VERSION_64, _HUGE, _zip64_field([0, 0])
    extra += _PADDINGS[-(offset + _LOCAL.size + len(name) + len(extra) + 4) % ALIGNMENT]
    fields = (version, CRC_FOLLOWS_DATA, 0, *_EPOCH, 0, unknown, unknown, len(name), len(extra))
    return _LOCAL.pack(b"PK\3\4", *fields) + name + extra


def descriptor(crc: int, size: int) -> bytes:
    return (_DESCRIPTOR if size < _HUGE else _DESCRIPTOR_64).pack(b"PK\7\x08", crc, size, size)


def directory_entry(name: bytes, flags: int, crc: int, size: int, offset: int) -> bytes:
    version, extra = _VERSION, b""
    if size >= _HUGE or offset >= _HUGE:
        version, extra = _VERSION_64, _zip64_field([n for n in (size, size, offset) if n >= _HUGE])
        size, offset = min(size, _HUGE), min(offset, _HUGE)
    fields = (version, version, flags, 0, *_EPOCH, crc, size, size, len(name), len(extra))
    return _CENTRAL.pack(b"PK\1\2", *fields, 0, 0, 0, 0, offset) + name + extra


def end_records(count: int, length: int, start: int) -> bytes:
    """What follows a directory of `count` entries and `length` bytes."""
    short = (min(count, _MANY), min(count, _MANY), min(length, _HUGE), min(start, _HUGE))
    end = _END.pack(b"PK\5\6", 0, 0, *short, 0)
    if count < _MANY and max(length, start) < _HUGE:
        return end
    fields = (_END_64.size - 12, _VERSION_64, _VERSION_64, 0, 0, count, count, length, start)
    return _END_64.pack(b"PK\6\6", *fields) + _LOCATOR.pack(b"PK\6\7", 0, start + length, 1) + end


def _zip64_field(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<HH{len(numbers)}Q", 1, 8 * len(numbers), *numbers)


def rough_size(members: Members) -> int:
    return sum(map(len, members.values())) + _ROUGH_FRAME_BYTES * len(members)


def write_archive(file: FileWriter, members: Members) -> Checksum:
    """Returns the checksum of the whole archive."""
    stream, directory, trailer = _Stream(file), bytearray(), b""
    everything = {name: _in_place(data) for name, data in {**members, **FIXED_MEMBERS}.items()}
    long = [
        data for data in everything.values() if isinstance(data, Bytes) and len(data) > _BATCH_BYTES
    ]
    with _crcs_of(long) as next_crc, streaming(everything.values()) as take:
        for member, data in everything.items():
            name, size, offset = f"archive/{member}".encode(), len(data), stream.size + len(trailer)
            stream.add_records(trailer + aligned_header(name, size, offset))
            if not isinstance(data, Bytes):
                crc = stream.add_staged(
                    take(data) if isinstance(data, DeviceBytes) else data.pieces()
                )
            else:
                stream.add(data)
                crc = next_crc() if size > _BATCH_BYTES else crc32(data)
            stream.crc = crc32_combine(stream.crc, crc, size)
            trailer = descriptor(crc, size)
            directory += directory_entry(name, CRC_FOLLOWS_DATA, crc, size, offset)
    end = end_records(len(everything), len(directory), stream.size + len(trailer))
    stream.add_records(trailer + directory + end)
    stream.flush()
    return Checksum(stream.size, stream.crc)


def _in_place(data: Bytes | Source) -> Bytes | Source:
    memory = data if isinstance(data, Bytes) else data.memory()
    return data if memory is None else memory


@contextmanager
def _crcs_of(buffers: Sequence[Bytes]) -> Iterator[Callable[[], int]]:
    """Gives their CRCs in order, from a second thread: a file takes only one writer at a time."""
    results: SimpleQueue[int] = SimpleQueue()
    is_over = threading.Event()

    def compute() -> None:
        try:
            for buffer in buffers:
                if not is_over.is_set():
                    results.put(crc32(buffer))
        finally:  # After a failure, which leaving the block raises, nobody must wait.
            for _ in buffers:
                results.put(0)

    with alongside(compute) if buffers else nullcontext():
        try:
            yield results.get
        finally:
            is_over.set()


class _Stream:
    """Batches buffers for vectored writes. `crc` takes in only the records by itself."""

    def __init__(self, file: FileWriter) -> None:
        self.size = self.crc = self._flushed = 0
        self._file = file
        self._batch: list[Bytes] = []

    def add_records(self, records: bytes) -> None:
        self._batch.append(records)
        self.size += len(records)
        self.crc = crc32(records, self.crc)

    def add(self, data: Bytes, *, stable: bool = True) -> None:
        # In pieces, so that the disk can begin with the first while we hand over the next.
        while len(data) > _BATCH_BYTES:
            data = memoryview(data)
            self.add(data[:_BATCH_BYTES], stable=stable)
            data = data[_BATCH_BYTES:]
        self._batch.append(data)
        self.size += len(data)
        if not stable or self.size - self._flushed >= _BATCH_BYTES:
            self.flush(stable=stable)

    def add_staged(self, pieces: Iterable[Bytes]) -> int:
        """Returns their CRC."""
        crc = 0
        for piece in pieces:
            crc, is_small = crc32(piece, crc), len(piece) <= _SMALL_PIECE_BYTES
            self.add(bytes(piece) if is_small else piece, stable=is_small)
        return crc

    def flush(self, *, stable: bool = True) -> None:
        self._file.write(self._batch, stable=stable)
        self._batch, self._flushed = [], self.size


class _Collector(list[Bytes]):
    """Keeps what is written to it by reference where it can, so that no tensor is copied."""

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        self.extend(buffers if stable else map(bytes, buffers))


def pack(members: Members) -> list[Bytes]:
    """An archive, as buffers to be written in order."""
    buffers = _Collector()
    write_archive(buffers, members)
    return list(buffers)
