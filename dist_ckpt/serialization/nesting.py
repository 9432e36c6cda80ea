"""Parts a pickled value into tensors with keys, and the rest."""

from __future__ import annotations

import gc
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from .limits import MAX_KEY_LENGTH, MAX_NESTING
from .placeholder import Placeholder
from .references import StorageRef, TensorRef

Path = tuple[str | int, ...]

_GONE: Any = object()
_LONGEST_INT_BITS = 2000  # Python may refuse to print a longer one.


def as_dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {"value": value}


def _is_name(key: object) -> bool:
    return type(key) is str or (type(key) is int and key.bit_length() <= _LONGEST_INT_BITS)


def _entries(value: Any) -> Iterable[tuple[str | int, Any]]:
    """What has no name to make a key from stays common state, with its tensors."""
    if isinstance(value, dict):
        return ((key, child) for key, child in value.items() if _is_name(key))
    return enumerate(value) if type(value) in (list, tuple) else ()


def find_tensors(root: dict[Any, Any], most_steps: int) -> Iterator[tuple[str, Path, TensorRef]]:
    """Each tensor in dicts, lists and tuples, with its key and its path."""
    return find_values(root, most_steps, lambda value: isinstance(value, TensorRef))


def find_values(
    root: dict[Any, Any], most_steps: int, is_wanted: Callable[[Any], bool]
) -> Iterator[tuple[str, Path, Any]]:
    around: set[int] = set()
    barren: set[int] = set()
    steps = 0

    def walk(node: Any, path: Path, prefix: str) -> Iterator[tuple[str, Path, Any]]:
        nonlocal steps
        if len(path) > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        around.add(id(node))
        barren.add(id(node))
        for step, child in _entries(node):
            if (steps := steps + 1) > most_steps:
                raise ValueError("it repeats containers of tensors absurdly often")
            if is_wanted(child):
                found: Iterable[Any] = [(f"{prefix}{step}", (*path, step), child)]
            elif not isinstance(child, dict | list | tuple) or id(child) in barren:
                continue
            elif id(child) in around:
                raise ValueError("a container of tensors contains itself")
            else:
                found = walk(child, (*path, step), f"{prefix}{step}."[: MAX_KEY_LENGTH + 1])
            for entry in found:
                if len(entry[0]) > MAX_KEY_LENGTH:
                    start = entry[0][:60]
                    raise ValueError(f"{start!r}... is longer than {MAX_KEY_LENGTH} characters")
                barren.discard(id(node))
                yield entry
        around.remove(id(node))

    return walk(root, (), "")


def without_tensors(root: dict[Any, Any], paths: Collection[Path]) -> dict[Any, Any]:
    """All but the values at `paths`, shaped as `save` shapes the common state."""
    leaves = set(paths)
    branches = {path[:length] for path in paths for length in range(len(path))}

    def rest(node: Any, path: Path) -> Any:
        if path in leaves:
            return _GONE
        if path not in branches:
            return node
        pairs = node.items() if isinstance(node, dict) else enumerate(node)
        kept = {k: part for k, child in pairs if (part := rest(child, (*path, k))) is not _GONE}
        if isinstance(node, dict):
            # Were it gone, the int keys in its tensors' paths would pass for list positions.
            stays = kept or any(type(key) is int for key in node)
            return (OrderedDict(kept) if type(node) is OrderedDict else kept) if stays else _GONE
        gaps: Iterable[Any] = ({} if isinstance(child, dict) else None for child in node)
        return type(node)(kept.get(k, gap) for k, gap in enumerate(gaps)) if kept else _GONE

    common = rest(root, ())
    return {} if common is _GONE else common


def storages_within(value: Any) -> set[str]:
    """The storages that a skeleton refers to, by whatever way."""
    return {item.key for item in _within(value) if isinstance(item, StorageRef)}


def placeholders_within(value: Any) -> set[str]:
    """The globals that are placeholders in a skeleton."""
    kinds = (item if isinstance(item, type) else type(item) for item in _within(value))
    return {kind.type_name for kind in kinds if issubclass(kind, Placeholder)}


def _within(value: Any) -> Iterator[Any]:
    seen: set[int] = set()
    level = [value]
    while level:
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen.update(fresh)
        yield from fresh.values()
        closed = (type, types.FunctionType, types.ModuleType)
        level = gc.get_referents(*(x for x in fresh.values() if not isinstance(x, closed)))
