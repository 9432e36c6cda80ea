"""Lightning's paths may name our directories, its own files, or its links to either."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from fsspec.core import url_to_fs

from ..api.local import check_is_distributed_checkpoint
from ..commit.garbage import delete_saves, is_link
from ..commit.record import DCP_METADATA, current_record, folder_time, save_folders
from ..errors import CheckpointingException, CheckpointStorageError
from ..reporting import log
from ..storage.guard import guard_location
from ..storage.location import StorageOptions, open_store
from ..storage.store import Store

_LIGHTNINGS_OWN = "meta.pt"  # In the only kind of directory that Lightning itself reads.


def is_ours(path: str, options: StorageOptions) -> bool:
    """Whether we have saved there, or have begun to."""
    if path.startswith(("http://", "https://")):
        return False
    guard = guard_location(path, options)
    store = guard.store

    def is_ours_but_damaged() -> bool:
        return bool(save_folders(store)) and store.size(_LIGHTNINGS_OWN) is None

    return guard.run(lambda: _holds_our_save(store) or is_ours_but_damaged())


def names_in(folder: str, options: StorageOptions) -> list[str]:
    guard = guard_location(folder, options)
    return guard.run(guard.store.list)


def is_unfinished(path: str, options: StorageOptions) -> bool:
    """Whether a save of ours began there and none was committed. A damaged one is finished."""
    place = _on_disk(path, options)
    if place and (_is_empty_directory(place) or (place.is_symlink() and not place.exists())):
        return True
    return is_ours(path, options) and not check_is_distributed_checkpoint(
        path, storage_options=options
    )


def saved_at(path: str, options: StorageOptions) -> float | None:
    """When the checkpoint there was saved, whoever wrote it; None if there is none."""
    guard = guard_location(path, options)
    # A directory has no time in a bucket, and on a disk an unfinished save changes it.
    if is_ours(path, options) and (record := guard.run(lambda: current_record(guard.store))):
        return folder_time(record.folder).timestamp()
    filesystem, name = url_to_fs(path, **options or {})
    for file in (f"{name}/{DCP_METADATA}", name):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return float(filesystem.modified(file).timestamp())
    return None


def stand_in_for(path: str, options: StorageOptions) -> str | None:
    """Where to save first, if `path` is a local file or a link to a neighbouring checkpoint."""
    if (place := _on_disk(path, options)) is None:
        return None
    is_alias = place.is_symlink() and place.parent.resolve() in place.resolve().parents
    return str(place.with_name(f".{place.name}.new")) if is_alias or place.is_file() else None


def replace_with(stand_in: str, path: str) -> None:
    """A directory cannot take a file's place in one step, but it is whole before the file goes."""
    folder, name = os.path.split(open_store(path).path())
    store = open_store(folder)
    try:
        store.delete_file(name)
        store.promote(os.path.basename(stand_in), name)
    except CheckpointingException as error:
        raise CheckpointStorageError(
            f"The checkpoint is saved as {stand_in}, but cannot replace {path}: {error}"
        ) from error


def delete(path: str, options: StorageOptions) -> None:
    """Delete the file or link, or our files in the directory. Training goes on if that fails."""
    folder, name = os.path.split(open_store(path, options).address().rstrip("/"))
    guard = guard_location(folder, options)
    store = guard.store

    def work() -> None:
        if is_link(store, name) or store.size(name) is not None:
            store.delete_file(name)
        elif _holds_our_save(store.child(name)) or not store.list(name):
            delete_saves(store, name)
        else:
            log.warning("%s stays, since dist_ckpt did not write it", store.path(name))

    try:
        guard.run(work)
    except CheckpointingException as error:
        log.warning("The old checkpoint %s stays: %s", store.path(name), error)


def delete_if_empty(path: str, options: StorageOptions) -> None:
    """Lightning would take the directory that a failed save leaves for a checkpoint."""
    if (place := _on_disk(path, options)) and _is_empty_directory(place):
        delete(path, options)


def _on_disk(path: str, options: StorageOptions) -> Path | None:
    """Only there can a path be a link or an empty directory, and a directory be renamed."""
    store = open_store(path, options)
    return None if store.is_remote else Path(store.path())


def _is_empty_directory(place: Path) -> bool:
    return place.is_dir() and not os.listdir(place)


def _holds_our_save(store: Store) -> bool:
    if not save_folders(store):
        return False
    # A save that failed leaves its folder beside the other library's checkpoint that is there.
    return store.size(DCP_METADATA) is None or current_record(store) is not None
