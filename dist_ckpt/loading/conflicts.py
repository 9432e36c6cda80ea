"""What a load would lose: one of two values for one tensor, or tensors that have no place."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..adapters.load_context import LoadContext, Need
from ..errors import CheckpointLayoutError, abridge
from ..geometry import Box
from ..memory import copy_values, same_bits
from ..state.shards import LocalShards
from ..subclasses import PLAIN_TYPES, memory_of

_PIECE_BYTES = 16 << 20


def separate_differing_ties(stored: LoadContext, shards: LocalShards, leaves: list[Any]) -> bool:
    """Raise if tensors that share memory are to get different values.

    Under a lenient `strict` the later one gets memory of its own. Returns whether any did.
    """
    differing: dict[int, str] = {}
    for first, position in _sharing_memory(shards):
        spec = shards.layout[position]
        other = shards.layout[first]
        sources = [(stored.ties.get(own.key, own.key), own.box) for own in (other, spec)]
        if sources[0] == sources[1] or not (stored.info(spec.key) and stored.info(other.key)):
            continue
        if not _are_equal(stored, shards, first, position):
            differing[shards.leaf_at[position]] = f"{other.key!r} and {spec.key!r}"
    if not differing:
        return False
    problem = (
        f"{abridge(differing.values(), separator='; ')} are one tensor here, as tied weights are, "
        "but differ in the checkpoint"
    )
    if not stored.tolerates_absence:
        raise CheckpointLayoutError(
            f'{problem}. Untie them, or pass strict="log_unexpected" to load the first'
        )
    stored.warnings.append(f"{problem}, so the first is loaded")
    for number in differing:
        leaves[number] = copy.copy(leaves[number])
        leaves[number].data = None
    return True


def _sharing_memory(shards: LocalShards) -> Iterator[tuple[int, int]]:
    """Each position whose elements an earlier one has too, after the first of those."""
    leaves = list(map(shards.leaves.__getitem__, shards.leaf_at))
    if shards.are_plain:
        data = (
            leaf.data for leaf, spec in zip(leaves, shards.layout, strict=True) if spec.itemsize
        )
        starts = [own.data_ptr() for own in data if own is not None]
        if len(set(starts)) == len(starts):
            return
    firsts: dict[object, int] = {}
    for position, (spec, leaf) in enumerate(zip(shards.layout, leaves, strict=True)):
        if spec.itemsize and spec.box and isinstance(leaf.data, torch.Tensor):
            first = firsts.setdefault(_elements_of(leaf.data), position)
            if shards.leaf_at[first] != shards.leaf_at[position] and leaf.flattened_range is None:
                yield first, position


def _elements_of(tensor: torch.Tensor) -> object:
    """Equal for two views of the same elements, in whichever order of their axes."""
    if type(tensor) in PLAIN_TYPES and tensor.data_ptr():
        axes = sorted(zip(tensor.stride(), tensor.shape, strict=True))
        return tensor.data_ptr(), tensor.dtype, *axes
    return memory_of(tensor)


def _are_equal(stored: LoadContext, shards: LocalShards, *positions: int) -> bool:
    specs = [shards.layout[position] for position in positions]
    boxes = [spec.box for spec in specs if spec.box]
    first, second = (shards.leaf(position).data for position in positions)
    dtype = shards.leaf(positions[0]).dtype

    def read(parts: Sequence[Box]) -> list[torch.Tensor]:
        pairs = zip(specs, parts, strict=True)
        return [stored.read(spec.key, dtype, spec.shape, part).view(-1) for spec, part in pairs]

    if memory_of(first) == memory_of(second):
        pieces = zip(*(box.split(_PIECE_BYTES // dtype.itemsize) for box in boxes), strict=True)
        return all(same_bits(*read(parts)) for parts in pieces)
    values, others = read(boxes)  # One is transposed, so pieces would not line up.
    laid_out = torch.empty_strided(first.shape, first.stride(), dtype=dtype, device="cpu")
    copy_values(laid_out, values.view(first.shape))
    return same_bits(laid_out.as_strided(second.shape, second.stride()), others.view(second.shape))


def check_unrestored(
    keys: Iterable[str], objects: Mapping[str, Need], requested: Collection[str]
) -> list[str]:
    """Raises or warns of the stored tensors of restored objects that no rank has a place for."""
    prefixes = tuple(f"{owner}." for owner in objects)
    left = [key for key in keys if key not in requested and key.startswith(prefixes)]
    way_out = (
        "since their object has no place for them. Let it make them before loading, or pass "
        'strict="raise_unexpected" to go on without them'
    )
    by_owner = defaultdict(list)
    for key in left:
        owners = [owner for owner in objects if key.startswith(f"{owner}.")]
        by_owner[max(owners, key=len)].append(key)
    for owner, own in by_owner.items():
        is_empty = not any(key.startswith(f"{owner}.") for key in requested)
        if objects[owner] is Need.ALL or (objects[owner] is Need.SOME and is_empty):
            raise CheckpointLayoutError(
                f"The stored tensors {abridge(own)} cannot be restored, {way_out}"
            )
    return [f"The stored tensors {abridge(left)} are not restored, {way_out}"] if left else []
