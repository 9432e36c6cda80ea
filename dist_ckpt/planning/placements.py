"""Which boxes of a global tensor the placements of a DTensor give to one rank."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from ..geometry import Box, Shape


class Cut(NamedTuple):
    """What one mesh dimension does to a tensor axis."""

    axis: int
    part: int
    parts: int
    stride: int  # A strided shard takes its part from each of this many pieces.


class Piece(NamedTuple):
    """A box of the global tensor, and where it lies in the local one."""

    box: Box
    local: tuple[slice, ...]


@lru_cache(maxsize=4096)
def local_pieces(shape: Shape, cuts: tuple[Cut, ...], local: Shape) -> tuple[Piece, ...] | None:
    """The boxes that the cuts leave to one rank. None if they do not give the `local` shape."""
    per_axis = []
    for axis, length in enumerate(shape):
        own = [cut for cut in cuts if cut.axis == axis]
        # The two orders differ only for uneven sizes, where FSDP2 and distribute_tensor disagree.
        options = (_runs(length, order) for order in (_in_order_of_cutting(own), own))
        runs = next((runs for runs in options if sum(map(len, runs)) == local[axis]), None)
        if runs is None:
            return None
        starts = [0, *accumulate(map(len, runs))][:-1]
        per_axis.append(list(zip(runs, starts, strict=True)))
    return tuple(
        Piece(
            Box(tuple(run.start for run, _ in cell), tuple(len(run) for run, _ in cell)),
            tuple(slice(start, start + len(run)) for run, start in cell),
        )
        for cell in product(*per_axis)
    )


def _in_order_of_cutting(cuts: list[Cut]) -> list[Cut]:
    """FSDP2 marks its cut as strided when it cuts what later mesh dimensions have cut before."""
    ordered: list[Cut] = []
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


def _runs(length: int, cuts: Sequence[Cut]) -> list[range]:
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
