"""This process's jobs and queues that are not over. It orders them, and ends them at exit."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..concurrency import Task
from ..runtime import log, runtime

if TYPE_CHECKING:
    from .job import Job


class Queue(Protocol):
    def wind_down(self) -> None: ...

    def disown(self) -> None: ...


class Pending:
    """Jobs are in the order in which they were made. Any thread may read or change both dicts."""

    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}
        self.queues: dict[Queue, None] = {}  # Held on to, in case their owner lets go of them.
        self._follow_ups: dict[threading.Thread, bool] = {}  # And whether SIGTERM is held for it.
        self._starting = threading.Lock()

    def follow_up(
        self,
        work: Callable[[], object],
        after: threading.Thread | None = None,
        *,
        is_vital: bool = False,
    ) -> threading.Thread:
        """Do what comes after a commit on a thread, for which the end of the program waits."""

        def run() -> None:
            try:
                if after:
                    after.join()
                work()
            except Exception:
                log.exception("Work in the background failed")
            finally:
                del self._follow_ups[thread]

        thread = Task(run)
        with self._starting:
            self._follow_ups[thread] = is_vital
            thread.start()
        return thread

    def at(self, location: str, before: Job | None = None) -> list[Job]:
        """The jobs that are still to commit there."""
        jobs = list(self.jobs)
        jobs = jobs[: jobs.index(before)] if before in jobs else jobs
        return [job for job in jobs if job.location == location and not job.is_finalized]

    def finalize_at(self, location: str, group: object, before: Job | None = None) -> None:
        """Finalize the group's scheduled saves to a location. All of its ranks must call this."""
        for job in self.at(location, before):
            if job.operation.group is group and job.finalize_in_turn and not job.is_finalized:
                job.finalize_in_turn()

    def await_clean_ups(self, location: str | None = None) -> None:
        for job in list(self.jobs):
            if job.is_finalized and location in (None, job.location):
                job.await_clean_up()

    def is_pending(self) -> bool:
        jobs = (job.is_in_background and not job.is_finalized for job in list(self.jobs))
        return any(jobs) or any(self._follow_ups.copy().values())

    def wind_down(self) -> None:
        for job in list(self.jobs):
            if job.is_in_background and not job.is_taken:
                job.abort("the program is ending, and its request was never scheduled")
        for queue in list(self.queues):
            queue.wind_down()
        for job in list(self.jobs):
            if job.is_in_background:
                job.abort("the program is ending, and it was never finalized")
        with self._starting:
            threads = list(self._follow_ups)
        for thread in threads:
            thread.join()

    def disown(self) -> None:
        for queue in self.queues:
            queue.disown()


def pending() -> Pending:
    return runtime.part(Pending)
