"""Lightning's paths may name our directories, its own files, or its links to either."""

from __future__ import annotations

import os
from pathlib import Path

from ..api.local import watch_location
from ..engine.reporting import log
from ..errors import CheckpointingException, CheckpointStorageError
from ..storage.commit import delete_saves, is_link
from ..storage.location import StorageOptions, open_store
from ..storage.record import METADATA, current_record, save_folders
from ..storage.store import Store


def is_ours(path: str, options: StorageOptions) -> bool:
    """Whether we have saved there, or have begun to."""
    if path.startswith(("http://", "https://")):
        return False
    watch = watch_location(path, options)
    return watch.run(lambda: _holds_our_save(watch.store))


def stand_in_for(path: str, options: StorageOptions) -> str | None:
    """Where to save first, if `path` is a local file or a link to a neighbouring checkpoint."""
    store = open_store(path, options)
    if store.is_remote:
        return None
    place = Path(store.path())
    if place.is_file() or (
        place.is_symlink() and place.parent.resolve() in place.resolve().parents
    ):
        return str(place.with_name(f".{place.name}.new"))
    return None


def replace_with(stand_in: str, path: str) -> None:
    """A directory cannot take a file's place in one step, but it is whole before the file goes."""
    place = open_store(path).path()
    try:
        os.unlink(place)
        os.rename(stand_in, place)
    except OSError as error:
        raise CheckpointStorageError(
            f"The checkpoint is saved as {stand_in}, but cannot replace {place}: {error}"
        ) from error


def delete(path: str, options: StorageOptions) -> None:
    """Delete the file or link, or our files in the directory. Training goes on if that fails."""
    folder, name = os.path.split(open_store(path, options).address().rstrip("/"))
    watch = watch_location(folder, options)
    store = watch.store

    def work() -> None:
        if is_link(store, name) or store.size(name) is not None:
            store.delete_file(name)
        elif _holds_our_save(store.within(name)) or not store.list(name):
            delete_saves(store, name)
        else:
            log.warning("%s stays, since dist_ckpt did not write it", store.path(name))

    try:
        watch.run(work)
    except CheckpointingException as error:
        log.warning("The old checkpoint %s stays: %s", store.path(name), error)


def delete_if_empty(path: str, options: StorageOptions) -> None:
    """Lightning would take the directory that a failed save leaves for a checkpoint."""
    store = open_store(path, options)
    if not store.is_remote and os.path.isdir(store.path()) and not os.listdir(store.path()):
        delete(path, options)


def _holds_our_save(store: Store) -> bool:
    if not save_folders(store):
        return False
    # A save that failed leaves its folder beside the other library's checkpoint that is there.
    return store.size(METADATA) is None or current_record(store) is not None
