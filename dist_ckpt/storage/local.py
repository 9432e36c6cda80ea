"""The store for local disks and mounted file systems."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from ..concurrency import Task
from ..errors import (
    AccessDeniedError,
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointStorageError,
)
from .store import Bytes, FileWriter, MissingFileError, Result, Store, checked_name

_MAX_BUFFERS = 1024  # IOV_MAX
_WRITE_BACK_BYTES = 8 << 20
_WRITE_BYTES = 1 << 20
_RESERVE_BYTES = 64 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
# What bucket mounts answer to a rename.
_NO_RENAME = _UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV}
_NO_LINK = _NO_RENAME | {errno.EMLINK}


class LocalStore(Store):
    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(os.path.expanduser(root))

    def path(self, name: str = "") -> str:
        return os.path.join(self._root, checked_name(name)) if name else self._root

    def parent(self) -> Store | None:
        return None if self._root == "/" else LocalStore(os.path.dirname(self._root))

    @contextmanager
    def create(self, name: str, size_hint: int = 0) -> Iterator[FileWriter]:
        path = self.path(name)
        with _failing_to("write", path):
            _make_folders(os.path.dirname(path))
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                with closing(_LocalWriter(descriptor, size_hint)) as writer:
                    yield writer
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            _sync(os.path.dirname(path))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        path = self.path(name)
        with _failing_to("read", path):
            try:
                descriptor = _looking_afresh(_open_to_read, path)
            except (FileNotFoundError, NotADirectoryError):
                raise MissingFileError(f"{path} is missing") from None
            try:
                if not _transfer(
                    buffers, lambda part, done: os.preadv(descriptor, part, offset + done)
                ):
                    raise CheckpointCorruptError(f"{path} is truncated")
            finally:
                os.close(descriptor)

    def size(self, name: str) -> int | None:
        path = self.path(name)
        with _failing_to("examine", path):
            try:
                status = _looking_afresh(os.stat, path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def list(self, folder: str = "") -> list[str]:
        with _failing_to("list", self.path(folder)):
            try:
                return sorted(_looking_afresh(os.listdir, self.path(folder)))
            except (FileNotFoundError, NotADirectoryError):
                return []

    def delete(self, name: str) -> None:
        path = self.path(checked_name(name))
        with _failing_to("delete", path), suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISDIR(_looking_afresh(os.lstat, path).st_mode):
                shutil.rmtree(path)
            else:
                os.unlink(path)
                _sync(os.path.dirname(path))

    def link(self, source: str, name: str) -> bool:
        path = self.path(name)
        with _failing_to("write", path):
            _make_folders(os.path.dirname(path))
            try:
                os.link(self.path(source), path)
            except OSError as error:
                if error.errno not in _NO_LINK:
                    raise
                return False
            _sync(path)  # Its count of names.
            _sync(os.path.dirname(path))
        return True

    def rename(self, source: str, name: str) -> bool:
        path = self.path(name)
        with _failing_to("replace", path):
            try:
                os.replace(self.path(source), path)
            except OSError as error:
                if error.errno not in _NO_RENAME:
                    raise
                return False
            _sync(os.path.dirname(path))
        return True

    def _on_disk(self, look: Callable[[Path], Result], name: str = "") -> Result | None:
        with _failing_to("examine", self.path(name)):
            return look(Path(self.path(name)))


class _LocalWriter:
    """A file takes one writer at a time, so that one is spared all work but the copying."""

    def __init__(self, descriptor: int, size_hint: int) -> None:
        self._descriptor = descriptor
        self._expected = size_hint if size_hint >= _RESERVE_BYTES else 0
        self._written = self._reserved = self._sent_to_disk = 0
        self._unsent: SimpleQueue[range | None] = SimpleQueue()
        self._write_back = Task(self._send_to_disk)

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        end = self._written + sum(map(len, buffers))
        if self._reserved < min(end, self._expected):
            # Otherwise the file system finds room for each page as it is written.
            span = range(self._reserved, min(end + _RESERVE_BYTES, self._expected))
            if _advise("fallocate", self._descriptor, _KEEP_SIZE, *_start_and_length(span)):
                self._reserved = span.stop
            else:
                self._expected = 0
        if not _transfer(buffers, lambda part, _: os.writev(self._descriptor, _start_of(part))):
            raise OSError(errno.EIO, "the file system accepts no more bytes")
        self._written = end
        if end - self._sent_to_disk >= _WRITE_BACK_BYTES:
            if not self._sent_to_disk:
                self._write_back.start()
            self._unsent.put(range(self._sent_to_disk, end))
            self._sent_to_disk = end

    def close(self) -> None:
        if self._sent_to_disk:
            self._unsent.put(None)
            self._write_back.result()
        if self._reserved > self._written:  # The unused room goes back.
            _advise("ftruncate", self._descriptor, ctypes.c_int64(self._written))

    def _send_to_disk(self) -> None:
        """Lets the disk work while we write."""
        while span := self._unsent.get():
            _advise("sync_file_range", self._descriptor, *_start_and_length(span), _START_WRITING)


def _start_of(buffers: Sequence[Bytes]) -> Sequence[Bytes]:
    """For a larger write Linux finds huge pages, which can take several times as long."""
    if max(map(len, buffers)) <= _WRITE_BYTES:
        return buffers
    first = next(at for at, buffer in enumerate(buffers) if len(buffer) > _WRITE_BYTES)
    return [*buffers[:first], memoryview(buffers[first])[:_WRITE_BYTES]]


def _looking_afresh(call: Callable[[str], Result], path: str) -> Result:
    """NFS goes on denying a name that was missing, until the folder that holds it is opened."""
    try:
        return call(path)
    except FileNotFoundError:
        with suppress(OSError):
            _looking_afresh(os.scandir, os.path.dirname(path)).close()
        return call(path)


def _open_to_read(path: str) -> int:
    try:
        # Without O_NONBLOCK, a named pipe in a file's place would block for ever.
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except BlockingIOError:  # A file under a lease. The kernel limits the wait for its holder.
        return os.open(path, os.O_RDONLY)


def _transfer(buffers: Sequence[Bytes], call: Callable[[Sequence[Bytes], int], int]) -> bool:
    """Repeat a vectored read or write, which may stop short, until all is moved or nothing is."""
    done = 0
    for first in range(0, len(buffers), _MAX_BUFFERS):
        part = buffers[first : first + _MAX_BUFFERS]
        left = sum(map(len, part))
        while left:
            moved = call(part, done)
            if moved == 0:
                return False
            done, left = done + moved, left - moved
            if left:
                whole = 0
                while moved >= len(part[whole]):
                    moved -= len(part[whole])
                    whole += 1
                part = [memoryview(part[whole])[moved:], *part[whole + 1 :]]
    return True


_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def _advise(name: str, *args: object) -> bool:
    """Whether Linux took a hint. A write or the fsync reports any failure that matters."""
    return hasattr(_libc, name) and getattr(_libc, name)(*args) == 0


def _start_and_length(span: range) -> tuple[ctypes.c_int64, ctypes.c_int64]:
    return ctypes.c_int64(span.start), ctypes.c_int64(len(span))


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_folders(parent)
        os.makedirs(path, exist_ok=True)
        _sync(parent)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # Some file systems have no folders to sync.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _failing_to(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except CheckpointingException:
        raise
    except OSError as error:
        is_denied = error.errno in (errno.EACCES, errno.ELOOP)
        kind = AccessDeniedError if is_denied else CheckpointStorageError
        raise kind(f"Cannot {action} {path}: {error}") from error
