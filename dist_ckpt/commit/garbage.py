"""Deletes saves: those that were replaced, those that never finished, and whole checkpoints.

A folder goes only once it can never be current: its save has lost its claim, and with it the means
to finish a commit that it had begun. Saves of one process leave each other's claims alone.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..concurrency import run_parallel
from ..errors import CheckpointingException
from ..storage.store import Store
from .record import (
    CLAIM,
    COMMON_PT,
    DCP_METADATA,
    DRAFT,
    INDEX,
    INTEGRITY,
    MEGATRON_JSON,
    current_record,
    is_save_folder,
    save_folders,
)


class FoldersInUse:
    """The folders that this process's unfinished saves need: their own, and any to roll back to."""

    def __init__(self) -> None:
        self._by_save: dict[str, set[str]] = {}
        self._lock = threading.Lock()

    def hold(self, save: str, *others: str) -> None:
        with self._lock:
            self._by_save[save] = {save, *others}

    def release(self, save: str) -> None:
        with self._lock:
            self._by_save.pop(save, None)

    def unused(self, folders: Sequence[str]) -> list[str]:
        with self._lock:
            used = set().union(*self._by_save.values())
        return [folder for folder in folders if folder not in used]


class Collector:
    """Deletes for one save. What it cannot delete is a warning, and the next save's work."""

    def __init__(self, store: Store, in_use: FoldersInUse, warnings: list[str]) -> None:
        self._store, self._in_use, self._warnings = store, in_use, warnings

    @contextmanager
    def warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointingException as error:
            self._warnings.append(f"Files of an earlier save were left behind: {error}")

    def clear(self, delete: Callable[[str], None], names: Sequence[str]) -> None:
        with self.warning_on_failure():
            run_parallel(delete, names, self._store.concurrency)

    def sweep(self, folders: Sequence[str]) -> None:
        """Where commits rename: delete these saves, but for the current one and those in use.

        One of them may be another job's, about to commit. A commit makes its draft, checks its
        claim, then renames the draft. So once the claim and then the draft are gone, that save is
        either current already or never will be.
        """
        if not (folders := self._in_use.unused(folders)):
            return
        first_look = self._current_folder()
        for folder in folders:
            save = self._store.child(folder)
            save.delete(CLAIM)
            if folder != first_look:
                save.delete(DRAFT + DCP_METADATA)
        # Between the looks: if both see a commit that is then undone, this sees what it restores.
        folders = self._in_use.unused(folders)
        second_look = self._current_folder()
        for folder in folders:
            if folder not in (first_look, second_look):
                self._store.delete(folder)

    def withdraw(self, folder: str, *, may_delete: bool) -> bool:
        """Where commits put: take a save's claim away, and its files if it has no index yet.

        Returns False if it keeps its claim, so that it could still commit.
        """
        save, is_withdrawn = self._store.child(folder), False
        with self.warning_on_failure():
            save.delete_file(CLAIM)
            is_withdrawn = True
        if is_withdrawn and may_delete and save.size(INDEX) is None:
            self.clear(self._store.delete, [folder])
        return is_withdrawn

    def delete_foreign(self, names: Sequence[str]) -> None:
        """Unless that library has saved here again since, which reuses the names."""
        if names and self._current_folder():
            run_parallel(self._store.delete, names, self._store.concurrency)

    def _current_folder(self) -> str | None:
        record = current_record(self._store)
        return record.folder if record else None


def is_link(store: Store, name: str) -> bool:
    return bool(store._on_disk(os.path.islink, name))


def is_empty_folder(store: Store, name: str) -> bool:
    is_folder = store._on_disk(os.path.isdir, name)
    return (store.size(name) is None if is_folder is None else is_folder) and not store.list(name)


def is_protected(store: Store, name: str) -> bool:
    """Whether a checkpoint's folders forbid writing. Deleting only a part would destroy it."""

    def look(place: Path) -> bool:
        folders = [place, *(place / folder for folder in save_folders(store.child(name)))]
        # The mode counts for root too, whom it does not bind.
        return any(
            not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK, effective_ids=True))
            for path in filter(os.path.isdir, folders)
        )

    return not is_link(store, name) and bool(store._on_disk(look, name))


def delete_save(location: Store, folder: str) -> None:
    if not location.has_atomic_put:  # Without DCP_METADATA, a draft of it stands for a commit.
        location.child(folder).delete_file(DRAFT + DCP_METADATA)
    location.delete(folder)


def delete_saves(store: Store, name: str) -> None:
    """Delete our checkpoint in the folder `name`, and the folder unless other files are in it."""
    if is_link(store, name):  # What it leads to belongs to another run.
        store.delete_file(name)
        return
    location = store.child(name)
    inside = location.list()
    # The commit record goes before the data, so that what a crash leaves counts as unfinished.
    for file in (MEGATRON_JSON, DCP_METADATA, COMMON_PT, INTEGRITY):
        if file in inside:
            location.delete_file(file)
    for folder in filter(is_save_folder, inside):
        delete_save(location, folder)
    if not location.list():
        store.delete(name)
