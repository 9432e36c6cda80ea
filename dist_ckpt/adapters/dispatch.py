"""Chooses the adapter for each value of a state dict that is not a leaf or a plain value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..planning.layout import Copies
from ..state.tree import ABSENT, Expansion, Kind, Path, entries, is_dtensor, kind_of, kinds_in
from .context import Stored, key_of, shards_of
from .modules import ModuleAdapter
from .nested_state import lift_dtensors
from .optimizers import OptimizerAdapter, is_standard
from .per_rank import PerRank, expand_per_rank


class Adapters:
    """Serves one save, or with `stored` one load, of one state dict."""

    def __init__(
        self, state: Mapping[Any, Any], rank: int, size: int, stored: Stored | None = None
    ) -> None:
        self.is_loading = stored is not None
        self._state, self._rank, self._size, self._stored = state, rank, size, stored
        # The dicts in what is being saved that have an entry for each layer or parameter.
        self.tables: dict[Path, dict[str, Any]] = {}

    def expand(self, value: Any, path: Path) -> Expansion | None:
        """None for a plain tensor that the checkpoint does not hold under a key."""
        key, stored = key_of(path), self._stored
        if isinstance(value, torch.Tensor):
            if not is_dtensor(value) and not (stored and key in stored.tensors):
                return None
            return Expansion(shards_of(key, value, Copies.FIRST), lambda _: value)
        if isinstance(value, PerRank):
            return expand_per_rank(value, key, self._rank, self._size, stored)
        if stored:
            stored.owners.add(key)
        if isinstance(value, nn.Module):
            expansion = (self._modules.get(path) or ModuleAdapter(value, path, stored)).expand()
            self.tables[path] = expansion.product
            return expansion
        state = value.state_dict()
        if isinstance(value, torch.optim.Optimizer) and is_standard(state):
            return self._expand_optimizer(value, state, path)

        def restore(loaded: Any) -> Any:
            if loaded is not ABSENT:
                value.load_state_dict(loaded)
            elif stored and not (isinstance(state, dict) and not state):  # DCP drops empty dicts.
                stored.note_absent(key)
            return value

        return Expansion(state, restore)

    def _expand_optimizer(
        self, optimizer: torch.optim.Optimizer, state: dict[str, Any], path: Path
    ) -> Expansion:
        state = state | {"state": {n: lift_dtensors(own) for n, own in state["state"].items()}}
        adapter = OptimizerAdapter(optimizer, state, path, list(self._modules.values()))
        if self._stored is None:
            expansion = adapter.for_saving()
            self.tables[(*path, "state")] = expansion.product["state"]
            return expansion
        product, restore = adapter.for_loading(self._stored)
        extras = {
            name: value
            for name, value in state.items()
            if name not in ("state", "param_groups") and kinds_in(value) - {Kind.PLAIN, Kind.BARE}
        }
        return Expansion(product | extras, restore)

    @cached_property
    def _modules(self) -> dict[Path, ModuleAdapter]:
        found = _find_modules(self._state, (), frozenset())
        return {path: ModuleAdapter(module, path, self._stored) for path, module in found}


def _find_modules(
    container: Any, path: Path, parents: frozenset[int]
) -> Iterator[tuple[Path, nn.Module]]:
    for key, value in entries(container):
        if isinstance(value, nn.Module):
            yield (*path, key), value
        elif kind_of(value) is Kind.CONTAINER and id(value) not in parents:
            yield from _find_modules(value, (*path, key), parents | {id(container)})
