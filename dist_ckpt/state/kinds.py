"""The kinds of value that a nested state holds, and the paths that lead to them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, cast

import torch

from ..subclasses import PLAIN_TYPES

ABSENT: Any = object()
LEAVES = "dist_ckpt.leaves"  # The entry of a dict for leaves that have no place of their own.

Path = tuple[Any, ...]  # The keys and positions that lead to a value.


class Kind(Enum):
    TENSOR = "ShardedTensor"
    OBJECT = "ShardedObject"
    FACTORY = "ShardedTensorFactory"
    LOCAL = "LocalNonpersistentObject"
    CONTAINER = "container"
    PLAIN = "plain"
    BARE = "plain tensor"
    ADAPTED = "tensor subclass, or object with a state dict"


SHARDED = (Kind.TENSOR, Kind.OBJECT, Kind.FACTORY)


def kind_of(value: object) -> Kind:
    return kind_of_class(cast(Any, type(value)))


@cache
def kind_of_class(cls: type) -> Kind:
    """Goes by class name, so that Megatron's leaves count without an import of Megatron."""
    names = {base.__name__ for base in cls.__mro__ if not base.__module__.startswith("torch.")}
    for kind in (*SHARDED, Kind.LOCAL):
        if kind.value in names:
            return kind
    if issubclass(cls, torch.Tensor):
        return Kind.BARE if cls in PLAIN_TYPES else Kind.ADAPTED
    if cls is Deferred or hasattr(cls, "__create_write_items__"):
        return Kind.ADAPTED
    if all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return Kind.ADAPTED
    return Kind.CONTAINER if issubclass(cls, dict | list) or cls is tuple else Kind.PLAIN


def is_dtensor(value: object) -> bool:
    is_subclass = type(value) not in PLAIN_TYPES and isinstance(value, torch.Tensor)
    return is_subclass and hasattr(type(value), "device_mesh")


def is_keyed(value: object) -> bool:
    """Whether it is a tensor that common state cannot hold: a subclass, or one in shards."""
    is_tensor = isinstance(value, torch.Tensor) or hasattr(type(value), "__create_write_items__")
    return is_tensor and type(value) not in PLAIN_TYPES


def key_of(path: Path) -> str:
    """The key that DCP gives to the same place."""
    return ".".join(map(str, path))


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def follow(value: Any, path: Path) -> Any:
    """The value at a path, or ABSENT."""
    for key in path:
        if isinstance(value, dict):
            value = value.get(key, ABSENT)
        elif isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return ABSENT
    return value


def mapped(value: Any, visit: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    """`value` with what `visit` returns for each part. Only containers that change are copied."""
    result = visit(value, path)
    if result is not value or kind_of(value) is not Kind.CONTAINER:
        return result
    for key, child in entries(value):
        if (new := mapped(child, visit, (*path, key))) is not child:
            if result is value:
                result = list(value) if isinstance(value, tuple) else copy.copy(value)
            result[key] = new
    return tuple(result) if isinstance(value, tuple) and result is not value else result


def kinds_in(value: Any, parents: frozenset[int] = frozenset()) -> set[Kind]:
    """The kinds of all that a nested value holds, other than containers."""
    if kind_of(value) is not Kind.CONTAINER:
        return {kind_of(value)}
    inner = parents | {id(value)}
    children = (child for _, child in entries(value) if id(child) not in inner)
    return {kind for child in children for kind in kinds_in(child, inner)}


def sharded_leaves(value: Any) -> Iterator[Any]:
    """The tensors, objects and unbuilt factories in a nested value."""
    kind = kind_of(value)
    if kind is Kind.CONTAINER:
        for _, child in entries(value):
            yield from sharded_leaves(child)
    elif kind in SHARDED:
        yield value


class Expansion(NamedTuple):
    """Leaves and plain values that stand for another value, and the way back to it."""

    product: Any
    restore: Callable[[Any], Any] = lambda loaded: loaded  # Gets the loaded product, or ABSENT.


class Deferred(NamedTuple):
    """A value that expands itself, given the adapter of the call and its own path."""

    expand: Callable[[Any, Path], Expansion]
