"""Looks at the folders `step-<n>` of a run. What is wrong with one says nothing of the others."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple

from ..api.opened import open_checkpoint, short_files
from ..commit.garbage import is_empty_folder
from ..commit.record import DCP_METADATA, MEGATRON_JSON, current_record, folder_time, save_folders
from ..concurrency import run_parallel
from ..errors import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointNotFoundError,
    CheckpointStorageError,
    CheckpointTimeoutError,
    abridge,
)
from ..loading.discover import locate
from ..storage.guarded_store import GuardedStore
from ..storage.location import Location, Storage
from ..storage.urls import url_below

_NUMBER = "(0|[1-9][0-9]*)"
STEP_FOLDER = re.compile(f"step-{_NUMBER}")
_MOST_PASSES = 4

Status = Literal["committed", "unfinished", "damaged", "foreign", "incomplete", "unreadable"]


class SavedStep(NamedTuple):
    """One step's folder. "committed" is about its metadata; only reading finds damaged data."""

    step: int
    status: Status
    metrics: Mapping[str, float] = {}
    saved_at: datetime | None = None


class Finding(NamedTuple):
    saved: SavedStep
    problem: str = ""


class Steps:
    def __init__(self, root: Location, storage: Storage, prefix: str = "step-") -> None:
        self.root, self.storage, self.prefix = storage.open(root).address(), storage, prefix

    def location(self, step: int) -> str:
        return url_below(self.root, f"{self.prefix}{step}")

    def store(self) -> GuardedStore:
        return self.storage.open(self.root)

    def numbers(self) -> list[int]:
        names = filter(None, map(re.compile(self.prefix + _NUMBER).fullmatch, self.store().list()))
        return sorted(int(name[1]) for name in names)

    def examine(self, steps: Iterable[int], *, briefly: bool = False) -> dict[int, Finding]:
        """Those that hold a save, from their commit records.

        `briefly` takes any step that has such a file for committed, without reading it.
        """
        store, steps = self.store(), sorted(steps)
        look = partial(_examine, store, self.prefix, briefly)
        found = store.run(partial(run_parallel, look, steps, store.concurrency)) if steps else []
        return {own.saved.step: own for own in found if own}

    def scan(self) -> dict[int, Finding]:
        """All steps. Beside a trainer, one look could miss the old step and the new one too."""
        found: dict[int, Finding] = {}
        for _ in range(_MOST_PASSES):
            listed = set(self.numbers())
            settled = {n: own for n, own in found.items() if own.saved.status != "unfinished"}
            fresh = self.examine(listed - settled.keys())
            before, found = found, {n: settled[n] for n in listed & settled.keys()} | fresh
            if found == before and listed == set(self.numbers()):
                break
        return dict(sorted(found.items()))

    def latest(self) -> int | None:
        finished = (step for step, own in self.scan().items() if own.saved.status != "unfinished")
        return max(finished, default=None)


class FileCheck:
    """Tells whether a committed step is whole: its files are there, with the right sizes."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        # Of whole steps. Reading a large index again would take the GIL from training.
        self.sizes: dict[int, Mapping[str, int | None]] = {}

    def __call__(self, step: int) -> Finding | None:
        # A trainer may be replacing or deleting the step just now, so a fault must repeat.
        found = self._look(step)
        return self._look(step) if found and found.problem else found

    def _look(self, step: int) -> Finding | None:
        found = self._steps.examine([step]).get(step)
        if found is None or found.saved.status != "committed":
            return found
        try:
            if step not in self.sizes or not self._has_sizes(step, self.sizes[step]):
                self.sizes.pop(step, None)
                self._check_anew(step)
        except CheckpointTimeoutError:
            raise
        except (CheckpointCorruptError, CheckpointNotFoundError) as error:
            return Finding(found.saved._replace(status="incomplete"), str(error))
        except CheckpointStorageError as error:
            return Finding(found.saved._replace(status="unreadable"), str(error))
        except CheckpointingException:
            return found  # Its format has no reader here, so its commit record must do.
        return found

    def _has_sizes(self, step: int, sizes: Mapping[str, int | None]) -> bool:
        store = self._steps.store().child(f"{self._steps.prefix}{step}")
        now = store.run(partial(run_parallel, store.size, list(sizes), store.concurrency))
        return now == list(sizes.values())

    def _check_anew(self, step: int) -> None:
        files = open_checkpoint(self._steps.location(step), **self._steps.storage.keywords).files()
        # Opening has checked that one, unless a commit was cut short and its draft stands for it.
        if faults := [name for name in short_files(files) if name != DCP_METADATA]:
            raise CheckpointCorruptError(f"Files are missing or too short: {abridge(faults, 3)}")
        self.sizes[step] = {file.name: file.size for file in files}


def _examine(root: GuardedStore, prefix: str, briefly: bool, step: int) -> Finding | None:
    try:
        saved = _status(root, prefix, briefly, step)
    except CheckpointTimeoutError:
        raise
    except CheckpointStorageError as error:
        return Finding(SavedStep(step, "unreadable"), str(error))
    except CheckpointingException as error:
        return Finding(SavedStep(step, "damaged"), str(error))
    problems = {"damaged": "Its commit record is lost", "foreign": "Another library wrote it"}
    return saved and Finding(saved, problems.get(saved.status, ""))


def _status(root: GuardedStore, prefix: str, briefly: bool, step: int) -> SavedStep | None:
    store = root.child(name := f"{prefix}{step}")
    if briefly and store.size(DCP_METADATA):
        return SavedStep(step, "committed")
    if record := current_record(store):
        return SavedStep(step, "committed", record.metrics, folder_time(record.folder))
    if folders := save_folders(store):
        is_marked = any(store.size(file) is not None for file in (DCP_METADATA, MEGATRON_JSON))
        if is_marked and current_record(store):  # It was committed between the two looks.
            return _status(root, prefix, briefly, step)
        return SavedStep(
            step, "damaged" if is_marked else "unfinished", {}, folder_time(folders[-1])
        )
    try:
        record = locate(store, verify=False).record
    except CheckpointNotFoundError:
        # A save that failed, or a deletion that was cut short, leaves an empty folder.
        return SavedStep(step, "unfinished") if is_empty_folder(root, name) else None
    if record:  # A whole save fitted between the looks.
        return _status(root, prefix, briefly, step)
    return SavedStep(step, "foreign")
