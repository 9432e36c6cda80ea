"""Sharded tensors and subclasses in lists and dicts within one parameter's optimizer state."""

from __future__ import annotations

from collections import deque
from typing import Any

from ..state.kinds import Kind, Path, is_keyed, key_of, kind_of, mapped

# {_PLACE: kind} stands where the tensor of that kind belongs. A fresh optimizer could not tell.
_PLACE = "dist_ckpt.kind"
_DEQUE = "dist_ckpt.deque"  # Its limit, beside its "items".
_WHOLE = "dist_ckpt.value"  # The one kind of a state that is no dict.


def lift_tensors(own: Any) -> dict[Any, Any]:
    """Makes each of them a kind of state of its own."""
    own = own if isinstance(own, dict) else {_WHOLE: own}
    if not _is_nested(own):
        return dict(own)
    lifted = {}

    def lift(value: Any, path: Path) -> Any:
        if type(value) is deque and any(map(is_keyed, value)):
            return {_DEQUE: value.maxlen, "items": mapped(list(value), lift, path)}
        if not is_keyed(value) or (len(path) == 1 and isinstance(path[0], str)):
            return value
        lifted[key_of(path)] = value
        return {_PLACE: key_of(path)}

    return dict(mapped(own, lift)) | lifted


def lower_tensors(own: dict[Any, Any]) -> Any:
    """Undoes `lift_tensors`."""
    lowered = set()

    def lower(value: Any, _: Path) -> Any:
        if type(value) is dict and _DEQUE in value:
            return deque(mapped(value["items"], lower), value[_DEQUE])
        if not (type(value) is dict and value.keys() == {_PLACE}):
            return value
        lowered.add(value[_PLACE])
        return own[value[_PLACE]]

    if _is_nested(own):
        own = {kind: value for kind, value in mapped(own, lower).items() if kind not in lowered}
    return own.get(_WHOLE, own)


def _is_nested(own: dict[Any, Any]) -> bool:
    return any(
        type(k) is not str or type(value) is deque or kind_of(value) is Kind.CONTAINER
        for k, value in own.items()
    )
