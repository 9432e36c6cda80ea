"""Chooses one writer for every element, spreading replicated bytes over their holders."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..errors import CheckpointLayoutError
from ..geometry import Box, BoxIndex, narrow, outermost_axis, split_by_volume
from .layout import OBJECT, TensorInfo, object_name
from .validation import GlobalEntry

# Megatron and DCP read a stored chunk whole, and a chunk is written by a single thread.
MAX_CHUNK_BYTES = 256 << 20
# Cutting a shard to move fewer bytes than this costs more than the imbalance.
MIN_CUT_BYTES = 32 << 10
SAMPLE_ELEMENTS = 256


class Assignment(NamedTuple):
    """A box of the shard at `position` in the rank's layout."""

    position: int
    box: Box


class Shared(NamedTuple):
    box: Box
    itemsize: int
    positions: Mapping[int, int]  # by rank

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.itemsize


def tensor_catalog(entries: Mapping[str, GlobalEntry]) -> dict[str, TensorInfo]:
    """The global tensors, which share their name space with the elements of objects."""
    tensors = {
        key: TensorInfo(entry.spec.dtype, entry.spec.shape)
        for key, entry in entries.items()
        if entry.spec.dtype != OBJECT
    }
    for key in entries.keys() - tensors.keys():
        for box in entries[key].mains:
            if (name := object_name(key, box.offsets, entries[key].spec.shape)) in tensors:
                raise CheckpointLayoutError(
                    f"The tensor key {name!r} is also the stored name of object {key!r}; rename one"
                )
    return tensors


def assign_writers(
    entries: Mapping[str, GlobalEntry], world_size: int, *, spread: bool = True
) -> list[list[Assignment]]:
    """For each rank, what it writes, in the order of its layout."""
    plans: list[list[Assignment]] = [[] for _ in range(world_size)]
    loads = [0] * world_size

    def assign(rank: int, position: int, box: Box, itemsize: int) -> None:
        nbytes = box.volume * itemsize
        loads[rank] += nbytes
        if nbytes <= MAX_CHUNK_BYTES:
            plans[rank].append(Assignment(position, box))
        else:
            parts = split_by_volume(box, MAX_CHUNK_BYTES // itemsize)
            plans[rank].extend(Assignment(position, part) for part in parts)

    by_holders: dict[tuple[int, ...], list[Shared]] = defaultdict(list)
    for entry in entries.values():
        for box, mains in entry.mains.items():
            # Replicas of an object often differ (RNG state does), so only the main one will do.
            if spread and entry.spec.dtype != OBJECT and box in entry.replicas:
                positions = dict([*entry.replicas[box], mains[0]])
                by_holders[tuple(sorted(positions))].append(
                    Shared(box, entry.spec.itemsize, positions)
                )
            else:
                assign(*mains[0], box, entry.spec.itemsize)

    # Shards with many holders go last, as they can even out what the others leave uneven.
    for ranks in sorted(by_holders, key=len):
        for rank, shard in balance(by_holders[ranks], {rank: loads[rank] for rank in ranks}):
            assign(rank, shard.positions[rank], shard.box, shard.itemsize)
    return [sorted(plan) for plan in plans]


def balance(
    shards: list[Shared], loads: dict[int, int], *, may_cut: bool = True
) -> Iterator[tuple[int, Shared]]:
    """Hand the largest shard to the least loaded rank, cutting off what exceeds its share."""
    level = _water_level(sorted(loads.values()), sum(shard.nbytes for shard in shards))
    ranks = [(load, rank) for rank, load in loads.items()]
    heapq.heapify(ranks)
    pending = sorted(shards, key=lambda shard: shard.nbytes)
    while pending:
        shard = pending.pop()
        load, rank = ranks[0]
        room = max(level - load, MIN_CUT_BYTES)
        if may_cut and shard.nbytes - room >= MIN_CUT_BYTES:
            axis = outermost_axis(shard.box)
            length = shard.box.sizes[axis]
            taken = max(1, room * length // shard.nbytes)
            pending.append(shard._replace(box=narrow(shard.box, axis, taken, length - taken)))
            pending.append(shard._replace(box=narrow(shard.box, axis, 0, taken)))
        else:
            heapq.heapreplace(ranks, (load + shard.nbytes, rank))
            yield rank, shard


def _water_level(ascending_loads: Sequence[int], added: int) -> int:
    """The load that the least loaded ranks all reach when `added` bytes are poured over them."""
    total = added
    for count, load in enumerate(ascending_loads):
        if count and total <= load * count:
            return total // count
        total += load
    return total // len(ascending_loads)


def assign_comparisons(
    entries: Mapping[str, GlobalEntry], world_size: int
) -> list[list[Assignment]]:
    """For each rank, the regions that another shard holds too and must hold alike."""
    plans: list[list[Assignment]] = [[] for _ in range(world_size)]
    for entry in entries.values():
        mains = list(entry.mains.items())
        index = BoxIndex(list(entry.mains))
        regions = {box: set(holders) for box, holders in mains if len(holders) > 1}
        for box, holders in entry.replicas.items():
            for main, region in index.meeting(box):
                regions.setdefault(region, set()).update(holders, mains[main][1])
        for region, sharers in regions.items():
            for rank, position in sorted(sharers):
                plans[rank].append(Assignment(position, region))
    return plans


class Samples(NamedTuple):
    """Small regions of shards that are presumed alike. The weights of a region's copies cancel."""

    regions: list[Assignment]
    weights: list[int]


def assign_samples(entries: Mapping[str, GlobalEntry], world_size: int) -> list[Samples]:
    plans = [Samples([], []) for _ in range(world_size)]
    for entry in entries.values():
        for box, holders in entry.presumed.items():
            weights = [-len(holders)] + [1] * len(holders)
            for sample in _samples(box):
                for (rank, position), weight in zip(
                    [entry.mains[box][0], *holders], weights, strict=True
                ):
                    plans[rank].regions.append(Assignment(position, sample))
                    plans[rank].weights.append(weight)
    return plans


def _samples(box: Box) -> Iterator[Box]:
    """Its start and its middle, since an embedding's first row is often zero for padding."""
    yield next(split_by_volume(box, SAMPLE_ELEMENTS))
    if box.volume > SAMPLE_ELEMENTS and len(box.sizes) > 1 and (half := box.sizes[0] // 2):
        yield next(split_by_volume(narrow(box, 0, half, box.sizes[0] - half), SAMPLE_ELEMENTS))
