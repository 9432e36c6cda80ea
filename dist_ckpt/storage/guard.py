"""Deadlines for storage that stalls, and patience with storage that lags."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from .. import clock
from ..concurrency import Task, wait_until
from ..errors import CheckpointCorruptError, CheckpointTimeoutError
from .store import MissingFileError, Result

_LONGEST_PATIENCE = 10.0


class StallGuard:
    """Runs storage work so that its caller can give up on it.

    A blocked system call cannot be interrupted, so the work gets a thread of its own. Once the
    caller has given up, that thread's next use of a store raises: it cannot commit late. No new
    work starts until that thread has ended.
    """

    def __init__(self, path: str, timeout: float, retry_missing_files: bool = False) -> None:
        self.path, self.timeout, self.retry_missing_files = path, timeout, retry_missing_files
        self.is_abandoned = False
        # Called with what looks like damage, and raises if there is a better explanation.
        self.explain_damage: Callable[[CheckpointCorruptError], object] | None = None
        self._running: set[object] = set()
        self._patient_until: float | None = None
        self._last_sign_of_life = clock.now()

    @property
    def is_in_charge(self) -> bool:
        """Whether calls belong to work that it watches, or has given up on."""
        return bool(self._running) or self.is_abandoned

    def run(self, work: Callable[[], Result], cancelled: Callable[[], bool]) -> Result:
        """Raises once `work` has not used the store for a whole timeout."""
        if not self._running:
            self.is_abandoned = False
        task = Task(partial(self._watch, work, token := object()))
        with self.waiting():
            self._running.add(token)
            task.start()
            self.wait(task.finished.wait, cancelled)
        return task.result()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The caller gives up on the work by leaving this block with any exception."""
        self.note_progress()
        try:
            yield
        except BaseException:
            self.is_abandoned = True
            raise

    def wait(self, wait: Callable[[float], object], cancelled: Callable[[], bool] = bool) -> None:
        if not wait_until(wait, cancelled, lambda: self._last_sign_of_life + self.timeout):
            raise CheckpointTimeoutError(
                f"The storage at {self.path} did not answer for {self.timeout:g} s; if it is only "
                "slow, pass a longer timeout"
            )

    def note_progress(self) -> None:
        if self.is_abandoned:
            raise CheckpointTimeoutError(
                f"The work on {self.path} was abandoned after a timeout or an interrupt; try again "
                "once the storage has answered"
            )
        self._last_sign_of_life = clock.now()

    def retry_missing(self, attempt: Callable[[], Result], refresh: Callable[[], None]) -> Result:
        """Retry for a while, each time after a `refresh`: NFS can show a new file late."""
        pause = 0.05
        while True:
            self.note_progress()
            try:
                return attempt()
            except MissingFileError:
                patience = min(_LONGEST_PATIENCE, self.timeout / 2)
                self._patient_until = self._patient_until or clock.now() + patience
                if not self.retry_missing_files or clock.now() >= self._patient_until:
                    raise
            clock.sleep(pause)
            pause = min(2 * pause, 1.0)
            refresh()

    def _watch(self, work: Callable[[], Result], token: object) -> Result:
        try:
            return work()
        except CheckpointCorruptError as error:
            if self.explain_damage:
                self.explain_damage(error)
            raise
        finally:
            self._running.discard(token)
