"""Stores for an operation's own thread, which waits for none of them longer than the timeout."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from dist_ckpt import CheckpointingException, open_store
from dist_ckpt.clock import parse_timeout
from dist_ckpt.concurrency import Cancelled, Task
from dist_ckpt.storage.guard import StallGuard
from dist_ckpt.storage.location import Location, StorageOptions
from dist_ckpt.storage.store import Bytes, ChildStore, FileWriter, Store
from dist_ckpt.storage.urls import url_above

Result = TypeVar("Result")

# Time to abort an upload. An interrupt must not wait longer for a write that is stuck.
_DISCARD_SECONDS = 5.0


class Storage:
    """How an operation reaches all its locations."""

    def __init__(self, options: StorageOptions, timeout: float | None) -> None:
        self.options, self.timeout = options, parse_timeout(timeout)

    def open(self, location: Location) -> BoundedStore:
        return BoundedStore(open_store(location, self.options), self.timeout)

    def open_file(self, location: Location) -> tuple[BoundedStore, str]:
        """The folder that holds a file, and the file's name in it."""
        store = open_store(location, self.options)
        folder = store.parent()
        if folder is None:
            raise CheckpointingException(f"{store.path()} is not the name of a file")
        return BoundedStore(folder, self.timeout), url_above(store.path())[1]


class BoundedStore(ChildStore):
    """Each call has a guard of its own, so that drafts can be deleted after one was given up."""

    def __init__(self, store: Store, timeout: float) -> None:
        super().__init__(store, "")
        self._guard = StallGuard(store, timeout)

    def address(self) -> str:
        return self._store.address()

    def canonical(self, *paths: str) -> list[str]:
        """For each path, one spelling for all that lead to the same place."""
        guard = self._guard.another()

        def spell(path: str) -> str:
            guard.note_progress()
            return path.rstrip("/") if is_remote(path) else os.path.realpath(path)

        return guard.run(lambda: list(map(spell, paths)))

    def wait_for(self, work: Callable[[], Result]) -> Result:
        """For work that reaches this storage in another way than through the store."""
        return self._guard.another().run(work)

    @contextmanager
    def create(self, name: str, size_hint: int = 0) -> Iterator[FileWriter]:
        file = _BoundedFile(self._guard.another(), name, size_hint)
        try:
            yield file
        except BaseException:
            file.discard()
            raise
        file.close()

    def _use(self) -> Store:
        return cast(Store, _BoundedCalls(self._guard.another()))


class _BoundedCalls:
    def __init__(self, guard: StallGuard) -> None:
        self._guard = guard

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._guard.store, name)
        return lambda *args: self._guard.run(lambda: method(*args))


class _BoundedFile:
    """One thread makes, writes and closes the file, since a store may hold a lock meanwhile."""

    def __init__(self, guard: StallGuard, name: str, size_hint: int) -> None:
        self._guard = guard
        self._requests: SimpleQueue[tuple[Sequence[Bytes], bool] | None] = SimpleQueue()
        self._is_open: SimpleQueue[bool] = SimpleQueue()  # An answer to each request.
        self._is_discarded = False
        self._task = Task(lambda: self._serve(name, size_hint))
        self._task.start()

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        self._requests.put((buffers, stable))
        if not self._guard.run(self._is_open.get):
            self._task.result()

    def close(self) -> None:
        self._requests.put(None)
        self._guard.run(self._task.result)

    def discard(self) -> None:
        self._is_discarded = True
        self._requests.put(None)
        self._task.join(min(self._guard.timeout, _DISCARD_SECONDS))

    def _serve(self, name: str, size_hint: int) -> None:
        try:
            with self._guard.store.create(name, size_hint) as file:
                while request := self._requests.get():
                    file.write(request[0], stable=request[1])
                    self._is_open.put(True)
                if self._is_discarded:
                    raise Cancelled(f"{name} is not to be finished")
        finally:
            self._is_open.put(False)


def is_remote(path: str) -> bool:
    return "://" in path
