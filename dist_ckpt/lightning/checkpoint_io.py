"""Saves, loads and removes Lightning's checkpoints, in the order in which it asks."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from torch import nn

from ..api.load import load
from ..api.opened import open_checkpoint
from ..api.queue import AsyncCallsQueue
from ..api.request import request_for
from ..api.save import start_save
from ..background.job import EXIT_GRACE_SECONDS
from ..clock import DEFAULT_TIMEOUT, parse_timeout
from ..distributed.groups import ALONE
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException
from ..plugins.registry import StrategyName
from ..plugins.writing import SaveShardedStrategy
from ..reporting import StatsCallback, log
from ..runtime import runtime
from ..saving.job import SaveJob
from ..storage.location import Location, Storage, StorageOptions
from . import files
from .layout import sharded_state
from .restoring import Restoration


class DistCheckpointIO(CheckpointIO):
    """Stores Lightning's checkpoints as directories of dist_ckpt.

    Under the strategies of `dist_ckpt.lightning` all ranks take part. Under any other, the
    process that Lightning calls it on does the work alone, and synchronously.

    Args:
        asynchronous: Whether training goes on while a save is written.
        persistent: Whether that happens in a process, off the trainer's GIL, or in a thread.
        strategy, timeout, storage_options, on_stats: As in `dist_ckpt.save`.
        ranks_at_once, share_reads: As in `dist_ckpt.load`.
    """

    def __init__(
        self,
        *,
        asynchronous: bool = True,
        persistent: bool = True,
        strategy: SaveShardedStrategy | StrategyName | None = None,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT,
        storage_options: StorageOptions = None,
        on_stats: StatsCallback = None,
        ranks_at_once: int | Literal["auto"] | None = None,
        share_reads: bool = False,
    ) -> None:
        self.asynchronous = asynchronous
        self._persistent, self._strategy, self._on_stats = persistent, strategy, on_stats
        self._storage = Storage(storage_options, timeout)
        self._loading: dict[str, Any] = self._storage.keywords | {
            "ranks_at_once": ranks_at_once,
            "share_reads": share_reads,
        }
        self._queue: AsyncCallsQueue | None = None  # Made late, since ddp_spawn pickles us.
        self._pending: dict[SaveJob, list[str]] = {}  # With what to delete once it is committed.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: StorageOptions = None
    ) -> None:
        """Save from this process alone."""
        apart = copy.copy(self)  # Waiting for the pending saves would need the other ranks.
        apart._queue, apart._pending = None, {}
        apart._save(partial(sharded_state, checkpoint), path, storage_options, ALONE)

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The whole checkpoint, on the CPU. Lightning itself reads a file, with these arguments."""
        path, restoration = self._open(path, ALONE)
        if restoration is None:
            location = map_location or "cpu"
            return TorchCheckpointIO().load_checkpoint(path, location, weights_only)  # type: ignore[arg-type]
        restoration.number_optimizers()
        return restoration.fill()

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint, but not before the save that displaces it is committed."""
        if self._pending:
            [*self._pending.values()][-1].append(os.fspath(path))
        else:
            files.delete(os.fspath(path), self._storage)

    def wait(self) -> None:
        """Wait until all saves are committed. All ranks must call it."""
        self._finalize(lambda queue: queue.finalize_all_but(0))

    def teardown(self) -> None:
        """As `wait`, then free the worker and the buffers."""
        self._finalize(AsyncCallsQueue.close)
        self._queue = None

    # The rest is for this package's strategies. `group` says who takes part; None means all.

    def _save(
        self,
        state_of_rank: Callable[[int], dict[str, Any]],
        path: Location,
        storage_options: StorageOptions,
        group: dist.ProcessGroup | None,
        *,
        in_background: bool = False,
    ) -> None:
        storage = self._storage
        if storage_options is not None:
            storage = storage._replace(options=storage_options)
        state: dict[str, Any] = {}

        def prepare() -> str:
            state.update(state_of_rank(operation.rank))
            return os.fspath(path)

        # A name may hold a metric that differs between ranks. The first rank's counts.
        with self._begin(group) as operation:
            target, stand_in = operation.gather_and_decide(
                "preparing to save", prepare, lambda p: (p[0], files.stand_in_for(p[0], storage))
            )
        in_background = in_background and self.asynchronous and stand_in is None
        self._finalize(lambda queue: queue.finalize_all_but(1 if in_background else 0))
        for displaced in self._pending.values():
            displaced[:] = [other for other in displaced if other != target]

        def tidy_up(has_failed: bool, displaced: list[str]) -> None:
            if operation.rank == 0 and has_failed:
                # Lightning would take the directory that it leaves for a checkpoint.
                files.delete(stand_in or target, storage, only_if_empty=True)
            elif operation.rank == 0:
                for old in displaced:
                    files.delete(old, self._storage)

        with runtime.uninterrupted():
            try:
                job = start_save(
                    state,
                    stand_in or target,
                    strategy=self._strategy,
                    async_sharded_save=in_background,
                    process_group=group,
                    on_stats=self._on_stats,
                    # Lightning stores the first rank's timers and scores, which may differ.
                    preprocess_common_before_consistancy_check=lambda _: {},
                    **storage.keywords,
                )
            except BaseException:
                tidy_up(True, [])
                raise
            if in_background:
                self._pending[job] = []
                job.when_over = lambda: tidy_up(job.error is not None, self._pending.pop(job))
                self._queue = self._queue or AsyncCallsQueue(
                    self._persistent, timeout=storage.timeout
                )
                self._queue.schedule_async_request(request_for(job))
        if stand_in:
            with self._begin(group) as operation:
                replace = partial(files.replace_with, stand_in, target, storage)
                operation.run_on_first("replacing the file", replace)

    def _poll(self) -> None:
        self._finalize(AsyncCallsQueue.maybe_finalize_async_calls)

    def _wind_down(self) -> None:
        self._finalize(AsyncCallsQueue.wind_down)

    def _have_all_stopped(self, group: dist.ProcessGroup | None) -> bool:
        """After an exception: whether the other ranks have one too, or are stuck without us."""
        patience = min(parse_timeout(self._storage.timeout), EXIT_GRACE_SECONDS)
        try:
            with CollectiveCall(group, "stop after an exception", patience) as operation:
                operation.run_on_all("stopping after an exception", lambda: None)
        except CheckpointingException as error:
            log.warning("Not all ranks have stopped: %s", str(error).partition(". ")[0])
            return False
        return True

    def _open(
        self,
        path: Location,
        group: dist.ProcessGroup | None,
        module: nn.Module | None = None,
        *,
        in_place: bool = False,
    ) -> tuple[str, Restoration | None]:
        """The first rank's path, and what is there if that is ours to read."""

        def read(request: dict[str, Any]) -> None:
            load(request, source, process_group=group, on_stats=self._on_stats, **self._loading)

        def restoration() -> Restoration:
            opened = open_checkpoint(source, **self._storage.keywords)
            return Restoration(opened, read, module, operation.rank, operation.size, in_place)

        with self._begin(group) as operation:
            source, is_ours = operation.run_on_first(
                "examining",
                lambda: (os.fspath(path), files.is_ours(os.fspath(path), self._storage)),
            )
            found = operation.run_on_all("opening the checkpoint", restoration) if is_ours else None
        return source, found

    def _begin(self, group: dist.ProcessGroup | None) -> CollectiveCall:
        return CollectiveCall(group, "handle a Lightning checkpoint", self._storage.timeout)

    def _finalize(self, finalize: Callable[[AsyncCallsQueue], object]) -> None:
        if self._queue:
            finalize(self._queue)
