"""The table of rules: the built-in families, with a user's file merged into them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from importlib.resources import files
from typing import Any, NamedTuple

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.storage.location import Location, Storage

from ..toml_files import folded, parse_toml, read_toml
from ..wording import abridge, nearest
from .formulas import Formula

# What each index in a name counts up to, in the order in which stacked tensors have their axes.
COUNTS = {"layer": "num_hidden_layers", "expert": "num_experts"}

_FORMULA_TABLES = ("values", "args", "flags", "uncovered")
_FAMILY_FIELDS = ("like", "ignore", "extra_state", "weights", *_FORMULA_TABLES)
_NEEDED = ("transformers", "shape", "megatron")
_RULE_FIELDS = (*_NEEDED, "also", "groups", "when", "padded", "tied_to")


class Rule(NamedTuple):
    """Weights of transformers whose rows Megatron joins into one tensor; often a single weight."""

    parts: tuple[str, ...]
    rows: tuple[Formula, ...]  # Of each part.
    other_axes: tuple[Formula, ...]
    megatron: tuple[str, ...]
    also: tuple[str, ...]  # Further names of the joined tensor, which are only read.
    groups: Formula  # The joined rows are the first group of each part, then the second, ...
    when: Formula
    padded: bool
    tied_to: str | None  # The weight that stands for this one unless `when` holds.
    indices: tuple[str, ...]


class Family(NamedTuple):
    name: str
    rules: list[Rule]
    ignore: tuple[str, ...]
    extra_state: tuple[str, ...]
    values: dict[str, Formula]
    args: dict[str, Formula]
    flags: dict[str, Formula]
    uncovered: dict[str, Formula]


def read_families(location: Location | None, storage: Storage) -> dict[str, Family]:
    """All of them, so that a mistake in the user's file shows whichever model it is used for."""
    origin = "families.toml"
    tables = _normalized(parse_toml(files(__package__).joinpath(origin).read_bytes()))
    document = None
    if location is not None:
        document, origin = read_toml(location, storage, "rules", "quote all names and formulas")
    try:
        own = {} if document is None else _normalized(document)
        tables = _merged(tables, own)
        families = {name: _family(name, _inherited(tables, (name,))) for name in tables}
        _require_used(own, families.values())
        return families
    except ValueError as error:
        raise CheckpointLayoutError(f"{origin}: {error}") from error


def indices_in(name: str) -> tuple[str, ...]:
    return tuple(index for index in COUNTS if f"{{{index}}}" in name)


def _require_used(tables: dict[str, Any], families: Iterable[Family]) -> None:
    """A value that no formula names is most likely mistyped, and would change nothing."""
    used = set(COUNTS.values())
    for family in families:
        formulas = [own for field in _FORMULA_TABLES for own in getattr(family, field).values()]
        for rule in family.rules:
            formulas += [*rule.rows, *rule.other_axes, rule.groups, rule.when]
        used |= {name.lower() for formula in formulas for name in formula.names}
    for label, table in tables.items():
        for name in sorted(table["values"].keys() - used):
            raise ValueError(f"no formula uses {label}.values.{name}{nearest(name, used)}")


def _normalized(document: Mapping[str, Any]) -> dict[str, Any]:
    families = _table(document, "the file")
    if not families:
        raise ValueError('it has no family, such as [my_type] with the line like = "llama"')
    for name, given in families.items():
        family = families[name] = _table(given, name, _FAMILY_FIELDS)
        for field in (*_FORMULA_TABLES, "weights"):
            family[field] = _table(family.get(field, {}), f"{name}.{field}")
        family["flags"] = {flag.lstrip("-"): value for flag, value in family["flags"].items()}
        for label, rule in family["weights"].items():
            family["weights"][label] = _table(rule, f"{name}.weights.{label}", _RULE_FIELDS)
    return families


def _table(given: object, where: str, known: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"{where} must be a table, as in [{where}]")
    table = folded(given, where)
    if known and (unknown := [name for name in table if name not in known]):
        raise ValueError(f"[{where}] has {unknown[0]!r}, but takes only {abridge(known)}")
    return table


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, change in changes.items():
        are_tables = isinstance(change, dict) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], change) if are_tables else change
    return merged


def _inherited(tables: dict[str, Any], line: tuple[str, ...]) -> dict[str, Any]:
    """The table of the last family in `line`, with all that it takes from others."""
    own: dict[str, Any] = tables[line[-1]]
    if "like" not in own:
        return own
    parent = str(own["like"]).strip().lower()
    if parent not in tables:
        raise ValueError(f"{line[-1]} is like {parent!r}, but there are only {abridge(tables)}")
    if parent in line:
        raise ValueError(f"{parent} is like itself")
    return _merged(_inherited(tables, (*line, parent)), own)


def _family(name: str, table: dict[str, Any]) -> Family:
    if not table["weights"]:
        raise ValueError(f'[{name}] has no weights; begin it with a line such as like = "llama"')
    rules = [_rule(own, f"{name}.weights.{label}") for label, own in table["weights"].items()]
    formulas = (
        {key: Formula(given, f"{name}.{field}.{key}") for key, given in table[field].items()}
        for field in _FORMULA_TABLES
    )
    ignore = _names(table.get("ignore", []), f"{name}.ignore")
    extra_state = _names(table.get("extra_state", []), f"{name}.extra_state")
    return Family(name, rules, ignore, extra_state, *formulas)


def _rule(table: dict[str, Any], where: str) -> Rule:
    if absent := [field for field in _NEEDED if not table.get(field)]:
        raise ValueError(f"[{where}] lacks {abridge(absent)}")
    parts, megatron, also, tied_to = (
        _names(table.get(field, []), f"{where}.{field}")
        for field in ("transformers", "megatron", "also", "tied_to")
    )
    if len({indices_in(name) for name in (*parts, *megatron, *also)}) > 1:
        raise ValueError(f"the names in [{where}] must all have the same {{layer}} and {{expert}}")
    first, *others = table["shape"] if isinstance(table["shape"], list) else [table["shape"]]
    rows = first if isinstance(first, list) else [first] * len(parts)
    if len(rows) != len(parts):
        raise ValueError(f"{where}.shape must give one number of rows, or one for each name")
    padded = table.get("padded", False)
    if not isinstance(padded, bool):
        raise ValueError(f"{where}.padded must be true or false, without quotes")
    if (padded or tied_to) and (len(parts) > 1 or len(tied_to) > 1 or "groups" in table):
        raise ValueError(f"[{where}] can be padded or tied only as one weight without groups")
    return Rule(
        parts,
        tuple(Formula(size, f"{where}.shape") for size in rows),
        tuple(Formula(size, f"{where}.shape") for size in others),
        megatron,
        also,
        Formula(table.get("groups", 1), f"{where}.groups"),
        Formula(table.get("when", True), f"{where}.when"),
        padded,
        tied_to[0] if tied_to else None,
        indices_in(parts[0]),
    )


def _names(given: object, where: str) -> tuple[str, ...]:
    names: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{where} must be a name or a list of names, not {given!r}")
    for name in names:
        if re.search(r"[{}]", re.sub(r"\{(layer|expert)\}\.", "", name)):
            raise ValueError(f"{where} may hold only {{layer}}. and {{expert}}., not {name!r}")
    return tuple(name.strip() for name in names)
