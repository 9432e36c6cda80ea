"""Divides the reading of replicated shards among the ranks that want them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from ..geometry import Box
from .layout import OBJECT, Layout
from .writers import Shared, balance


class Transfer(NamedTuple):
    """A box of the shard at `position` in this rank's layout, which `reader` reads for all."""

    reader: int
    position: int
    box: Box


# By the ranks that exchange them. Each lists the same transfers, in the same order.
Transfers = dict[tuple[int, ...], list[Transfer]]


def assign_readers(
    layouts: Sequence[Layout], stored: Container[str], *, may_cut: bool
) -> list[Transfers]:
    wanted: dict[tuple[str, str, int, Box], dict[int, int]] = defaultdict(dict)
    for rank, layout in enumerate(layouts):
        for position, spec in enumerate(layout):
            if spec.box is not None and spec.dtype != OBJECT and spec.key in stored:
                wanted[spec.key, spec.dtype, spec.itemsize, spec.box].setdefault(rank, position)
    by_ranks: dict[tuple[int, ...], list[Shared]] = defaultdict(list)
    for (_, _, itemsize, box), positions in wanted.items():
        if len(positions) > 1:
            by_ranks[tuple(positions)].append(Shared(box, itemsize, positions))
    plans: list[Transfers] = [{} for _ in layouts]
    # One order for all groups, so that no two wait for each other.
    for ranks in sorted(by_ranks):
        parts = balance(by_ranks[ranks], dict.fromkeys(ranks, 0), may_cut=may_cut)
        ordered = sorted(parts, key=lambda part: part[0])
        for rank in ranks:
            plans[rank][ranks] = [
                Transfer(reader, shard.positions[rank], shard.box) for reader, shard in ordered
            ]
    return plans
