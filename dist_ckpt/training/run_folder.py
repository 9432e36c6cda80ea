"""A folder with one checkpoint for each saved step."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta

from ..api.local import holds_checkpoint
from ..clock import DEFAULT_TIMEOUT, parse_timeout
from ..storage.location import Location, Storage, StorageOptions
from ..storage.urls import url_below
from .retention import Pruner, Retention
from .steps import STEP_FOLDER, SavedStep, Steps

_MOST_OTHER_FOLDERS = 50


class RunFolder:
    """The checkpoints `step-<n>` below a location. It involves no other rank."""

    def __init__(
        self,
        root: Location,
        *,
        storage_options: StorageOptions = None,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._steps = Steps(root, Storage(storage_options, timeout))

    def location(self, step: int) -> str:
        return self._steps.location(step)

    def scan(self) -> list[SavedStep]:
        """Every step's folder, in the order of the steps. It reads only commit records."""
        return [found.saved for found in self._steps.scan().values()]

    def latest_step(self) -> int | None:
        """The newest step whose save was finished."""
        return self._steps.latest()

    def follow(
        self, after: int | None = None, *, every: float | timedelta = 1.0
    ) -> Iterator[SavedStep]:
        """Each committed step above `after`, first those that are there and then each new one.

        It looks `every` so many seconds, and never ends. A step that is saved anew after a
        rollback comes again.
        """
        pause, steps = parse_timeout(every, "every"), self._steps
        seen: dict[int, datetime | None] = {}  # When each was saved.
        while True:
            listed = [step for step in steps.numbers() if after is None or step > after]
            seen = {step: seen[step] for step in listed if step in seen}
            for step in reversed(list(seen)):
                found = steps.examine([step]).get(step)
                if found and (found.problem or found.saved.saved_at == seen[step]):
                    break
                del seen[step]
            # One at a time, since a step may be pruned while the caller works on the one before.
            for step in [step for step in listed if step not in seen]:
                found = steps.examine([step]).get(step)
                if found and found.saved.status in ("committed", "foreign"):
                    seen[step] = found.saved.saved_at
                    yield found.saved
            time.sleep(pause)

    def prune(
        self,
        retention: Retention,
        *,
        dry_run: bool = False,
        up_to: int | None = None,
        spare: Collection[int] = (),
    ) -> list[SavedStep]:
        """Delete what `retention` does not keep, and unfinished saves before the newest checkpoint.

        Steps after `up_to`, steps in `spare`, pending saves, and steps that are not whole
        checkpoints of ours neither count nor are deleted. Returns what was, or with `dry_run` would
        be, deleted. If a deletion fails, it raises after the others.
        """
        pruner = Pruner(self._steps, retention)
        deleted = pruner.prune(dry_run=dry_run, up_to=up_to, spare=spare)
        if pruner.failures:
            raise pruner.failures[0]
        return deleted

    def other_checkpoints(self) -> list[str]:
        """Checkpoints at or directly below the root that are not named as steps are."""
        steps, store = self._steps, self._steps.store()
        names = [n for n in store.list() if not STEP_FOLDER.fullmatch(n)]
        return [
            store.path(name)
            for name in ["", *names[-_MOST_OTHER_FOLDERS:]]
            if holds_checkpoint(steps.storage.open(url_below(steps.root, name)))
        ]
