"""Lightning's paths may name our directories, its own files, or its links to either."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from fsspec.core import url_to_fs

from ..api.local import holds_checkpoint
from ..commit.garbage import delete_saves, is_link
from ..commit.record import DCP_METADATA, current_record, folder_time, save_folders
from ..errors import CheckpointingException, CheckpointStorageError
from ..reporting import log
from ..storage.location import Storage
from ..storage.store import Store
from ..storage.urls import redact_url

_LIGHTNINGS_OWN = "meta.pt"  # In the only kind of directory that Lightning itself reads.


def is_ours(path: str, storage: Storage) -> bool:
    """Whether we have saved there, or have begun to."""
    if path.startswith(("http://", "https://")):
        return False
    store = storage.open(path)
    may_be_damaged = bool(save_folders(store)) and store.size(_LIGHTNINGS_OWN) is None
    return may_be_damaged or _holds_our_save(store)


def is_unfinished(path: str, storage: Storage) -> bool:
    """Whether a save of ours began there and none was committed. A damaged one is finished."""
    store = storage.open(path)
    if store._on_disk(lambda place: _is_empty_directory(place) or _is_broken_link(place)):
        return True
    return is_ours(path, storage) and not holds_checkpoint(store)


def saved_at(path: str, storage: Storage) -> float | None:
    """When the checkpoint there was saved, whoever wrote it; None if there is none."""
    store = storage.open(path)
    # A directory has no time in a bucket, and on a disk an unfinished save changes it.
    if is_ours(path, storage) and (record := current_record(store)):
        return folder_time(record.folder).timestamp()

    def modified() -> float | None:
        filesystem, name = url_to_fs(path, **storage.options or {})
        for file in (f"{name}/{DCP_METADATA}", name):
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return float(filesystem.modified(file).timestamp())
        return None

    return store.run(modified)


def stand_in_for(path: str, storage: Storage) -> str | None:
    """Where to save first, if `path` is a local file or a link to a neighbouring checkpoint."""

    def beside(place: Path) -> str | None:
        is_alias = place.is_symlink() and place.parent.resolve() in place.resolve().parents
        return str(place.with_name(f".{place.name}.new")) if is_alias or place.is_file() else None

    return storage.open(path)._on_disk(beside)


def replace_with(stand_in: str, path: str, storage: Storage) -> None:
    """A directory cannot take a file's place in one step, but it is whole before the file goes."""
    folder, name = storage.open_file(path)
    try:
        folder.delete_file(name)
        folder.promote(os.path.basename(stand_in), name)
    except CheckpointingException as error:
        raise CheckpointStorageError(
            f"The checkpoint is saved as {stand_in}, but cannot replace {path}: {error}"
        ) from error


def delete(path: str, storage: Storage, *, only_if_empty: bool = False) -> None:
    """Delete the file or link, or our files in the directory. Training goes on if that fails."""
    try:
        folder, name = storage.open_file(path)
        if only_if_empty and not folder._on_disk(_is_empty_directory, name):
            return
        if is_link(folder, name) or folder.size(name) is not None:
            folder.delete_file(name)
        elif _holds_our_save(folder.child(name)) or not folder.list(name):
            delete_saves(folder, name)
        else:
            log.warning("%s stays, since dist_ckpt did not write it", folder.path(name))
    except CheckpointingException as error:
        log.warning("The old checkpoint %s stays: %s", redact_url(path), error)


def _is_empty_directory(place: Path) -> bool:
    return place.is_dir() and not os.listdir(place)


def _is_broken_link(place: Path) -> bool:
    return place.is_symlink() and not place.exists()


def _holds_our_save(store: Store) -> bool:
    if not save_folders(store):
        return False
    # A save that failed leaves its folder beside the other library's checkpoint that is there.
    return store.size(DCP_METADATA) is None or current_record(store) is not None
