"""Saves a training run at intervals, keeps what is worth keeping, and resumes it."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from functools import cache, partial
from numbers import Real
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from ..api.writer import SaveQueue
from ..clock import DEFAULT_TIMEOUT
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, CheckpointNotFoundError, NotFiniteError, checked_int
from ..local_tier.tier import LocalTier, Staged
from ..plugins.registry import StrategyName
from ..plugins.writing import SaveShardedStrategy
from ..reporting import CheckpointStats, StatsCallback, log
from ..runtime import runtime
from ..storage.location import Location, StorageOptions
from ..storage.urls import redact_url
from .durable import DurableTier
from .failures import Failures
from .foresight import Foresight, promise
from .resuming import Resumption
from .retention import Retention
from .reuse import Reuser
from .run_folder import RunFolder
from .settings import interval, tier_options
from .triggers import Preempted, Triggers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class CheckpointManager:
    """Keeps the checkpoints `step-<n>` in a folder. All ranks must make the same calls.

    Args:
        root: The run's folder or URL. None for a run that has only a local tier.
        keep_last, keep_every, keep_best, best_metric, best_mode: As in `Retention`.
        every_steps: `save` saves the steps that are multiples of this.
        every_minutes: `save` saves when this long has passed since it last did. With neither
            interval, it always saves.
        asynchronous: Whether training goes on while a save is written.
        persistent: Whether that happens in a process, off the trainer's GIL, or in a thread.
        on_failure: Whether a failed save raises, or is logged and put in `failures`.
        save_on_sigterm: After SIGTERM to any rank, `save` commits one step and raises `Preempted`.
        on_commit: Gets the step and its location after each commit, on a background thread of the
            first rank. It must use no collectives. The step is not pruned until it returns.
        require_finite: Fail a save whose parameters or optimizer state hold NaN or infinity.
        overlap_staging: Promise that only the state's optimizers change parameters and optimizer
            state. Those on a GPU are then copied during the next forward and backward pass.
        reuse_unchanged: Link or copy the previous step's files where their tensors are unchanged.
        rewrite_every_steps: Write all anew when this many steps have passed since it last did.
        local_dir: A folder on each host, for checkpoints that are quick to save and to restore.
        local_every_steps: `save` saves the multiples of this there; by default every step.
        local_copies: How many hosts hold each local file; by default 2, if there are two.
        local_address: Where this host's peers reach it; by default as it reaches the first rank.
        run_id: Without a root, the name that tells this run's local files from others.
        device_memory_budget, blocking_copies: As in `dist_ckpt.save`.
        strategy, process_group, timeout, storage_options, on_stats: As in `dist_ckpt.save`.
    """

    def __init__(
        self,
        root: Location | None,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        every_steps: int | None = None,
        every_minutes: float | None = None,
        asynchronous: bool = True,
        persistent: bool = True,
        on_failure: Literal["raise", "continue"] = "raise",
        save_on_sigterm: bool = False,
        strategy: SaveShardedStrategy | StrategyName | None = None,
        process_group: ProcessGroup | None = None,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT,
        storage_options: StorageOptions = None,
        on_stats: StatsCallback = None,
        on_commit: Callable[[int, str], object] | None = None,
        require_finite: bool = False,
        overlap_staging: bool = False,
        device_memory_budget: int = 0,
        blocking_copies: bool = False,
        reuse_unchanged: bool = False,
        rewrite_every_steps: int | None = None,
        local_dir: Location | None = None,
        local_every_steps: int | None = None,
        local_copies: int | None = None,
        local_address: str | None = None,
        run_id: str | None = None,
    ) -> None:
        self._failures = Failures(on_failure, weakref.proxy(self))
        self.failures: list[CheckpointingException] = []
        if every_minutes is not None and not (
            isinstance(every_minutes, Real) and every_minutes > 0
        ):
            raise CheckpointingException(f"every_minutes must be positive, not {every_minutes!r}")
        retention = Retention(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            best_metric=best_metric,
            best_mode=best_mode,
        )
        if on_commit is not None and not callable(on_commit):
            raise CheckpointingException(f"on_commit must be a function, not {on_commit!r}")
        if rewrite_every_steps is not None and not reuse_unchanged:
            raise CheckpointingException("rewrite_every_steps goes with reuse_unchanged=True")
        self._every_steps = interval("every_steps", every_steps, every_minutes is None)
        self._strategy, self._on_stats = strategy, on_stats
        self._options: dict[str, Any] = {
            "process_group": process_group,
            "timeout": timeout,
            "storage_options": storage_options,
            "blocking_copies": blocking_copies,
        }
        self._budget = checked_int("device_memory_budget", device_memory_budget, 0)
        label = f"manage {run_id if root is None else redact_url(root)}"
        self._begin = partial(CollectiveCall, process_group, label, timeout)
        self._asynchronous, self._require_finite = asynchronous, bool(require_finite)
        self._overlaps = bool(overlap_staging)
        self._queue = SaveQueue(self, persistent, process_group=process_group, timeout=timeout)
        self._durable = None
        if root is not None:
            folder = RunFolder(root, storage_options=storage_options, timeout=timeout)
            reuser = Reuser(rewrite_every_steps) if reuse_unchanged else None
            self._durable = DurableTier(
                folder, self._queue, self._begin, self._failures, retention, on_commit, reuser
            )
        elif retention != Retention() or on_commit or reuse_unchanged:
            raise CheckpointingException("keep_*, on_commit and reuse_unchanged need a root")
        local = tier_options(
            self._durable, local_dir, local_every_steps, local_copies, local_address, run_id
        )
        self._local = None
        if local:
            begin = partial(CollectiveCall, process_group, f"{label} locally", timeout)
            self._local = LocalTier(local, begin, persistent)
        self._local_every_steps = interval("local_every_steps", local_every_steps, bool(local))
        if root is None and local_every_steps is None:
            self._local_every_steps = None  # `every_steps` and `every_minutes` say when.
        elif root is None and every_steps is None:
            self._every_steps = None
        has_schedule = (every_steps, every_minutes, local_dir) != (None, None, None)
        self._foresight = Foresight(
            self._queue, process_group, has_schedule, pins=not blocking_copies
        )
        self._foresight.is_over = not asynchronous
        seconds = None if every_minutes is None else 60 * float(every_minutes)
        self._triggers = Triggers(self._begin, seconds, save_on_sigterm)

    @property
    def folder(self) -> RunFolder:
        if self._durable is None:
            raise CheckpointingException("A manager without a root has no folder")
        return self._durable.folder

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        force: bool = False,
        **options: Any,
    ) -> bool:
        """Call it at every step. It reports on earlier saves, and starts one if due or forced.

        Returns whether it did. `metrics` are for `keep_best`; `options` go to `dist_ckpt.save`.
        """
        step = checked_int("step", step, 0)
        with runtime.uninterrupted():
            question = self._triggers.name_call(step)
            is_due, is_local = (
                bool(every and step % every == 0)
                for every in (self._every_steps, self._local_every_steps)
            )
            try:
                is_time, stop = self._triggers.ask(step, force or is_due or is_local)
            except CheckpointingException as error:
                if self._triggers.is_stopping or not self._failures.continues:
                    raise
                self._failures.note(error)
                return False
            if is_due := is_due or is_time or force:
                self._triggers.note_save()
            elif self._durable:
                self._durable.poll(question)
            if not (is_due or is_local):
                self._foresight.note_call(state)
                return False
            self._foresight.is_over = True
            is_started = self._start(step, state, metrics, options, is_due, is_local, stop)
            if stop:
                self._triggers.note_stop()
                log.warning("SIGTERM: step %d is saved; stopping", step)
                raise Preempted(step)
        return is_started

    def restore(
        self, state: dict[Any, Any], *, step: int | None = None, **options: Any
    ) -> int | None:
        """Load the newest whole checkpoint, or that of `step`, into `state`, and return its step.

        None if there is no checkpoint. Plain values are put into `state` too. `options` go to
        `dist_ckpt.load`.
        """
        self.wait()
        step = None if step is None else checked_int("step", step, 0)
        durable, local = self._durable, self._local.steps() if self._local else None
        folder = durable.folder if durable else None
        resumption = Resumption(folder, local, self._begin, state, self._options | options)
        restored = None
        try:
            restored = resumption.run(step)
        finally:
            if durable:
                durable.note_resumption(resumption, restored)
        if self._local and local and restored is not None:
            self._local.note_whole(restored, local.restored)
        resumption.warn()
        self._foresight.note_restore(state)
        return restored

    def rollback(self, step: int) -> dict[int, str]:
        """Set the steps after `step` aside, so that `restore` takes that one. Nothing is deleted.

        Returns where the root's are now. Later local steps are never restored again.
        """
        step = checked_int("step", step, 0)
        # A later save that failed, as a diverged one may, is what the caller wants to be rid of.
        self._finish_local(0, tolerant=True)
        is_local = self._local is not None and self._local.steps().newest(step) is not None
        if not (is_local or self._durable):
            raise CheckpointNotFoundError(f"No host has step {step} to go back to")
        moved = self._durable.rollback(step, is_local) if self._durable else {}
        if self._local:
            self._local.note_rollback(step)
        return moved

    def latest_step(self) -> int | None:
        """The newest step whose save is finished. It involves no other rank.

        Of the local tier, it knows only the step that this manager has saved or restored last.
        """
        durable = self._durable.folder.latest_step() if self._durable else None
        local = self._local.latest_step if self._local else None
        return max((step for step in (durable, local) if step is not None), default=None)

    def warm_up(self, state: Mapping[Any, Any] | None = None) -> None:
        """Pay the first asynchronous save's extra costs now, as `AsyncCallsQueue.warm_up`."""
        if self._asynchronous:
            self.wait()
            self._foresight.is_over |= bool(state)
            self._queue.warm_up(state, self._strategy)

    def wait(self) -> None:
        """Wait until all saves are committed and copied, and what they displace is deleted."""
        self._finish_local(0)
        if self._durable:
            self._durable.wait()

    def close(self) -> None:
        """As `wait`, then free the worker and the buffers. Leaving the block calls it."""
        self.__exit__(None, None, None)

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_orderly = False
        with ExitStack() as stack:
            stack.callback(lambda: self._triggers.close(stopping=not is_orderly))
            if self._durable:
                stack.callback(self._durable.housekeeping.wait)
            try:
                try:
                    if error is None:
                        self._finish_local(0)
                        if self._durable and self._durable.must_wait_to_close():
                            self._durable.wait()
                finally:
                    if self._local:
                        self._local.wind_down()
            except BaseException:
                self._queue.wind_down()
                raise
            self._queue.__exit__(kind, error, traceback)
            is_orderly = error is None

    def _start(
        self,
        step: int,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any] | None,
        options: Mapping[str, Any],
        is_due: bool,
        is_local: bool,
        stop: bool,
    ) -> bool:
        """False if it failed, and training goes on."""
        durable, local = self._durable, self._local
        internal: dict[str, Any] = {"step": step, "require_finite": self._require_finite}
        if self._overlaps and "overlap_staging" not in options:
            internal["promise"] = cache(partial(promise, state))
        options = {
            **self._options,
            "strategy": self._strategy,
            "metrics": metrics,
            "overlap_staging": self._overlaps,
            "device_memory_budget": self._budget,
            **options,
            "async_sharded_save": self._asynchronous and not stop,
            "on_stats": partial(self._report_stats, options.get("on_stats")),
            **({"max_in_flight": 1} if stop else {}),
        }
        if is_local := local is not None and (not durable or (is_local and not stop)):
            room = checked_int("max_in_flight", options.get("max_in_flight", 2)) - 1
            self._finish_local(room, tolerant=stop)
        staged: list[Staged] = []
        is_started = False
        try:
            if durable and is_due:
                share = {"on_staged": lambda own, snapshot: staged.append((own, snapshot.share()))}
                own = internal | share if is_local else internal
                is_started = durable.save(step, state, own, options, stop)
            if local and is_local:
                shared = staged.pop() if staged and is_started else None
                while staged:
                    staged.pop()[1].release()
                with self._noting_local_failure(logging.WARNING, must_succeed=stop):
                    local.save(step, state, self._queue.with_buffers(internal), options, shared)
                    if not options["async_sharded_save"]:
                        local.finish_next()
                    is_started = True
        finally:
            for _, snapshot in staged:
                snapshot.release()
        return is_started

    def _finish_local(self, but: int, *, tolerant: bool = False) -> None:
        while self._local and self._local.unfinished() > but:
            # It was logged when it failed.
            with (
                self._failures.noting(tolerant=tolerant),
                self._noting_local_failure(logging.DEBUG),
            ):
                self._local.finish_next()

    def _noting_local_failure(
        self, level: int, *, must_succeed: bool = False
    ) -> AbstractContextManager[None]:
        """With a root, a local save is only a convenience. Divergence counts in any tier."""
        if self._durable:
            but = () if self._failures.continues else (NotFiniteError,)
            return self._failures.noting(tolerant=True, level=level, but=but)
        return self._failures.noting(tolerant=self._failures.continues and not must_succeed)

    def _report_stats(self, on_stats: StatsCallback, stats: CheckpointStats) -> None:
        for callback in filter(None, (self._on_stats, on_stats)):
            callback(stats)
