"""A tensor of any kind as the boxes of the global tensor that this rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..compat import local_tensor, spread_like
from ..errors import CheckpointLayoutError
from ..geometry import Box, Shape
from ..memory import copy_values
from ..planning.layout import Copies
from ..planning.placements import Cut, Piece, local_pieces
from ..state.kinds import is_dtensor
from ..state.leaves import InferredShard, ReplicaId
from ..subclasses import PLAIN_TYPES, plain_view


class Placed(NamedTuple):
    """A local tensor, and where its pieces lie in the global one."""

    local: torch.Tensor
    shape: Shape
    pieces: Sequence[Piece]
    replica_id: ReplicaId
    copies: Copies

    def alone(self) -> Placed:
        """This rank's shard, as a whole tensor by itself."""
        shape = tuple(self.local.shape)
        pieces = [Piece(Box.whole(shape), ())] if self.pieces else []
        return self._replace(shape=shape, pieces=pieces)

    @property
    def is_whole(self) -> bool:
        return len(self.pieces) == 1 and self.pieces[0].box.sizes == self.shape

    def leaves(self, key: str) -> list[InferredShard]:
        """At least one, so that every rank declares the key."""
        shape, local = self.shape, self.local
        if len(self.pieces) == 1:
            parts = [(local, self.pieces[0].box.offsets)]
        elif not self.pieces:
            # A scalar cannot be empty, so a rank outside its mesh has nothing to say.
            nothing = (0,) * len(shape)
            parts = [(torch.empty(nothing, dtype=local.dtype, device="cpu"), nothing)]
            parts = parts if shape else []
        elif (view := plain_view(local)) is not None:
            parts = [(view.detach()[piece.local], piece.box.offsets) for piece in self.pieces]
        else:
            raise CheckpointLayoutError(
                f"{key!r} is a {type(local).__name__} in strided shards, and a slice of it may "
                "be a copy; redistribute it to Shard or Replicate"
            )
        return [
            InferredShard.of(key, data, shape, offsets, self.replica_id, self.copies)
            for data, offsets in parts
        ]


def local_part(tensor: Any) -> Any:
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def place(key: str, tensor: Any, copies: Copies) -> Placed:
    """A DTensor, or a tensor of which each rank that has it has all."""
    local, shape = local_part(tensor), tuple(tensor.shape)
    if local.is_meta:
        raise CheckpointLayoutError(
            f"{key!r} is on the meta device, so it holds no values; call to_empty() on the model"
        )
    if local is tensor:
        return Placed(local, shape, [Piece(Box.whole(shape), ())], 0, copies)
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Placed(local, shape, (), (0,), Copies.EQUAL)
    cuts, replica = [], [0]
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
    return Placed(local, shape, pieces, tuple(replica), Copies.EQUAL)


def is_sharded(tensor: Any) -> bool:
    return any(hasattr(type(tensor), name) for name in ("__create_write_items__", "local_shards"))


def own_shards(key: str, value: Any) -> list[InferredShard] | None:
    """The leaves of what lists its shards itself, for PyTorch DCP. None for anything else."""
    if type(value) in PLAIN_TYPES:
        return None
    if hasattr(type(local_part(value)), "__create_write_items__"):
        items = value.__create_write_items__(key, value)
        if any(item.tensor_data is None for item in items):
            raise CheckpointLayoutError(
                f"{key!r} gives DCP bytes and not tensors; store its values as plain ones"
            )
        parts = [
            (value.__get_tensor_shard__(item.index), item.tensor_data.size, chunk.offsets)
            for item in items
            for chunk in [item.tensor_data.chunk]
        ]
    elif isinstance(value, torch.Tensor) and hasattr(type(value), "local_shards"):
        held = value.local_shards()  # type: ignore[attr-defined]
        parts = [(shard.tensor, value.size(), shard.metadata.shard_offsets) for shard in held]
    else:
        return None
    return [
        InferredShard.of(key, data, tuple(shape), tuple(offsets), 0, Copies.EQUAL)
        for data, shape, offsets in parts
    ]


def empty_dtensor(shape: Shape, mesh: Any, axes: Sequence[int | None]) -> torch.Tensor:
    """`axes` has the one that each dimension of the mesh cuts, or None."""
    from torch.distributed import tensor  # Slow to import, and there already if this is needed.

    placements = [tensor.Replicate() if axis is None else tensor.Shard(axis) for axis in axes]
    return tensor.empty(shape, device_mesh=mesh, placements=placements)


def sharded_like(like: Any, whole: Any) -> Any:
    """This rank's part of a whole tensor, if `like` is a DTensor of that shape; else `whole`."""
    if not (type(whole) in PLAIN_TYPES and is_dtensor(like) and whole.shape == like.shape):
        return whole
    placed = place("a tensor", like, Copies.EQUAL)
    local = torch.empty(placed.local.shape, dtype=whole.dtype, device=placed.local.device)
    for piece in placed.pieces:
        copy_values(
            local[piece.local], whole.detach()[piece.box.slices_in(Box.whole(placed.shape))]
        )
    return spread_like(like, local)
