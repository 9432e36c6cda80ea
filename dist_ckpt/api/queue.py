"""Runs requests one after another in the background, and finalizes them in that order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..background.buffers import BufferPool
from ..background.job import Finalizer, Job
from ..background.pending import pending
from ..background.process import WorkerProcess, pack_task
from ..clock import DEFAULT_TIMEOUT
from ..distributed.polling import Question
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, describe
from ..plugins.registry import StrategyName, resolve_save_strategy
from ..plugins.writing import SaveShardedStrategy
from ..reporting import log
from ..runtime import runtime
from ..saving.prepare import SaveOptions, prepare
from ..saving.staged_write import StagedWrite
from ..saving.staging import Snapshot
from .request import AsyncRequest, job_for

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Scheduled(NamedTuple):
    number: int
    job: Job
    finalizers: list[Finalizer] | None


class AsyncCallsQueue:
    """All ranks must make the same calls on their queues, in the same order.

    Args:
        persistent: Whether to work in a process, off the trainer's GIL, or else in a thread.
        process_group: The ranks of `warm_up` and of users' own requests. A save keeps its own.
        timeout: The deadline for the same, and the longest that a user's function may run.
        cpu_shm_mode: Accepted for Megatron's callers; a snapshot is always in shared memory.
    """

    def __init__(
        self,
        persistent: bool = False,
        *,
        process_group: ProcessGroup | None = None,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT,
        cpu_shm_mode: bool = False,
    ) -> None:
        self.persistent = persistent
        self._begin = partial(CollectiveCall, process_group, "asynchronous call", timeout)
        self._worker = WorkerProcess() if persistent else None
        self._scheduled: deque[_Scheduled] = deque()
        self._finalized: list[int] = []
        self._count = 0
        self._lock = threading.RLock()
        self._has_several_ranks = False
        self._buffers: BufferPool | None = None  # Only if it takes the snapshots itself.

    @classmethod
    def warmup_persistent_caller(cls, rank: int, *args: Any, **kwargs: Any) -> None:
        """Accepted for Megatron's callers. Each queue starts its own worker, in the background."""

    def warm_up(
        self,
        sharded_state_dict: Mapping[Any, Any] | None = None,
        strategy: SaveShardedStrategy | StrategyName | None = None,
    ) -> None:
        """Pay the first save's extra costs now, and meet its faults now. Nothing is written.

        It starts the worker. Given a state, it also validates it, plans, and allocates its buffer.
        """
        self.finalize_all_but(0)
        self._track()
        with self._begin() as operation:
            prepared, local = prepare(
                operation,
                sharded_state_dict or {},
                lambda: SaveOptions(
                    location=".",
                    strategy=resolve_save_strategy(strategy),
                    asynchronous=True,
                    buffers=self._buffers,
                ),
            )

            def start() -> None:
                if self._worker:
                    # Unpickling these imports all that a save will need.
                    task = pack_task(partial(repr, (StagedWrite, prepared.options.strategy)))
                    self._worker.run(task, None, operation.timeout)
                if sharded_state_dict:
                    with runtime.uninterrupted():
                        Snapshot(operation, prepared, local).release()

            operation.run_on_all("warming up", start)

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        """Start the request once the earlier ones have run. Returns its number, counting from 0."""
        with self._exclusive():
            job = job_for(async_request, self._begin, pack=self.persistent)
            return self._schedule(job, async_request.finalize_fns)

    def maybe_finalize_async_calls(
        self, blocking: bool = False, no_dist: bool = False
    ) -> list[int]:
        """Finalize the calls that have run on all ranks; with `blocking`, wait for all calls.

        Returns the numbers of the calls finalized since it last returned, alike on all ranks.
        If a call failed on any rank, it raises on all; later calls stay in the queue.
        `no_dist` has no effect, since a poll makes no collective in any case.
        """
        with self._one_thread():
            if blocking:
                self.finalize_all_but(0)
            self._poll()
            finalized, self._finalized = sorted(self._finalized), []
        return finalized

    def get_num_unfinalized_calls(self) -> int:
        return len(self._scheduled)

    def close(self, abort: bool = False) -> None:
        """Finalize all calls, or with `abort` drop them. Then free the worker and the buffers.

        The queue can be used again afterwards.
        """
        errors: list[Exception] = []
        while self._scheduled and not abort:
            try:
                self.finalize_through(self._scheduled[0].number)
            except Exception as error:
                if errors:  # Only one can be raised.
                    log.error("%s", describe(error))
                errors.append(error)
            except KeyboardInterrupt:
                self.wind_down()
                raise
        self._release("close(abort=True) was called")
        if errors:
            raise errors[0]

    def wind_down(self) -> None:
        """As `close`, for a rank that may be the only one to stop: it logs and does not raise."""
        with runtime.deferring_termination(), self._lock:
            try:
                while self._scheduled:
                    job = self._scheduled[0].job
                    try:
                        self._finalize_next(exiting=True)
                    except Exception as error:
                        log.error("Could not finish %s: %s", job.title, describe(error))
            finally:
                self._release("the program is ending")

    def disown(self) -> None:
        """In a forked child: the calls and the worker are the parent's."""
        self._scheduled.clear()
        self._lock = threading.RLock()
        self._worker = WorkerProcess() if self.persistent else None
        self._buffers = self._buffers and BufferPool()

    def __enter__(self) -> AsyncCallsQueue:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self.wind_down()

    def finalize_all_but(self, count: int) -> None:
        """Wait until at most the newest `count` calls are left unfinalized."""
        self.finalize_through(self._count - 1 - count)

    def finalize_through(self, number: int) -> None:
        """Wait until the call of that number, and all before it, are finalized."""
        with self._exclusive():
            while self._scheduled and self._scheduled[0].number <= number:
                self._finalize_next(exiting=False)

    def _poll(self, question: Question | None = None) -> None:
        while self._scheduled and self._scheduled[0].job.is_due(question):
            self.finalize_through(self._scheduled[0].number)

    def _schedule(self, job: Job, finalizers: list[Finalizer] | None) -> int:
        with self._exclusive():
            job.take()
            self._track()
            self._has_several_ranks |= job.operation.size > 1
            job.note_scheduled(partial(self.finalize_through, self._count))
            arguments = (self._scheduled[-1].job if self._scheduled else None, self._worker)
            threading.Thread(
                target=job.run_after, args=arguments, name="dist_ckpt", daemon=True
            ).start()
            self._scheduled.append(_Scheduled(self._count, job, finalizers))
            self._count += 1
            return self._count - 1

    @contextmanager
    def _one_thread(self, has_several_ranks: bool = False) -> Iterator[None]:
        """Threads of one process take turns. Those of several ranks would agree on no order."""
        with runtime.uninterrupted():
            if not self._lock.acquire(blocking=not (has_several_ranks or self._has_several_ranks)):
                raise CheckpointingException(
                    "Another thread is using this queue or writer. With several ranks, save from "
                    "one thread, or give each thread a writer with a process group of its own"
                )
            try:
                yield
            finally:
                self._lock.release()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with runtime.deferring_termination(), self._one_thread():
            yield

    def _track(self) -> None:
        pending().queues[self] = None
        runtime.finish_at_exit(pending())

    def _finalize_next(self, *, exiting: bool) -> None:
        scheduled = self._scheduled.popleft()
        try:
            scheduled.job.finalize(scheduled.finalizers, exiting=exiting)
        finally:
            if not scheduled.job.is_finalized:  # It was interrupted.
                self._scheduled.appendleft(scheduled)
        self._finalized.append(scheduled.number)

    def _release(self, reason: str) -> None:
        with self._exclusive():
            for scheduled in self._scheduled:
                scheduled.job.cancel()
            while self._scheduled:
                self._scheduled.popleft().job.abort(reason)
            if self._worker:
                self._worker.stop()
            (self._buffers or runtime.part(BufferPool)).free_idle()
            pending().queues.pop(self, None)
            pending().await_clean_ups()
