"""Chooses one writer for every element, spreading replicated bytes over their holders."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from ..errors import CheckpointLayoutError
from ..geometry import Box, BoxIndex, narrow, outermost_axis, split_by_volume
from .layout import OBJECT, Layout, TensorInfo, object_name
from .validation import Holder, MergedLayouts, Sharding

# Megatron and DCP read a stored chunk whole, and a chunk is written by a single thread.
MAX_CHUNK_BYTES = 256 << 20
# Cutting a shard to move fewer bytes than this costs more than the imbalance.
MIN_CUT_BYTES = 32 << 10
SAMPLE_ELEMENTS = 256


class Assignment(NamedTuple):
    """A box of the shard at `position` in the rank's layout."""

    position: int
    box: Box


class Writes(NamedTuple):
    """What one rank writes, as it travels."""

    is_whole: bytes  # For each position: whether the rank writes that shard as it is.
    parts: list[Assignment]

    def unpack(self, boxes: Iterable[Box | None]) -> list[Assignment]:
        """In the order of the rank's layout, which has these boxes."""
        whole = compress(enumerate(boxes), self.is_whole)
        return sorted([*(Assignment(at, box) for at, box in whole if box), *self.parts])


class Shared(NamedTuple):
    box: Box
    itemsize: int
    shards: Mapping[int, int]  # By rank, which of its shards it is.
    name: int = 0

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.itemsize


def tensor_catalog(merged: MergedLayouts) -> dict[str, TensorInfo]:
    """The global tensors, which share their name space with the elements of objects."""
    names = merged.table.names
    tensors = {key: TensorInfo(dtype, shape) for key, dtype, _, shape in names if dtype != OBJECT}
    for sharding in merged.shardings:
        for key, dtype, _, shape in map(names.__getitem__, sharding.names):
            for box in sharding.mains if dtype == OBJECT else ():
                if (name := object_name(key, box.offsets, shape)) in tensors:
                    raise CheckpointLayoutError(
                        f"The tensor key {name!r} is also the stored name of object {key!r}; "
                        "rename one"
                    )
    return tensors


def assign_writers(merged: MergedLayouts, *, spread: bool = True) -> list[Writes]:
    """For each rank, what it writes."""
    table = merged.table
    is_whole = np.zeros(len(table.name), bool)
    parts: list[list[Assignment]] = [[] for _ in range(table.source_count)]
    loads = [0] * table.source_count

    def assign(name: int, holder: Holder, box: Box, itemsize: int) -> None:
        position = merged.position(name, holder)
        loads[holder[0]] += box.volume * itemsize
        pieces = split_by_volume(box, MAX_CHUNK_BYTES // itemsize)
        parts[holder[0]] += [Assignment(position, piece) for piece in pieces]

    by_holders: dict[tuple[int, ...], list[Shared]] = defaultdict(list)
    for sharding, itemsize, names in _by_itemsize(merged):
        whole = []
        for box, [main, *_] in sharding.mains.items():
            # Replicas of an object often differ (RNG state does), so only the main one will do.
            if spread and itemsize and box in sharding.replicas:
                shards = dict([*sharding.replicas[box], main])
                by_holders[tuple(sorted(shards))] += [
                    Shared(box, itemsize, shards, n) for n in names
                ]
            elif (nbytes := box.volume * itemsize) > MAX_CHUNK_BYTES:
                for name in names:
                    assign(name, main, box, itemsize)
            else:
                loads[main[0]] += nbytes * len(names)
                whole.append(main[1])
        is_whole[merged.rows_of(names, whole)] = True

    # Shards with many holders go last, as they can even out what the others leave uneven.
    for ranks in sorted(by_holders, key=len):
        for rank, shard in balance(by_holders[ranks], {rank: loads[rank] for rank in ranks}):
            assign(shard.name, (rank, shard.shards[rank]), shard.box, shard.itemsize)
    flags = table.by_source(is_whole)
    return [Writes(own.tobytes(), cut) for own, cut in zip(flags, parts, strict=True)]


def _by_itemsize(merged: MergedLayouts) -> Iterator[tuple[Sharding, int, list[int]]]:
    """The names that are planned alike. Objects have the item size 0."""
    for sharding in merged.shardings:
        names = defaultdict(list)
        for name in sharding.names:
            names[merged.table.names[name][2]].append(name)
        yield from ((sharding, itemsize, own) for itemsize, own in names.items())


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


def assign_comparisons(merged: MergedLayouts) -> list[list[Assignment]]:
    """For each rank, the regions that another shard holds too and must hold alike."""
    plans: list[list[Assignment]] = [[] for _ in range(merged.table.source_count)]
    for sharding in merged.shardings:
        mains = list(sharding.mains.items())
        index = BoxIndex(list(sharding.mains))
        regions = {box: set(holders) for box, holders in mains if len(holders) > 1}
        for box, holders in sharding.replicas.items():
            for main, region in index.meeting(box):
                regions.setdefault(region, set()).update(holders, mains[main][1])
        for name, (region, sharers) in product(sharding.names, regions.items()):
            for holder in sorted(sharers):
                plans[holder[0]].append(Assignment(merged.position(name, holder), region))
    return plans


class Samples(NamedTuple):
    """Small regions of shards that are presumed alike. The weights of a region's copies cancel."""

    regions: list[Assignment]
    weights: list[int]

    @classmethod
    def of(cls, layout: Layout, weights: bytes) -> Samples:
        samples = cls([], [])
        for position, weight in enumerate(memoryview(weights).cast("i")):
            for region in _samples(box) if weight and (box := layout[position].box) else ():
                samples.regions.append(Assignment(position, region))
                samples.weights.append(weight)
        return samples


def assign_samples(merged: MergedLayouts) -> list[bytes] | None:
    """For each rank, the weight of each of its shards. None if no rank has a sample."""
    if not any(sharding.presumed for sharding in merged.shardings):
        return None
    weights = np.zeros(len(merged.table.name), np.int32)
    for sharding in merged.shardings:
        own: dict[int, int] = {}
        for box, holders in sharding.presumed.items():
            own |= {shard: 1 for _, shard in holders} | {sharding.mains[box][0][1]: -len(holders)}
        weights[merged.rows_of(sharding.names, list(own))] = list(own.values())
    return [own.tobytes() for own in merged.table.by_source(weights)]


def _samples(box: Box) -> Iterator[Box]:
    """Its start and its middle, since an embedding's first row is often zero for padding."""
    yield next(split_by_volume(box, SAMPLE_ELEMENTS))
    if box.volume > SAMPLE_ELEMENTS and len(box.sizes) > 1 and (half := box.sizes[0] // 2):
        yield next(split_by_volume(narrow(box, 0, half, box.sizes[0] - half), SAMPLE_ELEMENTS))
