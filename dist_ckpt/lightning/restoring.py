"""A stored checkpoint as the dict that Lightning expects, without a second copy of the state."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..adapters.context import Stored, shards_of
from ..adapters.modules import ModuleAdapter, without_wrapper_attributes
from ..adapters.optimizers import OptimizerAdapter, is_standard, split_key
from ..api.browsing import OpenCheckpoint
from ..engine.reporting import issue_warnings
from ..errors import CheckpointLayoutError, abridge
from ..memory import dtype_named
from ..planning.layout import Copies, TensorInfo
from ..state.leaves import InferredShard
from ..state.tree import Path, is_dtensor, mapped
from .layout import OPTIMIZERS, REFERENCE, WEIGHTS, memory_of

Fill = Callable[[list[InferredShard]], object]


@dataclass(frozen=True)
class Unread:
    """Stands for a tensor of an optimizer's state, until there is an optimizer to take it."""

    key: str
    info: TensorInfo


class Restoration:
    """`checkpoint` is whole once `leaves` are filled, except for the tensors that are `Unread`.

    Weights are laid out as the module's are. With `in_place`, they are the module's own.
    """

    def __init__(self, opened: OpenCheckpoint, module: nn.Module | None, *, in_place: bool) -> None:
        self.leaves: list[InferredShard] = []
        self._infos = opened.tensors
        self._tensors: dict[str, torch.Tensor] = {}
        live = module.state_dict() if module is not None else {}
        self._live = {without_wrapper_attributes(name): value for name, value in live.items()}
        checkpoint = opened.read_common()
        if isinstance(checkpoint.get(WEIGHTS), dict):
            weights = self._weights(in_place) | checkpoint[WEIGHTS]
            wrapped = dict(zip(self._live, live, strict=True))
            checkpoint[WEIGHTS] = OrderedDict((wrapped.get(n, n), v) for n, v in weights.items())
            checkpoint[WEIGHTS]._metadata = getattr(live, "_metadata", None)
        for position, state in enumerate(checkpoint.get(OPTIMIZERS) or ()):
            if is_by_name(state):
                self._add_unread(state, f"{OPTIMIZERS}.{position}.state.")
        self.checkpoint: dict[str, Any] = mapped(checkpoint, self._resolve)

    def number_optimizers(self) -> None:
        """Read the optimizers' state too, and key it as `Optimizer.state_dict` does."""

        def read(value: Any, _: Path) -> Any:
            return self._request(value.key, None) if isinstance(value, Unread) else value

        for state in filter(is_by_name, self.checkpoint.get(OPTIMIZERS) or ()):
            numbers = _numbers(state)
            state["state"] = {numbers[n]: own for n, own in mapped(state["state"], read).items()}
            for group in state["param_groups"]:
                group["params"] = [numbers[name] for name in group["params"]]

    def _weights(self, in_place: bool) -> dict[str, Any]:
        prefix = f"{WEIGHTS}."
        stored = [key.removeprefix(prefix) for key in self._infos if key.startswith(prefix)]
        weights = {}
        taken = set()  # The module may tie what the checkpoint does not.
        for name in dict.fromkeys([*self._live, *stored]):
            if info := self._infos.get(prefix + name):
                like = self._like(name, info)
                is_free = like is not None and in_place and memory_of(like) not in taken
                if like is not None and is_free:
                    taken.add(memory_of(like))
                weights[name] = self._request(prefix + name, like, reuse=is_free)
        return weights

    def _like(self, name: object, info: TensorInfo) -> torch.Tensor | None:
        tensor = self._live.get(name) if isinstance(name, str) else None
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return None
        return tensor if tensor.shape == info.shape else None

    def _request(self, key: str, like: torch.Tensor | None, *, reuse: bool = False) -> torch.Tensor:
        if key not in self._tensors:
            name, shape = self._infos[key]
            dtype = dtype_named(name)
            if like is None:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
            else:
                fits = reuse and like.dtype == dtype
                tensor = like if fits else torch.empty_like(like, dtype=dtype)
            self._tensors[key] = tensor
            self.leaves += shards_of(key, tensor, Copies.FIRST)
        return self._tensors[key]

    def _resolve(self, value: Any, path: Path) -> Any:
        if not (type(value) is dict and value.keys() == {REFERENCE}):
            return value
        key = value[REFERENCE]
        if key not in self._infos:
            raise CheckpointLayoutError(f"The checkpoint refers to {key!r}, but does not hold it")
        return self._request(key, self._like(path[-1], self._infos[key]))

    def _add_unread(self, state: dict[str, Any], prefix: str) -> None:
        numbers, by_name = _numbers(state), state.setdefault("state", {})
        names = list(numbers)
        for key, info in self._infos.items():
            if key.startswith(prefix) and (found := split_key(key[len(prefix) :], numbers)):
                by_name.setdefault(names[found[0]], {})[found[1]] = Unread(key, info)


def is_by_name(state: Any) -> bool:
    return (
        isinstance(state, dict)
        and isinstance(state.get("param_groups"), list)
        and not is_standard({"state": {}} | state)
    )


def restore_weights(module: nn.Module, weights: Mapping[str, Any], *, strict: bool) -> None:
    """A file or a hook may have a whole tensor where the module has a DTensor."""
    live = module.state_dict()
    wrapped = {without_wrapper_attributes(name): name for name in live}
    fitted: Any = OrderedDict()
    fitted._metadata = getattr(weights, "_metadata", None)
    for stored, value in weights.items():
        name = wrapped.get(without_wrapper_attributes(stored), stored)
        fitted[name] = _sharded_like(live.get(name), value)
    module.load_state_dict(fitted, strict=strict)


def restore_by_number(optimizer: torch.optim.Optimizer, state: Any, module: nn.Module) -> None:
    """As `optimizer.load_state_dict`, which does not shard whole tensors."""
    groups = [group["params"] for group in optimizer.param_groups]
    parameters = [parameter for group in groups for parameter in group]
    if is_standard(state) and any(map(is_dtensor, parameters)):
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        if numbers != list(range(len(numbers))):
            # ModelParallelStrategy's files count the module's parameters, not the optimizer's.
            parameters = list(module.parameters())
            places = {id(parameter): number for number, parameter in enumerate(parameters)}
            pairs = zip(state["param_groups"], groups, strict=True)
            ordered = [old | {"params": [places[id(p)] for p in new]} for old, new in pairs]
            state = state | {"param_groups": ordered}
        likes = dict(enumerate(parameters))

        def shard(value: Any, path: Path) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            sharded = _sharded_like(likes.get(path[0]), value)
            return value.clone() if sharded is value else sharded  # The file may be mapped.

        state = state | {"state": mapped(state["state"], shard)}
    optimizer.load_state_dict(state)


def restore_by_name(
    optimizer: torch.optim.Optimizer,
    state: dict[str, Any],
    module: nn.Module,
    fill: Fill,
    *,
    strict: bool,
) -> None:
    """Read what is still `Unread` in `state`, under whichever names a hook has left it."""
    unread: dict[str, Unread] = {}
    plain: dict[str, dict[Any, Any]] = {}
    for name, own in state["state"].items():
        for kind, value in own.items():
            if isinstance(value, Unread):
                unread[f"{OPTIMIZERS}.state.{name}.{kind}"] = value
            else:
                plain.setdefault(name, {})[kind] = value
    infos = {key: value.info for key, value in unread.items()}
    stored = Stored(infos, (), dict, is_foreign=False, tolerates_absence=True)
    names = [ModuleAdapter(module, (WEIGHTS,), stored)]
    adapter = OptimizerAdapter(optimizer, optimizer.state_dict(), (OPTIMIZERS,), names)
    request, restore = adapter.for_loading(stored)
    leaves = [leaf for shards in request.values() for leaf in shards]
    for leaf in leaves:
        leaf.key = unread[leaf.key].key
    fill(leaves)
    restore(state | {"state": plain})
    if absent := sorted(key.removeprefix(f"{OPTIMIZERS}.state.") for key in stored.unexpected):
        problem = f"The checkpoint's optimizer does not have the parameters {abridge(absent)}"
        if strict:
            raise CheckpointLayoutError(
                f"{problem}; rename them in on_load_checkpoint, or set strict_loading = False"
            )
        issue_warnings([f"{problem}, so their state starts afresh"])


def _numbers(state: dict[str, Any]) -> dict[str, int]:
    names = dict.fromkeys(name for group in state["param_groups"] for name in group["params"])
    return {name: number for number, name in enumerate(names)}


def _sharded_like(like: Any, whole: Any) -> Any:
    is_whole = isinstance(whole, torch.Tensor) and not is_dtensor(whole)
    if not (is_whole and is_dtensor(like) and whole.shape == like.shape):
        return whole
    sharded = torch.empty_like(like, dtype=whole.dtype, requires_grad=False)
    for leaf in shards_of("a tensor", sharded):
        spans = zip(leaf.global_offset, leaf.local_shape, strict=True)
        part: Any = leaf.data
        part.copy_(whole.detach()[tuple(slice(start, start + size) for start, size in spans)])
    return sharded
