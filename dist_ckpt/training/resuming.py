"""Finds the newest step of a run that loads, and loads it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..api.load import load
from ..distributed.rounds import CollectiveCall
from ..errors import (
    AccessDeniedError,
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointNotFoundError,
    abridge,
)
from ..local_tier.restoring import LocalSteps
from ..planning.matching import RAISING, parse_strict
from ..reporting import issue_warnings, log
from ..state.restoring import LiveState, write_back
from ..storage.location import Location
from .run_folder import RunFolder
from .steps import SavedStep

_MOST_VANISHED = 10  # Steps that are pruned, one after another, under one `restore`.


@dataclass
class Resumption:
    """One `restore`. All ranks take the same way through it, since they get the same errors."""

    folder: RunFolder | None
    local: LocalSteps | None
    begin: Callable[[], CollectiveCall]
    state: dict[Any, Any]
    options: Mapping[str, Any]
    # What it has found in the root.
    finished: dict[int, SavedStep] = field(default_factory=dict)
    errors: dict[int, CheckpointingException] = field(default_factory=dict)
    metrics: Mapping[str, float] | None = None
    _notes: list[str] = field(default_factory=list)
    _vanished: list[CheckpointingException] = field(default_factory=list)

    def run(self, step: int | None) -> int | None:
        local = self.local
        nearby = local.newest(step) if local else None
        self._look(from_scratch=step is None and nearby is None, above=nearby)
        while True:
            usable = self.finished.keys() - self.errors.keys() if step is None else {step}
            in_root = max(usable, default=None) if self.folder else None
            nearby = local.newest(step) if local else None
            if local and nearby is not None and (in_root is None or nearby >= in_root):
                if loaded := local.load(nearby, self._load, self._notes):
                    self.metrics = local.metrics
                    if step is None:
                        self._note_more_recent(nearby)
                    return self._finish(nearby, loaded[0])
                if not self.finished:
                    self._look(from_scratch=False)
            elif self.folder is None or in_root is None:
                self._give_up(step)
                return None
            elif loaded := self._load_from_root(self.folder, in_root, is_named=step is not None):
                if step is None:
                    self._note_more_recent(in_root)
                if saved := self.finished.get(in_root):
                    self.metrics = saved.metrics
                if local:
                    local.note_served(in_root, "the root")
                return self._finish(in_root, loaded[0])

    def _load(self, location: Location) -> Any:
        state = self.state
        return load(
            LiveState(state) if isinstance(state, dict) else state, location, **self.options
        )

    def _load_from_root(self, folder: RunFolder, step: int, *, is_named: bool) -> list[Any]:
        """What `load` gave, or nothing."""
        try:
            return [self._load(folder.location(step))]
        except (CheckpointCorruptError, CheckpointNotFoundError, AccessDeniedError) as error:
            if is_named or len(self._vanished) == _MOST_VANISHED:
                raise
            chosen = self.finished[step]
            self._look(from_scratch=False)
            if step not in self.finished or self.finished[step].saved_at != chosen.saved_at:
                log.info("Step %d was pruned or replaced while it was being read", step)
                self._vanished.append(error)
            else:
                self.errors[step] = error
                self._notes.append(f"The checkpoint of step {step} cannot be used: {error}")
                log.error("%s", self._notes[-1])
            return []

    def _finish(self, step: int, loaded: Any) -> int:
        untouched = write_back(self.state, loaded[0] if isinstance(loaded, tuple) else loaded)
        if untouched and parse_strict(self.options.get("strict", True)) in RAISING:
            self._notes.append(f"It lacks {abridge(untouched)}, whose values stay as they are")
        self._notes = [f"Resuming from step {step}. {note}" for note in self._notes]
        return step

    def warn(self) -> None:
        issue_warnings(self._notes)

    def _give_up(self, step: int | None) -> None:
        """Returns only if the run may start from scratch."""
        if denied := [own for own in self.errors.values() if isinstance(own, AccessDeniedError)]:
            raise denied[0]
        local = self.local
        # With a root, a local step that is lost is no worse than one that was never saved.
        if self.errors or (local and (local.has_changed_state or (local.lost and not self.folder))):
            raise CheckpointCorruptError(
                "No checkpoint of the run can be used; move them away to start from scratch.\n"
                + abridge(self._notes, separator="\n")
            )
        if self._vanished:
            raise self._vanished[-1]
        if step is not None:
            raise CheckpointNotFoundError(f"No host has a checkpoint of step {step}")

    def _look(self, *, from_scratch: bool, above: int | None = None) -> None:
        """The first rank looks, for all. If we would start `from_scratch`, it says what else is.

        It finds nothing unless there is a step `above` that one.
        """
        if (folder := self.folder) is None:
            return

        def look() -> tuple[dict[int, SavedStep], list[str]]:
            # A scan of a distant root would take longer than the load from a local disk.
            if above is not None and max(folder._steps.numbers(), default=0) <= above:
                return {}, []
            found = folder.scan()
            steps = {saved.step: saved for saved in found if saved.status != "unfinished"}
            if steps or not from_scratch:
                return steps, []
            if found:
                log.warning("Starting from scratch: no save of this run was finished")
            others = folder.other_checkpoints()
            note = (
                f"Starting from scratch, although there are checkpoints at {abridge(others)}: "
                "only folders named step-<n> are restored. Rename one, or use dist_ckpt.load"
            )
            return {}, [note] if others else []

        with self.begin() as operation:
            self.finished, notes = operation.run_on_first("looking for checkpoints", look)
        self._notes += notes

    def _note_more_recent(self, step: int) -> None:
        """Of earlier steps that were saved after it, in either tier."""
        times = [(saved.step, saved.saved_at) for saved in self.finished.values()]
        times += self.local.times.items() if self.local else ()
        own = max((time for number, time in times if number == step and time), default=None)
        if newer := [n for n, time in times if n < step and own and time and time > own]:
            way_out = f"roll back to step {max(newer)}" if self.local else "move it away"
            self._notes.append(
                f"Step {max(newer)} was saved more recently. If step {step} is from an "
                f"abandoned run, {way_out}, or pass step={max(newer)}"
            )
