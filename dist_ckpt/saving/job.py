"""The one owner of a save, from its claim until nothing of it is left to delete."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median_low
from typing import Any, NamedTuple

from ..background.job import Finalizer, Job, JobState
from ..background.pending import pending
from ..background.process import WorkerProcess, pack_task
from ..commit.record import CLAIM
from ..commit.transaction import in_doubt
from ..concurrency import Cancelled, alongside
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, CheckpointStorageError, public_type
from ..reporting import CheckpointStats, Stopwatch, issue_warnings, log, report_stats
from ..runtime import runtime
from ..storage.store import MissingFileError
from ..storage.urls import redact_url
from .local_state import LocalState
from .prepare import PreparedSave
from .publisher import Publisher
from .rank_write import EarlierWrite, RankWrite, WriteReceipt
from .staged_write import StagedWrite
from .staging import Snapshot

_MAY_COUNT = ". It still counts if it has committed itself already"


class _Written(NamedTuple):
    receipt: WriteReceipt | bytes  # Pickled, if it was written in the background.
    lag: float  # Its time for writing, less that for which it had to wait for other ranks.


class SaveJob(Job):
    """It keeps no reference to the caller's state, so a pending save holds no tensor alive."""

    def __init__(self, operation: CollectiveCall, prepared: PreparedSave) -> None:
        self._where = prepared.store.path()
        super().__init__(operation, f"the save to {self._where}", "writing")
        self.prepared = prepared
        self.snapshot: Snapshot | None = None
        self._options = prepared.options
        self._stopwatch = Stopwatch()
        self._stopwatch.seconds["planning"] = prepared.planning_seconds
        self._nbytes = 0
        self._lags: list[float] = []
        self._publisher = None if operation.rank else Publisher(prepared)
        self._is_indexed = self._is_superseded = False
        self._cleaner: threading.Thread | None = None

    def save_now(self, local: LocalState) -> None:
        """Write straight from the caller's tensors, and commit."""
        with self._ending_on_error():
            self._claim(None)
            with self._stopwatch.phase("committing"), self._noting_doubt():
                self.operation.gather_and_decide(
                    self._phase, partial(self._write, local), self._commit
                )
        self._stopwatch.seconds["committing"] -= self._stopwatch.seconds["writing"]
        self.state = JobState.COMMITTED
        self._end(None)
        self._report_to_caller()

    def stage(self, local: LocalState) -> None:
        """Copy this rank's share, for `run` to write."""
        with self._ending_on_error():
            self._claim(partial(self._take_snapshot, local))

    def wait_staged(self) -> None:
        if self.snapshot:
            self.snapshot.wait_staged()

    def note_scheduled(self, finalize_in_turn: Callable[[], None]) -> None:
        """From now on, others may wait for the save's buffer, and have the save finalized."""
        super().note_scheduled(finalize_in_turn)
        if self.snapshot:
            self.snapshot.buffer.scheduled = True

    def finalize(
        self, finalizers: Sequence[Finalizer] | None = (), *, exiting: bool = False
    ) -> None:
        if self.is_finalized:
            return
        if not exiting:
            self._finalize_earlier_saves()
        super().finalize(finalizers, exiting=exiting)
        self._report_to_caller()

    def abort(self, reason: str) -> None:
        super().abort(reason + (_MAY_COUNT if self._options.auto_commit else ""))

    def await_clean_up(self) -> None:
        if self._cleaner:
            self._cleaner.join()

    def stats(self) -> CheckpointStats:
        seconds = self._stopwatch.seconds
        return CheckpointStats(
            operation="save",
            location=self._where,
            rank=self.operation.rank,
            nbytes=self._nbytes,
            plan_reused=self.prepared.plan_reused,
            planning_seconds=seconds["planning"],
            staging_seconds=seconds["staging"],
            writing_seconds=seconds["writing"],
            committing_seconds=seconds["committing"],
        )

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(error)
            raise

    def _take_snapshot(self, local: LocalState) -> None:
        self.snapshot = Snapshot(self.operation, self.prepared, local)
        self._nbytes = self.snapshot.nbytes
        if self._options.on_staged:
            self._options.on_staged(self.prepared, self.snapshot)

    def _claim(self, meanwhile: Callable[[], object] | None) -> None:
        """Make the save's folder, and see that every rank finds it."""

        def work() -> None:
            # Making the folder is mostly waiting for storage, which a snapshot's copy can hide.
            with alongside(self._publisher.claim if self._publisher else lambda: None):
                if meanwhile:
                    meanwhile()

        # Ctrl-C waits for this, so that no rank has a staged save that another has dropped.
        self.operation.is_interruptible = False
        with self._stopwatch.phase("staging" if meanwhile else "planning"):
            self.operation.run_on_all("starting the save", work)
        with self._stopwatch.phase("planning"):
            self.operation.run_on_all("checking the directory", self._check_shared)
        self.operation.is_interruptible = True
        self.location = self._where
        pending().jobs[self] = None

    def _check_shared(self) -> None:
        if self._publisher:  # It has just written the claim.
            return
        store, folder = self.prepared.store, self.prepared.folder
        try:
            store.existing_size(f"{folder}/{CLAIM}")
        except MissingFileError:
            if (own := redact_url(self._options.location)) != self.prepared.first_location:
                raise CheckpointStorageError(
                    f"The ranks passed different paths: rank 0 saves to "
                    f"{self.prepared.first_location}, and rank {self.operation.rank} to "
                    f"{own}. All ranks must name the same directory"
                ) from None
            raise CheckpointStorageError(
                f"This rank does not see {store.path(folder)}, which rank 0 "
                "created. All ranks must save to one shared directory, not to node-local disks, "
                "and no other job may be saving there. CheckpointManager's local_dir is for those"
            ) from None

    def _write(self, local: LocalState) -> _Written | None:
        """This rank's receipt, or None if another rank failed meanwhile."""
        plan, folder = self.prepared.rank_plan, self.prepared.folder
        try:
            with self._stopwatch.phase("writing"), runtime.interruptible():
                share = RankWrite(
                    self._options.strategy,
                    folder,
                    self.operation.rank,
                    local.tensor_chunks(plan.writes),
                    local.object_chunks(plan.writes),
                    local.streamed_members(folder),
                    plan.note,
                    self.prepared.finite,
                    local.flat_cells,
                    self._earlier(),
                )
                self._nbytes = sum(chunk.nbytes for chunk in (*share.tensors, *share.objects))
                # A guard of its own, so that cancelling the write does not prevent cleaning up.
                receipt = share.write(self.prepared.store.another(), self._progress.is_lost)
        except Cancelled:
            return None
        except BaseException:
            self._progress.give_up()
            raise
        self.state = JobState.WRITTEN
        return self._timed(receipt)

    def _work(self, worker: WorkerProcess | None) -> _Written | None:
        if (snapshot := self.snapshot) is None:
            raise CheckpointingException(f"Nothing is staged for {self.title}")
        try:
            snapshot.wait()
            if self._is_cancelled:
                return None
            receipt, seconds = self._write_staged(snapshot, worker)
        finally:
            snapshot.release()
        self._stopwatch.seconds["writing"] = seconds
        return self._timed(receipt)

    def _write_staged(
        self, snapshot: Snapshot, worker: WorkerProcess | None
    ) -> tuple[bytes, float]:
        prepared, operation, buffer = self.prepared, self.operation, snapshot.buffer
        staged = StagedWrite(
            self._options.strategy,
            prepared.store.address(),
            self._options.storage_options,
            prepared.folder,
            operation.rank,
            prepared.store.guard.timeout,
            operation.communicator.cores(),
            prepared.rank_plan.note,
            snapshot.layout,
            prepared.finite,
            self._earlier(),
        )
        if worker is None:
            return staged.write(buffer.memory, self._check_in)
        task = pack_task(staged.write)
        written: tuple[bytes, float] = worker.run(
            task, buffer.descriptor, staged.timeout, self._check_in
        )
        return written

    def _earlier(self) -> EarlierWrite | None:
        return self._options.reuse.earlier() if self._options.reuse else None

    def _timed(self, receipt: WriteReceipt | bytes) -> _Written:
        if self._options.reuse:
            self._options.reuse.note(self.prepared.folder, receipt)
        return _Written(receipt, self._stopwatch.seconds["writing"] - self.operation.waited_seconds)

    def _go_ahead(self, previous: Job | None) -> None:
        """Build the index, and with `auto_commit` publish it, unless the trainer comes first."""

        def should_stop() -> bool:
            return self._is_awaited or self._check_in() or self._progress.is_lost()

        receipts = self.operation.gather_ahead(self._phase, self._outcome, should_stop)
        if receipts is None or None in receipts:
            return
        self._index(receipts)
        if self._options.auto_commit and self._is_next(previous) and not self._is_cancelled:
            self._commit(receipts)
            self.operation.approve_ahead()

    def _is_next(self, previous: Job | None) -> bool:
        """Whether no earlier save of its queue or to its location may still commit."""
        earlier = [job for job in pending().at(self._where, self) if job.finalize_in_turn]
        if isinstance(previous, SaveJob):
            previous._finished.wait()
            earlier.append(previous)
        return not self.operation.has_verdict() and all(
            job.state >= JobState.COMMITTED or job._failure is not None for job in earlier
        )

    def _index(self, receipts: Sequence[Any]) -> None:
        if None in receipts:
            raise CheckpointingException("A rank stopped writing when it lost contact with another")
        if self._publisher and not self._is_indexed:
            self._lags = [own.lag for own in receipts]
            written = [pickle.loads(own) if isinstance(own, bytes) else own for own, _ in receipts]
            self._publisher.prepare(written)
            self._is_indexed = True

    def _commit(self, outcomes: list[Any]) -> None:
        if self._publisher is None or self.state >= JobState.COMMITTED:
            return
        try:
            self._index(outcomes)
            if self._is_superseded:
                raise CheckpointingException(
                    f"A later save to {self._where} is committed already, so this one is "
                    "dropped; schedule requests in the order in which they were made"
                )
            self._publisher.publish()
        except KeyboardInterrupt:  # A repeated one, since the first waits for this.
            self.error = self._interrupted()
            raise
        self.state = JobState.COMMITTED
        for job in pending().at(self._where, self):
            if isinstance(job, SaveJob):
                job._is_superseded = True
        if self._options.on_commit:
            self._options.on_commit()
        self._publisher.publish_manifest()

    @contextmanager
    def _noting_doubt(self) -> Iterator[None]:
        try:
            yield
        except CheckpointingException as error:
            if not self.operation.is_in_doubt():
                raise
            raise public_type(error)(f"{error}. {in_doubt(self._where)}") from error.__cause__

    def _conclude(self, exiting: bool) -> None:
        try:
            with self._stopwatch.phase("committing"), self._noting_doubt():
                super()._conclude(exiting)
        except CheckpointingException as error:
            # It is raised long after the call, so it must say which save it is about.
            raise public_type(error)(f"In {self.title}: {error}") from error.__cause__

    def _finalize_earlier_saves(self) -> None:
        """Those to the same location that other queues hold."""
        while True:
            try:
                return pending().finalize_at(self._where, self.operation.group, self)
            except CheckpointingException as error:
                log.error("An earlier save failed, and %s replaces it: %s", self.title, error)

    def _clean_up(self, *, at_once: bool) -> None:
        if self.snapshot and not self.is_taken:
            self.snapshot.release()
        publisher, end = self._publisher, partial(super()._clean_up, at_once=True)

        def clean_up(publisher: Publisher, in_background: bool = False) -> None:
            known = len(publisher.warnings)
            try:
                publisher.clean_up()
            finally:
                end()
            for warning in publisher.warnings[known:] if in_background else ():
                log.warning("%s", warning)

        if publisher is None:
            end()
        elif at_once or not publisher.has_replaced_files:
            clean_up(publisher)
        else:
            self._cleaner = pending().follow_up(partial(clean_up, publisher, True))

    def _report_to_caller(self) -> None:
        remark, lags = "", self._lags
        if len(lags) > 1:
            behind = max(lags) - median_low(lags)
            remark = f"; the slowest was rank {lags.index(max(lags))}, by {behind:.3f} s"
        report_stats(self.stats(), self._options.on_stats, remark)
        issue_warnings(
            [*self.prepared.warnings, *(self._publisher.warnings if self._publisher else ())]
        )
