"""Lightning's checkpoint dict as a sharded state dict. Hooks have had their say by then."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch import nn

from ..adapters.dispatch import SaveAdapters
from ..adapters.load_context import REFERENCE
from ..adapters.modules import is_plain, without_wrapper_attributes
from ..adapters.parameters import is_zero_redundancy
from ..adapters.wrappers import fits
from ..compat import LAYER_VERSIONS
from ..errors import CheckpointingException
from ..planning.layout import Copies
from ..serialization.encoding import encode
from ..state.kinds import LEAVES, Deferred, Expansion, Kind, Path, is_keyed, key_of, kind_of, mapped
from ..state.notes import VERSIONS

WEIGHTS = "state_dict"
OPTIMIZERS = "optimizer_states"
SCHEDULERS = "lr_schedulers"


def sharded_state(
    checkpoint: Mapping[str, Any], rank: int, strategy: Strategy | None = None
) -> dict[str, Any]:
    """The state to save. It shares the checkpoint's tensors, and leaves it unchanged."""
    state = dict(checkpoint)
    referred: dict[str, Any] = {}
    trained = strategy.lightning_module if strategy else None
    module = nn.Module() if trained is None else trained
    optimizers = strategy.optimizers if strategy else []
    named = module.named_parameters(remove_duplicate=False)
    parameters = {without_wrapper_attributes(name) for name, _ in named}

    def refer(value: Any, path: Path) -> Any:
        if rank and path[:1] == ("callbacks",) and path[-1] == "best_k_models":
            return {}  # Its keys are file names, of which only the first rank's exist.
        # A callback's own copy of the weights, such as their average, is as large as they are.
        is_weight = isinstance(value, torch.Tensor) and path[-1] in parameters and len(path) > 1
        if not (is_weight or is_keyed(value)):
            return _checked(value, path)
        key = key_of(path)
        key = f"nested.{key}" if key.startswith((f"{WEIGHTS}.", f"{OPTIMIZERS}.")) else key
        while referred.setdefault(key, value) is not value:  # As 1 and "1" give one key.
            key += "_"
        return {REFERENCE: key}

    def expand_weights(weights: dict[str, Any], adapters: SaveAdapters, path: Path) -> Expansion:
        # Without the module there is nothing else to tell its layers which form their state has.
        for name, version in (getattr(checkpoint[WEIGHTS], LAYER_VERSIONS, None) or {}).items():
            adapters.recording.notes[VERSIONS][without_wrapper_attributes(name)] = version
        adapter = adapters.module(module, path)
        return Expansion(adapter.for_saving(adapters.recording, weights, keep_replicators=True))

    def expand_optimizer(optimizer: Any, own: Any, adapters: SaveAdapters, path: Path) -> Expansion:
        adapters.module(module, (WEIGHTS,))
        for position, config in enumerate(strategy.lr_scheduler_configs if strategy else ()):
            if getattr(config.scheduler, "optimizer", None) is optimizer:
                adapters.note_scheduler((SCHEDULERS, position), [optimizer])
        return Expansion(adapters.optimizer(optimizer, own, path))

    def expand_referred(adapters: SaveAdapters, _: Path) -> Expansion:
        leaves = partial(adapters.recording.leaves, copies=Copies.FIRST)
        return Expansion([leaves(key, tensor) for key, tensor in referred.items()])

    if isinstance(state.get(WEIGHTS), Mapping):
        weights = {
            name: mapped(value, refer, (WEIGHTS, name)) if is_plain(name, value) else value
            for name, value in state[WEIGHTS].items()
        }
        state[WEIGHTS] = Deferred(partial(expand_weights, weights))
    if len(state.get(OPTIMIZERS) or ()) == len(optimizers) > 0:
        state[OPTIMIZERS] = states = list(state[OPTIMIZERS])
        for position, (optimizer, own) in enumerate(zip(optimizers, states, strict=True)):
            # Lightning gathers the state of other libraries' sharded optimizers on the first rank.
            is_gathered = hasattr(optimizer, "consolidate_state_dict")
            if fits(optimizer, own) and (is_zero_redundancy(optimizer) or not is_gathered):
                rest = mapped(own | {"state": {}}, refer, (OPTIMIZERS, position))
                own = rest | {"state": own["state"]}
                states[position] = Deferred(partial(expand_optimizer, optimizer, own))
    state = dict(mapped(state, refer))
    return state | {LEAVES: Deferred(expand_referred)} if referred else state


def check_storable(values: dict[str, Any]) -> None:
    """Raise what saving these plain values would raise."""
    encode(mapped(values, _checked), "checkpoint")


def _checked(value: Any, path: Path) -> Any:
    """`save` would take these apart, and Lightning has nothing to load them into."""
    if type(value) is Deferred or kind_of(value) in (Kind.CONTAINER, Kind.PLAIN, Kind.BARE):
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
