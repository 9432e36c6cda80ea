"""Finds strategies by backend and version."""

from __future__ import annotations

import sys
import threading
from enum import Enum
from functools import lru_cache
from importlib.metadata import entry_points
from typing import Any, Literal, overload

from ..errors import CheckpointingException, abridge, describe
from . import megatron
from .reading import LoadShardedStrategy
from .writing import SaveShardedStrategy

ENTRY_POINT_GROUP = "dist_ckpt.strategies"
DEFAULT_BACKEND = "torch_dist"

Strategy = SaveShardedStrategy | LoadShardedStrategy
StrategyName = str | tuple[str, int]


class StrategyAction(Enum):
    LOAD_SHARDED = "load_sharded"
    SAVE_SHARDED = "save_sharded"


_BASES: dict[StrategyAction, type] = {
    StrategyAction.LOAD_SHARDED: LoadShardedStrategy,
    StrategyAction.SAVE_SHARDED: SaveShardedStrategy,
}

_strategies: dict[tuple[StrategyAction, str, int], Strategy] = {}
_loaded_entry_points: set[str] = set()
_lock = threading.RLock()


def register_default_strategy(
    action: StrategyAction, backend: str, version: int, strategy: Strategy
) -> None:
    """Make `strategy` the one that the backend's name stands for."""
    if action not in _BASES:
        raise CheckpointingException(f"action must be a StrategyAction, not {action!r}")
    if not isinstance(backend, str) or not isinstance(version, int):
        raise CheckpointingException("backend must be a str, and version an int")
    if not isinstance(strategy, _BASES[action]):
        raise CheckpointingException(
            f"{action} needs an instance of {_BASES[action].__name__}, not {strategy!r}"
        )
    with _lock:
        _strategies[action, backend, version] = strategy


@overload
def get_default_strategy(
    action: Literal[StrategyAction.SAVE_SHARDED], backend: str, version: int | None = None
) -> SaveShardedStrategy: ...
@overload
def get_default_strategy(
    action: Literal[StrategyAction.LOAD_SHARDED], backend: str, version: int | None = None
) -> LoadShardedStrategy: ...
def get_default_strategy(
    action: StrategyAction, backend: str, version: int | None = None
) -> Strategy:
    """The registered strategy. Without a version, the newest."""
    with _lock:
        _load_entry_point(backend)
        versions = sorted(v for a, b, v in _strategies if (a, b) == (action, backend))
        if versions and (version is None or version in versions):
            return _strategies[action, backend, versions[-1] if version is None else version]
        installed = {b for a, b, _ in _strategies if a is action} | _entry_point_names() - {backend}
    verb = "save" if action is StrategyAction.SAVE_SHARDED else "load"
    if versions:
        raise CheckpointingException(
            f"Cannot {verb} version {version} of {backend!r}, only {abridge(versions)}; "
            "upgrade dist_ckpt, or the package that provides this strategy"
        )
    raise CheckpointingException(
        f"There is no {verb} strategy {backend!r}, only {sorted(installed)}; "
        "install the package that provides it, or call register_default_strategy"
    )


def resolve_strategy(action: StrategyAction, given: object) -> Any:
    """The strategy that a `strategy=` argument stands for."""
    given = megatron.unwrap(given)
    if isinstance(given, _BASES[action]):
        return given
    if megatron.is_torch_dist(given, _BASES[action]):
        return megatron.tuned_like(given, resolve_strategy(action, DEFAULT_BACKEND))
    name = (given,) if isinstance(given, str) else given
    if not isinstance(name, tuple | list) or list(map(type, name)) not in ([str], [str, int]):
        raise CheckpointingException(
            f"strategy must be a name, a (name, version) pair or a dist_ckpt."
            f"{_BASES[action].__name__}, not {given!r}. Of Megatron's strategies, only "
            "torch_dist's and the fully parallel wrappers are accepted, and no subclass of them"
        )
    return get_default_strategy(action, *name)  # type: ignore[call-overload]


def resolve_save_strategy(given: object) -> SaveShardedStrategy:
    name = DEFAULT_BACKEND if given is None else given
    strategy: SaveShardedStrategy = resolve_strategy(StrategyAction.SAVE_SHARDED, name)
    return strategy


def all_load_strategies() -> tuple[list[LoadShardedStrategy], list[str]]:
    """Every load strategy, and the errors of plug-ins that could not be loaded."""
    problems = []
    with _lock:
        for name in _names_on(*sys.path):
            try:
                _load_entry_point(name)
            except CheckpointingException as error:
                problems.append(str(error))
        found = [s for s in _strategies.values() if isinstance(s, LoadShardedStrategy)]
    return found, problems


@lru_cache(maxsize=1)
def _names_on(*path: str) -> list[str]:
    """Looking through all installed packages takes as long as a small load."""
    return sorted(_entry_point_names())


def _entry_point_names() -> set[str]:
    return entry_points(group=ENTRY_POINT_GROUP).names


def _load_entry_point(name: str) -> None:
    if name in _loaded_entry_points:
        return
    registered_by_call = dict(_strategies)
    _loaded_entry_points.add(name)
    try:
        for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
            entry_point.load()()
    except Exception as error:
        _loaded_entry_points.remove(name)
        raise CheckpointingException(
            f"The strategy plug-in {name!r} failed to load: {describe(error)}"
        ) from error
    finally:
        _strategies.update(registered_by_call)
