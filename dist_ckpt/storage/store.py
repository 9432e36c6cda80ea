"""The interface through which all bytes reach and leave storage."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from zlib_ng.zlib_ng import crc32

from ..errors import CheckpointCorruptError
from .urls import url_below

Bytes = bytes | memoryview
Result = TypeVar("Result")

_PIECE_BYTES = 4 << 20


class MissingFileError(CheckpointCorruptError):
    """A file that was to be read is not there, or not there yet."""


class FileWriter(Protocol):
    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        """Append the buffers. Their memory may be reused once this returns.

        `stable` promises that it stays as it is until the file is complete, which spares a copy.
        """


class Supervisor(Protocol):
    """Whoever waits for a store."""

    timeout: float

    def note_progress(self) -> None:
        """Raises if nobody waits any longer."""


class Head(NamedTuple):
    """The start of a file, as of one moment."""

    size: int  # Of the whole file.
    data: bytes
    version: str | None  # Changes with the content. None if the storage does not tell.


def version_of(head: Head | None) -> str | None:
    """The `if_version` that stands for this state of a file."""
    return "" if head is None else head.version


class Store(ABC):
    """The files below one location. Names are relative and use "/". Safe to share by threads."""

    # A good size for one read, and the widest gap that is cheaper to read than to skip.
    request_bytes = 2 << 20
    gap_bytes = 4 << 10
    # How many reads or small writes, and how many large files, are worth having under way at once.
    concurrency = 2
    file_streams = 2
    # Whether every request takes a round trip over a network.
    is_remote = False
    # Whether it has `put`, and so commits without rename.
    has_atomic_put = False

    @abstractmethod
    def path(self, name: str = "") -> str:
        """The full path or URL of a file, or of the location itself. It holds no secret."""

    @abstractmethod
    def create(self, name: str, size_hint: int = 0) -> AbstractContextManager[FileWriter]:
        """Write a new file from start to end. It is durable once the block is left.

        A file of more than 80 GB needs its rough size in `size_hint`.
        """

    @abstractmethod
    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers with consecutive bytes. A missing or short file is an error."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """The file's length, or None if there is no such file."""

    @abstractmethod
    def list(self, folder: str = "") -> list[str]:
        """The names directly in a folder; none if it does not exist."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, or a folder with all it holds, if it exists."""

    def delete_file(self, name: str) -> None:
        """`delete` for what is known to be no folder, which can be cheaper."""
        self.delete(name)

    def promote(self, draft: str, name: str) -> None:
        """Durably put a file in the place of another, atomically where the storage can."""
        if self.rename(draft, name):
            return
        # Not atomic, so the draft stays until the copy is durable: a reader falls back on it.
        self.existing_size(draft)
        self.delete_file(name)
        _stream(self, draft, name)
        self.delete_file(draft)

    def rename(self, source: str, name: str) -> bool:
        """Atomically and durably move a file or a folder. False if the storage cannot."""
        return False

    def put(self, name: str, data: Bytes, if_version: str | None = None) -> bool:
        """Atomically make or replace a file, if the store `has_atomic_put`.

        Returns False if the file does not have `if_version`, in which "" stands for no file. It
        may be this very call that changed it, in an attempt whose reply was lost.
        """
        raise NotImplementedError(f"{self.path()} has no atomic put; use write_bytes and promote")

    def copy(self, source: str, name: str, if_version: str | None = None) -> bool:
        """`put` with the content of another file, copied within the storage where that can."""
        return self.put(name, self.read_bytes(source), if_version)

    def link(self, source: str, name: str) -> bool:
        """Durably give a file a second, new name. False if the storage has no such thing."""
        return False

    def abort_writes(self, name: str) -> None:  # noqa: B027
        """Drop the unfinished writes of a file, where no listing shows them."""

    def head(self, name: str, length: int) -> Head | None:
        """Up to `length` bytes of a file, or None if there is no such file."""
        size = self.size(name)
        if size is None:
            return None
        data = bytearray(min(size, length))
        self.read_into(name, 0, [memoryview(data)])
        return Head(size, bytes(data), None)

    def take_tuning(self, store: Store) -> None:
        """For a view of another store."""
        self.request_bytes, self.gap_bytes = store.request_bytes, store.gap_bytes
        self.concurrency, self.file_streams = store.concurrency, store.file_streams
        self.is_remote, self.has_atomic_put = store.is_remote, store.has_atomic_put

    def address(self) -> str:
        """What opens this store in another process. It may hold credentials: never show it."""
        return self.path()

    def parent(self) -> Store | None:
        """The store of the folder that holds this location, if there is one."""
        return None

    def child(self, folder: str) -> Store:
        """The store of a folder below this location, which need not exist yet."""
        return ChildStore(self, folder)

    def supervised_by(self, supervisor: Supervisor) -> Store:
        """The same store, retrying only while `supervisor` waits."""
        return self

    def existing_size(self, name: str) -> int:
        """The length of a file that must exist."""
        size = self.size(name)
        if size is None:
            raise MissingFileError(f"{self.path(name)} is missing")
        return size

    def write_bytes(self, name: str, data: Bytes) -> None:
        with self.create(name, len(data)) as file:
            file.write([data], stable=True)

    def read_bytes(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        """A range of a file, by default all of it."""
        size = self.existing_size(name)
        length = size - offset if length is None else length
        if not 0 <= offset <= offset + length <= size:
            raise CheckpointCorruptError(
                f"{self.path(name)} has {size} bytes, too few for {length} at offset {offset}"
            )
        data = bytearray(length)
        self.read_into(name, offset, [memoryview(data)])
        return bytes(data)

    def _on_disk(self, look: Callable[[Path], Result], name: str = "") -> Result | None:
        """For what only a disk has, such as links and empty folders. None in any other store."""
        return None


class ChildStore(Store):
    """A folder of another store."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self.take_tuning(store)

    def path(self, name: str = "") -> str:
        return self._store.path(self._name(name))

    def address(self) -> str:
        return url_below(self._store.address(), self._folder)

    def create(self, name: str, size_hint: int = 0) -> AbstractContextManager[FileWriter]:
        return self._call(lambda store: store.create(self._name(name), size_hint))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._call(lambda store: store.read_into(self._name(name), offset, buffers))

    def size(self, name: str) -> int | None:
        return self._call(lambda store: store.size(self._name(name)))

    def list(self, folder: str = "") -> list[str]:
        return self._call(lambda store: store.list(self._name(folder)))

    def delete(self, name: str) -> None:
        self._call(lambda store: store.delete(self._name(name)))

    def delete_file(self, name: str) -> None:
        self._call(lambda store: store.delete_file(self._name(name)))

    def put(self, name: str, data: Bytes, if_version: str | None = None) -> bool:
        return self._call(lambda store: store.put(self._name(name), data, if_version))

    def copy(self, source: str, name: str, if_version: str | None = None) -> bool:
        return self._call(
            lambda store: store.copy(self._name(source), self._name(name), if_version)
        )

    def link(self, source: str, name: str) -> bool:
        return self._call(lambda store: store.link(self._name(source), self._name(name)))

    def abort_writes(self, name: str) -> None:
        self._call(lambda store: store.abort_writes(self._name(name)))

    def head(self, name: str, length: int) -> Head | None:
        return self._call(lambda store: store.head(self._name(name), length))

    def promote(self, draft: str, name: str) -> None:
        self._call(lambda store: store.promote(self._name(draft), self._name(name)))

    def rename(self, source: str, name: str) -> bool:
        return self._call(lambda store: store.rename(self._name(source), self._name(name)))

    def _on_disk(self, look: Callable[[Path], Result], name: str = "") -> Result | None:
        return self._call(lambda store: store._on_disk(look, self._name(name)))

    def _call(self, call: Callable[[Store], Result]) -> Result:
        return call(self._store)

    def _name(self, name: str) -> str:
        return f"{self._folder}/{name}" if self._folder and name else self._folder or name


class Checksum(NamedTuple):
    size: int
    crc: int

    @classmethod
    def of(cls, pieces: Iterable[Bytes]) -> Checksum:
        size = crc = 0
        for piece in pieces:
            size, crc = size + len(piece), crc32(piece, crc)
        return cls(size, crc)


def read_pieces(store: Store, name: str, length: int | None = None) -> Iterator[bytes]:
    """The first `length` bytes of a file, or all of it, in bounded memory."""
    end = store.existing_size(name) if length is None else length
    for offset in range(0, end, _PIECE_BYTES):
        yield store.read_bytes(name, offset, min(_PIECE_BYTES, end - offset))


def walk(store: Store, folder: str) -> Iterator[str]:
    """The files at any depth below a folder."""
    for name in store.list(folder):
        path = f"{folder}/{name}" if folder else name
        yield from walk(store, path) if store.size(path) is None else [path]


def copy_file(store: Store, source: str, name: str) -> None:
    if store.has_atomic_put:
        store.copy(source, name)
    else:
        _stream(store, source, name)


def _stream(store: Store, source: str, name: str) -> None:
    with store.create(name, store.existing_size(source)) as file:
        copy_into(store, source, file)


def copy_into(store: Store, name: str, file: FileWriter) -> None:
    for piece in read_pieces(store, name):
        file.write([piece])


def scatter(pieces: Iterable[Bytes], buffers: Sequence[memoryview]) -> None:
    """Copy consecutive pieces into consecutive buffers, which have room for them."""
    remaining, room = iter(buffers), memoryview(bytearray())
    for piece in pieces:
        data = memoryview(piece)
        while data:
            while not room:
                room = next(remaining)
            count = min(len(data), len(room))
            room[:count] = data[:count]
            room, data = room[count:], data[count:]


def checked_name(name: object) -> str:
    """A file name from a checkpoint, refused if it could lead out of the checkpoint."""
    if not isinstance(name, str) or "\0" in name or {"", ".."} & set(name.split("/")):
        raise CheckpointCorruptError(f"The file name {name!r} does not lie inside the checkpoint")
    return name


class FileRange(io.RawIOBase):
    """A range of a stored file, as a file of its own."""

    def __init__(self, store: Store, name: str, start: int, length: int) -> None:
        self._store, self._name, self._start, self._length = store, name, start, length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._length - self._position)]
        self._store.read_into(self._name, self._start + self._position, [view])
        self._position += len(view)
        return len(view)


def open_range(
    store: Store, name: str, start: int = 0, length: int | None = None
) -> io.BufferedReader:
    length = store.existing_size(name) - start if length is None else length
    return io.BufferedReader(FileRange(store, name, start, length), buffer_size=2048)
