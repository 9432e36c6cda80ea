"""Puts values into a nested state, and takes them out, by path."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.state.kinds import ABSENT, Path

_LONGEST_LIST = 1 << 24


def replaced(root: dict[Any, Any], values: Mapping[Path, Any]) -> dict[Any, Any]:
    """A copy with other values at paths that it has. ABSENT removes one, and a dict it empties."""
    branches = {path[:length] for path in values for length in range(len(path))}

    def visit(node: Any, path: Path) -> Any:
        if path not in branches:
            return values.get(path, node)
        if not isinstance(node, dict):
            items = (visit(child, (*path, position)) for position, child in enumerate(node))
            return type(node)(None if item is ABSENT else item for item in items)
        result = copy.copy(node)
        for key, child in node.items():
            result[key] = visit(child, (*path, key))
            if result[key] is ABSENT:
                del result[key]
        return result if result or not path else ABSENT

    result: dict[Any, Any] = visit(root, ())
    return result


def renamed_path(path: Path, name: str) -> Path:
    """The path with that dotted name which keeps most of the dict keys at either end of `path`."""
    head, tail, steps = list[str](), list[str](), list(path)
    while steps and isinstance(steps[-1], str) and name.endswith(f".{steps[-1]}"):
        tail.insert(0, steps.pop())
        name = name.removesuffix(f".{tail[0]}")
    while steps and isinstance(steps[0], str) and name.startswith(f"{steps[0]}."):
        head.append(steps.pop(0))
        name = name.removeprefix(f"{head[-1]}.")
    return (*head, name, *tail)


def put(node: Any, stored: Any, path: Sequence[Any], value: Any, key: str) -> Any:
    """`node` with the value at `path`. An int is a list's position unless `stored` has a dict."""
    if not path and node is None:
        return value
    if path and node is None:
        node = [] if isinstance(path[0], int) and not isinstance(stored, dict) else {}
    if path and isinstance(node, dict):
        below = stored.get(path[0]) if isinstance(stored, dict) else None
        node[path[0]] = put(node.get(path[0]), below, path[1:], value, key)
        return node
    if path and isinstance(node, list | tuple) and path[0] in range(_LONGEST_LIST):
        items = node if isinstance(node, list) else list(node)
        items += [None] * (path[0] + 1 - len(items))
        below = (
            stored[path[0]] if isinstance(stored, list | tuple) and path[0] < len(stored) else None
        )
        items[path[0]] = put(items[path[0]], below, path[1:], value, key)
        return items if items is node else tuple(items)
    raise CheckpointLayoutError(
        f"Another value has the place of {key!r} in the nested state; use --rename or --exclude"
    )
