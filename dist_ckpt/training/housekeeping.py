"""What follows a run's commit, on a thread of the first rank: `on_commit`, then retention."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from ..background.pending import pending
from ..errors import CheckpointingException, describe
from ..reporting import log
from ..runtime import runtime
from .retention import Pruner, Retention
from .steps import Steps


class Housekeeping:
    """Commits are dealt with in order, and a step is spared until its `on_commit` has returned."""

    def __init__(
        self, steps: Steps, retention: Retention, on_commit: Callable[[int, str], object] | None
    ) -> None:
        self._steps, self._retention, self._on_commit = steps, retention, on_commit
        self.has_callback = on_commit is not None
        self.failures: list[str] = []  # Of `on_commit`, until all ranks have heard of them.
        self._in_flight: list[int] = []
        self._committed: deque[int] = deque()  # Those that the thread has not got to.
        self._thread: threading.Thread | None = None  # Only while there is work.
        self._lock = threading.Lock()  # A save may commit while the trainer begins the next.
        self.start_over()

    def start_over(self) -> None:
        """Forget the run's steps, while nothing is under way."""
        self._pruner, self._up_to = Pruner(self._steps, self._retention), -1
        # These neither count nor are deleted.
        self.unusable: set[int] = set()
        self.abandoned: set[int] = set()  # Those after the step that was restored.

    def begin(self, step: int) -> None:
        """Before a save, whose step must not be in use or about to be deleted."""
        with self._lock:
            self._in_flight.append(step)
            is_at_stake = step <= self._up_to
        if is_at_stake:
            self.wait()

    def committed(self, step: int) -> None:
        with self._lock:
            del self._in_flight[: self._in_flight.index(step) + 1]
            self.unusable.discard(step)
            self.abandoned.discard(step)
            self._up_to = max(self._up_to, step)
            self._committed.append(step)
            self._thread = self._thread or pending().follow_up(
                self._serve, is_vital=self.has_callback
            )

    def wait(self) -> None:
        if thread := self._thread:
            with runtime.interruptible():
                thread.join()
        runtime.review_sigterm()

    def _serve(self) -> None:
        new: list[int] = []
        while True:
            with self._lock:
                if not self._committed:
                    self._thread = None
                    return
                new.append(step := self._committed.popleft())
            self._call_back(step)
            with self._lock:
                # If pruning is slower than saving, one round serves several commits.
                if self._committed and not self.has_callback:
                    continue
                spare = {*self._in_flight, *self._committed, *self.unusable, *self.abandoned}
            try:
                # Later steps are from a run that was abandoned, and must not displace this one.
                self._pruner.prune(new, up_to=step, spare=spare)
                new = []
            except CheckpointingException as error:
                log.warning("Old checkpoints stay until the next save: %s", error)
            except Exception:
                log.exception("Old checkpoints stay until the next save")

    def _call_back(self, step: int) -> None:
        try:
            if self._on_commit:
                self._on_commit(step, self._steps.location(step))
        except BaseException as error:
            log.exception("on_commit failed for step %d", step)
            self.failures.append(
                f"Step {step} is committed, but on_commit raised {describe(error)}"
            )
