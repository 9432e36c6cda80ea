"""The rules for which steps to keep, and the deletion of the others.

A step is deleted only just after the steps that make it dispensable were seen to be whole. One that
cannot be judged or deleted is left alone, and is no reason to leave any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..commit.claims import pending_saves
from ..commit.garbage import delete_saves, is_protected
from ..errors import CheckpointingException, CheckpointStorageError, checked_int
from ..reporting import log
from .steps import FileCheck, Finding, SavedStep, Steps

# A longer run is listed only every few commits, which finds the steps that others have saved.
_NAMES_PER_COMMIT = 100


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
                checked_int(name, getattr(self, name))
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


class Pruner:
    """Remembers the run between prunings, so that each looks only at what is new or in doubt."""

    def __init__(
        self, steps: Steps, retention: Retention, find_damage: Callable[[int], str] = lambda _: ""
    ) -> None:
        """`find_damage` looks closer at a whole step on which a deletion depends."""
        self._steps, self._retention, self._find_damage = steps, retention, find_damage
        self._files = FileCheck(steps)
        self._known: dict[int, SavedStep | None] = {}  # None for a folder without a save.
        self._left_alone: dict[int, int] = {}  # In which round each was last dealt with normally.
        self._reported: set[int] = set()
        self.troubled: dict[int, SavedStep] = {}  # As they were found.
        self._round = self._listed_in = 0
        self.failures: list[CheckpointStorageError] = []  # Of the last round's deletions.

    def prune(
        self,
        new: Collection[int] = (),
        *,
        dry_run: bool = False,
        up_to: int | None = None,
        spare: Collection[int] = (),
    ) -> list[SavedStep]:
        """`new` are the steps that were committed since the last time."""
        self._round += 1
        self.failures = []
        limit = math.inf if up_to is None else up_to
        self._refresh(new)
        checked: set[tuple[int, bool]] = set()  # Each step, and whether it was a witness.
        while True:
            known = filter(None, self._known.values())
            steps = [saved for saved in known if saved.step <= limit and saved.step not in spare]
            doomed, witnesses = self._judge(steps)
            unchecked = [(n, n in witnesses) for n in (*doomed, *witnesses)]
            unchecked = [own for own in unchecked if own not in checked]
            if not (doomed and unchecked):
                break
            for step, is_witness in unchecked:
                found = self._files(step)
                is_whole = found and not found.problem
                if found and is_whole and is_witness and (damage := self._find_damage(step)):
                    found = Finding(found.saved._replace(status="damaged"), damage)
                self._note(step, found)
            checked.update(unchecked)
        deleted = [saved for saved in doomed.values() if self._delete(saved.step, dry_run)]
        self._files.sizes = {n: own for n, own in self._files.sizes.items() if n in witnesses}
        return deleted

    def _judge(self, steps: list[SavedStep]) -> tuple[dict[int, SavedStep], set[int]]:
        """The steps that would go, and those on whose being whole that depends."""
        rules, committed = self._retention, [s for s in steps if s.status == "committed"]
        kept = rules.kept(committed)
        newest = max(kept, default=0)
        doomed = {
            saved.step: saved
            for saved in sorted(steps, key=lambda saved: saved.step)
            if saved.status in ("committed", "unfinished")
            and saved.step not in kept
            and saved.step < newest
        }
        witnesses = replace(rules, keep_last=rules.keep_last or 1, keep_every=None).kept(committed)
        return doomed, witnesses

    def _refresh(self, new: Collection[int]) -> None:
        unseen: set[int] = set()
        if (self._round - self._listed_in) * _NAMES_PER_COMMIT >= len(self._known):
            listed, self._listed_in = set(self._steps.numbers()), self._round
            unseen = listed - self._known.keys()
            for step in self._known.keys() - listed:
                self._forget(step)
        for step in new:
            self._forget(step)
        # What was left alone is tried again after 1, 2, 4... rounds.
        ages = ((step, self._round - since) for step, since in self._left_alone.items())
        steps = {*unseen, *new, *(step for step, age in ages if not age & (age - 1))}
        steps |= {n for n, saved in self._known.items() if saved and saved.status == "unfinished"}
        found = self._steps.examine(steps, briefly=self._retention.best_metric is None)
        for step in steps:
            self._note(step, found.get(step))

    def _note(self, step: int, found: Finding | None) -> None:
        if found is None:
            self._leave_alone(step, "")
        elif found.problem:
            self.troubled[step] = found.saved
            self._leave_alone(step, f"is {found.saved.status}. {found.problem}")
        else:
            self._known[step] = found.saved

    def _leave_alone(self, step: int, reason: str) -> None:
        self._known[step] = None
        self._left_alone.setdefault(step, self._round)
        if reason and step not in self._reported:
            self._reported.add(step)
            where = self._steps.store().path(f"step-{step}")
            log.warning("Retention neither counts nor deletes %s, which %s", where, reason)

    def _forget(self, step: int) -> None:
        self._known.pop(step, None)
        self._left_alone.pop(step, None)
        self._reported.discard(step)
        self.troubled.pop(step, None)

    def _delete(self, step: int, dry_run: bool) -> bool:
        root, name = self._steps.store(), f"step-{step}"
        try:
            if pending_saves(root.child(name)):
                return False
            if is_protected(root, name):
                self._leave_alone(step, "is write-protected")
                return False
            if not dry_run:
                delete_saves(root, name)
                self._forget(step)
        except CheckpointStorageError as error:
            self._leave_alone(step, f"cannot be deleted. {error}")
            self.failures.append(error)
            return False
        return True
