"""What Megatron-LM and NeMo import from Megatron's package, beside its functions and leaves."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from ..loading.discover import locate
from ..planning.matching import StrictHandling, parse_strict
from ..plugins.reading import LoadShardedStrategy
from ..plugins.registry import DEFAULT_BACKEND, StrategyAction, get_default_strategy
from ..plugins.writing import SaveShardedStrategy
from ..state.kinds import SHARDED, entries, kind_of_class
from ..storage.location import Location, StorageOptions, open_store

ShardedStateDict = dict[str, Any]


class _AnyLeaf(type):
    def __instancecheck__(cls, value: object) -> bool:
        return issubclass(type(value), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or kind_of_class(other) in SHARDED


class ShardedBase(metaclass=_AnyLeaf):
    """For `isinstance`: a sharded tensor, object or factory, be it ours or Megatron's."""


class FullyParallelSaveStrategyWrapper:
    """Stands for `strategy`. Replicas share the writing in any case, so the rest has no effect."""

    def __init__(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.base_strategy = strategy


class FullyParallelLoadStrategyWrapper:
    """Stands for `strategy` with `share_reads=True`. The rest has no effect."""

    def __init__(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.base_strategy = strategy


def get_default_save_sharded_strategy(
    backend: str = DEFAULT_BACKEND, version: int | None = None
) -> SaveShardedStrategy:
    """A copy of the registered strategy, on which the caller may set attributes."""
    return copy.copy(get_default_strategy(StrategyAction.SAVE_SHARDED, backend, version))


def get_default_load_sharded_strategy(
    checkpoint_dir: Location | None = None, *, storage_options: StorageOptions = None
) -> LoadShardedStrategy:
    """A copy of the strategy that reads this checkpoint, or else the default format."""
    found: tuple[str, int | None] = (DEFAULT_BACKEND, None)
    if checkpoint_dir is not None:
        found = locate(open_store(checkpoint_dir, storage_options), verify=False).format
    return copy.copy(get_default_strategy(StrategyAction.LOAD_SHARDED, *found))


def parse_strict_flag(strict: StrictHandling | str | bool) -> StrictHandling:
    """The mode that a `strict=` argument stands for."""
    return parse_strict(strict)


def nested_values(x: Any) -> Iterator[Any]:
    """All that nested dicts and lists hold."""
    if isinstance(x, dict | list):
        for _, child in entries(x):
            yield from nested_values(child)
    else:
        yield x


def dict_list_map_outplace(f: Callable[[Any], Any], x: Any) -> Any:
    """New dicts and lists, with `f(value)` in the place of each value."""
    if not isinstance(x, dict | list):
        return f(x)
    results = {key: dict_list_map_outplace(f, child) for key, child in entries(x)}
    return results if isinstance(x, dict) else [*results.values()]


def dict_list_map_inplace(f: Callable[[Any], Any], x: Any) -> Any:
    """Replace each value in nested dicts and lists with `f(value)`. Returns `x`."""
    if not isinstance(x, dict | list):
        return f(x)
    for key, child in entries(x):
        x[key] = dict_list_map_inplace(f, child)
    return x


def extract_matching_values(
    x: Any, predicate: Callable[[Any], bool], return_lists_as_dicts: bool = False
) -> tuple[Any, Any]:
    """The values that satisfy `predicate` and the others, each nested as they were.

    Lists close their gaps, unless they become dicts by position. Empty containers count as others.
    """
    matching, others = dict[Any, Any](), dict[Any, Any]()
    for key, child in entries(x):
        if not isinstance(child, dict | list):
            (matching if predicate(child) else others)[key] = child
            continue
        inner, rest = extract_matching_values(child, predicate, return_lists_as_dicts)
        if inner:
            matching[key] = inner
        if rest or not child:
            others[key] = rest
    if isinstance(x, dict) or return_lists_as_dicts:
        return matching, others
    return [*matching.values()], [*others.values()]
