"""Fits a stored optimizer to a live one. All that can fail does so before anything is read."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import CheckpointLayoutError, abridge
from ..memory import dtype_named, dtype_on, moved
from ..planning.layout import Copies, TensorInfo
from ..serialization.fingerprint import fingerprint
from ..state.kinds import ABSENT, Path, follow, is_dtensor, is_keyed, key_of, mapped
from ..state.leaves import InferredShard
from ..state.notes import NAMES, OWNERS, PLACEMENTS, SHARED, STRIDES
from ..state.values import with_values
from ..subclasses import PLAIN_TYPES
from .destinations import allocate, request
from .load_context import LoadContext, Unread, referred_key
from .modules import without_wrapper_attributes
from .nested_state import lift_tensors, lower_tensors
from .optimizer_saving import GROUPS, UNOWNED
from .ownership import note_loaded
from .parameters import (
    Parameter,
    local_optimizer,
    naming_fault,
    original_name,
    settings_of_group,
    stage_of,
    tensors_of,
)
from .placed import empty_dtensor, local_part, sharded_like
from .recording import Label, stage_id
from .stored_optimizer import choose_stage_value, stage_values

_TEXTS = (str, set, frozenset)  # torch's load_state_dict garbles text, also within a set.


class OptimizerLoad:
    """`leaves` are to be filled; then load `state_dict()`, and call `finish()`.

    The checkpoint says what state there is, since a fresh optimizer has none.
    """

    def __init__(
        self,
        stored: LoadContext,
        path: Path,
        optimizer: Any,
        current: dict[str, Any],
        parameters: Sequence[Parameter],
        saved: dict[str, Any],
    ) -> None:
        self._stored, self._path, self._key = stored, path, key_of(path)
        self._optimizer, self._current = optimizer, current
        numbers = [number for group in current[GROUPS] for number in group["params"]]
        self._parameters = dict(zip(numbers, parameters, strict=True))
        self.stage = stage_of(optimizer, parameters)
        self.leaves: list[InferredShard] = []
        self._saved_groups: list[dict[str, Any]] = saved[GROUPS]
        self._by_label = {label: g for g in self._saved_groups for label in g.get("params", ())}
        self._labels = self._match(saved["state"])
        staged = {stage: own for stage, own in stage_values(stored, (*path, GROUPS)) if stage}
        self._own_stage = staged.get(self.stage, [])  # Its groups, if this stage had its own.
        by_stage = staged.values() or [saved[GROUPS]]
        self.saved_stages = [[tuple(group["params"]) for group in own] for own in by_stage]
        owners = stored.notes.get(OWNERS, {}).get(self._key, {"stages": [], "ranks": {}})
        stages = owners["stages"]
        is_same_layout = len(stages) == stored.size and stages[stored.rank] == stage_id(self.stage)
        # The ranks that are to hold the state which not all held. In another layout, all are.
        self._owners: dict[Label, list[int]] = owners["ranks"] if is_same_layout else {}
        self._gets_copies = bool(stages) and not is_same_layout
        # For each group, the labels of the stored one that it continues.
        self.sources: list[tuple[Label, ...] | None] = []
        self._groups = [self._group(position) for position in range(len(current[GROUPS]))]
        self._unowned = stored.read_now(self._own_unowned(saved))
        unowned = {name: v for name, v in current["state"].items() if name not in self._parameters}
        for section in (UNOWNED, "state"):  # The latter, if it is stored by number.
            self._unowned = with_values(self._unowned, self._in_place(unowned, (section,)))
        self._shared: dict[str, Any] = {}  # By label, the state that several parameters have.
        self._state: dict[int, Any] = {}
        wanted = self._wanted()
        for number, label in self._labels.items():
            if number in wanted and saved["state"].get(label):
                self._state[number] = self._request(number, saved["state"][label])
        unmatched = {n: p.names[0] for n, p in self._parameters.items() if n not in self._labels}
        self.unmatched = list(unmatched.values())  # The parameters that it did not have.
        # Those among them that the checkpoint does not know at all. The others were frozen.
        self.absent = [name for n, name in unmatched.items() if not self._stored_weight(n)]

    def state_dict(self) -> dict[str, Any]:
        # Its containers are copies, which load_state_dict may change.
        state = {n: dict(own) if type(own) is dict else own for n, own in self._state.items()}
        return {"state": state | self._unowned, GROUPS: self._groups}

    def finish(self) -> None:
        """load_state_dict casts all state to the parameter's dtype, and rebuilds any iterable."""
        local = local_optimizer(self._optimizer)
        states = getattr(local, "state", {})
        for number, loaded in self._state.items():
            if (tensor := self._parameters[number].tensor) not in states:
                continue
            mended = _as_loaded(states[tensor], loaded, tensor.device)
            if type(mended) is dict and mended is not states[tensor]:
                states[tensor].update(mended)
            elif mended is not states[tensor]:
                states[tensor] = mended
        if self._stored.size > 1 and local is self._optimizer:
            note_loaded(local, has_owners=self._gets_copies)

    def _match(self, state: dict[Label, Any]) -> dict[int, Label]:
        """The label under which each parameter is stored, if it is."""
        labels = list(self._by_label)
        is_numbered = bool(labels) and all(type(label) is int for label in labels)
        fault = naming_fault(self._key, list(self._parameters.values()))
        if not is_numbered:
            if fault:
                raise CheckpointLayoutError(fault)
            matched = self._match_names({str(label): label for label in (*labels, *state)})
            has_state = state or self._stored.keys_below(f"{self._key}.state.")
            if has_state and self._parameters and not matched:
                raise CheckpointLayoutError(
                    f"The stored state of {self._key!r} names none of its parameters, such as "
                    f"{next(iter(self._parameters.values())).names[0]!r}. Load it as it was "
                    "saved: beside the same modules, under the same keys"
                )
            return matched
        listed = [group.get("param_names", ()) for group in self._saved_groups]
        names = [n for own in self._stored.notes.get(NAMES, {}).get(self._key, listed) for n in own]
        if not fault and len(set(names)) == len(labels):
            cleaned = map(without_wrapper_attributes, names)
            matched = self._match_names(dict(zip(cleaned, labels, strict=True)))
            if len(matched) == min(len(labels), len(self._parameters)):
                return matched
        return self._match_positions(state)

    def _match_names(self, labels: dict[str, Label]) -> dict[int, Label]:
        matched, originals = {}, None
        for number, (tensor, names, module) in self._parameters.items():
            found = next((labels[name] for name in names if name in labels), None)
            if found is None:
                originals = originals or {original_name(n): label for n, label in labels.items()}
                others = list(names)
                if module:
                    for name, own in zip(names, module.names_of(tensor), strict=True):
                        others += [name.removesuffix(own) + tie for tie in module.stored_names(own)]
                candidates = map(original_name, others)
                found = next((originals[name] for name in candidates if name in originals), None)
            if found is not None:
                matched[number] = found
        return matched

    def _match_positions(self, state: dict[Label, Any]) -> dict[int, Label]:
        """As torch does, but not where the state plainly belongs to other parameters."""
        saved, current = (
            [len(group["params"]) for group in groups]
            for groups in (self._saved_groups, self._current[GROUPS])
        )
        way_out = "make the optimizer with the same groups, in the same order, as for saving"
        if saved != current:
            raise CheckpointLayoutError(
                f"{self._key!r} is stored by number, in groups of {saved} parameters, and has "
                f"groups of {current}; {way_out}"
            )
        listed = (label for group in self._saved_groups for label in group["params"])
        matched: dict[int, Label] = dict(zip(self._parameters, listed, strict=True))
        shapes = defaultdict(list)
        for number, label in matched.items():
            for kind, value in state.get(label, {}).items():
                if isinstance(value, Unread):
                    own = tuple(self._parameters[number].tensor.shape)
                    shapes[kind].append((value.info.shape, own))
        for kind, pairs in shapes.items():
            stored, own = zip(*pairs, strict=True)
            if stored != own and Counter(stored) == Counter(own):
                raise CheckpointLayoutError(
                    f"{self._key!r} is stored by number, and its {kind} fits the parameters only "
                    f"in another order; {way_out}"
                )
        return matched

    def _stored_groups(self, position: int) -> list[dict[str, Any]]:
        """Groups are matched by their parameters, and failing that by position."""
        groups = self._current[GROUPS]
        if len(self._own_stage) == len(groups):  # A tied parameter can be in several stages.
            return [self._own_stage[position]]
        labels = (self._labels.get(number) for number in groups[position]["params"])
        found = {id(group): group for label in labels if (group := self._by_label.get(label))}
        if not found and len(self._saved_groups) == len(groups):
            return [self._saved_groups[position]]
        return list(found.values())

    def _group(self, position: int) -> dict[str, Any]:
        current, found = self._current[GROUPS][position], self._stored_groups(position)
        source = tuple(found[0]["params"]) if found else None
        self.sources.append(source)
        if not found and not current["params"]:
            return dict(current)
        settings = [self._stored.read_now(settings_of_group(group)) for group in found]
        if not found or any(fingerprint(own) != fingerprint(settings[0]) for own in settings[1:]):
            distinct = dict(zip(map(fingerprint, settings), found, strict=True)).values()
            names = [group["params"][0] for group in distinct]
            raise CheckpointLayoutError(
                f"Parameter group {position} of {self._key!r} matches no single stored group"
                + (f": {abridge(names)} were saved with different settings" if names else "")
                + "; give the optimizer a group for each stored one"
            )
        loaded = settings[0]
        for name, value in loaded.items():
            if isinstance(value, torch.Tensor) and isinstance(current.get(name), torch.Tensor):
                loaded[name] = moved(value, current[name].device)
        places = (own.index(source) for own in self.saved_stages if source and source in own)
        in_place = self._in_place(settings_of_group(current), (GROUPS, next(places, position)))
        return dict(current | with_values(loaded, in_place))

    def _in_place(self, current: dict[Any, Any], where: Path) -> dict[Path, Any]:
        """Requests the DTensors and subclasses that belong to no parameter. Gives them by path."""
        found: dict[Path, Any] = {}

        def take(value: Any, path: Path) -> Any:
            whole = (*self._path, *where, *path)
            if is_keyed(value) and (key := self._stored.find(whole, key_of(whole))):
                self.leaves += request(self._stored, key, value, Copies.FIRST)
                found[path] = value
            return value

        mapped(current, take)
        return found

    def _own_unowned(self, saved: dict[str, Any]) -> dict[Any, Any]:
        values = stage_values(self._stored, (*self._path, UNOWNED))
        if not values or values[0].stage is None:
            return dict(saved.get(UNOWNED, {}))
        own = choose_stage_value(values, self.stage, f"{self._key}.state")
        return {} if own is ABSENT else dict(own)

    def _wanted(self) -> set[int]:
        """The parameters whose state this rank is to hold."""
        local = local_optimizer(self._optimizer)
        if local is not self._optimizer:
            own = set(map(id, tensors_of(local)))
            return {n for n, entry in self._parameters.items() if id(entry.tensor) in own}
        rank = self._stored.rank
        return {n for n, label in self._labels.items() if rank in self._owners.get(label, (rank,))}

    def _request(self, number: int, saved: dict[Any, Any]) -> Any:
        current = self._current["state"].get(number)
        current = {} if current is None else lift_tensors(current)

        def destination(value: Any, path: Path) -> Any:
            if (key := referred_key(value)) is not None:
                value = self._stored.unread(key)
            if not isinstance(value, Unread):
                return sharded_like(self._parameters[number].tensor, value)
            tensor = self._destination(number, path, value, follow(current, path))
            if label := self._stored.notes.get(SHARED, {}).get(value.key):
                tensor = self._shared.setdefault(label, tensor)
            self.leaves += request(self._stored, value.key, tensor)
            return tensor

        return lower_tensors(dict(mapped(saved, destination)))

    def _destination(self, number: int, path: Path, unread: Unread, current: Any) -> Any:
        stored, parameter = self._stored, self._parameters[number].tensor
        key, info = unread.key, unread.info
        form = stored.form(key)
        if (
            isinstance(current, torch.Tensor)
            and (not info.dtype or current.shape in (info.shape, parameter.shape))
            and (current.ndim or not info.shape)
            and (type(local_part(current)) not in PLAIN_TYPES or not form)
        ):
            return current  # If its shape is wrong, matching the request will say so.
        if not info.dtype:
            return allocate(stored, key, parameter)
        if form and not stored.composite(key):
            raise CheckpointLayoutError(
                f"{key!r} was a {form['class']}, which cannot be made from its values; let the "
                "optimizer take a step before loading, so that it makes its state"
            )
        dtype = dtype_on(parameter.device, dtype_named(info.dtype))
        weight = self._stored_weight(number)
        if path[-1] == "step" and not info.shape:
            return allocate(stored, key)
        if weight and weight.dtype == info.dtype:
            dtype = parameter.dtype  # State of the parameter's dtype follows it into a new one.
        is_like = info.shape == parameter.shape or (weight and weight.shape == info.shape)
        axes = stored.notes.get(PLACEMENTS, {}).get(key, ABSENT)
        like = torch.empty((), device=parameter.device).expand(info.shape)
        strides = stored.notes.get(STRIDES, {}).get(key) or stored.source.strides(key)
        fits = not is_like or info.shape == parameter.shape
        if strides and fits and not (is_like and is_dtensor(parameter) and axes is not None):
            # Kernels add in the order of memory, so another one would change the last bits.
            like = torch.empty_strided(info.shape, strides, dtype=dtype, device=parameter.device)
        elif not is_dtensor(parameter):
            like = parameter if is_like else like
        elif isinstance(axes, list) and len(axes) == (mesh := parameter.device_mesh).ndim:
            like = empty_dtensor(info.shape, mesh, axes)
        elif axes is not None and is_like:
            like = parameter
        elif axes is not None and info.shape and key in stored.source.tensors:
            like = parameter.detach().new_empty(info.shape)
        return allocate(stored, key, like, dtype)

    def _stored_weight(self, number: int) -> TensorInfo | None:
        tensor, _, module = self._parameters[number]
        key = module.stored_key(module.names_of(tensor)) if module else None
        return self._stored.info(key) if key else None


def _as_loaded(live: Any, loaded: Any, device: torch.device) -> Any:
    mended: dict[Path, Any] = {}

    def mend(value: Any, path: Path) -> Any:
        wanted = follow(loaded, path)
        if isinstance(value, torch.Tensor) and isinstance(wanted, torch.Tensor):
            is_cast = wanted.dtype != value.dtype and path[-1:] != ("step",)
            if is_cast or type(local_part(wanted)) is not type(local_part(value)):
                is_there = wanted.device == value.device
                mended[path] = wanted if is_there else moved(wanted, value.device)
        elif isinstance(wanted, _TEXTS) and isinstance(value, _TEXTS) and wanted != value:
            mended[path] = wanted
        elif isinstance(wanted, deque) and isinstance(value, deque):
            items = (moved(v, device) if isinstance(v, torch.Tensor) else v for v in wanted)
            mended[path] = deque(items, wanted.maxlen)
        return value

    mapped(live, mend)
    return with_values(live, mended)
