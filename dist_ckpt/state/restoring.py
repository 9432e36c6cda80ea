"""Puts what `load` returned into the state dict that it was given."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .kinds import ABSENT, Kind, entries, follow, kind_of, kinds_in


class LiveState(dict[Any, Any]):
    """A request whose result goes back into the state, which must not gain other ranks' entries."""


def write_back(state: dict[Any, Any], loaded: dict[Any, Any]) -> list[str]:
    """Leaves, dicts and lists stay the same objects. Returns the entries that were not loaded."""
    untouched = list(_untouched(state, loaded, "state"))
    _restored(state, loaded)
    return untouched


def _untouched(given: Any, loaded: Any, path: str) -> Iterator[str]:
    for key, child in entries(given):
        stored, name = follow(loaded, (key,)), f"{path}[{key!r}]"
        if stored is ABSENT:
            # Empty containers, which DCP does not store, have no kinds.
            if kinds_in(child) & {Kind.PLAIN, Kind.BARE}:
                yield name
        elif isinstance(child, dict) and isinstance(stored, dict):
            yield from _untouched(child, stored, name)


def _restored(given: Any, loaded: Any) -> Any:
    kind = kind_of(given)
    if loaded is ABSENT or kind is Kind.ADAPTED or kind is Kind.LOCAL:
        return given
    if kind in (Kind.TENSOR, Kind.OBJECT, Kind.FACTORY):
        given.data = loaded
        return given
    if isinstance(given, torch.Generator) and isinstance(loaded, torch.Generator):
        return given.set_state(loaded.get_state()) if given.device == loaded.device else loaded
    if kind is not Kind.CONTAINER or kind_of(loaded) is not Kind.CONTAINER:
        return loaded
    if isinstance(given, dict) != isinstance(loaded, dict):
        return loaded
    values = {key: _merged(follow(given, (key,)), value) for key, value in entries(loaded)}
    if isinstance(given, dict):
        for key, value in values.items():  # A Counter's `update` would add.
            given[key] = value
    elif isinstance(given, list):
        given[:] = values.values()
    else:
        return type(loaded)(values.values())
    return given


def _merged(given: Any, loaded: Any) -> Any:
    if given is ABSENT:
        return loaded
    # A list keeps a gap where the checkpoint lacks a leaf.
    is_gap = loaded is None and kind_of(given) in (Kind.TENSOR, Kind.FACTORY)
    return given if is_gap else _restored(given, loaded)
