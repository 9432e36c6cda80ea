"""Finds where the members of our common.pt lie, in the pass that verifies the file."""

from __future__ import annotations

import struct
import zipfile
from bisect import bisect_left
from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32, crc32_combine

from ..concurrency import run_parallel
from ..storage.store import Checksum, Store, open_range
from .archive import HEADER_BYTES, Archive, Member

LARGE_BYTES = 1 << 20
_PIECE_BYTES = 4 << 20

Records = dict[str, tuple[int, int, int]]  # By member, the offset, size and CRC of its bytes.


def verified_records(store: Store, name: str, saved: Checksum) -> Records | None:
    """None unless the file has its checksum, provided that its large tensors have their own."""
    if store.existing_size(name) != saved.size:
        return None
    try:
        records, checksum = scan_records(store, name, LARGE_BYTES)
    except (ValueError, OverflowError, NotImplementedError, struct.error, zipfile.BadZipFile):
        return None
    return records if checksum == saved else None


def scan_records(store: Store, name: str, large_bytes: int) -> tuple[Records, Checksum]:
    """Tensors of `large_bytes` or more are not read: their stated CRCs stand in for them."""
    size = store.existing_size(name)
    members = Archive(open_range(store, name, 0, size), verify=True).members()
    members.sort(key=lambda member: member.header_offset)
    if any(member.deflated_size is not None for member in members):
        raise ValueError("it is compressed, which no save is")
    starts = [member.header_offset for member in members]
    records: Records = {}

    def locate(member: Member, header: memoryview) -> None:
        records[member.name] = member.data_offset(header, size), member.size, member.crc

    def read(start: int, stop: int) -> memoryview:
        memory = memoryview(bytearray(stop - start))
        store.read_into(name, start, [memory])
        return memory

    def locate_large(member: Member) -> tuple[int, int, int]:
        locate(member, read(member.header_offset, member.header_offset + HEADER_BYTES))
        return records[member.name]

    def checksum(part: Checksum | range) -> Checksum:
        if isinstance(part, Checksum):
            return part
        memory = read(part.start, min(part.stop + HEADER_BYTES, size))  # A header may cross.
        for member in members[bisect_left(starts, part.start) : bisect_left(starts, part.stop)]:
            locate(member, memory[member.header_offset - part.start :][:HEADER_BYTES])
        return Checksum(len(part), crc32(memory[: len(part)]))

    def pieces(start: int, stop: int) -> Iterator[range]:
        step = min(_PIECE_BYTES, store.request_bytes)
        return (range(at, min(at + step, stop)) for at in range(start, stop, step))

    large = [m for m in members if m.size >= large_bytes and m.name.startswith("data/")]
    parts: list[Checksum | range] = []
    end = length = crc = 0
    thread_count = store.concurrency if store.is_remote else 1
    for offset, count, stated in run_parallel(locate_large, large, thread_count):
        parts += [*pieces(end, offset), Checksum(count, stated)]
        end = offset + count
    for part in run_parallel(checksum, [*parts, *pieces(end, size)], store.concurrency):
        length, crc = length + part.size, crc32_combine(crc, part.crc, part.size)
    return records, Checksum(length, crc)
