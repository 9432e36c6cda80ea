"""Puts what `load` returned into the state dict that it was given."""

from __future__ import annotations

from typing import Any

from .tree import ABSENT, Kind, entries, follow, kind_of


def write_back(given: Any, loaded: Any) -> Any:
    """`given` with the loaded values in it. Leaves, dicts and lists stay the same objects."""
    kind = kind_of(given)
    if loaded is ABSENT or kind is Kind.ADAPTED or kind is Kind.LOCAL:
        return given
    if kind in (Kind.TENSOR, Kind.OBJECT, Kind.FACTORY):
        given.data = loaded
        return given
    if kind is not Kind.CONTAINER or kind_of(loaded) is not Kind.CONTAINER:
        return loaded
    if isinstance(given, dict) != isinstance(loaded, dict):
        return loaded
    values = {key: _merged(follow(given, (key,)), value) for key, value in entries(loaded)}
    if isinstance(given, dict):
        given.update(values)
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
    return given if is_gap else write_back(given, loaded)
