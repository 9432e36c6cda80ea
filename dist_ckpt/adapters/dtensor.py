"""A DTensor as the boxes of the global tensor that this rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import CheckpointLayoutError
from ..geometry import Box
from ..planning.layout import Copies
from ..planning.placements import Cut, Piece, local_pieces
from ..state.leaves import InferredShard


def dtensor_shards(key: str, tensor: Any) -> list[InferredShard]:
    """At least one leaf, so that every rank declares the key."""
    with torch.no_grad():
        local = tensor.to_local()
    check_not_meta(key, local)
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    pieces: Sequence[Piece] | None = ()
    replica = [0]
    if coordinate is not None:
        cuts = []
        for placement, part, parts in zip(tensor.placements, coordinate, mesh.shape, strict=True):
            if placement.is_replicate() or parts == 1:
                replica.append(part)
            elif type(placement).__name__ in ("Shard", "_StridedShard"):
                stride = int(getattr(placement, "split_factor", 1))
                cuts.append(Cut(placement.dim % len(shape), part, parts, stride))
            else:
                raise CheckpointLayoutError(
                    f"The DTensor {key!r} has the placement {placement!r}, which cannot be stored; "
                    "redistribute it to Shard or Replicate"
                )
        pieces = local_pieces(shape, tuple(cuts), tuple(local.shape))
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
