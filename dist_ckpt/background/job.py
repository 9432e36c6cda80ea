"""Work that all ranks do in the background, and then finalize together."""

from __future__ import annotations

import os
import pickle
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ..concurrency import run_interruptibly
from ..distributed.completion import CompletionTracker
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, describe, public_type
from ..reporting import log
from ..saving.prepare import WRITING, Save
from ..saving.staged_write import Delivered
from ..saving.staging import Snapshot
from .process import WorkerProcess, pack_job
from .worker import Job

Finalizer = Callable[[], object]

# How long a program that is ending waits for ranks that may be stuck in its own collectives.
EXIT_GRACE_SECONDS = 10.0
_ABORT_GRACE_SECONDS = 2.0


class Call(ABC):
    """`run` does this rank's work, on any thread. All other methods belong to the trainer's."""

    def __init__(self, operation: CollectiveCall, title: str, phase: str) -> None:
        self.operation = operation
        self.title = title
        self.taken = False
        self.finalized = False
        self.error: BaseException | None = None
        self.finished = threading.Event()
        self._phase = phase
        self._owner = os.getpid()
        self._progress = CompletionTracker(operation)
        self._cancelled = threading.Event()
        self._outcome: Any = None
        self._failure: Exception | None = None

    @abstractmethod
    def _work(self, worker: WorkerProcess | None) -> Any: ...

    @abstractmethod
    def _publish(self, outcomes: list[Any]) -> None:
        """On the first rank, once the work has succeeded on all."""

    def _conclude(self) -> None:
        self.operation.gather_and_decide(self._phase, self._report, self._publish)

    def _end(self, error: BaseException | None) -> None:
        self.operation.close(error)

    def take(self) -> None:
        if os.getpid() != self._owner:  # It would talk on its parent's connection to the ranks.
            raise CheckpointingException(
                f"The request for {self.title} cannot run in a forked process; schedule it on "
                "dist_ckpt.AsyncCallsQueue, not on Megatron's"
            )
        if self.taken:
            raise CheckpointingException(f"The request for {self.title} has been used already")
        self.taken = True

    def run(self, worker: WorkerProcess | None = None) -> None:
        """Errors are kept for `finalize`, which raises them on all ranks."""
        try:
            try:
                self._outcome = self._work(worker)
            except Exception as error:
                # The rank whose failure cancelled this work has the cause to tell.
                self._failure = None if self._cancelled.is_set() else error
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
            self.finished.set()

    def is_due(self) -> bool:
        """Whether to finalize now. All ranks get the same answer, and none waits for another."""
        return self._progress.poll(self.finished.is_set())

    def wait(self) -> None:
        """Wait for this rank's work, which is cancelled if it has become useless."""
        while not self.finished.wait(0.05):
            if self._progress.is_lost():
                self.cancel()

    def cancel(self) -> None:
        self._cancelled.set()

    def finalize(self, finalizers: Sequence[Finalizer] = (), *, exiting: bool = False) -> None:
        if self.finalized:
            return
        if not self.taken:
            raise CheckpointingException(
                f"Cannot finalize {self.title} before it has been run; schedule it on "
                "dist_ckpt.AsyncCallsQueue"
            )
        self.wait()
        self.finalized = True
        try:
            self._progress.arrive()
            if exiting:
                self._await_others()
            self._conclude()
            self._run_finalizers(finalizers, exiting)
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):  # Ctrl-C or an exit, which says nothing of it.
                message = f"Interrupted while finalizing {self.title}, which may not count"
                self.error = CheckpointingException(message)
                log.error("%s", message)
            self._end(error)
            raise
        self._end(None)

    def abort(self, reason: str) -> None:
        if self.finalized:
            return
        self.finalized = True
        self.error = CheckpointingException(f"Dropped {self.title}: {reason}")
        log.warning("%s", self.error)
        self.operation.abandon(self.error)
        self.cancel()
        if self.taken:
            self.finished.wait(EXIT_GRACE_SECONDS)
            if self.operation.rank == 0:  # It deletes the files, so nobody should be writing.
                self._progress.await_all(_ABORT_GRACE_SECONDS)
        else:
            self._progress.give_up()
        self._end(self.error)

    def _check_in(self) -> bool:
        """Whether the work is cancelled. Whoever waits for it asks several times a second."""
        self._progress.pulse()
        return self._cancelled.is_set()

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

    def _run_finalizers(self, finalizers: Sequence[Finalizer], exiting: bool) -> None:
        if exiting:
            self.operation.timeout = min(self.operation.timeout, EXIT_GRACE_SECONDS)
        try:
            # Finalizers may hold collectives, so none starts unless all ranks are here.
            self.operation.run_on_all("finalizing", lambda: None)
            self.operation.run_on_all("running finalizers", lambda: [fn() for fn in finalizers])
        except CheckpointingException as error:
            raise public_type(error)(
                f"{error}\nThis came after {self.title} itself had succeeded."
            ) from error.__cause__


class FunctionCall(Call):
    """A user's own request."""

    def __init__(
        self,
        operation: CollectiveCall,
        function: Callable[[], Callable[[], object] | None],
        *,
        pack: bool,
    ) -> None:
        self._function: Callable[[], object] | None = None
        self._job: Job | None = None

        def prepare() -> None:
            self._function = function()
            if pack and self._function is not None:
                self._job = pack_job(self._function)

        try:
            operation.run_on_all("scheduling a request", prepare)
        except BaseException as error:
            operation.close(error)
            raise
        super().__init__(operation, "an asynchronous call", "running an asynchronous call")

    def _work(self, worker: WorkerProcess | None) -> None:
        if self._function is None or self._cancelled.is_set():
            return
        if worker and self._job:
            worker.run(self._job, None, self.operation.timeout, self._check_in)
            return
        try:
            run_interruptibly(self._function, self._check_in, self.operation.timeout)
        except SystemExit as error:
            raise CheckpointingException(describe(error)) from error

    def _publish(self, outcomes: list[Any]) -> None:
        """There is nothing to make visible."""


class SaveCall(Call):
    """A save whose snapshot has been taken."""

    def __init__(self, save: Save, snapshot: Snapshot) -> None:
        location = save.guard.store.path()
        super().__init__(save.operation, f"the save to {location}", WRITING)
        self.save = save
        self.snapshot = snapshot
        save.nbytes = snapshot.nbytes
        self._if_dropped = weakref.finalize(self, _drop, os.getpid(), save, snapshot, self.title)
        self._if_dropped.atexit = False

    def finalize(self, finalizers: Sequence[Finalizer] = (), *, exiting: bool = False) -> None:
        if self.finalized:
            return
        if not exiting:
            self._finalize_earlier_saves()
        super().finalize(finalizers, exiting=exiting)
        self.save.report()

    def note_scheduled(self, finalize: Callable[[], None]) -> None:
        """From now on, others may wait for the save's buffer, and have the save finalized."""
        self.snapshot.buffer.scheduled = True
        if self.save.entry:
            self.save.entry.finalize = finalize

    def _finalize_earlier_saves(self) -> None:
        """Those to the same location that other queues hold."""
        while True:
            try:
                return self.save.finalize_earlier_saves()
            except CheckpointingException as error:
                log.error("An earlier save failed, and %s replaces it: %s", self.title, error)

    def _work(self, worker: WorkerProcess | None) -> bytes | None:
        shipment, buffer = self.snapshot.shipment, self.snapshot.buffer
        delivered: Delivered
        try:
            self.snapshot.wait()
            if self._cancelled.is_set():
                return None
            if worker:
                job = pack_job(shipment.write)
                delivered = worker.run(job, buffer.descriptor, shipment.timeout, self._check_in)
            else:
                delivered = shipment.write(buffer.memory, self._check_in)
        finally:
            self.snapshot.release()
        self.save.stopwatch.seconds["writing"] = delivered.seconds
        return delivered.written

    def _publish(self, outcomes: list[Any]) -> None:
        self.save.publish([written and pickle.loads(written) for written in outcomes])

    def _conclude(self) -> None:
        try:
            with self.save.stopwatch.phase("committing"):
                super()._conclude()
        except CheckpointingException as error:
            # It is raised long after the call, so it must say which save it is about.
            raise public_type(error)(f"In {self.title}: {error}") from error.__cause__
        self.save.leave_line(committed=True)

    def _end(self, error: BaseException | None) -> None:
        self._if_dropped.detach()
        if not self.taken:
            self.snapshot.release()
        self.save.end(error)


def _drop(owner: int, save: Save, snapshot: Snapshot, title: str) -> None:
    if os.getpid() != owner:  # A forked child has let go of its copy.
        return
    error = CheckpointingException(
        f"Dropped {title}: its request was never scheduled and finalized"
    )
    log.error("%s", error)
    snapshot.release()
    CompletionTracker(save.operation).give_up()
    save.end(error)
