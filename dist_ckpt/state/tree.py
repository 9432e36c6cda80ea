"""Takes a nested state dict apart into leaves and common state, and puts it together again."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, cast

import torch

from ..errors import CheckpointingException, CheckpointLayoutError, describe
from ..memory import copy_values
from .leaves import StateDict

ABSENT: Any = object()


class Kind(Enum):
    TENSOR = "ShardedTensor"
    OBJECT = "ShardedObject"
    FACTORY = "ShardedTensorFactory"
    LOCAL = "LocalNonpersistentObject"
    CONTAINER = "container"
    PLAIN = "plain"


SHARDED = (Kind.TENSOR, Kind.OBJECT, Kind.FACTORY)


def kind_of(value: object) -> Kind:
    return _kind_of_class(cast(Any, type(value)))


@cache
def _kind_of_class(cls: type) -> Kind:
    """Goes by class name, so that Megatron's leaves count without an import of Megatron."""
    names = {base.__name__ for base in cls.__mro__ if not base.__module__.startswith("torch.")}
    for kind in (*SHARDED, Kind.LOCAL):
        if kind.value in names:
            return kind
    return Kind.CONTAINER if issubclass(cls, dict | list) or cls is tuple else Kind.PLAIN


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def sharded_leaves(value: Any) -> Iterator[Any]:
    """The tensors, objects and unbuilt factories in a nested value."""
    kind = kind_of(value)
    if kind is Kind.CONTAINER:
        for _, child in _entries(value):
            yield from sharded_leaves(child)
    elif kind in SHARDED:
        yield value


@dataclass(slots=True)
class _Branch:
    container: Any
    children: dict[Any, _Node]  # Only the entries that are not plain throughout.


@dataclass(slots=True)
class _Built:
    factory: Any
    product: Any
    node: _Node | None
    positions: range


@dataclass(slots=True)
class _Local:
    value: Any


_Node = _Branch | _Built | _Local | int  # An int is a position in `StateTree.leaves`.


class StateTree:
    """A state dict with its factories built. The state dict itself is never changed."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointingException(
                f"The sharded state dict must be a dict, not a {type(state).__name__}"
            )
        self.leaves: list[Any] = []
        self._open: set[int] = set()
        root = state if isinstance(state, dict) else dict(state)
        self._root = self._scan_container(root) or _Branch(root, {})

    def common(self) -> StateDict:
        """All plain values, nested as they were. A list keeps a gap where a leaf was."""
        common = _common_part(self._root, None)
        return {} if common is ABSENT else common

    def assemble(self, common: StateDict, loaded: Sequence[Any]) -> StateDict:
        """The stored common state, with each leaf's loaded value put where the leaf was."""
        result: StateDict = _assemble(self._root, common, loaded, "")
        return result

    def _scan(self, value: Any) -> _Node | None:
        kind = kind_of(value)
        if kind is Kind.TENSOR or kind is Kind.OBJECT:
            self.leaves.append(value)
            return len(self.leaves) - 1
        if kind is Kind.CONTAINER:
            return self._scan_container(value)
        if kind is Kind.FACTORY:
            first = len(self.leaves)
            product = _call_factory(value, "build_fn", value.build)
            return _Built(value, product, self._scan(product), range(first, len(self.leaves)))
        return _Local(value.unwrap()) if kind is Kind.LOCAL else None

    def _scan_container(self, container: Any) -> _Branch | None:
        values = container.values() if isinstance(container, dict) else container
        kinds = {_kind_of_class(cls) for cls in set(map(type, values))}
        if kinds <= {Kind.PLAIN} or id(container) in self._open:
            return None
        self._open.add(id(container))
        nodes = ((key, self._scan(value)) for key, value in _entries(container))
        children = {key: node for key, node in nodes if node is not None}
        self._open.remove(id(container))
        return _Branch(container, children) if children else None


def _call_factory(factory: Any, name: str, function: Any, *args: Any) -> Any:
    try:
        with torch.no_grad():
            return function(*args)
    except Exception as error:
        kind = (
            CheckpointLayoutError
            if isinstance(error, CheckpointLayoutError)
            else CheckpointingException
        )
        raise kind(f"{name} of the factory {factory.key!r} raised {describe(error)}") from error


def _common_part(node: _Node | None, value: Any) -> Any:
    if node is None:
        return value
    if isinstance(node, _Built):
        # A factory that yields no shard on this rank has no plain value either.
        empty = node.node is None and kind_of(node.product) is Kind.CONTAINER
        return ABSENT if empty and not node.product else _common_part(node.node, node.product)
    if not isinstance(node, _Branch):
        return ABSENT
    parts = {
        key: part
        for key, child in _entries(node.container)
        if (part := _common_part(node.children.get(key), child)) is not ABSENT
    }
    if not parts:
        return ABSENT
    if isinstance(node.container, dict):
        return OrderedDict(parts) if isinstance(node.container, OrderedDict) else parts
    # An empty dict, not None, is the gap into which Megatron can merge a dict of shards.
    return [
        parts.get(position, {} if isinstance(child, dict) else None)
        for position, child in enumerate(node.container)
    ]


def _assemble(node: _Node | None, stored: Any, loaded: Sequence[Any], path: str) -> Any:
    if node is None:
        return stored
    if isinstance(node, int):
        return loaded[node]
    if isinstance(node, _Local):
        return node.value
    if isinstance(node, _Built):
        return _merge_factory(node, stored, loaded, path)
    is_dict = isinstance(node.container, dict)
    if stored is ABSENT or stored is None:
        stored = {} if is_dict else []
    if not isinstance(stored, dict if is_dict else list | tuple):
        raise CheckpointLayoutError(
            f"The checkpoint holds a {type(stored).__name__} at {path}, where the request has "
            f"a {type(node.container).__name__} of shards"
        )
    plain = stored if isinstance(stored, dict) else _by_position(node, stored, path)
    result = {}
    for key in dict.fromkeys([*(key for key, _ in _entries(node.container)), *plain]):
        child = node.children.get(key)
        if type(child) is int:
            value = loaded[child]
        else:
            value = _assemble(child, plain.get(key, ABSENT), loaded, f"{path}[{key!r}]")
        if value is not ABSENT:
            result[key] = value
    if not is_dict:
        items = [result.get(position) for position in range(max(len(node.container), len(stored)))]
        return tuple(items) if isinstance(node.container, tuple) else items
    if type(node.container) is dict:
        return result
    same_type = copy.copy(node.container)
    same_type.clear()
    for key, value in result.items():
        same_type[key] = value
    return same_type


def _by_position(node: _Branch, stored: Sequence[Any], path: str) -> dict[int, Any]:
    if len(stored) not in (0, len(node.container)):
        # Megatron closes the gaps in a list, so its entries belong to the positions that have any.
        positions = [
            position
            for position, child in enumerate(node.container)
            if _common_part(node.children.get(position), child) is not ABSENT
        ]
        if len(positions) == len(stored):
            return dict(zip(positions, stored, strict=True))
        if any(
            value is not None and isinstance(node.children.get(position), int | _Local)
            for position, value in enumerate(stored)
        ):
            raise CheckpointLayoutError(
                f"The checkpoint's list at {path} has {len(stored)} entries, which do not line "
                f"up with the request's {len(node.container)}"
            )
    return dict(enumerate(stored))


def _merge_factory(node: _Built, stored: Any, loaded: Sequence[Any], path: str) -> Any:
    factory = node.factory
    if node.node is None and stored is ABSENT:
        return factory.data
    absent = [loaded[position] is ABSENT for position in node.positions]
    if absent and all(absent):
        return ABSENT
    if any(absent):
        raise CheckpointLayoutError(
            f"The checkpoint holds only some of the shards of the factory {factory.key!r}"
        )
    parts = _assemble(node.node, stored, loaded, path)
    merged = _call_factory(factory, "merge_fn", factory.merge_fn, parts)
    target = factory.data
    if not (isinstance(merged, torch.Tensor) and isinstance(target, torch.Tensor)):
        return merged
    if (
        merged is target
        or target.is_meta
        or (merged.shape, merged.dtype) != (target.shape, target.dtype)
    ):
        return merged
    # Returning the caller's tensor frees each merged copy before the next one is made.
    shares_memory = merged.untyped_storage().data_ptr() == target.untyped_storage().data_ptr()
    copy_values(target.detach(), merged.clone() if shares_memory else merged)
    return target
