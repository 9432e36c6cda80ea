"""An optimizer's parameters by name, and its state on this rank."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import CheckpointLayoutError
from ..state.kinds import key_of
from .modules import NameTable, without_wrapper_attributes
from .recording import Stage

_NAME_LISTS = ("params", "param_names")
_REPARAMETRIZED = re.compile(r"parametrizations\.([^.]+)\.original$|([^.]+)_orig$")


class Parameter(NamedTuple):
    tensor: Any
    names: list[str]  # Several if it is tied, and none if it is in no module.
    module: NameTable | None


def is_standard(state: object) -> bool:
    """Whether it is a state dict that is keyed by the numbers of an optimizer's parameters."""
    return (
        isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and isinstance(groups := state.get("param_groups"), list)
        and all(isinstance(group, dict) for group in groups)
        and all(isinstance(group.get("params"), list | tuple) for group in groups)
        and all(type(n) is int for group in groups for n in group["params"])
    )


def is_zero_redundancy(optimizer: object) -> bool:
    return any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__)


def local_optimizer(optimizer: Any) -> Any:
    """The one that keeps the state. A ZeroRedundancyOptimizer has one for this rank's share."""
    if not is_zero_redundancy(optimizer):
        return optimizer
    if not hasattr(getattr(optimizer, "optim", None), "state_dict"):
        raise CheckpointLayoutError(
            "A ZeroRedundancyOptimizer with overlap_with_ddp=True has no state dict; turn that off"
        )
    return optimizer.optim


def state_on_this_rank(optimizer: Any) -> Any:
    """`state_dict()`, for which a ZeroRedundancyOptimizer would gather all state on one rank."""
    local = local_optimizer(optimizer)
    state = local.state_dict()
    if local is optimizer:
        return state
    numbers = {id(tensor): number for number, tensor in enumerate(tensors_of(optimizer))}
    own = [numbers[id(tensor)] for tensor in tensors_of(local)]
    groups = [
        settings_of_group(inner | group) | {"params": [numbers[id(p)] for p in group["params"]]}
        for group, inner in zip(optimizer.param_groups, local.param_groups, strict=True)
    ]
    renumbered = dict(enumerate(own))
    entries = {renumbered.get(number, number): value for number, value in state["state"].items()}
    return state | {"state": entries, "param_groups": groups}


def load_on_this_rank(optimizer: Any, state: dict[str, Any]) -> None:
    """The inverse of `state_on_this_rank`."""
    local = local_optimizer(optimizer)
    if local is not optimizer:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors_of(local))}
        own = {at: numbers.get(id(tensor)) for at, tensor in enumerate(tensors_of(optimizer))}
        groups = []
        for position, loaded in enumerate(state["param_groups"]):
            optimizer.param_groups[position].update(settings := settings_of_group(loaded))
            held = local.param_groups[position]["params"]  # In an order of its own.
            groups.append(settings | {"params": [numbers[id(tensor)] for tensor in held]})
        entries = {own.get(number, number): value for number, value in state["state"].items()}
        state = state | {"state": entries, "param_groups": groups}
    local.load_state_dict(state)


def tensors_of(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def settings_of_group(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NAME_LISTS}


def name_parameters(optimizer: Any, modules: Sequence[NameTable]) -> list[Parameter]:
    tensors = tensors_of(optimizer)
    for module in modules:
        if all(module.names_of(tensor) for tensor in tensors):
            return [Parameter(tensor, module.names_of(tensor), module) for tensor in tensors]
    given = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    named = []
    for position, tensor in enumerate(tensors):
        names = []
        if owner := next((module for module in modules if module.names_of(tensor)), None):
            names = [key_of((*owner.path, name)) for name in owner.names_of(tensor)]
        elif len(given) == len(tensors):
            names = [without_wrapper_attributes(given[position])]
        named.append(Parameter(tensor, names, owner))
    return named


def naming_fault(key: str, parameters: Sequence[Parameter]) -> str | None:
    """Why the state cannot be kept by name, and the way out."""
    by_name: dict[str, Any] = {}
    for position, (tensor, names, _) in enumerate(parameters):
        if not names:
            return (
                f"Parameter {position} of {key!r}, of shape {tuple(tensor.shape)}, has no name. "
                "Put its module in the same state dict, make the optimizer after sharding the "
                "module, make it from named_parameters(), or save its state_dict()"
            )
        if by_name.setdefault(names[0], tensor) is not tensor:
            return (
                f"Several parameters of {key!r} are named {names[0]!r}. Put their modules in the "
                "same state dict, or give named_parameters() a prefix"
            )
    return None


def stage_of(optimizer: Any, parameters: Sequence[Parameter]) -> Stage:
    labels = (entry.names[0] if entry.names else at for at, entry in enumerate(parameters))
    return tuple(tuple(next(labels) for _ in group["params"]) for group in optimizer.param_groups)


def original_name(name: str) -> str:
    """What a parameter was called before it was pruned or reparametrized."""
    return _REPARAMETRIZED.sub(lambda match: match[1] or match[2], name)
