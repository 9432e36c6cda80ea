"""The store that every location is opened as: none of its calls waits longer than the timeout."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from operator import methodcaller
from queue import SimpleQueue
from typing import cast

from ..concurrency import Cancelled, Task
from ..errors import CheckpointStorageError
from .guard import StallGuard
from .local import LocalStore
from .store import Bytes, ChildStore, FileWriter, Result, Store, scatter
from .urls import url_above

_MOST_THREADS = 16
_REQUESTS_IN_PIECE = 4
# Time to abort an upload. An interrupt must not wait longer for a write that is stuck.
_DISCARD_SECONDS = 5.0


class GuardedStore(ChildStore):
    """A call by itself gets a thread and a deadline of its own.

    While `run` is under way, calls from all threads are part of that work. They are made directly,
    and are its signs of life. A store shares this with its children, but not with `another`.
    """

    def __init__(self, store: Store, guard: StallGuard, folder: str = "") -> None:
        super().__init__(store.supervised_by(guard), folder)
        self.guard = guard

    def run(self, work: Callable[[], Result], cancelled: Callable[[], bool] = bool) -> Result:
        """For many calls, for reads straight into tensors, and for I/O that bypasses the store."""
        return self.guard.run(work, cancelled)

    def another(self) -> GuardedStore:
        """The same folder, for work that is watched and given up on by itself."""
        guard = StallGuard(self.guard.path, self.guard.timeout, self.guard.retry_missing_files)
        return GuardedStore(self._store, guard, self._folder)

    def use_cores(self, cores: int) -> None:
        """A disk's bytes are copied and checksummed by as many threads. A network needs others."""
        if isinstance(self._store, LocalStore):
            threads = min(max(cores, Store.concurrency), _MOST_THREADS)
            self._store.concurrency = self._store.file_streams = threads
            self.take_tuning(self._store)

    def child(self, folder: str) -> GuardedStore:
        return GuardedStore(self._store, self.guard, self._name(folder))

    def parent(self) -> GuardedStore | None:
        if self._folder:
            return GuardedStore(self._store, self.guard, self._folder.rpartition("/")[0])
        return above[0] if (above := self.above()) else None

    def above(self) -> tuple[GuardedStore, str] | None:
        """The folder that holds the location, and the location's name there."""
        if self._folder or (parent := self._store.parent()) is None:
            return None
        name = url_above(self.path())[1]
        parent.take_tuning(self._store)
        return None if name in ("", "..") else (GuardedStore(parent, self.guard), name)

    def as_file(self) -> tuple[GuardedStore, str] | None:
        """`above`, if the location is a file."""
        above = self.above()
        return above if above and above[0].size(above[1]) is not None else None

    def retry_missing(self, attempt: Callable[[], Result], name: str = "") -> Result:
        return self.guard.retry_missing(attempt, partial(_list_folders_above, self._store, name))

    def create(self, name: str, size_hint: int = 0) -> AbstractContextManager[FileWriter]:
        if self._is_direct():
            return self._create(name, size_hint)
        return _FileThread(self.another(), name, size_hint).opened()

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._is_direct():
            name = self._name(name)
            self.retry_missing(partial(self._store.read_into, name, offset, buffers), name)
            return
        scatter(self._read_apart(name, offset, sum(map(len, buffers))), buffers)

    def existing_size(self, name: str) -> int:
        size = partial(Store.existing_size, name=name)
        return self._watched(lambda own: own.retry_missing(partial(size, own), self._name(name)))

    def read_bytes(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        return self._watched(lambda own: Store.read_bytes(own, name, offset, length))

    def _read_apart(self, name: str, offset: int, length: int) -> Iterator[memoryview]:
        """Into a buffer of its own: a read that is given up on may still land, later."""
        step = _REQUESTS_IN_PIECE * self.request_bytes
        buffer = memoryview(bytearray(min(length, step)))
        for start in range(0, max(length, 1), step):
            piece = buffer[: length - start]
            self._watched(methodcaller("read_into", name, offset + start, [piece]))
            yield piece

    def _call(self, call: Callable[[Store], Result]) -> Result:
        return self._watched(lambda own: call(own._store))

    def _is_direct(self) -> bool:
        """In a program's exit handlers and destructors, Python may start no thread."""
        if self.guard.is_in_charge or sys.is_finalizing():
            return True
        main = threading.main_thread()
        return threading.current_thread() is main and not main.is_alive()

    def _watched(self, call: Callable[[GuardedStore], Result]) -> Result:
        if self._is_direct():
            self.guard.note_progress()
            return call(self)
        own = self.another()
        return own.run(partial(call, own))

    @contextmanager
    def _create(self, name: str, size_hint: int) -> Iterator[FileWriter]:
        self.guard.note_progress()
        with self._store.create(self._name(name), size_hint) as file:
            yield _GuardedWriter(file, self.guard)


def _list_folders_above(store: Store, name: str = "") -> None:
    """NFS trusts what it saw of each name in a path, until it lists that name's folder."""
    if isinstance(store, LocalStore) and (parent := store.parent()):
        _list_folders_above(parent)
    steps = name.split("/")
    for depth in range(len(steps)):
        with suppress(CheckpointStorageError):  # We may pass through a folder that we cannot list.
            store.list("/".join(steps[:depth]))


class _GuardedWriter:
    def __init__(self, file: FileWriter, guard: StallGuard) -> None:
        self._file, self._guard = file, guard

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        is_one = isinstance(buffers, bytes | bytearray | memoryview)  # A sequence too, of numbers.
        self._file.write([cast(Bytes, buffers)] if is_one else buffers, stable=stable)
        self._guard.note_progress()


class _FileThread:
    """One thread makes, writes and closes the file, since a store may hold a lock meanwhile."""

    def __init__(self, store: GuardedStore, name: str, size_hint: int) -> None:
        self._store, self._name = store, name
        self._requests: SimpleQueue[Callable[[FileWriter], object] | None] = SimpleQueue()
        self._answers = threading.Semaphore(0)  # One for opening, and one for each request.
        self._is_open, self._is_discarded = True, False
        self._task = Task(partial(self._serve, size_hint))

    @contextmanager
    def opened(self) -> Iterator[FileWriter]:
        self._task.start()
        try:
            self._await_answer()
            yield self
        except BaseException:
            self._is_discarded = True
            self._requests.put(None)
            self._task.join(min(self._store.guard.timeout, _DISCARD_SECONDS))
            raise
        self._ask(None)

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        self._ask(lambda file: file.write(buffers, stable=stable))

    def _ask(self, request: Callable[[FileWriter], object] | None) -> None:
        if not self._is_open:
            raise CheckpointStorageError(
                f"Cannot write {self._store.path(self._name)}: it is closed"
            )
        self._requests.put(request)
        self._await_answer()

    def _await_answer(self) -> None:
        with (guard := self._store.guard).waiting():
            guard.wait(partial(self._answers.acquire, True))
        if not self._is_open:
            self._task.result()

    def _serve(self, size_hint: int) -> None:
        try:
            with self._store._create(self._name, size_hint) as file:
                self._answers.release()
                while request := self._requests.get():
                    request(file)
                    self._answers.release()
                if self._is_discarded:
                    raise Cancelled(f"{self._name} is not to be finished")
        finally:
            self._is_open = False
            self._answers.release()
