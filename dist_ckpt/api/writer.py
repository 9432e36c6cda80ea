"""Asynchronous saves in one call, without requests and queues."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, cast

from ..background.job import SaveCall
from ..distributed.communicator import channel_for
from ..distributed.rounds import DEFAULT_TIMEOUT
from ..plugins.registry import StrategyName
from ..plugins.writing import SaveShardedStrategy
from ..reporting import CheckpointStats, StatsCallback
from ..storage.location import Location
from .arguments import positive_int
from .queue import AsyncCallsQueue
from .request import AsyncRequest, save_call_of
from .save import save

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class AsyncSaveHandle:
    """A save that is under way. All ranks must call `done` and `result` alike."""

    def __init__(self, queue: AsyncCallsQueue, call: SaveCall, number: int) -> None:
        self._queue, self._call, self._number = queue, call, number

    def done(self) -> bool:
        """Finalize what has been written, without waiting. Raises if that failed."""
        if not self._call.finalized:
            self._queue.maybe_finalize_async_calls()
        return self._call.finalized

    def wait_staged(self) -> None:
        """Wait until the saved tensors may change. It involves no other rank."""
        self._call.snapshot.wait()

    def result(self) -> CheckpointStats:
        """Wait until the save is committed, or raise its error."""
        if not self._call.finalized:
            self._queue.finalize_through(self._number)
        if self._call.error is not None:
            raise self._call.error
        return self._call.save.stats()


class FileSystemAsyncWriter:
    """Saves in the background, through any strategy. All ranks must make the same calls.

    Args:
        strategy: The format and its tuning; by default "torch_dist".
        persistent: Whether to write in a process, off the trainer's GIL, or else in a thread.
        max_in_flight: `save` waits while this many saves are not finalized.
        process_group: The ranks that take part; by default all, or this process alone.
        timeout: How long to wait for another rank, or for storage that does not answer.
        on_stats: Called on each rank with its `CheckpointStats`, after each commit.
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
    ) -> None:
        self._queue = AsyncCallsQueue(persistent, process_group=process_group, timeout=timeout)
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
        options = self._defaults | options
        limit = positive_int("max_in_flight", options["max_in_flight"])
        self._queue.maybe_finalize_async_calls()
        self._queue.finalize_all_but(limit - 1)
        made = save(sharded_state_dict, checkpoint_dir, async_sharded_save=True, **options)
        request = cast(AsyncRequest, made)
        number = self._queue.schedule_async_request(request)
        return AsyncSaveHandle(self._queue, cast(SaveCall, save_call_of(request)), number)

    def poll(self) -> int:
        """Finalize the saves that are written, without waiting. Returns how many remain."""
        self._queue.maybe_finalize_async_calls()
        return self._queue.get_num_unfinalized_calls()

    def wait(self) -> None:
        """Wait until every save is committed."""
        self._queue.maybe_finalize_async_calls(blocking=True)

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


_shared_writers: dict[tuple[int, bool], FileSystemAsyncWriter] = {}
os.register_at_fork(after_in_child=_shared_writers.clear)


def _close_shared_writer(key: tuple[int, bool]) -> None:
    if writer := _shared_writers.pop(key, None):
        writer.close()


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
    channel = channel_for(options.get("process_group"))
    key = (id(channel), bool(persistent))
    if key not in _shared_writers:
        _shared_writers[key] = FileSystemAsyncWriter(persistent=persistent)
        if channel is not None:  # It outlives its group for as long as a save is pending.
            weakref.finalize(channel, _close_shared_writer, key).atexit = False
    return _shared_writers[key].save(
        sharded_state_dict, checkpoint_dir, strategy=strategy, **options
    )
