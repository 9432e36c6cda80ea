"""What Megatron needs beside the weights: its arguments, and a checkpoint of the form it loads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import isclose
from typing import Any

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.planning.layout import object_name
from dist_ckpt.state.notes import CONTENT_METADATA

from .config import Config
from .families import indices_in
from .formulas import Formula
from .matching import StoredModel
from .rearranged import Move, Rearranged
from .weights import Position, Weight, all_positions, spelled, stacked_axes

# Below 2.0, Megatron would reorder the rows of QKV.
_CHECKPOINT_VERSION = 3.0


def check_args(model: StoredModel) -> list[str]:
    """Raise if Megatron computed otherwise than the config says. Returns notes."""
    config, path = model.config, model.source.path
    stored = model.source.read_common().get("args")
    args = dict(stored if isinstance(stored, Mapping) else getattr(stored, "__dict__", {}))
    if not args.keys() & config.family.args.keys():
        return [
            "The checkpoint has no Megatron args, so only its shapes were checked against the "
            "config, and not its heads, rotary embedding or norms"
        ]
    if args.get("group_query_attention") is False and "num_attention_heads" in args:
        args["num_query_groups"] = args["num_attention_heads"]  # As Megatron does.
    conflicts = []
    for name, formula in config.family.args.items():
        if name in args:
            saved = tuple(args[name]) if isinstance(args[name], list) else args[name]
            if not _agree(saved, expected := config.value(formula, {"saved": saved})):
                conflicts.append(f"{name} is {saved!r}, not {expected!r}")
    if conflicts:
        raise CheckpointLayoutError(
            f"By its Megatron args, {path} is not the {config.family.name} model of {config.path}: "
            f"{'; '.join(conflicts)}. Correct the config if it has a field for that; other "
            "variants need --rules"
        )
    return []


def _agree(saved: Any, expected: Any) -> bool:
    """None, False and 0 all turn a setting off."""
    if isinstance(saved, float) and isinstance(expected, int | float):
        return isclose(saved, expected, rel_tol=1e-6)
    return bool(saved == expected or not (saved or expected))


def flags_for(config: Config) -> list[str]:
    """The arguments with which Megatron-LM builds the config's model."""
    family = config.family
    for name, condition in family.uncovered.items():
        if config.holds(condition, {}):
            known = (n for n in condition.names if n in config.fields or n in family.values)
            found = [f"{n} is {config.value(Formula(n, condition.where), {})!r}" for n in known]
            raise CheckpointLayoutError(
                f"The rules have no Megatron flags for {config.path}, where {', '.join(found)}. "
                f"If you know them, let --rules set {name} = false in [{family.name}.uncovered]"
            )
    flags, layers = [], [own.number for (own,) in all_positions(config, ["layer"])]
    for name, formula in family.flags.items():
        by_layer = [config.value(formula, {"layer": layer}) for layer in layers]
        value = by_layer[0] if all(own == by_layer[0] for own in by_layer) else by_layer
        if value:
            flags += [f"--{name}"] if value is True else [f"--{name}", _flag_text(value)]
    return flags


def _flag_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        text = ",".join(map(_flag_text, value))
        return f"[{text}]" if isinstance(value, list) else text
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_megatron(model: StoredModel, per_layer: bool) -> Rearranged:
    """Megatron stacks the layers if they are alike, and always the experts of a layer."""
    per_layer = per_layer or not _has_like_layers(model.weights)

    def stack_of(positions: Sequence[Position]) -> list[Position]:
        return [own for own in positions if not (per_layer and own.label == "layer")]

    moves = []
    for weight in model.weights:
        stack = stack_of(weight.positions)
        for name in weight.rule.megatron:
            new = weight.joined(spelled(name, weight.positions, stack), stack)
            moves.append(Move(model.places[weight.name], new, weight.shape[0]))
    objects: dict[str, None] = {}
    for module, positions in _modules(model):
        stack = stack_of(positions)
        shape, offsets = stacked_axes(stack) if stack else ((1,), (0,))
        key = spelled(f"{module}._extra_state", positions, stack)
        objects[object_name(key, offsets, shape)] = None
    common: dict[str, Any] = {"iteration": 0, "checkpoint_version": _CHECKPOINT_VERSION}
    if per_layer:  # Megatron-LM then asks for such keys, whatever its own arguments are.
        common[CONTENT_METADATA] = {"non_homogeneous_layers": True}
    return Rearranged(model.source, moves, common, objects)


def _has_like_layers(weights: Sequence[Weight]) -> bool:
    layers, count = defaultdict(set), 0
    for weight in weights:
        for own in weight.positions[:1]:
            if own.label == "layer":
                layers[weight.rule.megatron, weight.part, weight.shape].add(own.number)
                count = own.out_of
    return all(len(numbers) == count for numbers in layers.values())


def _modules(model: StoredModel) -> Iterator[tuple[str, tuple[Position, ...]]]:
    """Those that may have an `_extra_state`. Megatron fails on one that the checkpoint lacks."""
    for weight in model.weights:
        for name in weight.rule.megatron:
            if not weight.part and not weight.rule.padded and name.endswith(".weight"):
                yield name.removesuffix(".weight"), weight.positions
    for name in model.config.family.extra_state:
        for positions in all_positions(model.config, indices_in(name)):
            yield name, positions
