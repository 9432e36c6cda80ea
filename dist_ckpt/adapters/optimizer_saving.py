"""An optimizer's state by parameter name, as `torch.distributed.checkpoint.state_dict` keys it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import CheckpointLayoutError
from ..memory import axes_in_memory, why_not_dense
from ..state.kinds import Path, is_dtensor, is_keyed, key_of
from ..state.notes import NAMES, PLACEMENTS, SHARED, STRIDES
from .nested_state import lift_tensors
from .ownership import untouched_state
from .parameters import Parameter, is_zero_redundancy, naming_fault, settings_of_group, stage_of
from .recording import Label, OptimizerFacts, Recording

UNOWNED = "dist_ckpt.unowned"  # The state that belongs to no parameter, such as a counter.
GROUPS = "param_groups"


def optimizer_product(
    recording: Recording,
    optimizer: Any,
    state: dict[str, Any],
    path: Path,
    parameters: Sequence[Parameter],
    *,
    is_wrapped: bool = False,
) -> dict[str, Any]:
    """What stands for the standard state dict `state`.

    Within another object's state it keeps its numbers and its plain tensors, so that it can still
    be loaded as a plain dict, unless the numbers mean other parameters on other ranks.
    """
    key, fault = key_of(path), naming_fault(key_of(path), parameters)
    by_name = not is_wrapped or key in recording.revisions.named
    if by_name and fault:
        raise CheckpointLayoutError(fault)
    numbers = [number for group in state[GROUPS] for number in group["params"]]
    by_number = dict(zip(numbers, parameters, strict=True))
    labels: dict[int, Label] = {n: p.names[0] if by_name else n for n, p in by_number.items()}
    now_stale = recording.revisions.stale.get(key, ())
    untouched, stale = untouched_state(
        optimizer, [id(by_number[n].tensor) for n in by_number if labels[n] in now_stale]
    )
    entries: dict[Label, Any] = {}
    as_loaded, unowned = set(), {}
    first_keys: dict[int, str] = {}  # By the id of a tensor.
    for number, own in state["state"].items():
        if number not in by_number:
            unowned[number] = own
        elif id(tensor := by_number[number].tensor) not in stale and (own := lift_tensors(own)):
            for kind, value in own.items():
                own_key = f"{key}.state.{labels[number]}.{kind}"
                is_tensor = isinstance(value, torch.Tensor) and isinstance(kind, str)
                if is_tensor and (first := first_keys.setdefault(id(value), own_key)) != own_key:
                    recording.notes[SHARED] |= {first: first, own_key: first}
                if (by_name and is_tensor) or is_keyed(value):
                    own[kind] = recording.leaves(own_key, value)
                    if is_dtensor(tensor):
                        _note_placements(recording, own_key, value, tensor)
                    if type(value) is torch.Tensor and value.ndim > 1:
                        _note_strides(recording, own_key, value, tensor)
            entries[labels[number]] = own
            if id(tensor) in untouched:
                as_loaded.add(labels[number])

    stage = stage_of(optimizer, parameters)
    if not is_zero_redundancy(optimizer):  # That one knows who owns what, at any world size.
        recording.optimizers[key] = OptimizerFacts(
            stage,
            frozenset(labels.values()),
            frozenset(entries),
            frozenset(as_loaded),
            may_be_named=not (by_name or fault),
        )
    if not by_name:
        if not fault:
            recording.notes[NAMES][key] = stage
        return state | {"state": entries | unowned}
    product = state | {"state": entries} | ({UNOWNED: unowned} if unowned else {})
    recording.stages |= {(*path, name): stage for name in (GROUPS, UNOWNED) if name in product}
    groups = zip(state[GROUPS], stage, strict=True)
    return product | {GROUPS: [settings_of_group(g) | {"params": list(n)} for g, n in groups]}


def _note_strides(recording: Recording, key: str, value: torch.Tensor, parameter: Any) -> None:
    """A factorization, for one, gives its result column by column."""
    if why_not_dense(value) or (order := axes_in_memory(value)) is None:
        return
    is_like = value.shape == parameter.shape and not is_dtensor(parameter)
    if value.stride() != parameter.stride() if is_like else order != sorted(order):
        recording.notes[STRIDES][key] = value.stride()


def _note_placements(recording: Recording, key: str, value: Any, parameter: Any) -> None:
    """Where a fresh optimizer could not guess how the state of a sharded parameter is laid out."""
    if not is_dtensor(value):
        if value.ndim:
            recording.notes[PLACEMENTS][key] = None
    elif value.shape != parameter.shape or value.placements != parameter.placements:
        axes = [getattr(placement, "dim", None) for placement in value.placements]
        recording.notes[PLACEMENTS][key] = axes
