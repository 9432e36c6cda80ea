"""Checks the types of the fields in a stored index, header or record."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any, get_args

_LARGEST_NUMBER = (1 << 62) - 1


def encode_json(value: Any) -> bytes:
    """Without escapes, since reading those would join two surrogates into another character."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode("utf-8", "surrogatepass")


def check_fields(value: Any, form: Any, name: str = "its content") -> None:
    """Raises ValueError unless the value has the form, so use it under `parsing`.

    A form is `Any`, or a type or union that must match exactly; `int` alone means a size or
    an offset. `[form]` is a list of any length, and `(form, form)` one of that length.
    `{str: form}` is a mapping, and `{"name": form}` a record, whose absent fields count as None.
    """
    _check_column([value], form, name)


def _check_column(values: Sequence[Any], form: Any, name: str) -> None:
    """All values of one form at once, which keeps the loops over a large index out of Python."""
    if form is Any:
        return
    if isinstance(form, list | tuple):
        kinds: tuple[Any, ...] = (list, tuple)
    else:
        kinds = (dict,) if isinstance(form, dict) else get_args(form) or (form,)
    for wrong in set(map(type, values)).difference(kinds):
        found = "nothing" if wrong is type(None) else wrong.__name__
        raise ValueError(f"{name} has {found} in place of {kinds[0].__name__}")
    if form is int and values and not 0 <= min(values) <= max(values) <= _LARGEST_NUMBER:
        raise ValueError(f"{name} has a number that is not from 0 to 2**62")
    if isinstance(form, list):
        _check_column(list(chain.from_iterable(values)), form[0], name)
    elif isinstance(form, tuple):
        if set(map(len, values)) - {len(form)}:
            raise ValueError(f"{name} has a list that is not {len(form)} long")
        for column, own in zip(zip(*values, strict=True), form, strict=False):
            _check_column(column, own, name)
    elif isinstance(form, dict) and str in form:
        _check_column(list(chain.from_iterable(values)), str, f"a key in {name}")
        _check_column([item for value in values for item in value.values()], form[str], name)
    elif isinstance(form, dict):
        for field, own in form.items():
            _check_column([value.get(field) for value in values], own, repr(field))
