"""Saves a training run at intervals, keeps what is worth keeping, and resumes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from numbers import Integral, Real
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from ..api.arguments import checked_metrics, positive_int
from ..api.load import load
from ..api.writer import SaveQueue
from ..background.pending import pending
from ..clock import DEFAULT_TIMEOUT
from ..distributed.rounds import CollectiveCall
from ..errors import (
    AccessDeniedError,
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointNotFoundError,
    abridge,
)
from ..planning.matching import RAISING, parse_strict
from ..plugins.registry import StrategyName
from ..plugins.writing import SaveShardedStrategy
from ..reporting import CheckpointStats, StatsCallback, issue_warnings, log
from ..runtime import runtime
from ..state.restoring import LiveState, write_back
from ..storage.location import Location, StorageOptions
from ..storage.urls import redact_url
from .housekeeping import Housekeeping
from .retention import Retention
from .rollback import roll_back
from .run_folder import RunFolder
from .steps import SavedStep
from .triggers import Preempted, Triggers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


_MOST_VANISHED = 10  # Steps that are pruned, one after another, under one `restore`.


class CheckpointManager:
    """Keeps the checkpoints `step-<n>` in a folder. All ranks must make the same calls.

    Args:
        root: The run's folder or URL.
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
        strategy, process_group, timeout, storage_options, on_stats: As in `dist_ckpt.save`.
    """

    def __init__(
        self,
        root: Location,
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
    ) -> None:
        if on_failure not in ("raise", "continue"):
            raise CheckpointingException(
                f'on_failure must be "raise" or "continue", not {on_failure!r}'
            )
        if every_minutes is not None and not (
            isinstance(every_minutes, Real) and every_minutes > 0
        ):
            raise CheckpointingException(f"every_minutes must be positive, not {every_minutes!r}")
        self.folder = RunFolder(root, storage_options=storage_options, timeout=timeout)
        self.failures: list[CheckpointingException] = []
        self._retention = Retention(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            best_metric=best_metric,
            best_mode=best_mode,
        )
        self._every_steps = 1 if every_minutes is None else None
        if every_steps is not None:
            self._every_steps = positive_int("every_steps", every_steps)
        self._strategy, self._on_stats = strategy, on_stats
        self._continues = on_failure == "continue"
        self._options: dict[str, Any] = {
            "process_group": process_group,
            "timeout": timeout,
            "storage_options": storage_options,
        }
        self._begin = partial(CollectiveCall, process_group, f"manage {redact_url(root)}", timeout)
        self._asynchronous, self._require_finite = asynchronous, bool(require_finite)
        self._queue = SaveQueue(self, persistent, process_group=process_group, timeout=timeout)
        if on_commit is not None and not callable(on_commit):
            raise CheckpointingException(f"on_commit must be a function, not {on_commit!r}")
        self._housekeeping = Housekeeping(self.folder._steps, self._retention, on_commit)
        self._hears_of_callbacks = False  # Whether the first rank has `on_commit`.
        # Of the step last saved or restored, which keeps its place among the best if saved again.
        self._latest_metrics: dict[int, Mapping[str, float]] = {}
        self._minds_metric = best_metric is not None
        seconds = None if every_minutes is None else 60 * float(every_minutes)
        self._triggers = Triggers(self._begin, seconds, save_on_sigterm)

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
        step = _checked_step(step)
        with runtime.uninterrupted():
            question, stop = self._triggers.name_call(step), False
            is_due = force or bool(self._every_steps and step % self._every_steps == 0)
            try:
                is_due, stop = self._triggers.ask(step, is_due)
            except CheckpointingException as error:
                if self._triggers.is_stopping or not self._continues:
                    raise
                self._note_failure(error)
                return False
            if not is_due:
                self._finalize(partial(self._queue._poll, question), tolerant=self._continues)
                return False
            self._triggers.note_save()
            is_started = self._start(step, state, metrics, options, stop)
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
        step = None if step is None else _checked_step(step)
        finished, notes = self._finished_steps(from_scratch=step is None)
        errors: dict[int, CheckpointingException] = {}
        vanished: list[CheckpointingException] = []
        while candidates := (finished.keys() - errors.keys() if step is None else {step}):
            candidate = max(candidates)
            try:
                request = LiveState(state) if isinstance(state, dict) else state
                loaded = load(request, self.folder.location(candidate), **self._options | options)
            except (CheckpointCorruptError, CheckpointNotFoundError, AccessDeniedError) as error:
                if step is not None or len(vanished) == _MOST_VANISHED:
                    raise
                chosen, (finished, _) = (
                    finished[candidate],
                    self._finished_steps(from_scratch=False),
                )
                if candidate not in finished or finished[candidate].saved_at != chosen.saved_at:
                    log.info("Step %d was pruned or replaced while it was being read", candidate)
                    vanished.append(error)
                    continue
                errors[candidate] = error
                self._housekeeping.unusable.add(candidate)
                notes.append(f"The checkpoint of step {candidate} cannot be used: {error}")
                log.error("%s", notes[-1])
                continue
            untouched = write_back(state, loaded[0] if isinstance(loaded, tuple) else loaded)
            if untouched and parse_strict(options.get("strict", True)) in RAISING:
                notes.append(f"It lacks {abridge(untouched)}, whose values stay as they are")
            if step is None and (newer := _saved_after(candidate, finished)):
                notes.append(
                    f"Step {max(newer)} was saved more recently. If step {candidate} is from an "
                    f"abandoned run, move it away, or pass step={max(newer)}"
                )
            self._housekeeping.abandoned = {later for later in finished if later > candidate}
            saved = finished.get(candidate)
            self._latest_metrics = {candidate: saved.metrics} if saved else {}
            issue_warnings(f"Resuming from step {candidate}. {note}" for note in notes)
            return candidate
        if denied := [error for error in errors.values() if isinstance(error, AccessDeniedError)]:
            raise denied[0]
        if errors:
            raise CheckpointCorruptError(
                "No checkpoint of the run can be used; move them away to start from scratch.\n"
                + abridge(notes, separator="\n")
            )
        if vanished:
            raise vanished[-1]
        issue_warnings(notes)
        return None

    def rollback(self, step: int) -> dict[int, str]:
        """Set the steps after `step` aside, so that `restore` takes that one. Nothing is deleted.

        Returns where each of them is now.
        """
        step = _checked_step(step)
        # A later save that failed, as a diverged one may, is what the caller wants to be rid of.
        self._finalize(partial(self._queue.finalize_all_but, 0), tolerant=True)
        self.wait()
        with self._begin(step) as operation:
            moved = operation.gather_and_decide(
                "rolling back", lambda: None, lambda _: roll_back(self.folder._steps, step)
            )
        self._housekeeping.start_over()
        return moved

    def latest_step(self) -> int | None:
        """The newest step whose save is finished. It involves no other rank."""
        return self.folder.latest_step()

    def warm_up(self, state: Mapping[Any, Any] | None = None) -> None:
        """Pay the first asynchronous save's extra costs now, as `AsyncCallsQueue.warm_up`."""
        if self._asynchronous:
            self.wait()
            self._queue.warm_up(state, self._strategy)

    def wait(self) -> None:
        """Wait until all saves are committed, and what they displace is deleted."""
        self._finalize(partial(self._queue.finalize_all_but, 0), tolerant=self._continues)
        pending().await_clean_ups()
        self._housekeeping.wait()
        if self._hears_of_callbacks:
            with self._noting_failure(tolerant=self._continues), self._begin() as operation:
                failures = operation.gather_and_decide(
                    "waiting for on_commit", lambda: None, lambda _: self._housekeeping.failures[:]
                )
                self._hears_of_callbacks = False
                self._report_callbacks(failures)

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
        try:
            try:
                if error is None and (self._continues or self._hears_of_callbacks):
                    self.wait()
            except BaseException:
                self._queue.wind_down()
                raise
            self._queue.__exit__(kind, error, traceback)
            is_orderly = error is None
        finally:
            try:
                self._housekeeping.wait()
            finally:
                self._triggers.close(stopping=not is_orderly)

    def _start(
        self,
        step: int,
        state: Mapping[Any, Any],
        metrics: Mapping[str, Any] | None,
        options: Mapping[str, Any],
        stop: bool,
    ) -> bool:
        """False if it failed, and training goes on."""
        housekeeping = self._housekeeping
        metrics = self._latest_metrics.get(step) if metrics is None else metrics
        options = {
            **self._options,
            "strategy": self._strategy,
            "metrics": metrics,
            **options,
            "async_sharded_save": self._asynchronous and not stop,
            "on_stats": partial(self._report_stats, options.get("on_stats")),
            **({"max_in_flight": 1} if stop else {}),
        }
        finalize = partial(self._finalize, tolerant=self._continues or stop)
        finalize(partial(self._queue.make_room, options))
        housekeeping.begin(step)
        internal = {
            "auto_commit": True,
            "step": step,
            "require_finite": self._require_finite,
            "on_commit": partial(housekeeping.committed, step),
            "announcement": {"calls": (housekeeping.has_callback, housekeeping.failures[:])},
        }
        job = None
        with self._noting_failure(tolerant=self._continues and not stop):
            job = self._queue.save(state, self.folder.location(step), internal, options, finalize)
        if job is None or stop:
            return job is not None
        self._hears_of_callbacks, failures = job.prepared.announcement["calls"]
        self._note_started(step, checked_metrics(metrics))
        self._report_callbacks(failures)
        return True

    def _finished_steps(self, *, from_scratch: bool) -> tuple[dict[int, SavedStep], list[str]]:
        """And, if we would start `from_scratch`, what to say. The first rank looks, for all."""

        def look(_: object) -> tuple[dict[int, SavedStep], list[str]]:
            found = self.folder.scan()
            steps = {saved.step: saved for saved in found if saved.status != "unfinished"}
            if steps or not from_scratch:
                return steps, []
            if found:
                log.warning("Starting from scratch: no save of this run was finished")
            others = self.folder.other_checkpoints()
            note = (
                f"Starting from scratch, although there are checkpoints at {abridge(others)}: "
                "only folders named step-<n> are restored. Rename one, or use dist_ckpt.load"
            )
            return {}, [note] if others else []

        with self._begin() as operation:
            return operation.gather_and_decide("looking for checkpoints", lambda: None, look)

    def _note_started(self, step: int, metrics: Mapping[str, float]) -> None:
        self._latest_metrics = {step: metrics}
        if metrics and self._minds_metric:
            self._minds_metric, name = False, self._retention.best_metric
            if name not in metrics:
                problem = f"Step {step} has the metrics {list(metrics)}, but not {name!r}"
                issue_warnings([f"{problem}, so keep_best does not keep it"])

    @contextmanager
    def _noting_failure(self, *, tolerant: bool) -> Iterator[None]:
        try:
            yield
        except CheckpointingException as error:
            if not tolerant:
                raise
            self._note_failure(error)

    def _note_failure(self, error: CheckpointingException) -> None:
        log.error("A save failed, and training goes on: %s", error)
        # Without its traceback, which would keep the saved state alive.
        self.failures.append(type(error)(str(error)))

    def _finalize(self, finalize: Callable[[], object], *, tolerant: bool) -> None:
        # A failure takes one save out of the queue.
        for _ in range(self._queue.get_num_unfinalized_calls()):
            with self._noting_failure(tolerant=tolerant):
                finalize()
                return

    def _report_stats(self, on_stats: StatsCallback, stats: CheckpointStats) -> None:
        for callback in filter(None, (self._on_stats, on_stats)):
            callback(stats)

    def _report_callbacks(self, failures: list[str]) -> None:
        """Of `on_commit`, which all ranks have now heard of."""
        del self._housekeeping.failures[: len(failures)]
        if failures:
            with self._noting_failure(tolerant=self._continues):
                raise CheckpointingException(abridge(failures, separator="\n"))


def _saved_after(step: int, finished: Mapping[int, SavedStep]) -> list[int]:
    """The earlier steps that were saved more recently."""
    time = finished[step].saved_at
    earlier = (saved for saved in finished.values() if saved.step < step)
    return [saved.step for saved in earlier if time and saved.saved_at and saved.saved_at > time]


def _checked_step(step: object) -> int:
    if not isinstance(step, Integral) or int(step) < 0:
        raise CheckpointingException(f"step must be an int of at least 0, not {step!r}")
    return int(step)
