"""Divides the reading of replicated shards among the ranks that want them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from ..geometry import Box
from .layout import OBJECT
from .table import NO_BOX, ShardTable, TensorName
from .writers import Shared, balance


class Transfer(NamedTuple):
    """A box of the shard at `position` in this rank's layout, which `reader` reads for all."""

    reader: int
    position: int
    box: Box


# By the ranks that exchange them. Each lists the same transfers, in the same order.
Transfers = dict[tuple[int, ...], list[Transfer]]


def assign_readers(
    table: ShardTable[TensorName], stored: Container[str], *, may_cut: bool
) -> list[Transfers]:
    wanted: dict[tuple[str, str, int, int], dict[int, int]] = defaultdict(dict)
    names = [name[:3] if name[1] != OBJECT and name[0] in stored else None for name in table.names]
    columns = table.by_source(table.name), table.by_source(table.box)
    for rank, (numbers, boxes) in enumerate(zip(*columns, strict=True)):
        for position, (number, box) in enumerate(
            zip(numbers.tolist(), boxes.tolist(), strict=True)
        ):
            if box != NO_BOX and (name := names[number]):
                wanted[(*name, box)].setdefault(rank, position)
    by_ranks: dict[tuple[int, ...], list[Shared]] = defaultdict(list)
    for (_, _, itemsize, box), positions in wanted.items():
        if len(positions) > 1:
            by_ranks[tuple(positions)].append(Shared(table.box_at(box), itemsize, positions))
    plans: list[Transfers] = [{} for _ in range(table.source_count)]
    # One order for all groups, so that no two wait for each other.
    for ranks in sorted(by_ranks):
        parts = balance(by_ranks[ranks], dict.fromkeys(ranks, 0), may_cut=may_cut)
        ordered = sorted(parts, key=lambda part: part[0])
        for rank in ranks:
            plans[rank][ranks] = [
                Transfer(reader, shard.shards[rank], shard.box) for reader, shard in ordered
            ]
    return plans
