"""Zarr's regular chunk grid, and the choice of one that suits a tensor's shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from math import gcd, prod

import numpy as np

from dist_ckpt.plugins.toolkit import Box, Shape

# Creating a file and making it durable takes about as long as writing this many bytes.
FILE_COST = 256 << 10
_MOST_WIDTHS = 64


@dataclass(frozen=True)
class Grid:
    """Cells are numbered in row-major order. Each is stored as one chunk, padded at the edges."""

    shape: Shape
    chunk: Shape

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(_ceil, self.shape, self.chunk))

    @property
    def size(self) -> int:
        return prod(self.counts)

    def position(self, number: int) -> Shape:
        indices = []
        for count in reversed(self.counts):
            number, index = divmod(number, count)
            indices.append(index)
        return tuple(reversed(indices))

    def padded(self, number: int) -> Box:
        axes = zip(self.position(number), self.chunk, strict=True)
        return Box(tuple(index * step for index, step in axes), self.chunk)

    def cell(self, number: int) -> Box:
        offsets = self.padded(number).offsets
        axes = zip(offsets, self.chunk, self.shape, strict=True)
        return Box(offsets, tuple(min(step, length - start) for start, step, length in axes))

    def meeting(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The number of each cell that meets the box, in order, with the intersection."""
        for part in self._cut(box, len(self.shape)):
            number = 0
            for start, step, count in zip(part.offsets, self.chunk, self.counts, strict=True):
                number = number * count + start // step
            yield number, part

    def bands(self, box: Box) -> Iterator[Box]:
        """The smallest consecutive parts of the flattened box that divide no cell."""
        thick = (axis for axis, size in enumerate(box.sizes) if min(size, self.chunk[axis]) > 1)
        return self._cut(box, next(thick, len(self.shape)) + 1)

    def _cut(self, box: Box, axis_count: int) -> Iterator[Box]:
        spans = []
        for axis, (start, size, step) in enumerate(zip(*box, self.chunk, strict=True)):
            lines = range(start - start % step + step, start + size, step)
            starts = [start, *lines] if axis < axis_count else [start]
            ends = [*starts[1:], start + size]
            spans.append([(low, high - low) for low, high in zip(starts, ends, strict=True)])
        for part in product(*spans):
            yield Box(tuple(low for low, _ in part), tuple(size for _, size in part))


def choose_grid(shape: Shape, itemsize: int, boxes: Sequence[Box], chunk_bytes: int) -> Grid:
    """The cheapest grid to write from boxes that tile the tensor.

    No chunk, and no band of any box, has more than `chunk_bytes`.
    """
    if 0 in shape:
        return Grid(shape, (1,) * len(shape))
    limit = max(1, chunk_bytes // itemsize)
    if prod(shape) <= limit and (len(boxes) == 1 or prod(shape) * itemsize <= FILE_COST):
        return Grid(shape, shape)
    low = np.array([box.offsets for box in boxes], np.int64)
    high = low + np.array([box.sizes for box in boxes], np.int64)
    at_edge = high == shape

    def cost(grid: Grid) -> int:
        ends = np.where(at_edge, grid.counts, high // grid.chunk)
        inside_a_box = int((ends + low // np.negative(grid.chunk)).clip(0).prod(axis=1).sum())
        nbytes = prod(grid.chunk) * itemsize
        # A chunk that straddles boxes is also written and read as fragments.
        return grid.size * (FILE_COST + nbytes) + (grid.size - inside_a_box) * 2 * nbytes

    chunks = dict.fromkeys(_candidates(shape, boxes, limit))
    return min((Grid(shape, chunk) for chunk in chunks), key=cost)


def _candidates(shape: Shape, boxes: Sequence[Box], limit: int) -> Iterator[Shape]:
    """Chunks of the form (1, ..., 1, rows, *widths), which are read and written in long runs."""
    largest = max(boxes, key=lambda box: box.volume)
    # The odd rows at the ends of a flattened range must not spoil the common divisor.
    major = [box.offsets for box in boxes if box.volume * 16 >= largest.volume]
    units = [
        sorted({length, size, gcd(*starts) or length}, reverse=True)
        for length, size, *starts in zip(shape, largest.sizes, *major, strict=True)
    ]
    # Where no width fits all cuts, a narrow one keeps most chunks clear of them.
    widths = [
        [*unit, _ceil(size, 8)] if len(unit) > 1 else unit
        for unit, size in zip(units, largest.sizes, strict=True)
    ]
    for axis in range(len(shape)):
        widest_box = max(prod(box.sizes[axis + 1 :]) for box in boxes)
        for row in islice(product(*widths[axis + 1 :]), _MOST_WIDTHS):
            if most_rows := limit // max(widest_box, prod(row)):
                for unit in units[axis]:
                    yield from (((1,) * axis + (rows, *row)) for rows in _steps(unit, most_rows))


def _steps(length: int, most: int) -> list[int]:
    """Steps up to `most` that divide `length` nearly evenly, and one that does so exactly."""
    fewest = _ceil(length, most)
    exact = (parts for parts in range(fewest, 4 * fewest) if length % parts == 0)
    counts = (fewest, 2 * fewest, 4 * fewest, 8 * fewest, next(exact, fewest))
    return [_ceil(length, parts) for parts in counts]


def _ceil(length: int, step: int) -> int:
    return -(-length // step)
