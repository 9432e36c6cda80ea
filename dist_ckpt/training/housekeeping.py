"""What follows a run's commit, on a thread of the first rank: `on_commit`, then retention."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..errors import CheckpointingException, describe
from ..reporting import log
from .run_folder import Retention, RunFolder


class Housekeeping:
    """Commits are dealt with in order, and each prunes only steps up to its own.

    So no step is deleted before its `on_commit` has returned.
    """

    def __init__(
        self,
        folder: RunFolder,
        retention: Retention,
        on_commit: Callable[[int, str], object] | None,
    ) -> None:
        self._folder, self._retention, self._on_commit = folder, retention, on_commit
        self.has_callback = on_commit is not None
        self.failures: list[str] = []  # Of `on_commit`, until all ranks have heard of them.
        # These neither count nor are deleted.
        self.unusable: set[int] = set()
        self.abandoned: set[int] = set()  # Those after the step that was restored.
        self._in_flight: list[int] = []
        self._thread: threading.Thread | None = None
        self._up_to = -1
        self._lock = threading.Lock()  # A save may commit while the trainer begins the next.

    def begin(self, step: int) -> None:
        """Before a save, whose step must not be in use or about to be deleted."""
        with self._lock:
            self._in_flight.append(step)
            thread = self._thread if step <= self._up_to else None
        if thread:
            thread.join()

    def committed(self, step: int) -> None:
        with self._lock:
            del self._in_flight[: self._in_flight.index(step) + 1]
            self.unusable.discard(step)
            self.abandoned.discard(step)
            self._up_to = max(self._up_to, step)
            arguments = (self._thread, step, {*self._in_flight, *self.unusable, *self.abandoned})
            self._thread = threading.Thread(
                target=self._follow_up, args=arguments, name="dist_ckpt", daemon=True
            )
            self._thread.start()

    def wait(self) -> None:
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()

    def _follow_up(self, previous: threading.Thread | None, step: int, spare: set[int]) -> None:
        if previous:
            previous.join()
        try:
            if self._on_commit:
                self._on_commit(step, self._folder.location(step))
        except (Exception, SystemExit) as error:
            log.exception("on_commit failed for step %d", step)
            self.failures.append(
                f"Step {step} is committed, but on_commit raised {describe(error)}"
            )
        try:
            # Later steps are from a run that was abandoned, and must not displace this one.
            self._folder.prune(self._retention, up_to=step, spare=spare)
        except CheckpointingException as error:
            log.warning("Old checkpoints stay until the next save: %s", error)
