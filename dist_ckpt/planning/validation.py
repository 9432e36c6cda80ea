"""Checks that the shards of all ranks form their global tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from ..errors import CheckpointLayoutError, abridge, name_ranks
from ..geometry import Box, CoverFault, Shape, find_cover_fault, find_overlap
from .layout import OBJECT, Copies, Layout, ShardSpec

Holder = tuple[int, int]  # A rank, and a position in its layout.


@dataclass(slots=True)
class GlobalEntry:
    """All shards of one key. `spec` is the first that was seen, on `rank`."""

    spec: ShardSpec
    rank: int
    mains: dict[Box, list[Holder]] = field(default_factory=partial(defaultdict, list))
    replicas: dict[Box, list[Holder]] = field(default_factory=partial(defaultdict, list))
    presumed: dict[Box, list[Holder]] = field(default_factory=dict)  # These are replicas too.


def merge_layouts(layouts: Sequence[Layout], *, exact: bool = True) -> dict[str, GlobalEntry]:
    """Group the shards by key, and raise unless they can be stored.

    With `exact`, main replicas must hold each element once. Without it, holes are allowed, and
    so is any number of main replicas of a shard.
    """
    entries: dict[str, GlobalEntry] = {}
    problems: dict[str, str] = {}
    # Ranks share the objects for their copies, so most shards need only this look-up, by id.
    copied: dict[int, list[Holder]] = {}
    for rank, layout in enumerate(layouts):
        for position, spec in enumerate(layout):
            if holders := copied.get(id(spec)):
                holders.append((rank, position))
                continue
            key, dtype, _, shape, box, is_main, _, copies = spec
            entry = entries.get(key)
            if entry is None:
                entry = entries[key] = GlobalEntry(spec, rank)
            elif dtype != entry.spec.dtype or shape != entry.spec.shape:
                problems.setdefault(key, _disagreement(entry, spec, rank))
                continue
            if box is None:
                continue
            if copies and is_main and box in entry.mains:
                if copies is Copies.FIRST:
                    continue
                entry.presumed.setdefault(box, []).append((rank, position))
                is_main = False
            holders = (entry.mains if is_main else entry.replicas)[box]
            holders.append((rank, position))
            if not spec.is_main:
                copied[id(spec)] = holders

    find_fault = cache(_find_fault)  # Most tensors of a model are cut in one of a few ways.
    for key, entry in entries.items():
        if key in problems:
            continue
        if not exact and find_fault(entry.spec.shape, tuple(entry.mains), True):
            _promote_replicas(entry)
        fault = find_fault(entry.spec.shape, tuple(entry.mains), exact)
        problem = _explain(entry, fault) if fault else _several_mains(entry) if exact else None
        if problem:
            problems[key] = problem
    if problems:
        lines = [f"{key!r}: {problem}" for key, problem in problems.items()]
        raise CheckpointLayoutError("Invalid sharding:\n  " + abridge(lines, separator="\n  "))
    return entries


def _find_fault(shape: Shape, boxes: tuple[Box, ...], exact: bool) -> CoverFault | None:
    if 0 in shape:
        return None
    fault = find_cover_fault(Box.whole(shape), boxes)
    return fault if exact or fault is None else find_overlap(boxes)


def _promote_replicas(entry: GlobalEntry) -> None:
    """Let a replica stand in where there is no main one, so that its data is not dropped."""
    for box in [box for box in entry.replicas if box not in entry.mains]:
        entry.mains[box] = entry.replicas.pop(box)


def _disagreement(entry: GlobalEntry, spec: ShardSpec, rank: int) -> str:
    def text(shard: ShardSpec) -> str:
        kind = "objects" if shard.dtype == OBJECT else f"dtype {shard.dtype}"
        return f"{kind} with global shape {shard.shape}"

    return f"rank {entry.rank} declares {text(entry.spec)}, but rank {rank} declares {text(spec)}"


def _several_mains(entry: GlobalEntry) -> str | None:
    for box, holders in entry.mains.items():
        if len(holders) > 1:
            return (
                f"region {box} has {len(holders)} main replicas, on {_ranks(holders)}; "
                "give all copies but one a non-zero replica_id"
            )
    return None


def _explain(entry: GlobalEntry, fault: CoverFault) -> str:
    boxes = list(entry.mains)
    if fault.holders:
        shards = [f"{boxes[i]} of {_ranks(entry.mains[boxes[i]])}" for i in fault.holders]
        return f"shards overlap in region {fault.region}: {abridge(shards)}"
    for box, holders in entry.replicas.items():
        if region := box.intersect(fault.region):
            return (
                f"region {region} has no main replica, only copies on {_ranks(holders)}; "
                "give one of them replica_id 0"
            )
    present = [holder for holders in entry.mains.values() for holder in holders]
    return (
        f"no rank holds region {fault.region} of global shape {entry.spec.shape}; "
        f"the key is on {_ranks(present or [(entry.rank, 0)])}"
    )


def _ranks(holders: Sequence[Holder]) -> str:
    return name_ranks([rank for rank, _ in holders])
