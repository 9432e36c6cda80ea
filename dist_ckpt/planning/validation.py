"""Checks that the shards of all ranks form their global tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from ..errors import CheckpointLayoutError, abridge, name_ranks
from ..geometry import Box, CoverFault, Shape, find_cover_fault, find_overlap
from .layout import OBJECT, Copies
from .table import NO_BOX, ShardTable, TensorName, group_rows

Holder = tuple[int, int]  # A rank, and which of the key's shards it is.

_ROLE_BITS, _RANK_BITS = 3, 29


@dataclass(slots=True)
class Sharding:
    """Who holds which boxes. Most tensors of a model are cut in one of a few such ways."""

    shape: Shape
    rank: int  # The first that has the key.
    mains: dict[Box, list[Holder]]
    replicas: dict[Box, list[Holder]]
    presumed: dict[Box, list[Holder]]  # These are replicas too.
    names: list[int] = field(default_factory=list)  # The tensors that are cut this way.


class MergedLayouts(NamedTuple):
    """The shards of name `n` are the table's `rows[starts[n] : starts[n + 1]]`."""

    table: ShardTable[TensorName]
    rows: np.ndarray
    starts: list[int]
    shardings: list[Sharding]

    def rows_of(self, names: Sequence[int], shards: Sequence[int]) -> np.ndarray:
        """A line for each name, with the rows of those of its shards."""
        starts = np.array([self.starts[name] for name in names], np.intp)
        return self.rows[starts[:, None] + np.array(shards, np.intp)]

    def position(self, name: int, holder: Holder) -> int:
        """Where a shard is in its rank's layout."""
        rank, shard = holder
        return int(self.rows.item(self.starts[name] + shard) - self.table.starts.item(rank))


def merge_layouts(table: ShardTable[TensorName], *, exact: bool = True) -> MergedLayouts:
    """Group the shards by key, and raise unless they can be stored.

    With `exact`, main replicas must hold each element once. Without it, holes are allowed, and
    so is any number of main replicas of a shard.
    """
    rows, starts = group_rows(table.name, len(table.names))
    # A shard's box, rank and role as one number, so that bytes tell which keys are cut alike.
    codes = table.box.astype(np.int64) << _RANK_BITS
    codes |= table.source
    codes <<= _ROLE_BITS
    codes |= table.role
    codes = codes[rows]
    shardings: dict[tuple[Shape, bytes], Sharding] = {}
    firsts: dict[str, tuple[TensorName, int]] = {}
    problems: dict[str, str] = {}
    for number, (name, (start, end)) in enumerate(zip(table.names, pairwise(starts), strict=True)):
        key, shape, own = name[0], name[3], codes[start:end]
        if (sharding := shardings.get(way := (shape, own.tobytes()))) is None:
            sharding = shardings[way] = _sharding(table, shape, own)
        sharding.names.append(number)
        if (first := firsts.setdefault(key, (name, sharding.rank)))[0] is not name:
            problems.setdefault(key, _disagreement(*first, name, sharding.rank))

    find_fault = cache(_find_fault)  # The stages of a pipeline have the same boxes.
    faults: dict[int, str] = {}
    for sharding in shardings.values():
        if not exact and find_fault(sharding.shape, tuple(sharding.mains), True):
            _promote_replicas(sharding)
        fault = find_fault(sharding.shape, tuple(sharding.mains), exact)
        if problem := _explain(sharding, fault) if fault else exact and _several_mains(sharding):
            faults |= dict.fromkeys(sharding.names, problem)
    for number in sorted(faults):
        problems.setdefault(table.names[number][0], faults[number])
    if problems:
        lines = [f"{key!r}: {problem}" for key, problem in problems.items()]
        raise CheckpointLayoutError("Invalid sharding:\n  " + abridge(lines, separator="\n  "))
    return MergedLayouts(table, rows, starts, list(shardings.values()))


def _sharding(table: ShardTable[TensorName], shape: Shape, codes: np.ndarray) -> Sharding:
    mains, replicas, presumed = (defaultdict[int, list[Holder]](list) for _ in range(3))
    boxes = (codes >> _ROLE_BITS + _RANK_BITS).tolist()
    ranks = (codes >> _ROLE_BITS & (1 << _RANK_BITS) - 1).tolist()
    roles = (codes & (1 << _ROLE_BITS) - 1).tolist()
    for box, holder, role in zip(boxes, zip(ranks, count()), roles, strict=True):
        if box == NO_BOX:
            continue
        is_main, copies = role & 1, role >> 1
        if copies and is_main and box in mains:
            if copies == Copies.FIRST:
                continue
            presumed[box].append(holder)
            is_main = False
        (mains if is_main else replicas)[box].append(holder)
    by_box = (
        {table.box_at(box): holders for box, holders in own.items()}
        for own in (mains, replicas, presumed)
    )
    return Sharding(shape, ranks[0], next(by_box), next(by_box), next(by_box))


def _find_fault(shape: Shape, boxes: tuple[Box, ...], exact: bool) -> CoverFault | None:
    if 0 in shape:
        return None
    fault = find_cover_fault(Box.whole(shape), boxes)
    return fault if exact or fault is None else find_overlap(boxes)


def _promote_replicas(sharding: Sharding) -> None:
    """Let a replica stand in where there is no main one, so that its data is not dropped."""
    for box in [box for box in sharding.replicas if box not in sharding.mains]:
        sharding.mains[box] = sharding.replicas.pop(box)


def _disagreement(first: TensorName, first_rank: int, other: TensorName, rank: int) -> str:
    def text(name: TensorName) -> str:
        _, dtype, _, shape = name
        return f"{'objects' if dtype == OBJECT else f'dtype {dtype}'} with global shape {shape}"

    return f"rank {first_rank} declares {text(first)}, but rank {rank} declares {text(other)}"


def _several_mains(sharding: Sharding) -> str | None:
    for box, holders in sharding.mains.items():
        if len(holders) > 1:
            return (
                f"region {box} has {len(holders)} main replicas, on {_ranks(holders)}; "
                "give all copies but one a non-zero replica_id"
            )
    return None


def _explain(sharding: Sharding, fault: CoverFault) -> str:
    boxes = list(sharding.mains)
    if fault.holders:
        shards = [f"{boxes[i]} of {_ranks(sharding.mains[boxes[i]])}" for i in fault.holders]
        return f"shards overlap in region {fault.region}: {abridge(shards)}"
    for box, holders in sharding.replicas.items():
        if region := box.intersect(fault.region):
            return (
                f"region {region} has no main replica, only copies on {_ranks(holders)}; "
                "give one of them replica_id 0"
            )
    present = [holder for holders in sharding.mains.values() for holder in holders]
    return (
        f"no rank holds region {fault.region} of global shape {sharding.shape}; "
        f"the key is on {_ranks(present or [(sharding.rank, 0)])}"
    )


def _ranks(holders: Sequence[Holder]) -> str:
    return name_ranks([rank for rank, _ in holders])
