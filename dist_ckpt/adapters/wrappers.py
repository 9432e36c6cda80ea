"""Finds the optimizers and schedulers whose state dicts lie within another object's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..compat import LAST_RATES, takes_hooks
from ..errors import CheckpointLayoutError
from ..state.kinds import Path, mapped
from .parameters import is_standard, is_zero_redundancy, tensors_of

_DEEPEST = 4
_WIDEST = 1000  # A longer list is data.
_CLOSED = (torch.Tensor, nn.Module, type, FunctionType, MethodType, ModuleType, str, bytes)


class Wrapped(NamedTuple):
    state: Any  # The object's own state dict.
    optimizers: dict[Path, Any]  # By the path of their state dicts in it.
    schedulers: dict[Path, Any]
    held: list[Any]  # All its optimizers, also those whose state it keeps in a form of its own.
    modules: list[nn.Module]


def unwrap(key: str, wrapper: Any) -> Wrapped:
    members = list(_members(wrapper))
    held = [member for member in (wrapper, *members) if isinstance(member, torch.optim.Optimizer)]
    asked: list[tuple[Any, Any]] = []

    def note(optimizer: Any, state: dict[str, Any]) -> None:
        asked.append((optimizer, state["param_groups"]))

    with ExitStack() as hooks:
        for optimizer in filter(takes_hooks, held):
            hooks.enter_context(optimizer.register_state_dict_post_hook(note))
        try:
            state = wrapper.state_dict()
        except RuntimeError as error:
            if "consolidate_state_dict" in str(error) and any(map(is_zero_redundancy, held)):
                raise CheckpointLayoutError(
                    f"{key!r} holds a ZeroRedundancyOptimizer, whose state dict exists on one rank "
                    "at most; put that optimizer itself in the state"
                ) from error
            raise
    wrapped = Wrapped(state, {}, {}, held, [m for m in members if isinstance(m, nn.Module)])
    if held and not asked and held[0] is not wrapper and _sets_rates(wrapper):
        return wrapped._replace(schedulers={(): wrapper})
    rates = {
        id(vars(m)[LAST_RATES]): m for m in members if LAST_RATES in getattr(m, "__dict__", ())
    }

    def look(value: Any, path: Path) -> Any:
        if is_standard(value):
            # By identity, or else it is a copy, and they come in the order in which it asked.
            groups = value["param_groups"]
            sizes = [len(group["params"]) for group in groups]
            fitting = [at for at, (_, own) in enumerate(asked) if own is groups] or [
                at for at, (_, own) in enumerate(asked) if [len(g["params"]) for g in own] == sizes
            ]
            if fitting:
                wrapped.optimizers[path] = asked.pop(fitting[0])[0]
            elif not path and fits(wrapper, value):
                wrapped.optimizers[path] = wrapper
            return None
        if path and isinstance(value, dict) and id(value.get(LAST_RATES)) in rates:
            wrapped.schedulers[path] = rates[id(value[LAST_RATES])]
            return None
        return value if len(path) < _DEEPEST else None

    if held:
        mapped(state, look)
    return wrapped


def fits(optimizer: Any, state: Any) -> bool:
    """Whether `state` is a standard state dict with a number for each of its parameters."""
    if not (is_standard(state) and hasattr(optimizer, "param_groups")):
        return False
    return len(tensors_of(optimizer)) == sum(len(g["params"]) for g in state["param_groups"])


def _sets_rates(value: Any) -> bool:
    """Schedulers have no common base class, but each holds an optimizer and takes steps."""
    return hasattr(type(value), "step") or "schedul" in type(value).__name__.lower()


def _members(root: Any) -> Iterator[Any]:
    seen, level = {id(root)}, [root]
    for _ in range(_DEEPEST):
        fresh = {id(c): c for parent in level for c in _children(parent) if id(c) not in seen}
        seen.update(fresh)
        yield from fresh.values()
        level = [child for child in fresh.values() if not isinstance(child, _CLOSED)]


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        values = value.values() if isinstance(value, dict) else value
        return list(values) if len(values) <= _WIDEST else []
    members = getattr(value, "__dict__", {})
    is_optimizer = isinstance(value, torch.optim.Optimizer)
    return [
        v for name, v in members.items() if not (is_optimizer and name in ("state", "param_groups"))
    ]
