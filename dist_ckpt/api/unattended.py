"""Asynchronous saves that end with no further call, for callers that only hold a `Future`.

Each job has one thread, which runs it and then finalizes it. Ranks thus wait only for each other's
background threads, and never for a trainer. A group's jobs are finalized in order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from ..background.buffers import BufferPool
from ..background.pending import pending
from ..background.process import WorkerProcess
from ..errors import describe
from ..reporting import log
from ..runtime import runtime
from ..saving.job import SaveJob
from ..storage.location import Location
from .save import start_save

Result = TypeVar("Result")


class RunningFuture(Future[Result]):
    """It cannot be cancelled, since the other ranks count on this one."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Result:
        try:
            return super().result(timeout)
        finally:
            runtime.review_sigterm()

    def settle(self, work: Callable[[], Result]) -> None:
        try:
            result = work()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)


class UnattendedSaves:
    """A part of the runtime. Its worker and its buffers last until the program ends."""

    def __init__(self) -> None:
        self._buffers, self._worker = BufferPool(), WorkerProcess()
        self._unfinished: dict[SaveJob, Future[Any]] = {}
        self._lock = threading.Lock()

    def save(
        self,
        state: Mapping[Any, Any],
        location: Location,
        options: Mapping[str, Any],
        outcome: Callable[[SaveJob, Callable[[], None]], Result],
        *,
        persistent: bool,
    ) -> tuple[Future[None], Future[Result]]:
        """The ends of staging and of the save. The latter has what `outcome` returns or raises.

        `outcome` gets the job, and a function that returns once it is committed, or raises.
        """
        staged, ended = RunningFuture[None](), RunningFuture[Result]()
        internal = {"auto_commit": True, "buffers": self._buffers}

        def finish(earlier: dict[SaveJob, Future[Any]]) -> None:
            try:
                job.run_after(next(reversed(earlier), None), self._worker if persistent else None)
                while earlier:
                    other, future = earlier.popitem()
                    if other.operation.group is job.operation.group:
                        future.exception()
                job.finalize(None)
            except Exception as error:
                log.error("%s", describe(error))  # Nobody may ever look at the future.
                raise
            job.await_clean_up()

        def run(earlier: dict[SaveJob, Future[Any]]) -> None:
            ended.settle(partial(outcome, job, partial(finish, earlier)))
            del self._unfinished[job]

        with runtime.uninterrupted():
            job = start_save(state, location, internal, async_sharded_save=True, **options)
            with runtime.deferring_termination(), self._lock:
                job.take()
                job.note_scheduled(partial(_wait, ended))
                pending().queues[self] = None
                earlier = self._unfinished.copy()
                self._unfinished[job] = ended
                pending().follow_up(partial(run, earlier))
        if options.get("overlap_staging"):
            pending().follow_up(partial(staged.settle, job.wait_staged))
        else:
            staged.set_result(None)
        return staged, ended

    def wait(self, location: str | None = None) -> None:
        """For any group's saves, to one location or to all. Errors stay in the futures."""
        for job, future in self._unfinished.copy().items():
            if location in (None, job.location):
                _wait(future)

    def wind_down(self) -> None:
        self.wait()
        self._worker.stop()
        self._buffers.free_idle()
        pending().queues.pop(self, None)

    def disown(self) -> None:
        self._unfinished.clear()
        self._worker, self._buffers = WorkerProcess(), BufferPool()


def _wait(future: Future[Any]) -> None:
    future.exception()
