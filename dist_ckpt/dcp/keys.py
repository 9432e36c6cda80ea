"""DCP's view of a nested state: a flat dict whose keys are paths joined with dots.

A dict is always taken apart. A list is one value, unless it holds a tensor or a dict at some depth.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, cast

from ..errors import CheckpointLayoutError

DcpPath = tuple[str | int, ...]  # An int is a position in a list.

ATOMS = frozenset({type(None), bool, int, float, str})


class Entry(NamedTuple):
    """`value` is `holder[step]`."""

    key: str
    path: DcpPath
    holder: Any
    step: Any
    value: Any


def map_entries(state: Mapping[Any, Any], tensor: type, visit: Callable[[Entry], Any]) -> Any:
    """The state in new dicts and lists, with what `visit` returns for each tensor and value."""
    return _rebuilt(state, "", (), tensor, visit, set())


def _rebuilt(
    holder: Any,
    prefix: str,
    parent: DcpPath,
    tensor: type,
    visit: Callable[[Entry], Any],
    seen: set[str],
) -> Any:
    is_list, result = isinstance(holder, list), {}
    for step, value in enumerate(holder) if is_list else holder.items():
        name = str(step)
        key, path = prefix + name, (*parent, step if is_list else name)
        own = step if type(step) is int else name
        if own in result:
            raise _collision(key)
        if _is_nested(value, tensor):
            result[own] = _rebuilt(value, f"{key}.", path, tensor, visit, seen)
            continue
        if key in seen:
            raise _collision(key)
        seen.add(key)
        result[own] = visit(Entry(key, path, holder, step, value))
    return list(result.values()) if is_list else result


def stored_values(
    common: Mapping[Any, Any],
    tensors: Collection[str],
    stand_in: type | tuple[()] = (),
    lists: Container[str] = (),
) -> Iterator[Entry]:
    """The values of a checkpoint's common state, which has None or a `stand_in` for each tensor.

    Of the `lists`, the items are wanted in any case.
    """

    @cache
    def taken() -> set[str]:
        parts = (key.split(".") for key in tensors)
        return {".".join(own[: end + 1]) for own in parts for end in range(len(own))}

    def has_gap(key: str, value: Any) -> bool:
        if not isinstance(value, list):
            return value is None and key in taken()
        inner = ((at, x) for at, x in enumerate(value) if x is None or isinstance(x, list))
        return any(has_gap(f"{key}.{at}", item) for at, item in inner)

    def walk(holder: Any, prefix: str, parent: DcpPath) -> Iterator[Entry]:
        is_list = isinstance(holder, list)
        for step, value in enumerate(holder) if is_list else holder.items():
            key, path = f"{prefix}{step!s}", (*parent, step if is_list else str(step))
            if type(value) in ATOMS and not is_list:  # Nearly all of them.
                yield Entry(key, path, holder, step, value)
                continue
            if isinstance(value, stand_in) or (value is None and is_list and has_gap(key, None)):
                continue
            is_cut = isinstance(value, list) and (key in lists or has_gap(key, value))
            if is_cut or _is_nested(value, stand_in):
                yield from walk(value, f"{key}.", path)
            else:
                yield Entry(key, path, holder, step, value)

    return walk(common, "", ())


def _is_nested(value: Any, tensor: type | tuple[()]) -> bool:
    if not isinstance(value, list):
        return _is_mapping(cast(Any, type(value)))
    kinds = set(map(type, value))
    if any(issubclass(kind, (Mapping, tensor)) for kind in kinds):
        return True
    has_lists = any(issubclass(kind, list) for kind in kinds)
    return has_lists and any(_is_nested(item, tensor) for item in value)


@cache
def _is_mapping(kind: type) -> bool:
    return issubclass(kind, Mapping)


def _collision(key: str) -> CheckpointLayoutError:
    return CheckpointLayoutError(
        f"Two entries get the key {key!r}, which is their path joined with dots; rename one"
    )
