"""DTensors in lists and dicts within one parameter's optimizer state."""

from __future__ import annotations

from typing import Any

from ..state.tree import Kind, Path, is_dtensor, kind_of, mapped
from .context import key_of

# {_PLACE: kind} stands where the tensor of that kind belongs. A fresh optimizer could not tell.
_PLACE = "dist_ckpt.kind"


def lift_dtensors(own: Any) -> Any:
    """Makes each of them a kind of state of its own."""
    if not _is_nested(own):
        return own
    lifted = {}

    def lift(value: Any, path: Path) -> Any:
        if len(path) < 2 or not is_dtensor(value):
            return value
        lifted[key_of(path)] = value
        return {_PLACE: key_of(path)}

    return mapped(own, lift) | lifted


def lower_dtensors(own: dict[Any, Any]) -> dict[Any, Any]:
    """Undoes `lift_dtensors`."""
    if not _is_nested(own):
        return own
    lowered = set()

    def lower(value: Any, _: Path) -> Any:
        if not (type(value) is dict and value.keys() == {_PLACE}):
            return value
        lowered.add(value[_PLACE])
        return own[value[_PLACE]]

    return {kind: value for kind, value in mapped(own, lower).items() if kind not in lowered}


def _is_nested(own: Any) -> bool:
    return isinstance(own, dict) and Kind.CONTAINER in map(kind_of, own.values())
