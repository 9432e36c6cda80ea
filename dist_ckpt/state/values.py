"""Changes nested plain values by path, without touching the containers that it is given."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..serialization.limits import MAX_LIST_GAPS
from .kinds import ABSENT, Path, follow


def with_values(root: Any, values: Mapping[Path, Any]) -> Any:
    """`root` with each value at its path, or without the entry if the value is ABSENT.

    Where a path needs a container, it gets a list if an int leads into it, and otherwise a dict.
    """
    if () in values:
        return values[()]
    if not values:
        return root
    below: dict[Any, dict[Path, Any]] = defaultdict(dict)
    for path, value in values.items():
        below[path[0]][path[1:]] = value
    is_list = all(type(step) is int for step in below)
    if not (isinstance(root, dict) or (is_list and isinstance(root, list | tuple))):
        root = [] if is_list else {}
    children = {step: with_values(follow(root, (step,)), own) for step, own in below.items()}
    if isinstance(root, dict):
        result = copy.copy(root)
        for step, child in children.items():
            if child is ABSENT:
                result.pop(step, None)
            else:
                result[step] = child
        return result
    length = max(len(root), max(children) + 1)
    if length > len(root) + len(children) + MAX_LIST_GAPS:
        raise ValueError(f"a list has more than {MAX_LIST_GAPS} gaps")
    items = [children.get(at, root[at] if at < len(root) else None) for at in range(length)]
    while items and items[-1] is ABSENT:
        items.pop()
    items = [None if item is ABSENT else item for item in items]
    return tuple(items) if isinstance(root, tuple) else items
