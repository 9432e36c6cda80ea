"""Deadlines for storage that stalls, and patience with storage that lags."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

from .. import clock
from ..concurrency import Task
from ..errors import CheckpointCorruptError, CheckpointStorageError, CheckpointTimeoutError
from .local import LocalStore
from .location import Location, StorageOptions, open_store
from .store import Bytes, ChildStore, FileWriter, MissingFileError, Store
from .urls import url_above

Result = TypeVar("Result")

_LONGEST_PATIENCE = 10.0
_MOST_THREADS = 16


class StallGuard:
    """Runs storage work so that its caller can give up on it.

    A blocked system call cannot be interrupted, so the work gets a thread of its own. Once the
    caller has given up, that thread's next use of a store raises: it cannot commit late.
    """

    def __init__(
        self,
        store: Store,
        timeout: float,
        *,
        retry_missing_files: bool = False,
    ) -> None:
        self._store = store
        self.timeout = timeout
        self._patience = min(_LONGEST_PATIENCE, timeout / 2) if retry_missing_files else 0.0
        self._patient_until: float | None = None
        self._last_sign_of_life = clock.now()
        self.abandoned = False
        self.cores = 0
        # Called with what looks like damage, and raises if there is a better explanation.
        self.explain_damage: Callable[[CheckpointCorruptError], object] | None = None

    @property
    def store(self) -> GuardedStore:
        return GuardedStore(self._store.supervised_by(self), self, "")

    def use_cores(self, cores: int) -> None:
        """A disk's bytes are copied and checksummed by as many threads. A network needs others."""
        self.cores = cores
        if isinstance(self._store, LocalStore):
            threads = min(max(cores, Store.concurrency), _MOST_THREADS)
            self._store.concurrency = self._store.file_streams = threads

    def run(self, work: Callable[[], Result], cancelled: Callable[[], bool] = bool) -> Result:
        """Raises once `work` has not used the store for a whole timeout."""
        task = Task(partial(self._explaining, work))
        self.note_progress()
        try:
            if not task.see_through(cancelled, lambda: self._last_sign_of_life + self.timeout):
                raise CheckpointTimeoutError(
                    f"The storage at {self._store.path()} did not answer for "
                    f"{self.timeout:g} s; if it is only slow, pass a longer timeout"
                )
        except BaseException:
            self.abandoned = True
            raise
        return task.result()

    def _explaining(self, work: Callable[[], Result]) -> Result:
        try:
            return work()
        except CheckpointCorruptError as error:
            if self.explain_damage:
                self.explain_damage(error)
            raise

    def another(self) -> StallGuard:
        return StallGuard(self._store, self.timeout, retry_missing_files=self._patience > 0)

    def note_progress(self) -> None:
        if self.abandoned:
            raise CheckpointTimeoutError(f"The work on {self.store.path()} was abandoned")
        self._last_sign_of_life = clock.now()

    def retry_missing(self, attempt: Callable[[], Result], name: str = "") -> Result:
        """Retry for a while: NFS can show another host's new file, `name`, late."""
        pause = 0.05
        while True:
            self.note_progress()
            try:
                return attempt()
            except MissingFileError:
                self._patient_until = self._patient_until or clock.now() + self._patience
                if clock.now() >= self._patient_until:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
            _list_folders_above(self._store.supervised_by(self), name)


def _list_folders_above(store: Store, name: str = "") -> None:
    """NFS trusts what it saw of each name in a path, until it lists that name's folder."""
    if not store.is_remote and (parent := store.parent()):
        _list_folders_above(parent)
    steps = name.split("/")
    for depth in range(len(steps)):
        with suppress(CheckpointStorageError):  # We may pass through a folder that we cannot list.
            store.list("/".join(steps[:depth]))


def guard_location(
    location: Location, options: StorageOptions, timeout: float | timedelta | None = None
) -> StallGuard:
    return StallGuard(open_store(location, options), clock.parse_timeout(timeout))


class GuardedStore(ChildStore):
    """A folder of a store, whose every use is a sign of life to a guard."""

    def __init__(self, store: Store, guard: StallGuard, folder: str) -> None:
        super().__init__(store, folder)
        self._guard = guard

    def child(self, folder: str) -> GuardedStore:
        return GuardedStore(self._store, self._guard, self._name(folder))

    def above(self) -> tuple[GuardedStore, str] | None:
        """The folder that holds the location, and the location's name there."""
        if self._folder or (parent := self._store.parent()) is None:
            return None
        name = url_above(self.path())[1]
        parent.take_tuning(self._store)
        folder = GuardedStore(parent.supervised_by(self._guard), self._guard, "")
        return None if name in ("", "..") else (folder, name)

    def as_file(self) -> tuple[GuardedStore, str] | None:
        """`above`, if the location is a file."""
        above = self.above()
        return above if above and above[0].size(above[1]) is not None else None

    def address(self) -> str:
        return self._store.address()

    @contextmanager
    def create(self, name: str, size_hint: int = 0) -> Iterator[FileWriter]:
        with self._use().create(self._name(name), size_hint) as file:
            yield _GuardedWriter(file, self._guard)

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        read = partial(self._store.read_into, self._name(name), offset, buffers)
        self._guard.retry_missing(read, self._name(name))

    def existing_size(self, name: str) -> int:
        size = partial(self._store.existing_size, self._name(name))
        return self._guard.retry_missing(size, self._name(name))

    def _use(self) -> Store:
        self._guard.note_progress()
        return self._store


class _GuardedWriter:
    def __init__(self, file: FileWriter, guard: StallGuard) -> None:
        self._file, self._guard = file, guard

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        self._file.write(buffers, stable=stable)
        self._guard.note_progress()
