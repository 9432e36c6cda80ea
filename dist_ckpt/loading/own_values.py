"""Brings one rank its common state: its own entries, with plain tensors read into the request's."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from ..adapters.load_context import LoadContext
from ..planning.layout import Copies
from ..state.leaves import InferredShard, StateDict
from ..state.notes import HOLDERS
from ..state.tree import ABSENT, Path, StateTree, follow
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
    no request names. With `keep_first` it gets the first rank's entries outside restored objects.
    """
    is_same_size = stored.saved_size == stored.size

    def is_own(path: Path, ranks: list[int]) -> bool:
        is_in_object = any(path[:length] in stored.objects for length in range(len(path)))
        if path in named or (keep_first and ranks[0] == 0 and not is_in_object):
            return True
        return stored.rank in ranks if is_same_size else path not in named_anywhere

    return {path for path, ranks in entries_of_some(stored).items() if not is_own(path, ranks)}


def read_own_values(
    source: CheckpointSource, stored: LoadContext, tree: StateTree, others: Collection[Path]
) -> StateDict:
    """A plain tensor that has a place in the request never passes through other memory."""
    changes: dict[Path, Any] = {}
    skipped, leaves = [], []
    is_taken = not stored.taken <= source.tensors.keys()
    if not source.is_foreign and (is_taken or others or tree.has_plain_tensors):
        targets = tree.free_targets(dict(stored.placed.values()))
        for key, (path, info) in stored.placed.items():
            if (target := targets.get(path)) is not None:
                origin = (0,) * len(info.shape)
                leaves.append(InferredShard.of(key, target, info.shape, origin, 0, Copies.FIRST))
            elif key not in stored.taken and not _is_within(path, others):
                continue
            skipped.append(key)
            changes[path] = target
    common = with_values(source.read_common(skipped), changes)
    if leaves:
        source.read(leaves)
    return without_entries(common, others)


def without_entries(common: StateDict, others: Collection[Path]) -> StateDict:
    gone = {path: ABSENT for path in others if follow(common, path) is not ABSENT}
    result: StateDict = with_values(common, gone)
    return result


def _is_within(path: Path, others: Collection[Path]) -> bool:
    return bool(others) and any(path[: length + 1] in others for length in range(len(path)))
