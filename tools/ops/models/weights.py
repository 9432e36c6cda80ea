"""The weights that a config calls for, and the places where a checkpoint may keep each."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import combinations, product
from math import prod
from typing import NamedTuple

from dist_ckpt import Box, CheckpointLayoutError
from dist_ckpt.geometry import Shape

from .config import Config
from .families import COUNTS, Rule
from .formulas import Formula

_MOST_WEIGHTS = 500_000
# With `singleton_local_shards`, Megatron keeps the two halves of a GLU under keys of their own.
_HALVES = ("_w", "_v")


class Position(NamedTuple):
    """One index of a name, such as the third of eight layers."""

    label: str
    number: int
    out_of: int


class Place(NamedTuple):
    """Where a weight lies in a tensor: in runs of `run` rows, `stride` apart, from `first` on."""

    key: str
    shape: Shape  # Of the whole tensor.
    stacked: Shape  # The weight's number on each of the leading axes.
    first: int
    run: int
    stride: int

    def box(self, row: int, count: int) -> Box:
        """Of `count` rows of the weight that lie in one run."""
        start = self.first + row // self.run * self.stride + row % self.run
        rest = self.shape[len(self.stacked) + 1 :]
        offsets = (*self.stacked, start, *(0 for _ in rest))
        return Box(offsets, (*(1 for _ in self.stacked), count, *rest))


class Weight(NamedTuple):
    """One tensor of the model folder."""

    name: str
    rule: Rule
    positions: tuple[Position, ...]
    part: int
    rows: Shape  # Of each of the rule's parts.
    other_axes: Shape
    groups: int

    @property
    def shape(self) -> Shape:
        return (self.rows[self.part], *self.other_axes)

    def alone(self, key: str, stack: Sequence[Position] = ()) -> Place:
        """In a tensor without the other parts, whose leading axes are those in `stack`."""
        shape, numbers = stacked_axes(stack)
        return Place(key, (*shape, *self.shape), numbers, 0, self.shape[0], self.shape[0])

    def joined(self, key: str, stack: Sequence[Position]) -> Place:
        shape, numbers = stacked_axes(stack)
        group = [rows // self.groups for rows in self.rows]
        whole = (*shape, sum(self.rows), *self.other_axes)
        return Place(key, whole, numbers, sum(group[: self.part]), group[self.part], sum(group))

    def places_among(self, keys: Container[str]) -> Iterator[Place]:
        """Under every name of its rule, with each index either in the key or as an axis."""
        if self.name in keys:
            yield self.alone(self.name)
        sizes = range(len(self.positions) + 1)
        stacks = [stack for size in sizes for stack in combinations(self.positions, size)]
        for name, stack in product((*self.rule.megatron, *self.rule.also), stacks):
            key = spelled(name, self.positions, stack)
            if key in keys:
                yield self.joined(key, stack)
            if len(self.rows) == len(_HALVES) and key + _HALVES[self.part] in keys:
                yield self.alone(key + _HALVES[self.part], stack)


def spelled(name: str, positions: Sequence[Position], stack: Sequence[Position] = ()) -> str:
    """The name with the numbers of its positions, and without those that are axes."""
    for own in positions:
        name = name.replace(f"{{{own.label}}}.", "" if own in stack else f"{own.number}.")
    return name


def stacked_axes(stack: Sequence[Position]) -> tuple[Shape, Shape]:
    """Their lengths, and the number on each."""
    return tuple(own.out_of for own in stack), tuple(own.number for own in stack)


def all_positions(config: Config, labels: Sequence[str]) -> Iterator[tuple[Position, ...]]:
    counts = [config.size(Formula(COUNTS[label], f"{{{label}}}"), {}) for label in labels]
    if prod(counts) > _MOST_WEIGHTS:
        raise _too_many(config)
    for numbers in product(*map(range, counts)):
        yield tuple(map(Position, labels, numbers, counts))


def expected_weights(config: Config) -> tuple[list[Weight], list[Weight]]:
    """The model's weights, layer by layer; and those that are tied to one of them."""
    weights: list[Weight] = []
    tied: list[Weight] = []
    for rule in config.family.rules:
        # What a rule says cannot differ between the experts of a layer.
        for layer in all_positions(config, [own for own in rule.indices if own == "layer"]):
            scope = {own.label: own.number for own in layer}
            is_present = config.holds(rule.when, scope)
            if is_present or rule.tied_to:
                (weights if is_present else tied).extend(_weights_of(rule, layer, config))
            if len(weights) > _MOST_WEIGHTS:
                raise _too_many(config)
    names: set[str] = set()
    for weight in weights:
        if weight.name in names:
            raise CheckpointLayoutError(
                f"Two rules of {config.family.name} give {weight.name}; turn one off with `when`"
            )
        names.add(weight.name)
    if not weights:
        raise CheckpointLayoutError(f"No rule of {config.family.name} holds for {config.path}")
    return sorted(weights, key=lambda own: [at.number for at in own.positions]), tied


def _too_many(config: Config) -> CheckpointLayoutError:
    return CheckpointLayoutError(
        f"{config.path} asks for over {_MOST_WEIGHTS:,} weights; check its layers and experts"
    )


def _weights_of(rule: Rule, layer: tuple[Position, ...], config: Config) -> Iterator[Weight]:
    scope = {own.label: own.number for own in layer}
    rows = tuple(config.size(size, scope) for size in rule.rows)
    other_axes = tuple(config.size(size, scope) for size in rule.other_axes)
    groups = config.size(rule.groups, scope)
    if any(own % groups for own in rows):
        raise CheckpointLayoutError(
            f"By {config.path}, the rows {list(rows)} of {rule.megatron[0]} do not divide into "
            f"{groups} groups ({rule.groups.text})"
        )
    for rest in all_positions(config, rule.indices[len(layer) :]):
        positions = layer + rest
        for part, name in enumerate(rule.parts):
            yield Weight(spelled(name, positions), rule, positions, part, rows, other_axes, groups)
