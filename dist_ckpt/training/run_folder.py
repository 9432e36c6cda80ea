"""A folder with one checkpoint for each saved step, and the rules for which of them to keep."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Literal, NamedTuple

from ..api.arguments import positive_int
from ..api.local import check_is_distributed_checkpoint
from ..clock import DEFAULT_TIMEOUT
from ..commit.garbage import delete_saves
from ..commit.record import DCP_METADATA, MEGATRON_JSON, current_record, folder_time, save_folders
from ..concurrency import run_parallel
from ..errors import (
    CheckpointingException,
    CheckpointNotFoundError,
    CheckpointStorageError,
    CheckpointTimeoutError,
)
from ..loading.discover import locate
from ..storage.guard import GuardedStore, StallGuard, guard_location
from ..storage.location import Location, StorageOptions, open_store
from ..storage.urls import url_below

_STEP_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")
_MOST_OTHER_FOLDERS = 50

Status = Literal["committed", "unfinished", "damaged", "foreign"]


class SavedStep(NamedTuple):
    """One step's folder. "committed" is about its metadata; only reading finds damaged data."""

    step: int
    status: Status
    metrics: Mapping[str, float] = {}
    saved_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Retention:
    """Which checkpoints stay: those that any rule names, and the newest. Without a rule, all.

    Attributes:
        keep_last: This many of the newest.
        keep_every: Those whose step is a multiple of this.
        keep_best: This many of those with the best value of `best_metric`.
        best_metric: The name of one of the metrics given at saving.
        best_mode: Whether its lowest or its highest value is best.
    """

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            if getattr(self, name) is not None:
                positive_int(name, getattr(self, name))
        if (self.keep_best is None) != (self.best_metric is None):
            raise CheckpointingException("keep_best and best_metric go together")
        if self.best_mode not in ("min", "max"):
            raise CheckpointingException(
                f'best_mode must be "min" or "max", not {self.best_mode!r}'
            )

    def kept(self, committed: Sequence[SavedStep]) -> set[int]:
        steps = sorted(saved.step for saved in committed)
        if not (self.keep_last or self.keep_every or self.keep_best):
            return set(steps)
        kept = set(steps[-(self.keep_last or 1) :])
        if self.keep_every:
            kept |= {step for step in steps if step % self.keep_every == 0}
        if self.best_metric is not None:
            sign = 1 if self.best_mode == "min" else -1
            scores = ((sign * s.metrics.get(self.best_metric, math.nan), s.step) for s in committed)
            ranked = sorted(score for score in scores if not math.isnan(score[0]))
            kept |= {step for _, step in ranked[: self.keep_best]}
        return kept


class RunFolder:
    """The checkpoints `step-<n>` below a location. It involves no other rank."""

    def __init__(
        self,
        root: Location,
        *,
        storage_options: StorageOptions = None,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._options, self._timeout = storage_options, timeout
        self._root = open_store(root, storage_options).address()

    def location(self, step: int) -> str:
        return url_below(self._root, f"step-{step}")

    def scan(self) -> list[SavedStep]:
        """Every step's folder, in the order of the steps. It reads only commit records."""
        guard = self._guard()
        store = guard.store

        def work() -> list[SavedStep | None]:
            names = filter(None, map(_STEP_FOLDER.fullmatch, store.list()))
            steps = sorted(int(name[1]) for name in names)
            return run_parallel(partial(_examine, store), steps, store.concurrency)

        return [saved for saved in guard.run(work) if saved]

    def latest_step(self) -> int | None:
        """The newest step whose save was finished."""
        finished = (saved.step for saved in self.scan() if saved.status != "unfinished")
        return max(finished, default=None)

    def prune(
        self,
        retention: Retention,
        *,
        dry_run: bool = False,
        up_to: int | None = None,
        spare: Collection[int] = (),
    ) -> list[SavedStep]:
        """Delete what `retention` does not keep, and unfinished saves before the newest checkpoint.

        Steps after `up_to`, steps in `spare`, and damaged or foreign checkpoints neither count nor
        are deleted. Returns what was, or with `dry_run` would be, deleted.
        """
        limit = math.inf if up_to is None else up_to
        found = [s for s in self.scan() if s.step <= limit and s.step not in spare]
        kept = retention.kept([saved for saved in found if saved.status == "committed"])
        doomed = [
            saved
            for saved in found
            if saved.status in ("committed", "unfinished")
            and saved.step not in kept
            and saved.step < max(kept, default=0)
        ]
        if not dry_run:
            guard = self._guard()
            for saved in doomed:
                guard.run(partial(delete_saves, guard.store, f"step-{saved.step}"))
        return doomed

    def other_checkpoints(self) -> list[str]:
        """Checkpoints at or directly below the root that are not named as steps are."""
        guard = self._guard()
        names = [n for n in guard.run(guard.store.list) if not _STEP_FOLDER.fullmatch(n)]
        return [
            guard.store.path(name)
            for name in ["", *names[-_MOST_OTHER_FOLDERS:]]
            if check_is_distributed_checkpoint(
                url_below(self._root, name), storage_options=self._options
            )
        ]

    def _guard(self) -> StallGuard:
        return guard_location(self._root, self._options, self._timeout)


def _examine(root: GuardedStore, step: int) -> SavedStep | None:
    store = root.child(name := f"step-{step}")
    try:
        if record := current_record(store):
            return SavedStep(step, "committed", record.metrics, folder_time(record.folder))
        if not (folders := save_folders(store)):
            locate(store, verify=False)
            return SavedStep(step, "foreign")
    except (CheckpointStorageError, CheckpointTimeoutError):
        raise
    except CheckpointNotFoundError:
        # A save that failed, or a deletion that was cut short, leaves an empty folder.
        is_empty = not store.list() and root.size(name) is None
        return SavedStep(step, "unfinished") if is_empty else None
    except CheckpointingException:
        return SavedStep(step, "damaged")
    is_marked = any(store.size(file) is not None for file in (DCP_METADATA, MEGATRON_JSON))
    return SavedStep(step, "damaged" if is_marked else "unfinished", {}, folder_time(folders[-1]))
