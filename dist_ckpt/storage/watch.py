"""Deadlines for storage that stalls, and patience with storage that lags."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from ..errors import CheckpointingException, CheckpointTimeoutError
from .store import Bytes, FileWriter, Head, MissingFileError, Store

Item = TypeVar("Item")
Result = TypeVar("Result")

_LONGEST_PATIENCE = 10.0


class Cancelled(CheckpointingException):
    """Work was stopped for a cause that is reported elsewhere."""


class Watch:
    """Runs storage work so that its caller can give up on it.

    A blocked system call cannot be interrupted, so the work gets a thread of its own. Once the
    caller has given up, that thread's next use of a store raises: it cannot commit late.
    """

    def __init__(
        self,
        store: Store,
        timeout: float,
        *,
        patient: bool = False,
    ) -> None:
        self._store = store
        self.timeout = timeout
        self._patience = min(_LONGEST_PATIENCE, timeout / 2) if patient else 0.0
        self._patient_until: float | None = None
        self._last_sign_of_life = time.monotonic()
        self.abandoned = False

    @property
    def store(self) -> WatchedStore:
        return WatchedStore(self._store.supervised_by(self), self, "")

    def run(self, work: Callable[[], Result], cancelled: Callable[[], bool] = bool) -> Result:
        """Raises once `work` has not used the store for a whole timeout."""
        task = _Task(work)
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

    def another(self) -> Watch:
        return Watch(self._store, self.timeout, patient=self._patience > 0)

    def note_progress(self) -> None:
        if self.abandoned:
            raise CheckpointTimeoutError(f"The work on {self.store.path()} was abandoned")
        self._last_sign_of_life = time.monotonic()

    def retry_missing(self, attempt: Callable[[], Result], folder: str = "") -> Result:
        """Retry for a while: NFS can show another host's new file late."""
        while True:
            self.note_progress()
            try:
                return attempt()
            except MissingFileError:
                self._patient_until = self._patient_until or time.monotonic() + self._patience
                if time.monotonic() >= self._patient_until:
                    raise
            time.sleep(0.05)
            # Listing a folder makes an NFS client drop what it has cached about it.
            for name in {"", folder}:
                self.store.list(name)


class WatchedStore(Store):
    """A folder of a store, whose every use is a sign of life to a watch."""

    def __init__(self, store: Store, watch: Watch, folder: str) -> None:
        self._store, self._watch, self._folder = store, watch, folder
        self.take_tuning(store)

    def within(self, folder: str) -> WatchedStore:
        return WatchedStore(self._store, self._watch, self._name(folder))

    def as_file(self) -> tuple[WatchedStore, str] | None:
        """If the location is a file: the folder that holds it, and its name there."""
        if self._folder or (parent := self._store.parent()) is None:
            return None
        folder = WatchedStore(parent.supervised_by(self._watch), self._watch, "")
        name = self.path().rpartition("/")[2]
        return (folder, name) if name not in ("", "..") and folder.size(name) is not None else None

    def path(self, name: str = "") -> str:
        return self._store.path(self._name(name))

    def address(self) -> str:
        return self._store.address()

    @contextmanager
    def create(self, name: str, size_hint: int = 0) -> Iterator[FileWriter]:
        with self._use().create(self._name(name), size_hint) as file:
            yield _WatchedWriter(file, self._watch)

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        read = partial(self._store.read_into, self._name(name), offset, buffers)
        self._watch.retry_missing(read, self._folder)

    def existing_size(self, name: str) -> int:
        size = partial(self._store.existing_size, self._name(name))
        return self._watch.retry_missing(size, self._folder)

    def size(self, name: str) -> int | None:
        return self._use().size(self._name(name))

    def list(self, folder: str = "") -> list[str]:
        return self._use().list(self._name(folder))

    def delete(self, name: str) -> None:
        self._use().delete(self._name(name))

    def delete_file(self, name: str) -> None:
        self._use().delete_file(self._name(name))

    def put(self, name: str, data: Bytes, if_version: str | None = None) -> bool:
        return self._use().put(self._name(name), data, if_version)

    def copy(self, source: str, name: str, if_version: str | None = None) -> bool:
        return self._use().copy(self._name(source), self._name(name), if_version)

    def link(self, source: str, name: str) -> bool:
        return self._use().link(self._name(source), self._name(name))

    def abort_writes(self, name: str) -> None:
        self._use().abort_writes(self._name(name))

    def head(self, name: str, length: int) -> Head | None:
        return self._use().head(self._name(name), length)

    def promote(self, draft: str, name: str) -> None:
        self._use().promote(self._name(draft), self._name(name))

    def _use(self) -> Store:
        self._watch.note_progress()
        return self._store

    def _name(self, name: str) -> str:
        return f"{self._folder}/{name}" if self._folder and name else self._folder or name


class _WatchedWriter:
    def __init__(self, file: FileWriter, watch: Watch) -> None:
        self._file, self._watch = file, watch

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        self._file.write(buffers, stable=stable)
        self._watch.note_progress()


class _Task(threading.Thread, Generic[Result]):
    """A daemon thread, unlike an executor's: one that is stuck must not keep the process alive."""

    def __init__(self, work: Callable[[], Result]) -> None:
        super().__init__(name="dist_ckpt", daemon=True)
        self.finished = threading.Event()
        self._work = work
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error
        self.finished.set()

    def see_through(self, cancelled: Callable[[], bool], deadline: Callable[[], float]) -> bool:
        """Start, and wait for the end. False if the deadline comes first."""
        self.start()
        while not self.finished.wait(0.05):
            if cancelled():
                raise Cancelled("The work was cancelled")
            if time.monotonic() > deadline():
                return False
        return True

    def result(self) -> Result:
        self.join()
        if self._error is not None:
            raise self._error
        return self._value


@contextmanager
def alongside(work: Callable[[], object]) -> Iterator[None]:
    """Do `work`, which must have a deadline of its own, while the block runs."""
    task = _Task(work)
    task.start()
    try:
        yield
    finally:
        task.join()
    task.result()


def run_interruptibly(
    work: Callable[[], Result], cancelled: Callable[[], bool], timeout: float
) -> Result:
    """Stop waiting for `work` when it is cancelled or overdue. It cannot itself be stopped."""
    task, deadline = _Task(work), time.monotonic() + timeout
    if not task.see_through(cancelled, lambda: deadline):
        raise CheckpointTimeoutError(f"The function gave no result for {timeout:g} s")
    return task.result()


def run_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """`map` on several threads. After a failure no further item starts, and it is raised."""
    results: dict[int, Result] = {}
    pending = iter(range(len(items)))
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while not errors and (position := next(pending, None)) is not None:
                results[position] = work(items[position])
        except BaseException as error:
            errors.append(error)

    helpers = [_Task(drain) for _ in range(min(thread_count, len(items)) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]


def run_together(*steps: Callable[[], Any]) -> list[Any]:
    """The results of steps that do not depend on each other, in the time of the slowest."""
    return run_parallel(lambda step: step(), steps, len(steps))
