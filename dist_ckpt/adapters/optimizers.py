"""An optimizer's state by parameter name, as `torch.distributed.checkpoint.state_dict` keys it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointLayoutError, abridge
from ..memory import dtype_name, dtype_named
from ..planning.layout import TensorInfo
from ..state.tree import ABSENT, Expansion, Path, follow, mapped
from .context import Stored, key_of, shards_of
from .modules import ModuleAdapter, without_wrapper_attributes
from .nested_state import lower_dtensors

_NAME_LISTS = ("params", "param_names")


class _Parameter(NamedTuple):
    tensor: Any
    names: list[str]  # Several if it is tied.
    module: ModuleAdapter | None


def is_standard(state: object) -> bool:
    """Whether an optimizer's state dict is keyed by the numbers of its parameters."""
    return (
        isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and isinstance(state.get("param_groups"), list)
        and all(type(n) is int for group in state["param_groups"] for n in group["params"])
    )


class OptimizerAdapter:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        state: dict[str, Any],
        path: Path,
        modules: Sequence[ModuleAdapter],
    ) -> None:
        self._optimizer, self._state, self._key = optimizer, state, key_of(path)
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        self._parameters = dict(zip(numbers, self._name_parameters(modules), strict=True))
        self._numbers = {name: n for n, entry in self._parameters.items() for name in entry.names}
        self._state_prefix = f"{self._key}.state."
        for tensor, names, _ in self._parameters.values():
            if self._parameters[self._numbers[names[0]]].tensor is not tensor:
                raise CheckpointLayoutError(
                    f"Several parameters of {self._key!r} are named {names[0]!r}. Put their "
                    "modules in the same state dict, or give named_parameters() a prefix"
                )

    def for_saving(self) -> Expansion:
        entries = {}
        for number, own in self._state["state"].items():
            if number not in self._parameters:
                raise CheckpointLayoutError(
                    f"{self._key!r} keeps state under {number!r}, which is none of its parameters"
                )
            name = self._parameters[number].names[0]
            entries[name] = {
                kind: shards_of(f"{self._state_prefix}{name}.{kind}", value)
                if isinstance(value, torch.Tensor) and isinstance(kind, str)
                else value
                for kind, value in own.items()
            }
        groups = [
            _settings(group) | {"params": [self._parameters[n].names[0] for n in group["params"]]}
            for group in self._state["param_groups"]
        ]
        product = self._state | {"state": {k: v for k, v in entries.items() if v}}
        return Expansion(product | {"param_groups": groups}, lambda _: self._optimizer)

    def for_loading(self, stored: Stored) -> Expansion:
        """The checkpoint says what state there is, since a fresh optimizer has none."""
        numbers, prefix = self._numbers, self._state_prefix
        tensors: dict[int, dict[str, Any]] = defaultdict(dict)
        product = {}
        for key, info in stored.tensors.items():
            if key.startswith(prefix) and (found := split_key(key[len(prefix) :], numbers)):
                number, kind = found
                tensors[number][kind] = self._destination(number, kind, info, stored)
                product[key] = shards_of(key, tensors[number][kind])

        def restore(loaded: Any) -> torch.optim.Optimizer:
            plain = {} if loaded is ABSENT else loaded
            self._restore({k: v for k, v in plain.items() if k not in product}, tensors, stored)
            return self._optimizer

        return Expansion(product, restore)

    def _name_parameters(self, modules: Sequence[ModuleAdapter]) -> list[_Parameter]:
        groups = self._optimizer.param_groups
        tensors = [tensor for group in groups for tensor in group["params"]]
        for module in modules:
            if all(module.names_of(tensor) for tensor in tensors):
                return [_Parameter(tensor, module.names_of(tensor), module) for tensor in tensors]
        given = [name for group in groups for name in group.get("param_names", ())]
        named = []
        for position, tensor in enumerate(tensors):
            if owner := next((module for module in modules if module.names_of(tensor)), None):
                names = [key_of((*owner.path, name)) for name in owner.names_of(tensor)]
            elif given:
                names = [without_wrapper_attributes(given[position])]
            else:
                raise CheckpointLayoutError(
                    f"Parameter {position} of {self._key!r}, of shape {tuple(tensor.shape)}, has "
                    "no name. Put its module in the same state dict, make the optimizer after "
                    "sharding the module, or make it from named_parameters()"
                )
            named.append(_Parameter(tensor, names, owner))
        return named

    def _destination(self, number: int, kind: str, info: TensorInfo, stored: Stored) -> Any:
        parameter = self._parameters[number].tensor
        current = self._state["state"].get(number, {}).get(kind)
        if isinstance(current, torch.Tensor) and (current.shape == info.shape or current.ndim):
            return current  # If its shape is wrong, matching the request will say so.
        dtype, weight = dtype_named(info.dtype), self._stored_weight(number, stored)
        if kind == "step":
            return torch.empty(info.shape, dtype=dtype, device="cpu")
        if weight and weight.dtype == info.dtype:
            dtype = parameter.dtype  # State of the parameter's dtype follows it into a new one.
        if info.shape == parameter.shape or (weight and weight.shape == info.shape):
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        if info.shape:
            return parameter.detach().new_empty(info.shape, dtype=dtype)
        return torch.empty((), dtype=dtype, device=parameter.device)

    def _stored_weight(self, number: int, stored: Stored) -> TensorInfo | None:
        tensor, _, module = self._parameters[number]
        return stored.tensors.get(module.key_for(module.names_of(tensor))) if module else None

    def _restore(
        self, plain: dict[Any, Any], tensors: Mapping[int, dict[str, Any]], stored: Stored
    ) -> None:
        numbers, prefix = self._numbers, self._state_prefix
        state: dict[int, dict[Any, Any]] = defaultdict(dict)
        has_state = plain.get("state") or any(key.startswith(prefix) for key in stored.tensors)
        for name, own in plain.pop("state", {}).items():
            if name in numbers and own:
                state[numbers[name]] |= own
        groups = plain.pop("param_groups", [])
        by_number = {numbers[n]: g for g in groups for n in g["params"] if n in numbers}
        # torchtitan flattens both into keys such as "param_groups.<name>.lr".
        for key in [key for key in plain if str(key).startswith(("state.", "param_groups."))]:
            section, _, rest = key.partition(".")
            value = plain.pop(key)
            if found := split_key(rest, numbers):
                target = state if section == "state" else by_number
                target.setdefault(found[0], {})[found[1]] = value
        if not (groups or by_number):
            return stored.note_absent(self._key)
        for number, own in tensors.items():
            state[number] |= own
        if has_state and self._parameters and not (state or by_number):
            raise CheckpointLayoutError(
                f"The stored state of {self._key!r} names none of its parameters, such as "
                f"{next(iter(numbers))!r}. Load it as it was saved: beside the same modules, or "
                "as optimizer.state_dict() if it was saved so"
            )
        for number, entry in self._parameters.items():
            if not (number in by_number or number in state or self._stored_weight(number, stored)):
                stored.note_absent(prefix + entry.names[0])
        restored = [
            group | self._stored_settings(position, by_number, groups)
            for position, group in enumerate(self._state["param_groups"])
        ]
        nested = {number: lower_dtensors(own) for number, own in state.items()}
        self._optimizer.load_state_dict(
            self._state | plain | {"state": nested, "param_groups": restored}
        )
        for number, own in nested.items():
            self._undo_casts(number, own, tensors.get(number, {}).values(), stored)
        return None

    def _undo_casts(
        self, number: int, loaded: dict[Any, Any], requested: Iterable[Any], stored: Stored
    ) -> None:
        """load_state_dict casts all state to the parameter's dtype, which would alter values."""
        weight, settled = self._stored_weight(number, stored), set(map(id, requested))

        def as_loaded(value: Any, path: Path) -> Any:
            tensor = follow(loaded, path) if isinstance(value, torch.Tensor) else None
            if not isinstance(tensor, torch.Tensor) or tensor.dtype == value.dtype:
                return value
            follows_parameter = weight is not None and weight.dtype == dtype_name(tensor.dtype)
            if path[-1] == "step" or (follows_parameter and id(tensor) not in settled):
                return value
            return tensor.to(value.device)

        live = self._optimizer.state.get(self._parameters[number].tensor, {})
        live.update(mapped(live, as_loaded))

    def _stored_settings(
        self, position: int, by_number: Mapping[int, dict[str, Any]], groups: Sequence[Any]
    ) -> dict[str, Any]:
        """Groups are matched by their parameters, and failing that by position."""
        current = self._state["param_groups"]
        found = {n: _settings(by_number[n]) for n in current[position]["params"] if n in by_number}
        if not found:
            if len(groups) == len(current):
                return _settings(groups[position])
            if not current[position]["params"]:
                return {}
        distinct = {repr(sorted(settings.items())): n for n, settings in found.items()}
        if len(distinct) != 1:
            names = [self._parameters[n].names[0] for n in distinct.values()]
            raise CheckpointLayoutError(
                f"Parameter group {position} of {self._key!r} matches no single stored group"
                + (f": {abridge(names)} were saved with different settings" if names else "")
            )
        return next(iter(found.values()))


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NAME_LISTS}


def split_key(key: str, numbers: Mapping[str, int]) -> tuple[int, str] | None:
    """The parameter that "<name>.<kind>" begins with, and the kind. Both may hold dots."""
    name = key
    while name := name.rpartition(".")[0]:
        if name in numbers:
            return numbers[name], key[len(name) + 1 :]
    return None
