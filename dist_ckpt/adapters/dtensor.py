"""A DTensor as the boxes of the global tensor that this rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointLayoutError
from ..geometry import Box, Shape
from ..planning.layout import Copies
from ..state.leaves import InferredShard


class _Cut(NamedTuple):
    """What one mesh dimension does to a tensor axis."""

    axis: int
    part: int
    parts: int
    stride: int  # A strided shard takes its part from each of this many pieces.


class _Piece(NamedTuple):
    box: Box
    local: tuple[slice, ...]


def dtensor_shards(key: str, tensor: Any) -> list[InferredShard]:
    """At least one leaf, so that every rank declares the key."""
    with torch.no_grad():
        local = tensor.to_local()
    check_not_meta(key, local)
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    pieces: Sequence[_Piece] | None = ()
    replica = [0]
    if coordinate is not None:
        cuts = []
        for placement, part, parts in zip(tensor.placements, coordinate, mesh.shape, strict=True):
            if placement.is_replicate() or parts == 1:
                replica.append(part)
            elif type(placement).__name__ in ("Shard", "_StridedShard"):
                stride = int(getattr(placement, "split_factor", 1))
                cuts.append(_Cut(placement.dim % len(shape), part, parts, stride))
            else:
                raise CheckpointLayoutError(
                    f"The DTensor {key!r} has the placement {placement!r}, which cannot be stored; "
                    "redistribute it to Shard or Replicate"
                )
        pieces = _pieces(shape, tuple(cuts), tuple(local.shape))
    if pieces is None:
        raise CheckpointLayoutError(
            f"The DTensor {key!r} has the local shape {tuple(local.shape)}, which its placements "
            f"{tensor.placements} do not give for {shape}; describe it with a ShardedTensor"
        )
    if not pieces and not shape:
        return []  # A scalar cannot be empty, so a rank outside its mesh has nothing to say.
    parts_held = [
        (local if len(pieces) == 1 else local[piece.local], piece.box) for piece in pieces
    ] or [(local.new_empty((0,) * len(shape)), Box.whole((0,) * len(shape)))]
    return [
        InferredShard.of(key, data, shape, box.offsets, tuple(replica), Copies.EQUAL)
        for data, box in parts_held
    ]


def check_not_meta(key: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise CheckpointLayoutError(
            f"{key!r} is on the meta device, so it holds no values; call to_empty() on the model"
        )


@lru_cache(maxsize=4096)
def _pieces(shape: Shape, cuts: tuple[_Cut, ...], local: Shape) -> tuple[_Piece, ...] | None:
    per_axis = []
    for axis, length in enumerate(shape):
        own = [cut for cut in cuts if cut.axis == axis]
        # The two orders differ only for uneven sizes, where FSDP2 and distribute_tensor disagree.
        options = (_runs(length, order) for order in (_in_order_of_cutting(own), own))
        runs = next((runs for runs in options if sum(map(len, runs)) == local[axis]), None)
        if runs is None:
            return None
        starts = [sum(map(len, runs[:position])) for position in range(len(runs))]
        per_axis.append(list(zip(runs, starts, strict=True)))
    return tuple(
        _Piece(
            Box(tuple(run.start for run, _ in cell), tuple(len(run) for run, _ in cell)),
            tuple(slice(start, start + len(run)) for run, start in cell),
        )
        for cell in product(*per_axis)
    )


def _in_order_of_cutting(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP2 marks its cut as strided when it cuts what later mesh dimensions have cut before."""
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        earlier = next(
            (
                n
                for n in range(len(ordered) + 1)
                if prod(c.parts for c in ordered[:n]) == cut.stride
            ),
            None,
        )
        if earlier is None:
            return cuts
        ordered.insert(earlier, cut._replace(stride=1))
    return ordered


def _runs(length: int, cuts: Sequence[_Cut]) -> list[range]:
    """The indices of an axis that are left after the cuts, in their local order."""
    runs = [range(length)] if length else []
    for cut in cuts:
        pieces = (_chunk(runs, piece, cut.stride) for piece in range(cut.stride))
        runs = [run for piece in pieces for run in _chunk(piece, cut.part, cut.parts)]
    return runs


def _chunk(runs: list[range], part: int, parts: int) -> list[range]:
    """As `torch.chunk`, on the concatenation of the runs."""
    size = -(-sum(map(len, runs)) // parts)
    start, kept = part * size, []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in kept if run]
