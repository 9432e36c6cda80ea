"""Reads the zip container of `torch.save`."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import IO, NamedTuple, cast

from zlib_ng.zlib_ng import crc32

from ..storage.store import Bytes
from .limits import MAX_INFLATED_BYTES, MAX_JSON_BYTES

PICKLE = "data.pkl"
MAGIC = b"PK\3\4"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
HEADER_BYTES = _LOCAL_HEADER.size
MAX_DEFLATE_RATIO = 1032
_PIECE_BYTES = 4 << 20


class Member(NamedTuple):
    name: str
    header_offset: int
    size: int
    crc: int  # Zero if torch was told not to compute it.
    deflated_size: int | None  # None if it is stored as it is.

    def data_offset(self, header: Bytes, archive_length: int) -> int:
        """Where its bytes begin, given the HEADER_BYTES at `header_offset`."""
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        offset: int = self.header_offset + HEADER_BYTES + sum(lengths)
        if magic != MAGIC or offset + (self.deflated_size or self.size) > archive_length:
            raise ValueError(f"{self.name} is not where the archive's directory says")
        return offset


class _Guarded:
    """Keeps zipfile from allocating whatever length a damaged directory claims."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._read, self.seek, self.tell = file.read, file.seek, file.tell

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size > MAX_JSON_BYTES:
            raise ValueError(f"its zip directory is beyond the limit of {MAX_JSON_BYTES} bytes")
        return self._read(size)


class Archive:
    """Reads members. Raises ValueError and the like on damage, so use it under `parsing`."""

    def __init__(self, file: io.BufferedIOBase, *, verify: bool) -> None:
        self._file = file
        self._verify = verify
        self._length = file.seek(0, io.SEEK_END)
        self._zip = zipfile.ZipFile(cast(IO[bytes], _Guarded(file)))
        self._members = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        if "byteorder" in self and self.read("byteorder") != b"little":
            raise ValueError("only little-endian data can be read")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def member(self, name: str) -> Member:
        if name not in self._members:
            raise ValueError(f"the zip archive has no {name}")
        info = self._members[name]
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        if not deflated and info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed in a way that torch does not read")
        taken = info.compress_size if deflated else info.file_size
        if (
            not 0 <= info.header_offset <= self._length - HEADER_BYTES - taken
            or info.file_size > taken * MAX_DEFLATE_RATIO
        ):
            raise ValueError(f"{name} claims more bytes than the archive can hold")
        return Member(
            name, info.header_offset, info.file_size, info.CRC, taken if deflated else None
        )

    def members(self) -> list[Member]:
        return [self.member(name) for name in self._members]

    def size(self, name: str) -> int:
        """The size of a member that is to be read whole."""
        member = self.member(name)
        if member.size > self._length + MAX_INFLATED_BYTES:
            raise ValueError(f"{name} inflates by more than {MAX_INFLATED_BYTES} bytes")
        return member.size

    def data_offset(self, member: Member) -> int:
        self._file.seek(member.header_offset)
        return member.data_offset(self._file.read(HEADER_BYTES), self._length)

    def read_into(self, name: str, memory: memoryview) -> None:
        """Fill `memory`, which has the member's size."""
        member = self.member(name)
        if member.deflated_size is not None:
            with self._zip.open(self._members[name]) as file:
                for start in range(0, len(memory), _PIECE_BYTES):
                    memory[start : start + _PIECE_BYTES] = file.read(_PIECE_BYTES)
            return
        self._file.seek(self.data_offset(member))
        self._file.readinto(memory)
        if self._verify and member.crc and crc32(memory) != member.crc:
            raise ValueError(f"{name} fails its checksum")

    def read(self, name: str) -> bytes:
        data = bytearray(self.size(name))
        self.read_into(name, memoryview(data))
        return bytes(data)
