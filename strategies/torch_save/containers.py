"""The two kinds of file that `torch.save` writes: where the pickle is, and where the storages."""

from __future__ import annotations

import io
import pickletools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from itertools import pairwise

from dist_ckpt.plugins.toolkit import (
    DEFLATE,
    HEADER_BYTES,
    MAGIC,
    MAX_PICKLE_BYTES,
    PICKLE,
    Archive,
    Blob,
    Extent,
    Layer,
    RangeReader,
    Slab,
    StorageRef,
    Store,
    open_range,
    parsing,
    unpickle_skeleton,
)

from .magic import LEGACY_MAGIC, first_bytes

_COUNT_BYTES = 8


class Container(ABC):
    """Raises ValueError and the like on damage, so construct it under `parsing`."""

    pickled: bytes
    has_checksums = False
    _headers: dict[str, tuple[int, int]]  # The offset and length of what precedes each storage.

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self.path = store.path(name)
        self.size = store.existing_size(name)
        self.blobs: dict[str, Blob] = {}

    @abstractmethod
    def lay_out(self, storages: Mapping[str, StorageRef]) -> None:
        """Check that the file holds the storages that its pickle names."""

    @abstractmethod
    def _blob(self, key: str, header: memoryview) -> Blob: ...

    def stated_crc(self, key: str) -> int:
        """Of a storage. Zero if there is none."""
        return 0

    def find(self, keys: Collection[str], ranges: RangeReader) -> None:
        """Put these storages in `blobs`. Each takes a small read, so it is done on demand."""
        headers = {}
        for key in keys:
            if key not in self.blobs:
                offset, length = self._headers[key]
                header = headers[key] = memoryview(bytearray(length))
                ranges.add(Extent(key, self.name, offset, length), [Slab(0, length, header)])
        ranges.read()
        with parsing(self.path):
            self.blobs.update({key: self._blob(key, header) for key, header in headers.items()})


def open_container(store: Store, name: str) -> Container:
    start = first_bytes(store, name)
    if start.startswith(MAGIC):
        return _Zip(store, name)
    if LEGACY_MAGIC in start:
        return _Legacy(store, name)
    if start.startswith(b"version "):
        raise ValueError("it is a Git LFS pointer; run git lfs pull")
    raise ValueError("it does not begin as a torch.save file does")


class _Zip(Container):
    def __init__(self, store: Store, name: str) -> None:
        super().__init__(store, name)
        self._archive = Archive(open_range(store, name, 0, self.size), verify=True)
        if self._archive.size(PICKLE) > MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle is beyond the limit of {MAX_PICKLE_BYTES} bytes")
        self.pickled = self._archive.read(PICKLE)

    def lay_out(self, storages: Mapping[str, StorageRef]) -> None:
        self._members = {key: self._archive.member(f"data/{key}") for key in storages}
        for key, member in self._members.items():
            if member.size != storages[key].nbytes:
                raise ValueError(f"{member.name} does not have the size that the pickle states")
        self._headers = {key: (m.header_offset, HEADER_BYTES) for key, m in self._members.items()}
        self.has_checksums = all(
            m.crc or not m.size for m in (*self._members.values(), self._archive.member(PICKLE))
        )

    def stated_crc(self, key: str) -> int:
        return self._members[key].crc

    def _blob(self, key: str, header: memoryview) -> Blob:
        member = self._members[key]
        offset = member.data_offset(header, self.size)
        if member.deflated_size is None:
            return Blob(self.name, offset, member.size, member.crc)
        layer = Layer(DEFLATE, offset, member.deflated_size)
        return Blob(self.name, 0, member.size, member.crc, (layer,))


class _Legacy(Container):
    """Five pickles: magic, version, system, the value and the storages' keys. Then each storage,
    after the count of its elements."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__(store, name)
        pickles = self._read_pickles(store)
        self._data_start = sum(map(len, pickles))
        self.pickled = pickles[3]
        system, self._order = (unpickle_skeleton(pickles[number])[0] for number in (2, 4))
        if system["little_endian"] is not True:
            raise ValueError("only little-endian data can be read")

    def _read_pickles(self, store: Store) -> list[bytes]:
        """Their length is stated nowhere, so ever more is read until they end."""
        limit, length = min(self.size, MAX_PICKLE_BYTES), 64 << 10
        while True:
            data = store.read_bytes(self.name, 0, length := min(length * 4, limit))
            file, ends = io.BytesIO(data), [0]
            try:
                for _ in range(5):
                    for _ in pickletools.genops(file):
                        pass
                    ends.append(file.tell())
            except ValueError:
                if file.tell() < length or length == limit:
                    raise
            else:
                return [data[start:end] for start, end in pairwise(ends)]

    def lay_out(self, storages: Mapping[str, StorageRef]) -> None:
        if sorted(self._order) != sorted(storages):
            raise ValueError("it does not list the storages that its pickle names")
        self._storages, self._headers, end = storages, {}, self._data_start
        for key in self._order:
            self._headers[key] = (end, _COUNT_BYTES)
            end += _COUNT_BYTES + storages[key].nbytes
        if end > self.size:
            raise ValueError(f"it is truncated: it has {self.size} bytes of {end}")

    def _blob(self, key: str, header: memoryview) -> Blob:
        if int.from_bytes(header, "little") != self._storages[key].count:
            raise ValueError(f"the storage {key} does not have the size that the pickle states")
        return Blob(self.name, self._headers[key][0] + _COUNT_BYTES, self._storages[key].nbytes)
