"""Gives every tensor a grid, and every chunk of it exactly one writer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from dist_ckpt.plugins.toolkit import (
    Box,
    CheckpointLayoutError,
    Shape,
    TensorInfo,
    dtype_named,
    find_cover_fault,
)

from .arrays import Array, array_names
from .fragments import Fragment, Join, stored_bytes
from .grid import Grid, choose_grid
from .writer import Note


def plan_arrays(
    tensors: Mapping[str, TensorInfo],
    shares: Sequence[Sequence[tuple[str, Box]]],
    chunk_bytes: int,
    zstd_level: int | None,
) -> list[Note]:
    arrays = _choose_arrays(tensors, shares, chunk_bytes, zstd_level)
    notes = [Note({key: arrays[key] for key, _ in share}, [], [], []) for share in shares]
    fragments: dict[tuple[str, int], list[Fragment]] = defaultdict(list)
    find_straddling = cache(_straddling)
    for rank, share in enumerate(shares):
        offset = 0
        for key, box in share:
            if parts := find_straddling(arrays[key].grid, box):
                notes[rank].straddling.append((key, box))
            for number, region in parts:
                fragments[key, number].append(Fragment(rank, offset, region))
                offset += stored_bytes(arrays[key], region)
    loads = [0] * len(shares)
    for (key, number), pieces in fragments.items():
        owner = min((piece.rank for piece in pieces), key=loads.__getitem__)
        loads[owner] += arrays[key].chunk_bytes
        notes[owner].joins.append(Join(arrays[key], number, pieces))
    for position, array in enumerate(arrays.values()):
        notes[position % len(notes)].documents.append((array, array.document()))
    return notes


def _choose_arrays(
    tensors: Mapping[str, TensorInfo],
    shares: Sequence[Sequence[tuple[str, Box]]],
    chunk_bytes: int,
    zstd_level: int | None,
) -> dict[str, Array]:
    boxes = defaultdict(list)
    for share in shares:
        for key, box in share:
            boxes[key].append(box)

    @cache  # Most tensors of a model are cut in one of a few ways.
    def grid_for(shape: Shape, itemsize: int, cuts: tuple[Box, ...]) -> Grid | Box:
        fault = None if 0 in shape else find_cover_fault(Box.whole(shape), cuts)
        return fault.region if fault else choose_grid(shape, itemsize, cuts, chunk_bytes)

    arrays = {}
    for key, name in array_names(tensors).items():
        dtype, shape = tensors[key]
        itemsize = dtype_named(dtype).itemsize
        grid = grid_for(shape, itemsize, tuple(boxes[key]))
        if isinstance(grid, Box):
            raise CheckpointLayoutError(
                f"The shards of {key!r} do not hold region {grid} exactly once. Zarr would read a "
                'hole as zeros, so save all of the tensor, or use strategy="torch_dist"'
            )
        arrays[key] = Array(key, name, dtype, itemsize, grid, zstd_level)
    return arrays


def _straddling(grid: Grid, box: Box) -> list[tuple[int, Box]]:
    """The box's parts of the cells that it does not hold alone."""
    return [(number, part) for number, part in grid.meeting(box) if part != grid.cell(number)]
