"""Replaces the weights in a folder, named and indexed as transformers expects.

No shard replaces a file, so an index stays true until it is replaced. A journal names the files
that a run is to add or make obsolete. Those of them that readers do not use at the end are
deleted, by the next run if this one dies.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from dist_ckpt.plugins.toolkit import (
    DRAFT_PREFIX,
    CheckpointingException,
    Store,
    clean_up,
    delete_drafts,
    leftover_drafts,
    publish_file,
)

from .strategy import INDEX, SINGLE, SUFFIX

_JOURNAL = f"{DRAFT_PREFIX}journal"


def new_names(store: Store, count: int) -> list[str]:
    return [SINGLE] if count == 1 else shard_names(store, count)


def shard_names(store: Store, count: int) -> list[str]:
    taken, tag = {*store.list(), *_indexed(store)}, ""
    while True:
        names = [f"model{tag}-{n + 1:05d}-of-{count:05d}{SUFFIX}" for n in range(count)]
        if taken.isdisjoint(names):
            return names
        tag = f"-{uuid.uuid4().hex[:8]}"


def old_names(store: Store) -> list[str]:
    return [*_indexed(store), SINGLE]


class Replacement:
    """Begins to replace the weights with files of these names. Leaving `stack` tidies up."""

    def __init__(self, store: Store, names: Sequence[str], stack: ExitStack) -> None:
        self._store, self._is_in_doubt = store, False
        stack.callback(clean_up, lambda: None if self._is_in_doubt else clear(store))
        store.write_bytes(_JOURNAL, json.dumps([*names, *old_names(store), INDEX]).encode())

    def publish_index(self, weight_map: Mapping[str, str], total_size: int) -> None:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        # A write that has failed or timed out may yet land, so both sets of files then stay.
        self._is_in_doubt = True
        publish_file(self._store, INDEX, json.dumps(index, indent=2).encode() + b"\n")
        self._is_in_doubt = False
        self._store.delete_file(SINGLE)  # Until now, readers preferred it to the index.


def leftovers(store: Store) -> list[str]:
    return [*leftover_drafts(store), *_unused(store), _JOURNAL]


def clear(store: Store) -> None:
    """Delete the `leftovers`: the journal last, since it answers for the others."""
    delete_drafts(store)
    for name in (*_unused(store), _JOURNAL):
        if store.size(name) is not None:
            store.delete_file(name)


def _unused(store: Store) -> list[str]:
    if store.size(_JOURNAL) is None:
        return []
    try:
        names = json.loads(store.read_bytes(_JOURNAL))
    except ValueError:
        return []  # It was cut short, so nothing came after it.
    in_use = [SINGLE] if store.size(SINGLE) is not None else [INDEX, *_indexed(store)]
    return [name for name in names if name.endswith((SUFFIX, INDEX)) and name not in in_use]


def _indexed(store: Store) -> list[str]:
    """The shards that the index names. One that cannot be read vouches for none."""
    if store.size(INDEX) is None:
        return []
    try:
        names = set(json.loads(store.read_bytes(INDEX))["weight_map"].values())
        return sorted(name for name in names if name.endswith(SUFFIX) and "/" not in name)
    except CheckpointingException:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
