"""Finds the checkpoint that a location stands for, and relates locations to one another."""

from __future__ import annotations

from dist_ckpt import (
    CheckpointNotFoundError,
    CheckpointStorageError,
    Store,
)
from dist_ckpt.api.local import holds_checkpoint
from dist_ckpt.loading.discover import locate
from dist_ckpt.storage.guarded_store import GuardedStore
from dist_ckpt.storage.location import Location
from dist_ckpt.storage.location import Storage as Storage
from dist_ckpt.storage.urls import url_below
from dist_ckpt.training.steps import Steps

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # In the place of an iteration: weights alone, in a folder of that name.


def resolve(location: Location, storage: Storage) -> tuple[str, list[str]]:
    """The newest checkpoint of a run folder, with a note that says so; else the location.

    The result is an address, which may hold credentials and must not be shown.
    """
    store = storage.open(location)
    if store.size(TRACKER) is not None:
        name, reason = _tracked_folder(store), f"which {TRACKER} names"
    elif name := _newest_step(store, storage):
        reason = "the newest checkpoint of the run"
    else:
        return store.address(), []
    return url_below(store.address(), name), [f"Using {store.path(name)}, {reason}"]


def _newest_step(store: GuardedStore, storage: Storage) -> str:
    """The name of its folder, in a manager's run or in that of a Hugging Face Trainer."""
    for prefix in ("step-", "checkpoint-"):
        try:
            step = Steps(store.address(), storage, prefix).latest()
        except CheckpointStorageError:
            break  # Opening needs no listing, and reports any other trouble with the storage.
        if step is not None:
            # A Trainer's script often saves the final model beside the checkpoints.
            is_own = holds_checkpoint(store) if prefix == "step-" else _opens(store)
            return "" if is_own else f"{prefix}{step}"
    return ""


def _opens(store: GuardedStore) -> bool:
    try:
        locate(store, verify=False)
    except CheckpointNotFoundError:
        return False
    return True


def tracked_text(store: Store) -> str:
    data = store.read_bytes(TRACKER, 0, min(store.existing_size(TRACKER), 100))
    return data.decode("utf-8-sig", "replace").strip().lower()


def _tracked_folder(store: Store) -> str:
    text = tracked_text(store)
    if text != RELEASE and not text.isdecimal():
        raise CheckpointNotFoundError(
            f"{store.path(TRACKER)} holds {text!r}, which is neither an iteration nor 'release'; "
            "give the folder of one checkpoint"
        )
    name = text if text == RELEASE else f"iter_{int(text):07d}"
    if store.list(verl := f"global_step_{text}") and not store.list(name):
        return f"{verl}/actor" if store.list(f"{verl}/actor") else verl
    if not store.list(name):
        raise CheckpointNotFoundError(
            f"{store.path(TRACKER)} names {name}, which is missing or empty; "
            "give the folder of one checkpoint"
        )
    return name
