"""Brings one rank its common state: its own entries, with plain tensors read into the request's."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from ..adapters.destinations import allocate, request
from ..adapters.load_context import LoadContext
from ..errors import CheckpointLayoutError
from ..planning.layout import Copies
from ..state.kinds import ABSENT, Path, follow
from ..state.leaves import InferredShard, StateDict
from ..state.notes import HOLDERS
from ..state.tree import StateTree
from ..state.values import with_values
from .source import CheckpointSource


def entries_of_some(stored: LoadContext) -> dict[Path, list[int]]:
    """The entries that not all ranks had, each with those that did."""
    return dict(stored.notes.get(HOLDERS, {}).get("ranks", {}))


def entries_of_others(
    stored: LoadContext,
    named: Container[Path],
    named_anywhere: Container[Path],
    *,
    keep_first: bool,
) -> set[Path]:
    """What this rank must not get. It would keep a stale copy, and save that the next time.

    It gets what its request names, and what it had itself. At another world size it also gets what
    no request names. The first rank's entries are for all, as when only that rank keeps a record,
    unless this one has entries of its own beside them. With `keep_first` that counts only within
    restored objects.
    """
    is_same_size, holders = stored.saved_size == stored.size, entries_of_some(stored)
    own = {
        path
        for path, ranks in holders.items()
        if path in named or (is_same_size and stored.rank in ranks)
    }
    divided = {path[:-1] for path in own if holders[path][0] != 0}

    def is_given(path: Path) -> bool:
        is_kept = keep_first and not _is_within(path[:-1], stored.objects)
        if holders[path][0] == 0 and (is_kept or path[:-1] not in divided):
            return True
        return not is_same_size and path not in named_anywhere

    return {path for path in holders if path not in own and not is_given(path)}


def read_own_values(
    source: CheckpointSource,
    stored: LoadContext,
    tree: StateTree,
    others: Collection[Path],
    unasked: Collection[str],
) -> StateDict:
    """A plain tensor that has a place in the request never passes through other memory."""
    changes: dict[Path, Any] = {}
    skipped: list[str] = []
    wanted: dict[str, Any] = {}
    subclasses, leaves = new_subclasses(stored, unasked)
    is_taken = not stored.taken <= source.tensors.keys()
    if not source.is_foreign and (is_taken or others or tree.has_plain_tensors):
        places = (place for place in stored.placed.values() if place[0] not in stored.of_stage)
        targets = tree.free_targets(dict(places))
        for key, (path, _) in stored.placed.items():
            if (target := targets.get(path)) is not None:
                wanted[key] = target
            elif key not in stored.taken and not _is_within(path, others):
                continue
            skipped.append(key)
            changes[path] = target
    common = with_values(source.read_common(skipped), changes | subclasses)
    common = with_values(common, stored.of_stage)
    source.fill_plain(wanted)
    if leaves:
        source.read(leaves)
    return without_entries(common, others)


def new_subclasses(
    stored: LoadContext, keys: Collection[str]
) -> tuple[dict[Path, Any], list[InferredShard]]:
    """Those that stood among plain values, by path, with their leaves. They come back there too."""
    made, leaves = {}, []
    for key in keys:
        path = stored.places[key]
        try:
            made[path] = allocate(stored, key)
        except CheckpointLayoutError as error:
            if _is_within(path, stored.objects):
                raise
            stored.warnings.append(f"{error}. It is left out")
        else:
            leaves += request(stored, key, made[path], Copies.FIRST)
    return made, leaves


def without_entries(common: StateDict, others: Collection[Path]) -> StateDict:
    gone = {path: ABSENT for path in others if follow(common, path) is not ABSENT}
    result: StateDict = with_values(common, gone)
    return result


def _is_within(path: Path, others: Collection[Path]) -> bool:
    return bool(others) and any(path[: length + 1] in others for length in range(len(path)))
