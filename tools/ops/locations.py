"""Finds the checkpoint that a location stands for, and relates locations to one another."""

from __future__ import annotations

import os

from dist_ckpt import (
    CheckpointingException,
    CheckpointNotFoundError,
    CheckpointStorageError,
    RunFolder,
    Store,
    check_is_distributed_checkpoint,
    open_store,
)
from dist_ckpt.storage.location import Location, StorageOptions
from dist_ckpt.storage.urls import url_above, url_below

_TRACKER = "latest_checkpointed_iteration.txt"


def resolve(location: Location, storage_options: StorageOptions) -> tuple[str, list[str]]:
    """The newest checkpoint of a run folder, with a note that says so; else the location.

    The result is an address, which may hold credentials and must not be shown.
    """
    store = open_store(location, storage_options)
    if store.size(_TRACKER) is not None:
        name, reason = _tracked_folder(store), f"which {_TRACKER} names"
    elif (step := _newest_step(store, storage_options)) is not None:
        name, reason = f"step-{step}", "the newest checkpoint of the run"
    else:
        return store.address(), []
    return url_below(store.address(), name), [f"Using {store.path(name)}, {reason}"]


def _newest_step(store: Store, storage_options: StorageOptions) -> int | None:
    address = store.address()
    try:
        step = RunFolder(address, storage_options=storage_options).latest_step()
    except CheckpointStorageError:
        return None  # Opening needs no listing, and reports any other trouble with the storage.
    if step is None or check_is_distributed_checkpoint(address, storage_options=storage_options):
        return None
    return step


def _tracked_folder(store: Store) -> str:
    data = store.read_bytes(_TRACKER, 0, min(store.existing_size(_TRACKER), 100))
    text = data.decode("utf-8-sig", "replace").strip().lower()
    if text != "release" and not text.isdecimal():
        raise CheckpointNotFoundError(
            f"{store.path(_TRACKER)} holds {text!r}, which is neither an iteration nor 'release'; "
            "give the folder of one checkpoint"
        )
    name = text if text == "release" else f"iter_{int(text):07d}"
    if store.list(verl := f"global_step_{text}") and not store.list(name):
        return f"{verl}/actor" if store.list(f"{verl}/actor") else verl
    if not store.list(name):
        raise CheckpointNotFoundError(
            f"{store.path(_TRACKER)} names {name}, which is missing or empty; "
            "give the folder of one checkpoint"
        )
    return name


def is_remote(path: str) -> bool:
    return "://" in path


def canonical(path: str) -> str:
    """One spelling for all that lead to the same place."""
    return path.rstrip("/") if is_remote(path) else os.path.realpath(path)


def open_file(location: Location, storage_options: StorageOptions) -> tuple[Store, str]:
    """The folder that holds a file, and the file's name in it."""
    store = open_store(location, storage_options)
    folder = store.parent()
    if folder is None:
        raise CheckpointingException(f"{store.path()} is not the name of a file")
    return folder, url_above(store.path())[1]
