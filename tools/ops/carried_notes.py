"""Carries a checkpoint's notes on ties, subclasses and stages through filters and renamings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.state.kinds import key_of
from dist_ckpt.state.notes import BY_TENSOR, SHARD_MARK, STAGES, SUBCLASSES, TIES, Notes

from .selection import Filter
from .source import Source
from .wording import abridge

_SEPARATOR = re.compile(f"[.{SHARD_MARK}]")


class CarriedNotes:
    """`inner` has the subclass of each inner tensor. `keys` are the names that only notes have."""

    def __init__(self, source: Source, chosen: Filter) -> None:
        stored = source.read_notes()
        subclasses = stored.get(SUBCLASSES, {})
        self.inner: dict[str, str] = {}
        for key in (*source.shapes, *subclasses) if subclasses else ():
            above = (key[: match.start()] for match in _SEPARATOR.finditer(key))
            if outer := next((name for name in above if name in subclasses), None):
                self.inner[key] = outer
        taken = [key for key in source.shapes if chosen.would_accept(key)] if stored else []
        holders = {key[: match.start()] for key in taken for match in _SEPARATOR.finditer(key)}

        def is_chosen(section: str, key: Any) -> bool:
            name = key_of(key) if isinstance(key, tuple) else key
            accepts = chosen.accepts if section in (TIES, STAGES) else chosen.would_accept
            if section == SUBCLASSES and name not in source.shapes:
                return name in holders
            return accepts(name) or name in holders

        self._notes = {
            section: {key: note for key, note in notes.items() if is_chosen(section, key)}
            for section, notes in stored.items()
        }
        self.keys = [key for section in BY_TENSOR for key in self._notes.get(section, ())]

    def following(self, names: dict[str, str]) -> dict[str, str]:
        """The new names, where inner tensors that no rule fits go with their subclass."""
        owners = {name: key for key, name in names.items()}
        for key, outer in self.inner.items():
            if names.get(key) == key and names[outer] != outer:
                name = names[key] = names[outer] + key[len(outer) :]
                if owners.setdefault(name, key) != key:
                    raise CheckpointLayoutError(
                        f"Renaming gives both {owners[name]!r} and {key!r} the name {name!r}"
                    )
        return names

    def renamed(self, names: Mapping[str, str]) -> Notes:
        """Without the notes whose tensors have been left out or parted."""
        parted, result = self._parted(names), {}
        for section, notes in self._notes.items():
            kept = notes
            if section in BY_TENSOR:
                kept = {names[key]: note for key, note in notes.items() if key not in parted}
            if section == TIES:
                kept = {name: names[key] for name, key in kept.items() if key in names}
            if kept:
                result[section] = kept
        return result

    def lost(self, names: Mapping[str, str], *, carried: bool) -> list[str]:
        """What a target lacks, which has a place for notes if they are `carried`."""
        subclasses = self._parted(names) if carried else self._notes.get(SUBCLASSES, {})
        stages = () if carried else self._notes.get(STAGES, {})
        lost = {
            "The tensor subclasses, of which only inner tensors remain": list(subclasses),
            "The values that pipeline stages have of their own": list(map(key_of, stages)),
            "The tied names of tensors that the filters leave out": [
                alias for alias, key in self._notes.get(TIES, {}).items() if key not in names
            ],
        }
        return [f"{what}: {abridge(keys)}" for what, keys in lost.items() if keys]

    def ties_lost(self, names: Mapping[str, str]) -> list[str]:
        """For a target that has no place for notes."""
        ties = [f"{name} (= {key})" for name, key in self.renamed(names).get(TIES, {}).items()]
        return [f"The output lacks the tied names {abridge(ties)}"] if ties else []

    def _parted(self, names: Mapping[str, str]) -> dict[str, None]:
        """The subclasses that would not find all their inner tensors."""
        return {
            outer: None
            for key, outer in self.inner.items()
            if outer in names and names.get(key) != names[outer] + key[len(outer) :]
        }
