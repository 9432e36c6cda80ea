"""Asynchronous saves in one call, without requests and queues."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from itertools import dropwhile
from types import TracebackType
from typing import TYPE_CHECKING, Any

from ..background.buffers import BufferPool
from ..background.job import JobState
from ..background.pending import pending
from ..clock import DEFAULT_TIMEOUT
from ..distributed.groups import group_for
from ..errors import CheckpointingException, checked_int
from ..plugins.registry import StrategyName
from ..plugins.writing import SaveShardedStrategy
from ..reporting import CheckpointStats, StatsCallback
from ..runtime import runtime
from ..saving.job import SaveJob
from ..saving.staging import pin
from ..storage.location import Location
from .queue import AsyncCallsQueue
from .save import start_save

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


class SaveQueue(AsyncCallsQueue):
    """A writer's or a manager's queue, which makes its saves itself and has its own buffers."""

    def __init__(self, owner: object, persistent: bool, **options: Any) -> None:
        super().__init__(persistent, **options)
        self._buffers = BufferPool()
        runtime.when_collected(owner, self._buffers.keep_none)

    def prepare_buffer(self, nbytes: int, room: int, device: torch.device | None) -> None:
        """In the background. It is pinned for `device`, if there is one."""
        self._track()
        if self._buffers:
            self._buffers.prepare(nbytes, room, lambda own: device and pin(own, device))

    def with_buffers(self, internal: Mapping[str, Any]) -> dict[str, Any]:
        self._track()
        return {**internal, "buffers": self._buffers}

    def make_room(self, options: Mapping[str, Any]) -> None:
        self.finalize_all_but(checked_int("max_in_flight", options.get("max_in_flight", 2)) - 1)

    def save(
        self,
        state: Mapping[Any, Any],
        location: Location,
        internal: Mapping[str, Any],
        options: Mapping[str, Any],
        attempt: Callable[[Callable[[], object]], object] = lambda finalize: finalize(),
    ) -> SaveJob:
        """Finalize, through `attempt`, the saves that are written, and start this one.

        The first rank says which those are. A poll would not do, since after Ctrl-C the ranks may
        have polled a different number of times. Call it `uninterrupted`.
        """
        jobs = (own.job for own in self._scheduled)
        unwritten = [*dropwhile(lambda job: not job.operation.rank and job.seems_due(), jobs)]
        internal = {
            **self.with_buffers(internal),
            "announcement": {**internal.get("announcement", {}), "unwritten": len(unwritten)},
            "before_staging": lambda first: attempt(
                partial(self.finalize_all_but, first["unwritten"])
            ),
        }
        job = start_save(state, location, internal, **options)
        if job.is_in_background:
            self._schedule(job, None)
        return job


class AsyncSaveHandle:
    """A save that is under way. All ranks must call `done` and `result` alike."""

    def __init__(self, queue: AsyncCallsQueue, call: SaveJob, number: int) -> None:
        self._queue, self._job, self._number = queue, call, number

    def done(self) -> bool:
        """Finalize what has been written, without waiting. Raises if that failed."""
        if not self._job.is_finalized:
            self._queue.maybe_finalize_async_calls()
        return self._job.is_finalized

    def wait_staged(self) -> None:
        """Wait until the saved tensors may change. It involves no other rank."""
        self._job.wait_staged()

    def result(self) -> CheckpointStats:
        """Wait until the save is committed, or raise its error."""
        job = self._job
        if job.state < JobState.COMMITTED or not job.is_finalized:
            self._queue.finalize_through(self._number)
        if job.error is not None:
            raise job.error
        if not job.is_finalized or job.state < JobState.COMMITTED:
            raise CheckpointingException(f"Only the process that made {job.title} can wait for it")
        return job.stats()


class FileSystemAsyncWriter:
    """Saves in the background, through any strategy. All ranks must make the same calls.

    Args:
        strategy: The format and its tuning; by default "torch_dist".
        persistent: Whether to write in a process, off the trainer's GIL, or else in a thread.
        max_in_flight: `save` waits while this many saves are not finalized.
        process_group: The ranks that take part; by default all, or this process alone.
        timeout: How long to wait for another rank, or for storage that does not answer.
        on_stats: Called on each rank with its `CheckpointStats`, after each commit.
        auto_commit: Commit each save as soon as all ranks have written it, with no call from you.
    """

    def __init__(
        self,
        strategy: SaveShardedStrategy | StrategyName | None = None,
        *,
        persistent: bool = True,
        max_in_flight: int = 2,
        process_group: ProcessGroup | None = None,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT,
        on_stats: StatsCallback = None,
        auto_commit: bool = False,
    ) -> None:
        self._auto_commit = bool(auto_commit)
        self._queue = SaveQueue(self, persistent, process_group=process_group, timeout=timeout)
        self._defaults: dict[str, Any] = {
            "strategy": strategy,
            "max_in_flight": max_in_flight,
            "process_group": process_group,
            "timeout": timeout,
            "on_stats": on_stats,
        }

    def warm_up(self, sharded_state_dict: Mapping[Any, Any] | None = None) -> None:
        """As `AsyncCallsQueue.warm_up`."""
        self._queue.warm_up(sharded_state_dict, self._defaults["strategy"])

    def save(
        self, sharded_state_dict: Mapping[Any, Any], checkpoint_dir: Location, **options: Any
    ) -> AsyncSaveHandle:
        """Finalize earlier saves that are written, take a snapshot, and start writing it.

        `options` are those of `dist_ckpt.save`.
        """
        options = self._defaults | options | {"async_sharded_save": True}
        queue, internal = self._queue, {"auto_commit": self._auto_commit}
        with queue._one_thread(group_for(options["process_group"]).size > 1):
            queue.make_room(options)
            job = queue.save(sharded_state_dict, checkpoint_dir, internal, options)
            return AsyncSaveHandle(queue, job, queue._count - 1)

    def poll(self) -> int:
        """Finalize the saves that are written, without waiting. Returns how many remain."""
        self._queue.maybe_finalize_async_calls()
        return self._queue.get_num_unfinalized_calls()

    def wait(self) -> None:
        """Wait until every save is committed, and what they replace is deleted."""
        self._queue.maybe_finalize_async_calls(blocking=True)
        pending().await_clean_ups()

    def close(self, abort: bool = False) -> None:
        """Commit every save, or with `abort` drop them. Then free the worker and the buffers."""
        self._queue.close(abort)

    def __enter__(self) -> FileSystemAsyncWriter:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._queue.__exit__(kind, error, traceback)


class _SharedWriters(dict[bool, FileSystemAsyncWriter]):
    """A group's, by `persistent`."""


def async_save(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: Location,
    strategy: SaveShardedStrategy | StrategyName | None = None,
    *,
    persistent: bool = True,
    **options: Any,
) -> AsyncSaveHandle:
    """`FileSystemAsyncWriter.save` on a writer that lasts as long as the process group does.

    `options` are those of `dist_ckpt.save`.
    """
    # One for each group, since a writer finalizes its earlier saves.
    group = group_for(options.get("process_group"))
    writers, persistent = group.part(_SharedWriters), bool(persistent)
    if persistent not in writers:
        writer = writers.setdefault(persistent, FileSystemAsyncWriter(persistent=persistent))
        # A pending save keeps its group alive.
        runtime.when_collected(group, writer._queue.wind_down)
    return writers[persistent].save(
        sharded_state_dict, checkpoint_dir, strategy=strategy, **options
    )
