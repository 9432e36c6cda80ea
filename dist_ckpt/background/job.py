"""Work that all ranks do in the background, and then finalize together.

A job is STAGED when it is made. `run` does this rank's work, sends its report ahead and leaves it
WRITTEN; the first rank then gathers the reports and does what needs no trainer. `finalize` plays
the round that makes it COMMITTED or FAILED, alike on all ranks. It is CLEANED once nothing of
it is left to delete. A job never goes back, and only one that is WRITTEN on all ranks is committed.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from ..concurrency import run_interruptibly
from ..distributed.completion import CompletionTracker
from ..distributed.polling import Question
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, describe, public_type
from ..reporting import log
from ..runtime import runtime
from .pending import pending
from .process import WorkerProcess, pack_task
from .worker import WorkerTask

Finalizer = Callable[[], object]

# How long a program that is ending waits for ranks that may be stuck in its own collectives.
EXIT_GRACE_SECONDS = 10.0
_ABORT_GRACE_SECONDS = 2.0


class JobState(IntEnum):
    STAGED = 0
    WRITTEN = 1
    COMMITTED = 2
    FAILED = 3
    CLEANED = 4


class Job(ABC):
    """`run` may be called on any thread. All other methods belong to the trainer's."""

    location: str | None = None  # Where it commits, once all ranks have claimed that.

    def __init__(self, operation: CollectiveCall, title: str, phase: str) -> None:
        self.operation = operation
        self.title = title
        self.state = JobState.STAGED
        self.error: BaseException | None = None
        self.is_in_background = self.is_taken = self.is_finalized = False
        # Finalizes it after those before it in its queue.
        self.finalize_in_turn: Callable[[], None] | None = None
        self.when_over: Callable[[], object] = bool  # Once it is committed or has failed.
        self._phase = phase
        self._owner = os.getpid()
        self._progress = CompletionTracker(operation)
        self._written, self._finished = threading.Event(), threading.Event()
        self._is_cancelled = self._is_awaited = self._may_be_alone = False
        self._rounds_played = 0
        self._outcome: Any = None
        self._failure: Exception | None = None

    @abstractmethod
    def _work(self, worker: WorkerProcess | None) -> Any: ...

    def _go_ahead(self, previous: Job | None) -> None:  # noqa: B027
        """On the first rank, after its own work: do what it can of `_commit` in the background."""

    def _commit(self, outcomes: list[Any]) -> None:  # noqa: B027
        """On the first rank, once the work has succeeded on all."""

    def _conclude(self, exiting: bool) -> None:
        self._progress.arrive()
        if exiting:
            self._await_others()
        self.operation.gather_and_decide(self._phase, self._report, self._commit)

    def _clean_up(self, *, at_once: bool) -> None:
        self.state = JobState.CLEANED
        pending().jobs.pop(self, None)

    def await_clean_up(self) -> None:  # noqa: B027
        """After finalizing: wait until what it has replaced is deleted."""

    def go_to_background(self) -> None:
        """From now on the end of the program waits for it."""
        self.is_in_background = True
        pending().jobs[self] = None
        if not runtime.finish_at_exit(pending()):
            log.warning("The program is ending, so %s counts only if it is waited for", self.title)

    def take(self) -> None:
        if os.getpid() != self._owner:  # It would talk on its parent's connection to the ranks.
            raise CheckpointingException(
                f"The request for {self.title} cannot run in a forked process; schedule it on "
                "dist_ckpt.AsyncCallsQueue, not on Megatron's"
            )
        if self.is_taken:
            raise CheckpointingException(f"The request for {self.title} has been used already")
        self.is_taken = True

    def note_scheduled(self, finalize_in_turn: Callable[[], None]) -> None:
        self.finalize_in_turn = finalize_in_turn

    def run_after(self, previous: Job | None, worker: WorkerProcess | None) -> None:
        """On a thread of its own, once the job before it in its queue has left the worker."""
        if previous:
            previous._written.wait()
        self.run(worker, previous, go_ahead=True)

    def run(
        self,
        worker: WorkerProcess | None = None,
        previous: Job | None = None,
        *,
        go_ahead: bool = False,
    ) -> None:
        """Errors are kept for `finalize`, which raises them on all ranks."""
        try:
            try:
                self._outcome = self._work(worker)
                self.state = max(self.state, JobState.WRITTEN)
                self._written.set()
                self._progress.start_waiting()
                if go_ahead and self.operation.rank == 0:
                    self._go_ahead(previous)
            except Exception as error:
                # The rank whose failure cancelled this work has the cause to tell.
                self._failure = None if self._is_cancelled and self._outcome is None else error
            except BaseException as error:
                self._failure = CheckpointingException(f"Interrupted by {describe(error)}")
                raise
            finally:
                # Reporting now lets the first rank commit even if this one never gets to finalize.
                self.operation.submit(self._phase, self._report)
                self._progress.finish(failed=self._failure is not None)
        except CheckpointingException as error:
            self._failure = self._failure or error
        finally:
            self._written.set()
            self._finished.set()

    def seems_due(self) -> bool:
        """Whether finalizing would be quick, as this rank sees it."""
        try:
            return self._progress.is_over(self._finished.is_set())
        except CheckpointingException:
            return True  # The other ranks are out of reach, which finalizing reports.

    def is_due(self, question: Question | None = None) -> bool:
        """Whether to finalize now. All ranks get the same answer, and none waits for another."""
        # Where questions are named, a rank may skip this one, and be busy with training.
        self._may_be_alone = question is not None
        try:
            is_due = self._progress.poll(self.seems_due(), question)
        except CheckpointingException:
            is_due = True
        self._may_be_alone &= is_due
        return is_due

    def cancel(self) -> None:
        self._is_cancelled = True

    def finalize(
        self, finalizers: Sequence[Finalizer] | None = (), *, exiting: bool = False
    ) -> None:
        """A job that is in a queue survives an interrupt, and can be finalized later.

        `finalizers` is None if no rank can have any, which spares the ranks a meeting.
        """
        if self.is_finalized:
            return
        if not self.is_taken:
            raise CheckpointingException(
                f"Cannot finalize {self.title} before it has been run; schedule it on "
                "dist_ckpt.AsyncCallsQueue"
            )
        can_resume = self.operation.is_interruptible = bool(self.finalize_in_turn) and not exiting
        with runtime.uninterrupted():
            self._await_own_work()
            self.is_finalized = True
            try:
                self._play_rounds(finalizers, exiting)
            except Exception as error:
                self.error = error
                self._end(error)
                raise
            except BaseException as error:
                if can_resume and self.error is None:
                    self.is_finalized = False
                    raise
                self.error = self.error or self._interrupted()
                self._end(error)
                raise
            is_patient = can_resume and finalizers is None and not self._may_be_alone
            self._end(None, at_once=not can_resume, is_patient=is_patient)

    def abort(self, reason: str) -> None:
        if self.is_finalized:
            return
        self.is_finalized = True
        self.error = CheckpointingException(f"Dropped {self.title}: {reason}")
        log.warning("%s", self.error)
        self.operation.abandon(self.error)
        self.cancel()
        if self.is_taken:
            self._finished.wait(EXIT_GRACE_SECONDS)
            if self.operation.rank == 0:  # It deletes the files, so nobody should be writing.
                self._progress.await_all(_ABORT_GRACE_SECONDS)
        else:
            self._progress.give_up()
        self._end(self.error)

    def _end(
        self, error: BaseException | None, *, at_once: bool = True, is_patient: bool = False
    ) -> None:
        self.is_finalized, self.finalize_in_turn = True, None
        if error is not None and self.state < JobState.COMMITTED:
            self.state = JobState.FAILED
        try:
            self.operation.close(error, is_patient=is_patient)
        finally:
            self._clean_up(at_once=at_once)
            self.when_over()

    def _interrupted(self) -> CheckpointingException:
        message = f"Interrupted while finalizing {self.title}; it is unknown whether it counts"
        log.error("%s", message)
        return CheckpointingException(message)

    def _await_own_work(self) -> None:
        """It is cancelled if it has become useless."""
        self._is_awaited = True
        with runtime.interruptible(self.operation.is_interruptible):
            while not self._finished.wait(0.05):
                if self._progress.is_lost():
                    self.cancel()

    def _play_rounds(self, finalizers: Sequence[Finalizer] | None, exiting: bool) -> None:
        """Those that an interrupt has left."""
        if not self._rounds_played:
            self._conclude(exiting)
            self._rounds_played, self.state = 1, max(self.state, JobState.COMMITTED)
        if finalizers is None:
            return
        if exiting:
            self.operation.timeout = min(self.operation.timeout, EXIT_GRACE_SECONDS)
        try:
            if self._rounds_played == 1:
                # Finalizers may hold collectives, so none starts unless all ranks are here.
                self.operation.run_on_all("finalizing", lambda: None)
                self._rounds_played = 2
            self.operation.run_on_all("running finalizers", lambda: [fn() for fn in finalizers])
        except CheckpointingException as error:
            raise public_type(error)(
                f"{error}\nThis came after {self.title} itself had succeeded."
            ) from error.__cause__

    def _check_in(self) -> bool:
        """Whether the work is cancelled. Whoever waits for it asks several times a second."""
        self._progress.pulse()
        return self._is_cancelled

    def _await_others(self) -> None:
        """As this rank ends: it waits for ranks that are slow, but not for those that are stuck."""
        if not self._progress.await_work():
            raise CheckpointingException("Another rank fell silent before it had done its part")
        if not self._progress.await_first_rank(EXIT_GRACE_SECONDS):
            self.operation.skip_round()
            raise CheckpointingException(
                "Rank 0 has not finalized it. This rank's part is done, so it still counts "
                "if rank 0 gets there"
            )

    def _report(self) -> Any:
        if self._failure is not None:
            raise self._failure
        return self._outcome


class FunctionJob(Job):
    """A user's own request."""

    def __init__(
        self,
        operation: CollectiveCall,
        function: Callable[[], Callable[[], object] | None],
        *,
        pack: bool,
    ) -> None:
        self._function: Callable[[], object] | None = None
        self._task: WorkerTask | None = None

        def prepare() -> None:
            self._function = function()
            if pack and self._function is not None:
                self._task = pack_task(self._function)

        with operation.closing_on_error():
            operation.run_on_all("scheduling a request", prepare)
        super().__init__(operation, "an asynchronous call", "running an asynchronous call")
        self.go_to_background()

    def _work(self, worker: WorkerProcess | None) -> None:
        if self._function is None or self._is_cancelled:
            return
        if worker and self._task:
            worker.run(self._task, None, self.operation.timeout, self._check_in)
            return
        try:
            run_interruptibly(self._function, self._check_in, self.operation.timeout)
        except SystemExit as error:
            raise CheckpointingException(describe(error)) from error
