"""The zip container of `torch.save`."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Mapping
from typing import IO, Any, NamedTuple, cast

from zlib_ng.zlib_ng import crc32

from ..storage.store import Bytes

PICKLE = "data.pkl"
FIXED_MEMBERS = {"byteorder": b"little", "version": b"3\n"}

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_DEFLATE_RATIO = 1032


class _Collector(io.RawIOBase):
    """Keeps what is written to it by reference, so that no tensor is copied."""

    def __init__(self) -> None:
        self.buffers: list[Bytes] = []

    def write(self, data: Any) -> int:
        self.buffers.append(data)
        return len(data)


def pack(members: Mapping[str, Bytes]) -> list[Bytes]:
    """An archive, as buffers to be written in order."""
    collector = _Collector()
    with zipfile.ZipFile(cast(IO[bytes], collector), "w") as archive:
        for name, data in {**members, **FIXED_MEMBERS}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return collector.buffers


class StoredMember(NamedTuple):
    offset: int
    size: int
    crc: int  # Zero if torch was told not to compute it.


class Archive:
    """Reads members. Raises ValueError and the like on damage, so use it under `parsing`."""

    def __init__(self, file: io.BufferedIOBase, *, verify: bool) -> None:
        self._file = file
        self._verify = verify
        self._length = file.seek(0, io.SEEK_END)
        self._zip = zipfile.ZipFile(cast(IO[bytes], file))
        self._members = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        if "byteorder" in self and self.read("byteorder") != b"little":
            raise ValueError("only little-endian data can be read")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def size(self, name: str) -> int:
        info = self._members[name]
        ratio = 1 if info.compress_type == zipfile.ZIP_STORED else _MAX_DEFLATE_RATIO
        if info.file_size > self._length * ratio:
            raise ValueError(f"{name} claims more bytes than the archive can hold")
        return info.file_size

    def locate(self, name: str) -> StoredMember | None:
        """Where a member's bytes lie; None if they are compressed."""
        info = self._members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            return None
        self._file.seek(info.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        offset = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if magic != b"PK\3\4" or offset + info.file_size > self._length:
            raise ValueError(f"{name} is not where the archive's directory says")
        return StoredMember(offset, info.file_size, info.CRC)

    def read_into(self, name: str, memory: memoryview) -> None:
        """Fill `memory`, which has the member's size."""
        stored = self.locate(name)
        if stored is None:
            with self._zip.open(self._members[name]) as member:
                memory[:] = member.read(len(memory))
            return
        self._file.seek(stored.offset)
        self._file.readinto(memory)
        if self._verify and stored.crc and crc32(memory) != stored.crc:
            raise ValueError(f"{name} fails its checksum")

    def read(self, name: str) -> bytes:
        data = bytearray(self.size(name))
        self.read_into(name, memoryview(data))
        return bytes(data)
