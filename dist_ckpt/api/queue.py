"""Runs requests one after another in the background, and finalizes them in that order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..background.buffers import pool
from ..background.job import Call, Finalizer, SaveCall
from ..background.lifecycle import deferring_termination, forget_queue, track_call, track_queue
from ..background.process import WorkerProcess, pack_job
from ..distributed.rounds import DEFAULT_TIMEOUT, CollectiveCall
from ..errors import describe
from ..plugins.registry import StrategyName, resolve_save_strategy
from ..plugins.writing import SaveShardedStrategy
from ..reporting import log
from ..saving.prepare import Save, SaveOptions
from ..saving.staged_write import StagedWrite
from ..saving.staging import Snapshot
from .request import AsyncRequest, call_for

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Scheduled(NamedTuple):
    number: int
    call: Call
    finalizers: list[Finalizer]


class AsyncCallsQueue:
    """All ranks must make the same calls on their queues, in the same order, from one thread.

    Args:
        persistent: Whether to work in a process, off the trainer's GIL, or else in a thread.
        process_group: The ranks of `warm_up` and of users' own requests. A save keeps its own.
        timeout: The deadline for the same, and the longest that a user's function may run.
    """

    def __init__(
        self,
        persistent: bool = False,
        *,
        process_group: ProcessGroup | None = None,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    ) -> None:
        self.persistent = persistent
        self._begin = partial(CollectiveCall, process_group, "asynchronous call", timeout)
        self._worker = WorkerProcess() if persistent else None
        self._scheduled: deque[_Scheduled] = deque()
        self._finalized: list[int] = []
        self._count = 0

    def warm_up(
        self,
        sharded_state_dict: Mapping[Any, Any] | None = None,
        strategy: SaveShardedStrategy | StrategyName | None = None,
    ) -> None:
        """Pay the first save's extra costs now, and meet its faults now. Nothing is written.

        It starts the worker. Given a state, it also validates it, plans, and allocates its buffer.
        """
        self.finalize_all_but(0)
        track_queue(self)
        with self._begin() as operation:
            save = Save(operation)
            contents = save.plan(
                sharded_state_dict or {},
                lambda: SaveOptions(
                    location=".", strategy=resolve_save_strategy(strategy), asynchronous=True
                ),
            )

            def start() -> None:
                if self._worker:
                    # Unpickling these imports all that a save will need.
                    job = pack_job(partial(repr, (StagedWrite, save.options.strategy)))
                    self._worker.run(job, None, operation.timeout)
                if sharded_state_dict:
                    Snapshot(save, contents, "").release()

            operation.run_on_all("warming up", start)

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        """Start the request once the earlier ones have run. Returns its number, counting from 0."""
        with deferring_termination():
            call = call_for(async_request, self._begin, pack=self.persistent)
            track_call(call)
            track_queue(self)
            if isinstance(call, SaveCall):
                call.note_scheduled(partial(self.finalize_through, self._count))
            previous = self._scheduled[-1].call.finished if self._scheduled else None

            def run() -> None:
                if previous:
                    previous.wait()
                call.run(self._worker)

            threading.Thread(target=run, name="dist_ckpt", daemon=True).start()
            self._scheduled.append(_Scheduled(self._count, call, async_request.finalize_fns))
            self._count += 1
            return self._count - 1

    def maybe_finalize_async_calls(
        self, blocking: bool = False, no_dist: bool = False
    ) -> list[int]:
        """Finalize the calls that have run on all ranks; with `blocking`, wait for all calls.

        Returns the numbers of the calls finalized since it last returned, alike on all ranks.
        If a call failed on any rank, it raises on all; later calls stay in the queue.
        `no_dist` has no effect, since a poll makes no collective in any case.
        """
        while self._scheduled and (blocking or self._scheduled[0].call.is_due()):
            self.finalize_through(self._scheduled[0].number)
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
        self._release("close(abort=True) was called")
        if errors:
            raise errors[0]

    def wind_down(self) -> None:
        """As `close`, for a rank that may be the only one to stop: it logs and does not raise."""
        with deferring_termination():
            try:
                while self._scheduled:
                    call = self._scheduled[0].call
                    try:
                        self._finalize_next(exiting=True)
                    except Exception as error:
                        log.error("Could not finish %s: %s", call.title, describe(error))
            finally:
                self._release("the program is ending")

    def disown(self) -> None:
        """In a forked child: the calls and the worker are the parent's."""
        self._scheduled.clear()
        self._worker = WorkerProcess() if self.persistent else None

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
        with deferring_termination():
            while self._scheduled and self._scheduled[0].number <= number:
                self._finalize_next(exiting=False)

    def _finalize_next(self, *, exiting: bool) -> None:
        scheduled = self._scheduled[0]
        # If this wait is interrupted, the call stays in the queue and can be finalized later.
        scheduled.call.wait()
        self._scheduled.popleft()
        scheduled.call.finalize(scheduled.finalizers, exiting=exiting)
        self._finalized.append(scheduled.number)

    def _release(self, reason: str) -> None:
        with deferring_termination():
            for scheduled in self._scheduled:
                scheduled.call.cancel()
            while self._scheduled:
                self._scheduled.popleft().call.abort(reason)
            if self._worker:
                self._worker.stop()
            pool.free_idle()
            forget_queue(self)
