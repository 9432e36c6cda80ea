"""What a load would lose: one of two values for one tensor, or tensors that have no place."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ..adapters.load_context import LoadContext, Need
from ..errors import CheckpointLayoutError, abridge
from ..geometry import Box
from ..memory import same_bits
from ..state.leaves import ShardedTensor
from ..state.shards import LocalShards
from ..subclasses import memory_of

_PIECE_BYTES = 16 << 20


def separate_differing_ties(stored: LoadContext, shards: LocalShards, leaves: list[Any]) -> bool:
    """Raise if tensors that share memory are to get different values.

    Under a lenient `strict` the later one gets memory of its own. Returns whether any did.
    """
    firsts: dict[object, int] = {}
    differing: dict[int, str] = {}
    for position, spec in enumerate(shards.layout):
        leaf = shards.leaf(position)
        if not (spec.itemsize and spec.box and isinstance(leaf.data, torch.Tensor)):
            continue
        first = firsts.setdefault(memory_of(leaf.data), position)
        if shards.leaf_at[first] == shards.leaf_at[position] or leaf.flattened_range is not None:
            continue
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


def _are_equal(stored: LoadContext, shards: LocalShards, *positions: int) -> bool:
    specs = [shards.layout[position] for position in positions]
    boxes = [spec.box for spec in specs if spec.box]
    dtype = shards.leaf(positions[0]).dtype
    for parts in zip(*(box.split(_PIECE_BYTES // dtype.itemsize) for box in boxes), strict=True):
        pieces = [
            _piece(spec.key, dtype, spec.shape, part)
            for spec, part in zip(specs, parts, strict=True)
        ]
        if not same_bits(*(values.view(-1) for values in stored.source.read(pieces))):
            return False
    return True


def _piece(key: str, dtype: torch.dtype, shape: tuple[int, ...], box: Box) -> ShardedTensor:
    return ShardedTensor(
        key, None, dtype, box.sizes, shape, box.offsets, None, allow_shape_mismatch=True
    )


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
    for owner, need in objects.items() if left else ():
        own = [key for key in left if key.startswith(f"{owner}.")]
        is_empty = not any(key.startswith(f"{owner}.") for key in requested)
        if own and (need is Need.ALL or (need is Need.SOME and is_empty)):
            raise CheckpointLayoutError(
                f"The stored tensors {abridge(own)} cannot be restored, {way_out}"
            )
    return [f"The stored tensors {abridge(left)} are not restored, {way_out}"] if left else []
