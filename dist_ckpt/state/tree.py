"""Takes a nested state dict apart into leaves and common state, and puts it together again."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..errors import CheckpointingException, CheckpointLayoutError, describe
from ..memory import Cast, can_cast, copy_values, dtype_name, same_bits
from ..planning.layout import TensorInfo
from ..subclasses import PLAIN_TYPES
from .kinds import (
    ABSENT,
    Deferred,
    Expansion,
    Kind,
    Path,
    entries,
    follow,
    key_of,
    kind_of,
    kind_of_class,
)
from .leaves import StateDict


class Adapter(Protocol):
    is_loading: bool

    def expand(self, value: Any, path: Path) -> Expansion | None: ...


@dataclass(slots=True)
class _Expanded:
    expansion: Expansion
    node: _Node | None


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


# An int is a position in `StateTree.leaves`.
_Node = _Branch | _Built | _Expanded | _Local | int


class StateTree:
    """A state dict with its factories built. The state dict itself is never changed."""

    def __init__(self, state: Mapping[Any, Any], adapter: Adapter | None = None) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointingException(
                f"The sharded state dict must be a dict, not a {type(state).__name__}"
            )
        self.leaves: list[Any] = []
        self._factories: list[Any] = []
        self._adapter = adapter
        self._unchanged = (
            {Kind.PLAIN} if adapter and adapter.is_loading else {Kind.PLAIN, Kind.BARE}
        )
        self._bare: list[tuple[Path, torch.Tensor]] = []
        self._aliases: list[tuple[Any, Any, torch.Tensor]] = []  # A holder, a key and a target.
        self._open: set[int] = set()
        root = state if isinstance(state, dict) else dict(state)
        self._root = self._scan_container(root, ()) or _Branch(root, {})

    def common(self) -> StateDict:
        """All plain values, nested as they were. A list keeps a gap where a leaf was."""
        common = _common_part(self._root, None)
        return {} if common is ABSENT else common

    def assemble(self, common: StateDict, loaded: Sequence[Any]) -> StateDict:
        """The stored common state, with each leaf's loaded value put where the leaf was."""
        for holder, key, target in self._aliases:
            if same_bits(holder[key], target):
                holder[key] = target
        result: StateDict = _assemble(self._root, common, loaded, "")
        return result

    def data(self) -> list[Any]:
        """All that a load may write to."""
        holders = (*self.leaves, *self._factories)
        return [*(own.data for own in holders), *(value for _, value in self._bare)]

    def containers(self) -> set[Path]:
        """The paths of the dicts and lists that hold leaves."""
        return set(_branches(self._root, ()))

    def has(self, path: Path) -> bool:
        """Whether the state, with its objects expanded, has an entry there."""
        node: _Node | None = self._root
        value = self._root.container
        for step in path:
            while isinstance(node, _Expanded | _Built):
                value = node.product if isinstance(node, _Built) else node.expansion.product
                node = node.node
            value = follow(value, (step,))
            node = node.children.get(step) if isinstance(node, _Branch) else None
        return value is not ABSENT

    @property
    def has_plain_tensors(self) -> bool:
        return bool(self._bare)

    def free_targets(self, stored: Mapping[Path, TensorInfo]) -> dict[Path, torch.Tensor]:
        """The request's plain tensors that can take the stored ones, and share no memory."""
        taken, targets = self._leaf_addresses(), {}
        for path, target in self._bare:
            if _fits(stored.get(path), target) and target.data_ptr() not in taken:
                taken.add(target.data_ptr())
                targets[path] = target
        return targets

    def absorb(self, common: StateDict) -> list[Cast]:
        """Move stored plain tensors into the request's, where they fit, freeing their memory."""
        # One tensor in two places cannot take two values.
        filled = {t.data_ptr() for path, t in self._bare if follow(common, path) is t}
        of_leaves, casts = self._leaf_addresses(), []
        for path, target in self._bare:
            holder, stored = follow(common, path[:-1]), follow(common, path)
            if not isinstance(stored, torch.Tensor) or stored is target:
                continue
            if not _fits(TensorInfo(dtype_name(target.dtype), tuple(stored.shape)), target):
                continue
            is_taken = target.data_ptr() in of_leaves or target.data_ptr() in filled
            if stored.dtype != target.dtype:  # It is cast, but the stored tensor is returned.
                if _differ_in_precision(stored, target) and not is_taken:
                    copy_values(target.detach(), stored)
                    casts.append(Cast(key_of(path), stored.dtype, target.dtype))
                continue
            if is_taken:
                if not isinstance(holder, tuple):
                    self._aliases.append((holder, path[-1], target))
                continue
            filled.add(target.data_ptr())
            copy_values(target.detach(), stored)
            if not isinstance(holder, tuple):
                holder[path[-1]] = target
        return casts

    def _leaf_addresses(self) -> set[int]:
        tensors = (leaf.data for leaf in self.leaves) if self._bare else ()
        return {tensor.data_ptr() for tensor in tensors if type(tensor) in PLAIN_TYPES}

    def _scan(self, value: Any, parent: Path, key: Any) -> _Node | None:
        kind = kind_of(value)
        if kind is Kind.TENSOR or kind is Kind.OBJECT:
            self.leaves.append(value)
            return len(self.leaves) - 1
        if kind is Kind.CONTAINER:
            return self._scan_container(value, (*parent, key))
        if kind is Kind.FACTORY:
            first = len(self.leaves)
            self._factories.append(value)
            product = _call_factory(value, "build_fn", value.build)
            node = self._scan(product, parent, key)
            return _Built(value, product, node, range(first, len(self.leaves)))
        if kind in self._unchanged:
            return None
        if kind is Kind.LOCAL:
            return _Local(value.unwrap())
        if self._adapter is None:
            raise CheckpointingException(
                f"Only save and load take a {type(value).__name__}, which is at {(*parent, key)}"
            )
        path = (*parent, key)
        is_deferred = type(value) is Deferred
        expansion = (
            value.expand(self._adapter, path) if is_deferred else self._adapter.expand(value, path)
        )
        if expansion:
            return _Expanded(expansion, self._scan(expansion.product, parent, key))
        self._bare.append((path, value))
        return None

    def _scan_container(self, container: Any, path: Path) -> _Branch | None:
        values = container.values() if isinstance(container, dict) else container
        kinds = {kind_of_class(cls) for cls in set(map(type, values))}
        if kinds <= self._unchanged or id(container) in self._open:
            return None
        if kinds <= {Kind.TENSOR, Kind.OBJECT}:  # The usual case, without a call for each leaf.
            keys = container if isinstance(container, dict) else range(len(container))
            first = len(self.leaves)
            self.leaves += values
            return _Branch(container, dict(zip(keys, range(first, len(self.leaves)), strict=True)))
        self._open.add(id(container))
        nodes = ((key, self._scan(value, path, key)) for key, value in entries(container))
        children = {key: node for key, node in nodes if node is not None}
        self._open.remove(id(container))
        return _Branch(container, children) if children else None


def _fits(stored: TensorInfo | None, target: torch.Tensor) -> bool:
    return (
        target.layout is torch.strided
        and stored == (dtype_name(target.dtype), target.shape)
        and not (target.is_meta or 0 in target.stride())
    )


def _differ_in_precision(stored: torch.Tensor, target: torch.Tensor) -> bool:
    are_floats = stored.is_floating_point() and target.is_floating_point()
    return are_floats and stored.layout is torch.strided and can_cast(stored.dtype, target.dtype)


def _branches(node: _Node | None, path: Path) -> Iterator[Path]:
    while isinstance(node, _Expanded | _Built):
        node = node.node
    if isinstance(node, _Branch):
        yield path
        for step, child in node.children.items():
            yield from _branches(child, (*path, step))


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
    if isinstance(node, _Expanded):
        return _common_part(node.node, node.expansion.product)
    if isinstance(node, _Built):
        # A factory that yields no shard on this rank has no plain value either.
        empty = node.node is None and kind_of(node.product) is Kind.CONTAINER
        return ABSENT if empty and not node.product else _common_part(node.node, node.product)
    if not isinstance(node, _Branch):
        return ABSENT
    if len(node.children) == len(node.container) and set(map(type, node.children.values())) == {
        int
    }:
        return ABSENT
    parts = {
        key: part
        for key, child in entries(node.container)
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
    if isinstance(node, _Expanded):
        return node.expansion.restore(_assemble(node.node, stored, loaded, path))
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
    for key in dict.fromkeys([*(key for key, _ in entries(node.container)), *plain]):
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
