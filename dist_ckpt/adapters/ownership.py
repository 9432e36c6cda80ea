"""Optimizer state that only the rank which updates a parameter holds, as with Muon.

Under the layout that saved it, a load gives such state to the ranks that held it. Under another,
nobody knows yet who will update what, so every rank gets a copy. The copies that then stay as they
were loaded, while another rank's changes, are stale, and later saves leave them out.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compat import write_count
from ..runtime import runtime
from ..serialization.fingerprint import fingerprint
from ..state.kinds import Kind, entries, is_dtensor, kind_of


@dataclass
class _Loaded:
    sign: Callable[[Any], object]
    signatures: dict[int, object]  # By the parameter's id, until its state changes.
    stale: set[int] = field(default_factory=set)


class _ByOptimizer(weakref.WeakKeyDictionary[Any, _Loaded]):
    """What this process has loaded."""


def note_loaded(optimizer: Any, *, has_owners: bool) -> None:
    """Comparing the values takes a pass over them, so it is done only where owners are known."""
    sign = fingerprint if has_owners else _versions
    states: Mapping[Any, Any] = getattr(optimizer, "state", {})
    whole = {
        p: own for p, own in states.items() if isinstance(p, torch.Tensor) and not is_dtensor(p)
    }
    runtime.part(_ByOptimizer)[optimizer] = _Loaded(
        sign, {id(p): sign(own) for p, own in whole.items()}
    )


def untouched_state(optimizer: Any, now_stale: Collection[int]) -> tuple[set[int], set[int]]:
    """The ids of the parameters whose state is as loaded, and of those that are known as stale."""
    loaded = runtime.part(_ByOptimizer).get(optimizer)
    if loaded is None or not loaded.signatures:
        return set(), set()
    loaded.signatures = {
        id(p): signature
        for p, own in optimizer.state.items()
        if id(p) in loaded.signatures
        and (signature := loaded.sign(own)) == loaded.signatures[id(p)]
    }
    loaded.stale = loaded.signatures.keys() & {*loaded.stale, *now_stale}
    return set(loaded.signatures), loaded.stale


def _versions(value: Any) -> object:
    """All ranks run the same code, so updates that show in one rank's versions show in all."""
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or write_count(value)
    if kind_of(value) is Kind.CONTAINER:
        return [_versions(child) for _, child in entries(value)]
    return fingerprint(value)
