"""Where the inner tensors of a quantized shard lie in those of the whole tensor.

Each element of an inner tensor stands for a block of the outer one, so a shard's inner tensors are
parts of the whole one's if it begins and ends between blocks. That is known of torchao's classes.
"""

from __future__ import annotations

from math import prod

import torch

from ..geometry import Box, Shape, flat_span
from ..planning.placements import Piece
from ..state.notes import SHARD_MARK
from .placed import Placed

_TABLES = {"qmap", "nf4"}  # Every shard has the same.


def shard_key(key: str, placed: Placed) -> str:
    """For a shard that is stored as a tensor of its own."""
    return f"{key}{SHARD_MARK}{''.join(str(piece.box) for piece in placed.pieces)}"


def whole_shape(outer: Placed, name: str, local: Shape) -> Shape | None:
    """The shape of the inner tensor of which the shard has a part of shape `local`."""
    if outer.is_whole or name in _TABLES or not local:
        return local
    if (axes := _axes(outer, len(local))) is None:
        return None
    shape = []
    for size, (_, held, length) in zip(local, axes, strict=True):
        is_shared = size == 1 < held and len(local) > 1  # As a row's scale is by its columns.
        if not is_shared and size * length % held:
            return None
        shape.append(1 if is_shared else size * length // held)
    return tuple(shape)


def inner_part(kind: type, outer: Placed, name: str, shape: Shape) -> Placed | None:
    """The shard's part of an inner tensor, around a blank. None if it is no box of that tensor."""
    is_known = outer.is_whole or (kind.__module__.startswith("torchao.") and len(outer.pieces) == 1)
    if not is_known or (box := _inner_box(outer, name, shape)) is None:
        return None
    blank = torch.empty((), device=outer.local.device).expand(box.sizes)
    return outer._replace(local=blank, shape=shape, pieces=[Piece(box, ())])


def _inner_box(outer: Placed, name: str, shape: Shape) -> Box | None:
    """None if the shard cuts through a block."""
    if outer.is_whole or name in _TABLES or not shape:
        return Box.whole(shape)
    if (axes := _axes(outer, len(shape))) is None:
        return None
    offsets, sizes = [], []
    for count, (start, held, length) in zip(shape, axes, strict=True):
        is_shared = count == 1 and len(shape) > 1
        if not is_shared and (start * count % length or held * count % length):
            return None
        offsets.append(0 if is_shared else start * count // length)
        sizes.append(1 if is_shared else held * count // length)
    return Box(tuple(offsets), tuple(sizes))


def _axes(outer: Placed, count: int) -> list[tuple[int, int, int]] | None:
    """For each axis of an inner tensor, the shard's start and size and the outer length."""
    box = outer.pieces[0].box
    if count == len(outer.shape):
        return list(zip(*box, outer.shape, strict=True))
    start, span = flat_span(box, Box.whole(outer.shape))
    return [(start, span, prod(outer.shape))] if count == 1 and span == box.volume else None
