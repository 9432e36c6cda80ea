"""How Megatron 0.8 to 0.15 store flattened ranges: (cell of the grid..., range in the cell)."""

from __future__ import annotations

from math import prod

from dist_ckpt.plugins.toolkit import Box, Shape, flat_range_boxes, flat_span

LOGICAL_SHAPE = "nd_reformulated_orig_global_shape"


def flat_shape(logical: Shape, cell: Shape) -> Shape:
    return (*(length // size for length, size in zip(logical, cell, strict=True)), prod(cell))


def flatten(box: Box, cell: Shape) -> Box:
    """`box` must be contiguous within one cell of that size."""
    position = tuple(offset // size for offset, size in zip(box.offsets, cell, strict=True))
    start, _ = flat_span(box, _cell_at(position, cell))
    return Box((*position, start), (1,) * len(cell) + (box.volume,))


def unflatten(box: Box, stored: Shape, logical: Shape) -> list[Box]:
    cell = tuple(length // parts for length, parts in zip(logical, stored[:-1], strict=True))
    if prod(logical) != prod(stored) or prod(cell) != stored[-1] or box.volume != box.sizes[-1]:
        raise ValueError(f"shape {stored} is no flattening of {logical}")
    start = box.offsets[-1]
    return flat_range_boxes(_cell_at(box.offsets[:-1], cell), start, start + box.volume)


def _cell_at(position: Shape, cell: Shape) -> Box:
    return Box(tuple(number * size for number, size in zip(position, cell, strict=True)), cell)
