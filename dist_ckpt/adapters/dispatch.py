"""Chooses the adapter for each value of a state dict that is not a leaf or a plain value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ..compat import PARAMETER_MARK
from ..errors import CheckpointLayoutError
from ..planning.layout import Copies
from ..state.kinds import (
    ABSENT,
    LEAVES,
    Deferred,
    Expansion,
    Kind,
    Path,
    entries,
    follow,
    is_keyed,
    key_of,
    kind_of,
)
from ..state.notes import PLACES, STAGES
from ..state.values import with_values
from ..subclasses import PLAIN_TYPES, has_inner_tensors, plain_view
from .destinations import request, with_foreign_tensors
from .load_context import LoadContext, Need
from .module_loading import exact_copies
from .modules import ModuleAdapter, NameTable
from .optimizer_loading import OptimizerLoad
from .optimizer_saving import GROUPS, UNOWNED, optimizer_product
from .parameters import (
    is_standard,
    is_zero_redundancy,
    load_on_this_rank,
    name_parameters,
    stage_of,
    state_on_this_rank,
)
from .per_rank import PerRank, expand_per_rank
from .placed import is_sharded
from .recording import Recording, Stage
from .schedulers import fitted_state
from .stored_optimizer import choose_stage_value, stage_values, stored_optimizer
from .wrappers import Wrapped, fits, unwrap


class _Adapters:
    """Serves one save or one load of one state dict."""

    def __init__(self, state: Mapping[Any, Any], stored: LoadContext | None) -> None:
        self._state, self._stored = state, stored
        self._neighbours: dict[int, list[NameTable]] = {}  # By the id of an optimizer.

    @cached_property
    def modules(self) -> dict[Path, ModuleAdapter]:
        found = _find(self._state, lambda value: isinstance(value, nn.Module))
        return {path: ModuleAdapter(module, path, self._stored) for path, module in found}

    def module(self, module: nn.Module, path: Path) -> ModuleAdapter:
        """Optimizers find names in it from now on, wherever it was."""
        if path not in self.modules:
            self.modules[path] = ModuleAdapter(module, path, self._stored)
        return self.modules[path]

    def parameters(self, optimizer: Any) -> list[Any]:
        """Names come from the modules in the state, or else from those of the object around it."""
        named = name_parameters(optimizer, list(self.modules.values()))
        if all(entry.names for entry in named) or id(optimizer) not in self._neighbours:
            return named
        return name_parameters(optimizer, self._neighbours[id(optimizer)])

    def stage(self, optimizers: list[Any]) -> Stage:
        return tuple(g for own in optimizers for g in stage_of(own, self.parameters(own)))

    def unwrap(self, value: Any, path: Path) -> Wrapped:
        if is_zero_redundancy(value):
            return Wrapped(state_on_this_rank(value), {(): value}, {}, [value], [])
        wrapped = unwrap(key_of(path), value)
        if isinstance(value, torch.optim.Optimizer) and fits(value, wrapped.state):
            return wrapped._replace(optimizers={(): value}, schedulers={})
        if wrapped.held and wrapped.modules:
            modules = [NameTable(own, (*path, at)) for at, own in enumerate(wrapped.modules)]
            self._neighbours |= dict.fromkeys(map(id, wrapped.held), modules)
        return wrapped


class SaveAdapters(_Adapters):
    is_loading = False

    def __init__(
        self, state: Mapping[Any, Any], rank: int, size: int, recording: Recording
    ) -> None:
        super().__init__(state, None)
        self._rank, self._size, self.recording = rank, size, recording

    def expand(self, value: Any, path: Path) -> Expansion | None:
        """None for a tensor that stays in the common state."""
        key, recording = key_of(path), self.recording
        if is_keyed(value):
            if _has_own_attributes(value):
                return None  # Which refuses it, by key.
            if isinstance(value, torch.Tensor) and not is_sharded(value):
                recording.notes[PLACES][key] = path
            return Expansion(recording.leaves(key, value, Copies.FIRST))
        if isinstance(value, PerRank):
            return expand_per_rank(value, key, self._rank, self._size, None)
        if isinstance(value, nn.Module):
            adapter = self.module(value, path)
            return Expansion(adapter.for_saving(recording, adapter.state_dict()))
        state, optimizers, schedulers, held, _ = self.unwrap(value, path)
        if held:
            recording.scopes[path] = self.stage(held)
        products = {
            where: self.optimizer(
                optimizer,
                follow(state, where),
                (*path, *where),
                is_wrapped=bool(where) or not isinstance(value, torch.optim.Optimizer),
            )
            for where, optimizer in optimizers.items()
        }
        for where, scheduler in schedulers.items():
            self.note_scheduler((*path, *where), _optimizers_of(scheduler, held))
        return Expansion(with_values(state, products))

    def optimizer(self, optimizer: Any, state: Any, path: Path, *, is_wrapped: bool = False) -> Any:
        parameters = self.parameters(optimizer)
        return optimizer_product(
            self.recording, optimizer, state, path, parameters, is_wrapped=is_wrapped
        )

    def note_scheduler(self, path: Path, optimizers: list[Any]) -> None:
        self.recording.stages[path] = self.stage(optimizers)


class LoadAdapters(_Adapters):
    is_loading = True

    def __init__(self, state: Mapping[Any, Any], stored: LoadContext) -> None:
        super().__init__(state, stored)
        self.stored = stored
        self._optimizers: dict[int, OptimizerLoad] = {}  # By id.
        self._last_checks: list[Callable[[], object]] = []
        # A fresh optimizer's state dict has no place for the tensors that it is to get back.
        fresh = {
            path: Deferred(partial(self._expand_state_dict, value))
            for path, value in _find(state, _is_fresh_state_dict)
        }
        self.request = with_values(dict(state), fresh) if fresh else state

    def expand(self, value: Any, path: Path) -> Expansion | None:
        """None for a plain tensor that the checkpoint does not hold under a key."""
        key, stored = key_of(path), self.stored
        if type(value) in PLAIN_TYPES:
            has_key = key in stored.source.tensors or key in stored.source.unsupported
            if not (has_key or key in stored.ties or stored.form(key)):
                return None
            if not stored.source.is_foreign and path in stored.renamed:
                return None
            return Expansion(request(stored, key, value, Copies.FIRST), lambda _: value)
        if is_keyed(value):
            key = stored.find(path, key) or key
            return Expansion(request(stored, key, value, Copies.FIRST), lambda _: value)
        if isinstance(value, PerRank):
            return expand_per_rank(value, key, stored.rank, stored.size, stored)
        if isinstance(value, nn.Module):
            stored.objects[path] = Need.NONE
            return self.module(value, path).for_loading(stored)
        return self._expand_object(value, path)

    def finish_planning(self) -> None:
        for check in self._last_checks:
            check()

    def _expand_object(self, value: Any, path: Path) -> Expansion:
        stored = self.stored
        state, optimizers, schedulers, held, _ = self.unwrap(value, path)
        if held:
            self._take_own_values(path, self.stage(held), {*optimizers}, {*schedulers})
        # DCP drops empty dicts.
        is_empty = isinstance(state, dict) and not state
        is_fresh = () not in schedulers and any(not getattr(own, "state", None) for own in held)
        stored.objects[path] = Need.ALL if is_fresh else Need.SOME
        stored.objects |= {(*path, *where, "state"): Need.NONE for where in optimizers}
        own = None if optimizers else state
        if not is_empty and not stored.require(path, own, may_be_none=state is None):
            return Expansion(None, lambda _: value)
        for key, reason in stored.source.unsupported.items():
            if key.startswith(f"{key_of(path)}."):
                raise CheckpointLayoutError(f"{key!r} is unsupported: {reason}")
        loads: list[OptimizerLoad] = []
        product = state if () in optimizers else with_foreign_tensors(stored, path, state)
        parts: dict[Path, Any] = {
            where: Deferred(partial(self._expand_optimizer, optimizer, follow(state, where), loads))
            for where, optimizer in optimizers.items()
        }
        for where, scheduler in schedulers.items():
            ruled = _optimizers_of(scheduler, held)
            parts[where] = Deferred(partial(self._expand_scheduler, ruled, follow(product, where)))

        def restore(loaded: Any) -> Any:
            if loaded is not ABSENT:
                with exact_copies(stored.has_subclasses):
                    load_on_this_rank(value, loaded)
            for load in loads:
                load.finish()
            return value

        return Expansion(with_values(product, parts), restore)

    def _take_own_values(
        self, path: Path, stage: Stage, optimizers: set[Path], schedulers: set[Path]
    ) -> None:
        """Of an object's values that differed between stages, those that no adapter fits itself."""
        stored = self.stored
        fitted = schedulers | {(*where, name) for where in optimizers for name in (GROUPS, UNOWNED)}
        own = {
            where: choose_stage_value(values, stage, key_of(where))
            for where, values in stored.notes.get(STAGES, {}).items()
            if where[: len(path)] == path and where[len(path) :] not in fitted
        }
        if own := {where: value for where, value in own.items() if value is not ABSENT}:
            stored.of_stage |= own
            stored.outline = with_values(stored.outline, own)

    def _expand_state_dict(self, state: dict[str, Any], _: Any, path: Path) -> Expansion:
        self.stored.objects[path] = Need.ALL
        return Expansion(with_foreign_tensors(self.stored, path, state))

    def _expand_optimizer(
        self, optimizer: Any, current: Any, loads: list[OptimizerLoad], _: Any, path: Path
    ) -> Expansion:
        stored, parameters = self.stored, self.parameters(optimizer)
        saved = stored_optimizer(stored, path, [n for entry in parameters for n in entry.names])
        if not saved[GROUPS]:
            stored.note_absent(key_of(path))
            return Expansion(None, lambda _: current)
        load = OptimizerLoad(stored, path, optimizer, current, parameters, saved)
        loads.append(load)
        self._optimizers[id(optimizer)] = load
        for name in load.absent:
            stored.note_absent(f"{key_of(path)}.state.{name}")
        standard = ("state", GROUPS, UNOWNED)
        product = {name: value for name, value in current.items() if name not in standard}
        names = {*product, *(name for name in saved if name not in standard)}
        for name in names:
            product[name] = with_foreign_tensors(stored, (*path, name), current.get(name))

        def restore(loaded: Any) -> Any:
            extras = {name: loaded[name] for name in names if follow(loaded, (name,)) is not ABSENT}
            return current | extras | load.state_dict()

        return Expansion(product | {LEAVES: load.leaves}, restore)

    def _expand_scheduler(
        self, optimizers: list[Any], product: Any, _: Any, path: Path
    ) -> Expansion:
        fitted: list[Any] = []

        def fit() -> None:  # Its optimizer may come after it in the state dict.
            load = self._optimizers.get(id(optimizers[0])) if len(optimizers) == 1 else None
            values = stage_values(self.stored, path)
            fitted.append(
                fitted_state(self.stored, path, values, product, self.stage(optimizers), load)
            )

        self._last_checks.append(fit)
        return Expansion(product, lambda loaded: loaded if fitted[0] is ABSENT else fitted[0])


def _optimizers_of(scheduler: Any, held: list[Any]) -> list[Any]:
    own = getattr(scheduler, "optimizer", None)
    return [own] if isinstance(own, torch.optim.Optimizer) else held


def _has_own_attributes(tensor: Any) -> bool:
    """Whether a subclass with ordinary storage has more to it than its values."""
    if not isinstance(tensor, torch.Tensor) or has_inner_tensors(tensor):
        return False
    return bool(vars(tensor).keys() - {PARAMETER_MARK}) and plain_view(tensor) is not None


def _is_fresh_state_dict(value: Any) -> bool:
    return type(value) is dict and GROUPS in value and is_standard(value) and not value["state"]


def _find(
    container: Any,
    is_wanted: Callable[[Any], bool],
    path: Path = (),
    parents: frozenset[int] = frozenset(),
) -> Iterator[tuple[Path, Any]]:
    """Of the containers and objects in a state."""
    if not isinstance(container, Mapping | list | tuple):
        return
    values = container.values() if isinstance(container, Mapping) else container
    samples = dict(zip(map(type, values), values, strict=True)).values()
    if {Kind.CONTAINER, Kind.ADAPTED}.isdisjoint(map(kind_of, samples)):
        return  # Thousands of leaves, without a step for each.
    for key, value in entries(container):
        if is_wanted(value):
            yield (*path, key), value
        elif kind_of(value) is Kind.CONTAINER and id(value) not in parents:
            yield from _find(value, is_wanted, (*path, key), parents | {id(container)})
