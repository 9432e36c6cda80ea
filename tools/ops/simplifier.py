"""Turns any loaded value into the plain data that `torch.load` accepts by default."""

from __future__ import annotations

import enum
import io
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dist_ckpt import CheckpointCorruptError, Placeholder
from dist_ckpt.serialization.limits import MAX_NESTING

MAX_CONTAINERS = 10_000_000

_SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, bytearray}
    | {torch.Size, torch.dtype, torch.device}
)
_CONTAINERS = (dict, OrderedDict, Counter, list, tuple, set)
_LONGEST_INT_BITS = 2039  # A longer one takes an opcode that torch.load refuses.
_CYCLE = "<refers to a value that contains it>"


def check_nesting(root: Any, origin: str) -> None:
    """A short pickle can repeat containers so that walking through them would never end."""
    counts: dict[int, int] = {}

    def count(value: Any, depth: int) -> int:
        if id(value) not in counts:
            counts[id(value)] = 1
            if depth > MAX_NESTING:
                raise _absurd(origin)
            children = value.values() if isinstance(value, dict) else value
            inner = (child for child in children if isinstance(child, dict | list | tuple))
            counts[id(value)] += sum(count(child, depth + 1) for child in inner)
        return counts[id(value)]

    if count(root, 1) > MAX_CONTAINERS:
        raise _absurd(origin)


def _absurd(origin: str) -> CheckpointCorruptError:
    return CheckpointCorruptError(
        f"The values in {origin} nest more than {MAX_NESTING} deep, or hold more than "
        f"{MAX_CONTAINERS:,} containers"
    )


class Simplifier:
    """`changed` collects the name and former type of each value that had to change its type."""

    def __init__(self, origin: str) -> None:
        self.changed: dict[str, str] = {}
        self._origin = origin
        self._open: set[int] = set()
        self._visits = 0

    def simplify(self, value: Any, name: str = "", note: bool = True) -> Any:
        if _is_scalar(value) or isinstance(value, torch.Tensor):
            return value
        if id(value) in self._open:
            if note:
                self.changed[name] = "a circular reference"
            return _CYCLE
        self._visits += 1
        if len(self._open) > MAX_NESTING or self._visits > MAX_CONTAINERS:
            raise _absurd(self._origin)
        self._open.add(id(value))
        try:
            return self._convert(value, name, note)
        finally:
            self._open.remove(id(value))

    def _convert(self, value: Any, name: str, note: bool) -> Any:
        if type(value) not in _CONTAINERS:
            if note:
                self.changed[name] = type_name(value)
            try:
                value, note = _stand_in(value), False
            except ValueError:  # It holds an int that is too long to print.
                arguments = value.__reduce_ex__(2)[1]
                value, note = {"__class__": type_name(value), "__args__": arguments}, False
        kind, prefix = type(value), f"{name}." if name else ""
        if kind in (dict, OrderedDict, Counter):
            simple: dict[Any, Any] = {}
            for key, item in value.items():
                new = self._key(key, name, note)
                while new in simple or (new is not key and new != key and new in value):
                    new = f"{new} (again)"  # What stands in for a key can be another key.
                simple[new] = self.simplify(item, f"{prefix}{new}", note)
            return kind(simple)
        if kind in (list, tuple):
            if all(map(_is_scalar, value)):
                return kind(value)
            return kind(self.simplify(item, f"{prefix}{n}", note) for n, item in enumerate(value))
        if kind is set:
            return {self._key(item, name, note) for item in value}
        return self.simplify(value, name, note)

    def _key(self, key: Any, name: str, note: bool) -> Any:
        simple = self.simplify(key, f"a key in {name or 'the state'}", note)
        try:
            hash(simple)
        except TypeError:
            return repr(simple)
        return simple


def _is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS and (kind is not int or value.bit_length() <= _LONGEST_INT_BITS)


def type_name(value: Any) -> str:
    kind = type(value)
    return value.type_name if isinstance(value, Placeholder) else _class_name(kind)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _stand_in(value: Any) -> Any:
    """The nearest simpler value. An enum gives the same whether or not its class is imported."""
    if isinstance(value, enum.Enum):
        return f"{type_name(value)}({value.value!r})"
    if type(value) is int:
        return hex(value)
    if isinstance(value, Placeholder):
        return _placeholder_data(value)
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.itemsize <= 8:
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        listed = value.tolist()
        return str(listed) if isinstance(listed, np.generic) else listed
    if isinstance(value, Namespace | SimpleNamespace):
        return dict(vars(value))
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, type):
        return _class_name(value)
    bases: dict[Any, Any] = {dict: dict, list | deque: list, tuple: tuple, set | frozenset: set}
    for base, simple in bases.items():
        if isinstance(value, base):
            return simple(value)
    if attributes := getattr(value, "__dict__", None):
        return {"__class__": type_name(value), **attributes}
    return str(value)


def _placeholder_data(value: Placeholder) -> Any:
    only_arguments = value.state is None and not value.items and not value.entries
    if only_arguments and all(map(_is_scalar, value.args)):
        return f"{value.type_name}({', '.join(map(repr, value.args))})"
    parts = {"__args__": value.args, "__items__": value.items, "__entries__": value.entries}
    data = {"__class__": value.type_name, **{name: part for name, part in parts.items() if part}}
    if value.state is not None:
        data |= value.state if isinstance(value.state, dict) else {"__state__": value.state}
    return data
