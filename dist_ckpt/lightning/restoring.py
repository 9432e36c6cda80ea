"""A stored checkpoint as the dict that Lightning expects, without a second copy of the state."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..adapters.destinations import allocate, request
from ..adapters.dispatch import LoadAdapters
from ..adapters.load_context import LoadContext, Unread, referred_key
from ..adapters.module_loading import exact_copies, load_module
from ..adapters.modules import without_wrapper_attributes
from ..adapters.nested_state import lower_tensors
from ..adapters.optimizer_loading import OptimizerLoad
from ..adapters.optimizer_saving import GROUPS, UNOWNED
from ..adapters.parameters import is_standard, load_on_this_rank
from ..adapters.placed import local_part, sharded_like
from ..adapters.schedulers import fitted_state
from ..adapters.stored_optimizer import StageValue, by_label, stage_values, stored_optimizer
from ..api.opened import OpenCheckpoint
from ..compat import LAYER_VERSIONS
from ..errors import CheckpointLayoutError, abridge
from ..loading.own_values import entries_of_others, without_entries
from ..memory import dtype_name, same_bits
from ..planning.layout import Copies
from ..reporting import issue_warnings
from ..state.kinds import ABSENT, LEAVES, Deferred, Expansion, Path, follow, is_dtensor, mapped
from ..state.leaves import InferredShard
from ..state.notes import VERSIONS
from ..state.values import with_values
from ..subclasses import has_inner_tensors, is_composite, memory_of
from .layout import OPTIMIZERS, SCHEDULERS, WEIGHTS

Load = Callable[[dict[str, Any]], object]  # Loads a request from the checkpoint, on all ranks.


class Restoration:
    """`checkpoint` is whole once `fill` has run, except for the optimizers' `Unread` tensors.

    Weights are laid out as the module's are. With `in_place`, they are the module's own.
    """

    def __init__(
        self,
        opened: OpenCheckpoint,
        load: Load,
        module: nn.Module | None,
        rank: int,
        size: int,
        in_place: bool,
    ) -> None:
        self._load = load
        self._stored = stored = LoadContext(opened._source(), rank, size, tolerates_absence=True)
        stored.outline = opened.read_common()  # Hooks get its plain tensors as they are.
        self._adapters = LoadAdapters({}, stored)
        self._module = self._adapters.module(nn.Module() if module is None else module, (WEIGHTS,))
        self._module.check_unstored_buffers(stored)
        self._leaves: list[InferredShard] = []
        self._tensors: dict[object, torch.Tensor] = {}
        live = self._module.state_dict()
        self._live = {without_wrapper_attributes(name): value for name, value in live.items()}
        others = entries_of_others(stored, (), (), keep_first=True)
        checkpoint = dict(without_entries(stored.outline, others))
        if isinstance(rest := checkpoint.get(WEIGHTS, {}), dict):
            weights = self._weights(rest, in_place)
            if weights or WEIGHTS in checkpoint:
                wrapped = dict(zip(self._live, live, strict=True))
                checkpoint[WEIGHTS] = OrderedDict(
                    (wrapped.get(n, n), v) for n, v in weights.items()
                )
                versions = getattr(live, LAYER_VERSIONS, None)
                if module is None:
                    versions = stored.notes.get(VERSIONS)
                setattr(checkpoint[WEIGHTS], LAYER_VERSIONS, versions)
        states = {
            (OPTIMIZERS, position): stored_optimizer(stored, (OPTIMIZERS, position))
            for position, state in enumerate(checkpoint.get(OPTIMIZERS) or ())
            if _is_by_name(state)
        }
        self.checkpoint: dict[str, Any] = mapped(with_values(checkpoint, states), self._resolve)

    def number_optimizers(self) -> None:
        """Read the optimizers' state too, and key it as `Optimizer.state_dict` does."""

        def read(value: Any, _: Path) -> Any:
            return self._request(value.key, None) if isinstance(value, Unread) else value

        for position, state in enumerate(states := self.checkpoint.get(OPTIMIZERS) or []):
            state = states[position] = mapped(state, read)
            if _is_by_name(state):
                names = dict.fromkeys(name for group in state[GROUPS] for name in group["params"])
                numbers = {name: number for number, name in enumerate(names)}
                entries = {numbers[n]: lower_tensors(own) for n, own in state["state"].items()}
                state["state"] = entries | state.pop(UNOWNED, {})
                for group in state[GROUPS]:
                    group["params"] = [numbers[name] for name in group["params"]]

    def fill(self) -> dict[str, Any]:
        """Read the tensors, and hand the checkpoint over."""
        checkpoint, self.checkpoint = self.checkpoint, {}
        self._read(self._leaves)
        self._leaves, self._tensors, self._live = [], {}, {}
        return checkpoint

    def restore_optimizers(
        self,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        checkpoint: Mapping[str, Any],
        *,
        strict: bool,
    ) -> None:
        """Read what is still `Unread`, under whichever names a hook has left it."""
        loads: dict[int, OptimizerLoad] = {}
        states: list[Any] = []

        def plan(*_: Any) -> Expansion:  # Within the load, so that all ranks hear of an error.
            leaves: list[InferredShard] = []
            for position, pair in enumerate(zip(optimizers, checkpoint[OPTIMIZERS], strict=False)):
                states.append(self._plan_optimizer((OPTIMIZERS, position), *pair, loads, leaves))
            if absent := sorted(name for own in loads.values() for name in own.unmatched):
                problem = (
                    f"The checkpoint's optimizer does not have the parameters {abridge(absent)}"
                )
                if strict:
                    raise CheckpointLayoutError(
                        f"{problem}; rename them in on_load_checkpoint, or set "
                        "strict_loading = False"
                    )
                self._stored.warnings.append(f"{problem}, so their state starts afresh")
            self._fit_schedulers(schedulers, checkpoint.get(SCHEDULERS) or [], loads)
            return Expansion(leaves)

        self._read(Deferred(plan))
        for optimizer, state in zip(optimizers, states, strict=False):
            load_on_this_rank(optimizer, state)
        for own in loads.values():
            own.finish()

    def _plan_optimizer(
        self,
        path: Path,
        optimizer: Any,
        saved: Any,
        loads: dict[int, OptimizerLoad],
        leaves: list[InferredShard],
    ) -> Any:
        """Returns the state dict that it is to load."""
        stored, wrapped = self._stored, self._adapters.unwrap(optimizer, path)
        for where, inner in wrapped.optimizers.items():
            own, current = follow(saved, where), follow(wrapped.state, where)
            if not (isinstance(own, dict) and GROUPS in own):
                continue
            own, parameters = by_label(own), self._adapters.parameters(inner)
            load = OptimizerLoad(stored, (*path, *where), inner, current, parameters, own)
            loads[id(inner)] = load
            leaves += load.leaves
            own.pop(UNOWNED, None)
            saved = with_values(saved, {where: own | load.state_dict()})

        def destination(value: Any, where: Path) -> Any:
            if not isinstance(value, Unread):
                return value
            like = follow(wrapped.state, where)
            fits = isinstance(like, torch.Tensor) and like.shape == value.info.shape
            tensor = allocate(stored, value.key, like if fits else None)
            leaves.extend(request(stored, value.key, tensor, Copies.FIRST))
            return tensor

        return mapped(saved, destination)

    def _fit_schedulers(
        self, schedulers: Sequence[Any], states: list[Any], loads: Mapping[int, OptimizerLoad]
    ) -> None:
        """Lightning loads them next, from this list."""
        for position, scheduler in enumerate(schedulers[: len(states)]):
            if load := loads.get(id(getattr(scheduler, "optimizer", None))):
                path = (SCHEDULERS, position)
                values = [own for own in stage_values(self._stored, path) if own.stage]
                values = values or [StageValue(None, states[position])]
                current = scheduler.state_dict()
                fitted = fitted_state(self._stored, path, values, current, load.stage, load)
                states[position] = states[position] if fitted is ABSENT else fitted

    def _read(self, leaves: list[InferredShard] | Deferred) -> None:
        self._load({LEAVES: leaves})
        stored = self._stored
        while stored.before_restoring:
            stored.before_restoring.pop()()
        warnings, stored.warnings = stored.warnings, []
        issue_warnings(warnings)

    def _weights(self, rest: dict[str, Any], in_place: bool) -> dict[str, Any]:
        """`rest` is what the common state has of them: extra state, and ties as first released."""
        stored, prefix = self._stored, f"{WEIGHTS}."
        keys = {key[len(prefix) :]: key for key in stored.keys_below(prefix)}
        bases = set(keys.values())
        keys |= {a[len(prefix) :]: a for a, key in stored.ties.items() if key in bases}
        keys |= {name: key for name, value in rest.items() if (key := referred_key(value))}
        weights = {}
        likes = {name: self._like(name, key) for name, key in keys.items()}
        # The module may tie what the checkpoint does not, and `restore_weights` must compare them.
        sources: dict[object, str] = {}
        for name, like in likes.items():
            source = stored.ties.get(keys[name], keys[name])
            if like is not None and sources.setdefault(memory_of(like), source) != source:
                in_place = False
        for name in dict.fromkeys([*self._live, *keys]):
            if name in keys:
                weights[name] = self._request(keys[name], likes[name], in_place)
        return weights | {name: value for name, value in rest.items() if name not in keys}

    def _like(self, name: object, key: str) -> torch.Tensor | None:
        tensor = self._live.get(name) if isinstance(name, str) else None
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return None
        info = self._stored.unread(key).info
        return tensor if tensor.shape == info.shape or not info.dtype else None

    def _request(self, key: str, like: torch.Tensor | None, reuse: bool = False) -> torch.Tensor:
        stored = self._stored
        source = (stored.ties.get(key, key), like is not None and memory_of(like))
        if source not in self._tensors:
            fits = reuse and like is not None and self._is_stored_kind(key, like)
            tensor: Any = like if fits else allocate(stored, key, like)
            self._leaves += request(stored, key, tensor, Copies.FIRST)
            self._tensors[source] = tensor
        return self._tensors[source]

    def _is_stored_kind(self, key: str, tensor: torch.Tensor) -> bool:
        """If not, converting it is left to `load_state_dict`."""
        local, info = local_part(tensor), self._stored.unread(key).info
        is_stored_so = self._stored.composite(key) is not None
        return not info.dtype or (
            info.dtype == dtype_name(tensor.dtype) and is_composite(local) == is_stored_so
        )

    def _resolve(self, value: Any, path: Path) -> Any:
        if (key := referred_key(value)) is None:
            return value
        if path[0] == OPTIMIZERS:
            return self._stored.unread(key)
        return self._request(key, self._like(path[-1], key))


def restore_weights(module: nn.Module, weights: Mapping[str, Any], *, strict: bool) -> None:
    """A file or a hook may have a whole tensor where the module has a DTensor."""
    live = module.state_dict()
    wrapped = {without_wrapper_attributes(name): name for name in live}
    fitted: Any = OrderedDict()
    setattr(fitted, LAYER_VERSIONS, getattr(weights, LAYER_VERSIONS, None))
    for stored, value in weights.items():
        name = wrapped.get(without_wrapper_attributes(stored), stored)
        fitted[name] = sharded_like(live.get(name), value)
    _check_ties(module, fitted, strict)
    with exact_copies(any(has_inner_tensors(local_part(own)) for own in fitted.values())):
        load_module(module, fitted, live, strict=strict)


def restore_by_number(optimizer: torch.optim.Optimizer, state: Any, module: nn.Module) -> None:
    """For Lightning's own file: as `optimizer.load_state_dict`, but it shards whole tensors."""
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
            sharded = sharded_like(likes.get(path[0]), value)
            return value.clone() if sharded is value else sharded  # The file may be mapped.

        state = state | {"state": mapped(state["state"], shard)}
    optimizer.load_state_dict(state)


def _is_by_name(state: Any) -> bool:
    return (
        isinstance(state, dict)
        and isinstance(state.get(GROUPS), list)
        and any(isinstance(name, str) for group in state[GROUPS] for name in group["params"])
    )


def _check_ties(module: nn.Module, weights: Mapping[str, Any], strict: bool) -> None:
    firsts: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name not in weights or (first := firsts.setdefault(id(parameter), name)) == name:
            continue
        pair = local_part(weights[first]), local_part(weights[name])
        if memory_of(pair[0]) == memory_of(pair[1]) or same_bits(*pair):
            continue
        problem = f"{first!r} and {name!r} are tied, but differ in the checkpoint"
        if strict:
            raise CheckpointLayoutError(
                f"{problem}. Untie them, or set strict_loading = False to load the second"
            )
        issue_warnings([f"{problem}, so the second is loaded"])
