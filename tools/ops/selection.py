"""Chooses and renames keys by patterns, in which `*` stands for any text."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from dist_ckpt import CheckpointLayoutError, ShardedObject
from dist_ckpt.errors import text_of
from dist_ckpt.state.notes import SHARD_MARK

from .wording import nearest

Patterns = str | Sequence[str]

_BELOW = ("", ".*", "/*", f"{SHARD_MARK}*")


def capture(pattern: str, key: str) -> list[str] | None:
    """The text that each `*` stands for; None unless the pattern matches the whole key."""
    head, *rest = pattern.split("*")
    if not rest:
        return [] if key == head else None
    *middle, tail = rest
    position, end, texts = len(head), len(key) - len(tail), []
    if position > end or not key.startswith(head) or not key.endswith(tail):
        return None
    for literal in middle:
        found = key.find(literal, position, end)
        if found < 0:
            return None
        texts.append(key[position:found])
        position = found + len(literal)
    return [*texts, key[position:end]]


def array_key(unique_key: str) -> str:
    """The key that an object shares with those of the other ranks."""
    return ShardedObject.empty_from_unique_key(unique_key).key


class Filter:
    """A pattern also selects all that lies below the keys it matches."""

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self._include = [include] if isinstance(include, str) else list(include)
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self._unused = dict.fromkeys(self._include + self._exclude)
        self._seen: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._include or self._exclude)

    def accepts(self, key: str) -> bool:
        self._seen[key] = None
        included = self._matches(self._include, key) or not self._include
        return not self._matches(self._exclude, key) and included

    def would_accept(self, key: str) -> bool:
        """As `accepts`, for a name that is no key, and does not count as a use of a pattern."""
        return Filter(self._include, self._exclude).accepts(key)

    def prune(self, state: dict[Any, Any], prefix: str = "") -> dict[Any, Any]:
        """The accepted part of nested dicts, whose keys count as joined by dots."""
        if not self:
            return state
        kept = copy.copy(state)
        for key, value in state.items():
            if isinstance(value, dict) and value:
                kept[key] = self.prune(value, f"{prefix}{text_of(key)}.")
                if not kept[key]:
                    del kept[key]
            elif not self.accepts(f"{prefix}{text_of(key)}"):
                del kept[key]
        return kept

    def require_all_used(self) -> None:
        """A pattern that matched nothing is most likely mistyped."""
        for pattern in self._unused:
            raise CheckpointLayoutError(
                f"The pattern {pattern!r} matches no key{nearest(pattern, self._seen)}"
            )

    def _matches(self, patterns: Iterable[str], key: str) -> bool:
        matching = [
            pattern
            for pattern in patterns
            if any(capture(pattern + below, key) is not None for below in _BELOW)
        ]
        for pattern in matching:
            self._unused.pop(pattern, None)
        return bool(matching)


def new_names(keys: Collection[str], rules: Mapping[str, str]) -> dict[str, str]:
    """Each key's name by the first rule that matches it. A rule without `*` replaces a prefix."""
    for old, new in rules.items():
        if old.count("*") != new.count("*"):
            raise CheckpointLayoutError(f"The renaming {old}={new} needs as many * on each side")
    names, owners, unused = {}, dict[str, str](), dict(rules)
    for key in keys:
        name = key
        for old, new in rules.items():
            rest = "" if "*" in old else "*"
            if (texts := capture(old + rest, key)) is not None:
                name = _fill_in(new + rest, texts)
                unused.pop(old, None)
                break
        if name != key and not name:
            raise CheckpointLayoutError(f"Renaming leaves {key!r} without a name")
        if owners.setdefault(name, key) != key:
            raise CheckpointLayoutError(
                f"Renaming gives both {owners[name]!r} and {key!r} the name {name!r}"
            )
        names[key] = name
    for old, new in unused.items():
        raise CheckpointLayoutError(f"The renaming {old}={new} fits no key{nearest(old, keys)}")
    return names


def _fill_in(pattern: str, texts: Sequence[str]) -> str:
    remaining = iter(texts)
    return re.sub(r"\*", lambda _: next(remaining), pattern)
