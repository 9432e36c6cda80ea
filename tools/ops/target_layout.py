"""A target layout: parallel sizes, and the axes along which they cut the keys that match."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.storage.location import Location, Storage

from .selection import capture
from .toml_files import folded, read_toml
from .wording import abridge, nearest

MAX_RANKS = 1 << 20
_MAX_NAMES = 16
_MAX_DEPTH = 32
_EXAMPLE = 'as in "*.weight" = { tp = 0 }'
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(\.0*)?")


class Rule(NamedTuple):
    pattern: str
    axes: dict[str, int]  # By parallel size. Those that share an axis cut it in this order.


@dataclass(frozen=True)
class Layout:
    sizes: dict[str, int]
    rules: list[Rule]
    origin: str

    def assign(self, keys: Collection[str]) -> dict[str, Rule]:
        """The first rule that matches each key. Case counts unless a rule then matches none."""
        assigned: dict[str, Rule] = {}
        for rule in self.rules:
            matching = [key for key in keys if capture(rule.pattern, key) is not None] or [
                key for key in keys if capture(rule.pattern.lower(), key.lower()) is not None
            ]
            if not matching:
                raise CheckpointLayoutError(
                    f"{self.origin}: {rule.pattern!r} matches no tensor"
                    f"{nearest(rule.pattern, keys)}"
                )
            if all(key in assigned for key in matching):
                raise CheckpointLayoutError(
                    f"{self.origin}: {rule.pattern!r} has no effect, since the first pattern that "
                    f"matches a key counts; move it above {assigned[matching[0]].pattern!r}"
                )
            assigned = dict.fromkeys(matching, rule) | assigned
        return assigned


def read_layout(location: Location, storage: Storage) -> Layout:
    return parse_layout(*read_toml(location, storage, "layout", f"quote the patterns, {_EXAMPLE}"))


def parse_layout(document: Mapping[str, Any], origin: str) -> Layout:
    try:
        tables = folded(document, "the file")
        for name, table in tables.items():
            if name not in ("parallel", "axes") or not isinstance(table, Mapping):
                raise ValueError(f"{name!r} is neither the table [parallel] nor [axes]")
        if not tables.get("parallel") or not tables.get("axes"):
            raise ValueError(f"it needs sizes under [parallel], and under [axes] lines {_EXAMPLE}")
        sizes = {
            name: _integer(size, f"the size of {name}", 1)
            for name, size in folded(tables["parallel"], "[parallel]").items()
        }
        if prod(sizes.values()) > MAX_RANKS or len(sizes) > _MAX_NAMES:
            raise ValueError(f"it has more than {MAX_RANKS:,} ranks or {_MAX_NAMES} parallel sizes")
        return Layout(sizes, list(_rules(tables["axes"], sizes, ())), origin)
    except ValueError as error:
        raise CheckpointLayoutError(f"{origin}: {error}") from error


def _integer(value: object, what: str, least: int) -> int:
    if isinstance(value, str | float) and (match := _WHOLE_NUMBER.fullmatch(str(value).strip())):
        value = int(match[1])
    if type(value) is not int or value < least:
        kind = "a positive whole number" if least == 1 else "the number of an axis"
        raise ValueError(f"{what} must be {kind}, not {value!r}")
    return value


def _rules(
    table: Mapping[str, Any], sizes: Collection[str], above: tuple[str, ...]
) -> Iterator[Rule]:
    """TOML reads an unquoted key with dots as nested tables, which are joined again here."""
    if len(above) > _MAX_DEPTH:
        raise ValueError(f"[axes] is nested more than {_MAX_DEPTH} deep")
    for name, entry in table.items():
        steps = (*above, str(name).strip())
        pattern = ".".join(steps)
        if not isinstance(entry, Mapping):
            raise ValueError(f"{pattern!r} must say which size cuts which axis, {_EXAMPLE}")
        if any(isinstance(value, Mapping) for value in entry.values()):
            yield from _rules(entry, sizes, steps)
            continue
        axes = folded(entry, repr(pattern))
        for unknown in axes.keys() - set(sizes):
            raise ValueError(f"{pattern!r} uses {unknown!r}, but [parallel] has {abridge(sizes)}")
        yield Rule(
            pattern,
            {n: _integer(axis, f"{n} of {pattern!r}", -sys.maxsize) for n, axis in axes.items()},
        )
