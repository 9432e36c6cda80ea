"""Draws how a tensor is cut into chunks."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from ..ops.inspection import Box

_MOST_ROWS, _MOST_COLUMNS = 16, 10
_HOLE = "none"


def draw(shape: tuple[int, ...], chunks: Sequence[Box]) -> Iterator[str]:
    """The two axes with the most cuts, at index 0 of the others. It is not to scale."""
    if len(shape) == 1:
        yield "axis 0 across"
        rows = [Box((0, *box.offsets), (1, *box.sizes)) for box in chunks]
        yield from _plane((1, *shape), dict(enumerate(rows)), 0, 1)
        return
    axes = range(len(shape))
    ranked = sorted(axes, key=lambda axis: (len({box.offsets[axis] for box in chunks}), axis))
    down, across = sorted(ranked[-2:])
    others = [axis for axis in axes if axis not in (down, across)]
    yield f"axis {down} down, axis {across} across" + "".join(
        f", index 0 of axis {axis}" for axis in others
    )
    visible = {n: box for n, box in enumerate(chunks) if not any(box.offsets[a] for a in others)}
    yield from _plane(shape, visible, down, across)


def _edges(length: int, boxes: dict[int, Box], axis: int) -> list[int]:
    ends = {box.offsets[axis] + end for box in boxes.values() for end in (0, box.sizes[axis])}
    return sorted(ends | {0, length})


def _plane(shape: tuple[int, ...], boxes: dict[int, Box], down: int, across: int) -> Iterator[str]:
    ys = _edges(shape[down], boxes, down)[: _MOST_ROWS + 1]
    xs = _edges(shape[across], boxes, across)[: _MOST_COLUMNS + 1]
    rows, columns = range(len(ys) - 1), range(len(xs) - 1)

    def covered(edges: list[int], box: Box, axis: int) -> range:
        start, end = box.offsets[axis], box.offsets[axis] + box.sizes[axis]
        return range(bisect_left(edges, start), min(bisect_left(edges, end), len(edges) - 1))

    cells = {(row, column): _HOLE for row in rows for column in columns}
    for number, box in boxes.items():
        for row in covered(ys, box, down):
            cells.update({(row, column): f"#{number}" for column in covered(xs, box, across)})
    width = max(len(str(xs[-1])), *map(len, cells.values()), 3) + 2
    margin = len(str(ys[-1])) + 1

    def has_top(row: int, column: int) -> bool:
        return cells.get((row, column)) != cells.get((row - 1, column))

    def has_left(row: int, column: int) -> bool:
        return cells.get((row, column)) != cells.get((row, column - 1))

    def corner(row: int, column: int) -> str:
        level = has_top(row, column) or has_top(row, column - 1)
        upright = has_left(row, column) or has_left(row - 1, column)
        return " -|+"[level + 2 * upright]

    yield (" " * margin + "".join(str(x).ljust(width + 1) for x in xs)).rstrip()
    for row, y in enumerate(ys):
        border, inside = f"{y} ".rjust(margin), " " * margin
        for column in range(len(xs)):
            border += corner(row, column) + " -"[has_top(row, column)] * width
            named = has_top(row, column) and has_left(row, column)
            label = cells.get((row, column), "") if named else ""
            inside += " |"[has_left(row, column)] + label.center(width)
        yield border.rstrip()
        if row in rows:
            yield inside.rstrip()
    if (ys[-1], xs[-1]) != (shape[down], shape[across]):
        yield "... and so on beyond this corner"
