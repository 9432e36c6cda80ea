"""Between a model's tensors and those of its files, by the rules that transformers has for it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ..errors import CheckpointLayoutError, abridge, describe
from ..memory import dtype_named
from ..planning.layout import TensorInfo
from .models import without_fsdp_classes
from .tracing import Traced


class Conversion(NamedTuple):
    tensors: dict[str, Traced]  # By their names in the model.
    rules: list[Any]  # Those that applied, which a save reverses.


def from_files(
    model: PreTrainedModel, own: Mapping[str, torch.Tensor], stored: Mapping[str, TensorInfo]
) -> Conversion:
    """What the stored tensors make, whether or not the model has a place for it."""
    with without_fsdp_classes(model):
        rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix, names = model.base_model_prefix, dict(own)
    tensors: dict[str, Traced] = {}
    groups: dict[str, Any] = {}
    members: dict[str, list[str]] = {}

    def add(name: str, traced: Traced) -> None:
        if tensors.setdefault(name, traced) is not traced:
            keys = sorted(tensors[name].inputs | traced.inputs)
            raise CheckpointLayoutError(f"Several stored tensors give {name!r}: {abridge(keys)}")

    for key in sorted(stored, key=dot_natural_key):  # So that experts come by number.
        traced = Traced.of_input(key, stored[key].shape, dtype_named(stored[key].dtype))
        name, pattern = rename_source_key(key, renamings, converters, prefix, names)
        if name not in own and key in own:
            name, pattern = key, None
        if name not in own:
            continue
        if pattern is None:
            add(name, traced)
            continue
        if name not in groups:
            groups[name], members[name] = copy.deepcopy(by_pattern[pattern]), []
        groups[name].add_tensor(name, key, pattern, traced)
        members[name].append(key)
    for first, converter in groups.items():
        with _converting(f"{abridge(members[first], 4)} into {first!r}"):
            for name, made in converter.convert(first, model=model, config=model.config).items():
                add(name, _checked(made[0] if isinstance(made, list) else made))
    return Conversion(tensors, [rule for rule in rules if rule.was_used()])


def to_files(model: PreTrainedModel, own: Mapping[str, torch.Tensor]) -> dict[str, Traced]:
    """The tensors that transformers would store, by key."""
    traced: dict[str, Any] = {
        name: Traced.of_input(name, tuple(tensor.shape), tensor.dtype)
        for name, tensor in own.items()
    }
    with without_fsdp_classes(model), _converting("the model's weights into those of its files"):
        return {key: _checked(t) for key, t in revert_weight_conversion(model, traced).items()}


def _checked(made: object) -> Traced:
    if not isinstance(made, Traced):
        raise CheckpointLayoutError("it makes a tensor out of nothing")
    return made


@contextmanager
def _converting(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointLayoutError(f"Cannot convert {what}: {describe(error)}") from error
