"""Shards an optimizer's state as the model's parameters are sharded."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ..errors import CheckpointLayoutError, CheckpointWarning
from .kinds import Kind, kind_of, sharded_leaves
from .leaves import LocalNonpersistentObject, ShardedTensor, ShardedTensorFactory, StateDict

ShardedParam = ShardedTensor | ShardedTensorFactory
Param = TypeVar("Param", bound=ShardedParam)


def get_optim_param_to_id_map(optim_params_iter: Iterable[torch.Tensor]) -> dict[int, int]:
    """From `id(parameter)` to the number that the optimizer's state dict gives it."""
    numbers: dict[int, int] = {}
    for number, parameter in enumerate(optim_params_iter):
        numbers.setdefault(id(parameter), number)
    return numbers


def get_param_id_to_sharded_param_map(
    model_sharded_state_dict: StateDict, optim_params_iter: Iterable[torch.Tensor]
) -> dict[int, ShardedParam]:
    """From the optimizer's number for a parameter to the leaf whose `data` is that parameter."""
    numbers = get_optim_param_to_id_map(optim_params_iter)
    found = {
        numbers[id(leaf.data)]: leaf
        for leaf in sharded_leaves(model_sharded_state_dict)
        if kind_of(leaf) is not Kind.OBJECT and id(leaf.data) in numbers
    }
    if numbers and not found:
        warnings.warn(
            "No leaf holds a parameter of the optimizer. Build the leaves from the parameters "
            "themselves, as state_dict(keep_vars=True) returns them",
            CheckpointWarning,
            stacklevel=2,
        )
    return found


def make_sharded_optimizer_tensor(
    model_param: Param, optim_param: torch.Tensor, prefix: str
) -> Param:
    """A leaf for one state tensor, sharded like its parameter, under `<prefix>.<key>`."""
    leaf: Any = model_param
    changes: dict[str, Any] = {"key": f"{prefix}.{leaf.key}", "data": optim_param}
    if kind_of(leaf) is Kind.TENSOR:
        changes["dtype"] = optim_param.dtype
    result: Param = replace(leaf, **changes)
    return result


def optim_state_to_sharding_state(
    optim_state_dict: StateDict,
    id_to_sharded_param_map: Mapping[int, ShardedParam],
    exclude_keys: Collection[str] = (),
) -> None:
    """Turn `optimizer.state_dict()` into a sharded state dict, in place.

    State that is not shaped like its parameter, such as Adam's `step`, must be in `exclude_keys`.
    """

    def shard(number: int, name: str, value: Any) -> ShardedParam:
        if number not in id_to_sharded_param_map:
            raise CheckpointLayoutError(f"No leaf of the model holds parameter number {number}")
        leaf = id_to_sharded_param_map[number]
        if not isinstance(value, torch.Tensor) or (
            leaf.data is not None and value.shape != leaf.data.shape
        ):
            raise CheckpointLayoutError(
                f"The optimizer state {name!r} is not shaped like its parameter {leaf.key!r}; "
                f"pass exclude_keys=({name!r},) and save it as a plain value"
            )
        return make_sharded_optimizer_tensor(leaf, value, f"optimizer.state.{name}")

    optim_state_dict["state"] = {
        number: {
            name: shard(number, name, value)
            for name, value in state.items()
            if name not in exclude_keys
        }
        for number, state in optim_state_dict["state"].items()
    }
    optim_state_dict["param_groups"] = [
        group | {"params": LocalNonpersistentObject(group["params"])}
        for group in copy.deepcopy(optim_state_dict["param_groups"])
    ]
