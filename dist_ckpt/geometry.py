"""Boxes of a global tensor: the one geometry behind validation, deduplication and resharding."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Box(NamedTuple):
    """The elements from `offsets` up to `offsets + sizes` on every axis of a tensor."""

    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return prod(self.sizes)

    def intersect(self, other: Box) -> Box | None:
        """The elements that both boxes hold, or None if there are none."""
        offsets, sizes = [], []
        for start, size, other_start, other_size in zip(*self, *other, strict=True):
            low, high = max(start, other_start), min(start + size, other_start + other_size)
            if high <= low:
                return None
            offsets.append(low)
            sizes.append(high - low)
        return Box(tuple(offsets), tuple(sizes))

    def slices_in(self, outer: Box) -> tuple[slice, ...]:
        """The index that selects this box from an array that holds `outer`."""
        return tuple(
            slice(start - origin, start - origin + size)
            for start, size, origin in zip(*self, outer.offsets, strict=True)
        )

    def split(self, limit: int) -> Iterator[Box]:
        """Boxes of at most `limit` elements that follow one another in row-major order."""
        return split_by_volume(self, limit)

    def __str__(self) -> str:
        axes = (f"{start}:{start + size}" for start, size in zip(*self, strict=True))
        return f"[{', '.join(axes)}]"


def replace_item(shape: Shape, axis: int, value: int) -> Shape:
    items = list(shape)
    items[axis] = value
    return tuple(items)


def narrow(box: Box, axis: int, start: int, size: int) -> Box:
    """`size` indices of `axis`, from `start` as counted within the box."""
    offsets = replace_item(box.offsets, axis, box.offsets[axis] + start)
    return Box(offsets, replace_item(box.sizes, axis, size))


def within_bounds(box: Box, shape: Shape) -> bool:
    return len(box.offsets) == len(box.sizes) == len(shape) and all(
        0 <= start <= start + size <= length
        for start, size, length in zip(*box, shape, strict=True)
    )


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=4096)
def flat_span(box: Box, outer: Box) -> tuple[int, int]:
    """Where `box` starts in the flattening of `outer`, and the distance to its end.

    The box is contiguous there exactly when that distance equals its volume.
    """
    strides = row_major_strides(outer.sizes)
    axes = list(zip(*box, outer.offsets, strides, strict=True))
    start = sum((offset - origin) * stride for offset, _, origin, stride in axes)
    return start, 1 + sum((size - 1) * stride for _, size, _, stride in axes)


def flat_range_boxes(box: Box, start: int, stop: int, axis: int = 0) -> list[Box]:
    """Elements `start` to `stop` of the flattened box, in order, as at most 2n-1 boxes."""
    if start >= stop:
        return []
    if stop - start == box.volume:
        return [box]
    row = prod(box.sizes[axis + 1 :])

    def part_of_row(index: int) -> list[Box]:
        low, high = max(start - index * row, 0), min(stop - index * row, row)
        return flat_range_boxes(narrow(box, axis, index, 1), low, high, axis + 1)

    first_whole, end_whole = -(-start // row), stop // row
    if first_whole > end_whole:
        return part_of_row(end_whole)
    head = part_of_row(first_whole - 1) if start % row else []
    body = [narrow(box, axis, first_whole, end_whole - first_whole)]
    tail = part_of_row(end_whole) if stop % row else []
    return head + (body if end_whole > first_whole else []) + tail


def outermost_axis(box: Box) -> int:
    """The first axis along which a box of several elements can be cut."""
    return next(axis for axis, size in enumerate(box.sizes) if size > 1)


def cut(box: Box, axis: int, step: int) -> Iterator[Box]:
    length = box.sizes[axis]
    for start in range(0, length, step):
        yield narrow(box, axis, start, min(step, length - start))


def split_by_volume(box: Box, limit: int) -> Iterator[Box]:
    """Boxes of at most `limit` elements that follow one another in the flattened box."""
    if box.volume <= max(limit, 1):
        yield box
        return
    axis = outermost_axis(box)
    for part in cut(box, axis, max(1, limit * box.sizes[axis] // box.volume)):
        yield from split_by_volume(part, limit)


class BoxIndex:
    """Finds the boxes of one tensor that meet a given box, in about logarithmic time."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self._root = None
        if len(boxes) > _Cluster.FEW:
            low = np.array([box.offsets for box in boxes], np.int64)
            high = low + np.array([box.sizes for box in boxes], np.int64)
            self._root = _Cluster(np.arange(len(boxes)), low, high)

    def meeting(self, box: Box) -> list[tuple[int, Box]]:
        """The position of each box that meets `box`, with the intersection."""
        near = sorted(self._root.near(box)) if self._root else range(len(self._boxes))
        shared = ((position, self._boxes[position].intersect(box)) for position in near)
        return [(position, region) for position, region in shared if region is not None]


class _Cluster:
    """Neighbouring boxes and their bounds. It is halved when a search first enters it."""

    FEW = 8  # Up to here a loop beats numpy's overhead.

    def __init__(self, positions: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """`low` and `high` are the corners of all boxes."""
        self._positions, self._low, self._high = positions, low, high
        ends = low[positions].min(axis=0).tolist(), high[positions].max(axis=0).tolist()
        self._bounds = list(zip(*ends, strict=True))

    def near(self, box: Box) -> list[int]:
        for (low, high), start, size in zip(self._bounds, *box, strict=True):
            if start >= high or start + size <= low:
                return []
        if len(self._positions) <= self.FEW or not self._bounds:
            return list(self._positions.tolist())
        first, second = self._halves
        return first.near(box) + second.near(box)

    @cached_property
    def _halves(self) -> list[_Cluster]:
        low, high = self._low[self._positions], self._high[self._positions]
        boxes_in_a_row = np.ptp(low, axis=0) / np.maximum((high - low).mean(axis=0), 1)
        order = np.argsort(low[:, boxes_in_a_row.argmax()], kind="stable")
        halves = np.array_split(self._positions[order], 2)
        return [_Cluster(half, self._low, self._high) for half in halves]


class CoverFault(NamedTuple):
    """A region that no box holds, or several; `holders` are their positions."""

    region: Box
    holders: tuple[int, ...]


def find_cover_fault(region: Box, boxes: Sequence[Box]) -> CoverFault | None:
    """Check that the boxes, which lie within `region`, hold each of its elements once."""
    point = _first_miscounted_point(region, boxes)
    if point is None:
        return None
    index = BoxIndex(boxes)
    hole = Box(point, (1,) * len(point))
    holders = tuple(position for position, _ in index.meeting(hole))
    if holders:
        return CoverFault(boxes[holders[0]].intersect(boxes[holders[1]]) or hole, holders)
    for axis in reversed(range(len(point))):
        room = region.offsets[axis] + region.sizes[axis] - point[axis]
        in_the_way = index.meeting(narrow(hole, axis, 0, room))
        size = min((box.offsets[axis] - point[axis] for _, box in in_the_way), default=room)
        hole = narrow(hole, axis, 0, size)
    return CoverFault(hole, ())


def _first_miscounted_point(region: Box, boxes: Sequence[Box]) -> Shape | None:
    # An interval is a step up at its start and a step down at its end, so a box is a signed sum
    # of its corners. The boxes tile the region exactly when their corners cancel the region's.
    # Expanding one axis at a time lets neighbours cancel before their corners multiply.
    weights: dict[tuple[Shape, Shape], int] = Counter(boxes)
    weights[region] -= 1
    for axis, (origin, length) in enumerate(zip(*region, strict=True)):
        expanded: dict[tuple[Shape, Shape], int] = defaultdict(int)
        for (corner, sizes), weight in weights.items():
            if weight:
                rest, end = sizes[1:], corner[axis] + sizes[0]
                expanded[corner, rest] += weight
                if end < origin + length:
                    expanded[replace_item(corner, axis, end), rest] -= weight
        weights = expanded
    return min((corner for (corner, _), weight in weights.items() if weight), default=None)


def find_overlap(boxes: Sequence[Box]) -> CoverFault | None:
    """Check that no two boxes meet. It is slower than the check of a cover."""
    index = BoxIndex(boxes)
    for position, box in enumerate(boxes):
        for other, region in index.meeting(box):
            if other != position:
                return CoverFault(region, (position, other))
    return None
