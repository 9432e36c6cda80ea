"""Lightning's checkpoint dict as a sharded state dict. Hooks have had their say by then."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..adapters.context import key_of, shards_of
from ..adapters.modules import ModuleAdapter, is_plain, without_wrapper_attributes
from ..adapters.optimizers import OptimizerAdapter, is_standard
from ..errors import CheckpointingException
from ..planning.layout import Copies
from ..serialization.encoding import encode
from ..state.leaves import InferredShard
from ..state.tree import Kind, Path, is_dtensor, kind_of, mapped

WEIGHTS = "state_dict"
OPTIMIZERS = "optimizer_states"
LEAVES = "dist_ckpt.leaves"
# {REFERENCE: key} stands for a tensor whose key does not say where it belongs.
REFERENCE = "dist_ckpt.key"


def with_leaves(
    checkpoint: Mapping[str, Any],
    module: nn.Module | None,
    optimizers: Sequence[torch.optim.Optimizer],
) -> dict[str, Any]:
    """The state to save. It shares the checkpoint's tensors, and leaves it unchanged."""
    state = dict(checkpoint)
    leaves: list[InferredShard] = []
    parameters = {
        without_wrapper_attributes(name): parameter
        for name, parameter in (module.named_parameters(remove_duplicate=False) if module else ())
    }
    if isinstance(state.get(WEIGHTS), Mapping):
        state[WEIGHTS] = _take_weights(state[WEIGHTS], parameters, leaves)
    if module is not None and len(state.get(OPTIMIZERS) or ()) == len(optimizers) > 0:
        names = [ModuleAdapter(module, (WEIGHTS,), None)]
        state[OPTIMIZERS] = [
            OptimizerAdapter(optimizer, own, (OPTIMIZERS, position), names).for_saving().product
            # Lightning gathers the state of a ZeRO optimizer on the first rank.
            if is_standard(own) and not hasattr(optimizer, "consolidate_state_dict")
            else own
            for position, (optimizer, own) in enumerate(
                zip(optimizers, state[OPTIMIZERS], strict=True)
            )
        ]

    def refer(value: Any, path: Path) -> Any:
        # A callback's own copy of the weights, such as their average, is as large as they are.
        is_weight = isinstance(value, torch.Tensor) and path[-1] in parameters and len(path) > 1
        if not (is_weight or is_dtensor(value)):
            return _checked(value, path)
        key = key_of(path)
        key = f"nested.{key}" if key.startswith((f"{WEIGHTS}.", f"{OPTIMIZERS}.")) else key
        leaves.extend(shards_of(key, value, Copies.FIRST))
        return {REFERENCE: key}

    state = dict(mapped(state, refer))
    return state | {LEAVES: leaves} if leaves else state


def check_storable(values: dict[str, Any]) -> None:
    """Raise what saving these plain values would raise."""
    encode(mapped(values, _checked), "checkpoint")


def memory_of(tensor: Any) -> tuple[object, ...]:
    """Equal for two views of the same elements."""
    local = tensor.to_local() if is_dtensor(tensor) else tensor
    return local.data_ptr(), local.shape, local.stride(), local.dtype


def _take_weights(
    weights: Mapping[str, Any], parameters: Mapping[str, nn.Parameter], leaves: list[InferredShard]
) -> dict[str, Any]:
    """Adds the tensors to `leaves`, and returns the rest."""
    rest: dict[str, Any] = {}
    keys: dict[object, str] = {}
    for original, value in weights.items():
        name = without_wrapper_attributes(original)
        key = f"{WEIGHTS}.{name}"
        if is_plain(name, value):
            rest[name] = value
        elif name not in parameters:
            leaves += shards_of(key, value, Copies.FIRST)
        elif (first := keys.setdefault((id(parameters[name]), memory_of(value)), key)) == key:
            leaves += shards_of(key, value)
        else:
            rest[name] = {REFERENCE: first}
    return rest


def _checked(value: Any, path: Path) -> Any:
    """`save` would take these apart, and Lightning has nothing to load them into."""
    if isinstance(value, InferredShard) or kind_of(value) in (
        Kind.CONTAINER,
        Kind.PLAIN,
        Kind.BARE,
    ):
        return value
    way_out = (
        f"leave it out with save_hyperparameters(ignore=[{path[1]!r}])"
        if len(path) > 1 and str(path[0]).endswith("hyper_parameters")
        else "store its state_dict(), or other plain values and tensors"
    )
    raise CheckpointingException(
        f"Cannot save checkpoint{''.join(f'[{step!r}]' for step in path)}: a "
        f"{type(value).__name__} could not be loaded again; {way_out}"
    )
