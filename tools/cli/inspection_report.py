"""Prints an inspection: a summary, a tree of the tensors, and the common state."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from ..ops.inspection import Inspection, StoredTensor
from ..ops.simplifier import Simplifier
from ..ops.wording import counted, format_size
from .chunk_picture import draw
from .display import describe, problem_lines, show, show_json, show_notes, table, unsupported_lines

_DEEPEST = 12
_MOST_ENTRIES = 40
_MOST_CHUNKS = 32
_WIDTH = 80


class _Node(NamedTuple):
    name: str
    cells: tuple[str, ...]
    children: tuple[_Node, ...]


def show_inspection(found: Inspection, key: str | None, as_json: bool) -> None:
    show_notes(found.notes)
    faults = problem_lines(found.problems) + unsupported_lines(found.unsupported)
    if key is not None and not as_json:
        show([*_one_tensor(key, found.tensors[key]), *faults])
        return
    common = Simplifier(found.path).simplify(found.common)
    if as_json:
        tensors = {
            name: vars(tensor) | {"chunks": [box._asdict() for box in tensor.chunks]}
            for name, tensor in found.tensors.items()
        }
        show_json({"complete": found.complete, **vars(found), "tensors": tensors, "common": common})
        return
    writer = "another library" if found.foreign else "dist_ckpt"
    summary = [
        ("path", found.path),
        ("format", f"{found.format} {found.version}, written by {writer}"),
        ("size", f"{format_size(found.nbytes)} in {counted(found.files, 'file')}"),
        ("parameters", f"{found.parameters:,} in {counted(len(found.tensors), 'tensor')}"),
        ("complete", "yes" if found.complete else "NO" if found.problems else "not known"),
    ]
    show([*table(summary), *faults])
    if found.tensors:
        entries = [(name.split(".", _DEEPEST), _cells(t)) for name, t in found.tensors.items()]
        show(["", *table([("tensors", "shape", "dtype", "chunks"), *_rows(_tree(entries), "  ")])])
    if found.objects:
        rows = [(f"  {name}", f"{count:,}") for name, count in found.objects.items()]
        show(["", *table([("objects", "count"), *rows])])
    if lines := list(_state_lines(common, "  ")):
        show(["", "common state", *lines])


def _cells(tensor: StoredTensor) -> tuple[str, ...]:
    if tensor.grid is None and tensor.chunks:
        cut = f"{len(tensor.chunks):,}, irregular"
    elif tensor.grid and len(tensor.chunks) > 1:
        cut = " x ".join(map(str, tensor.grid))
    else:
        cut = str(len(tensor.chunks))
    return str(list(tensor.shape)), tensor.dtype, cut


def _order(name: str) -> tuple[int, str]:
    """Numbers go by their value."""
    return (len(name) if name.isdecimal() else 0, name)


def _tree(entries: Sequence[tuple[list[str], tuple[str, ...]]]) -> tuple[_Node, ...]:
    nodes: list[_Node] = []
    ordered = sorted(entries, key=lambda entry: _order(entry[0][0]))
    for name, grouped in groupby(ordered, key=lambda entry: entry[0][0]):
        group = list(grouped)
        nodes += [_Node(name, cells, ()) for steps, cells in group if len(steps) == 1]
        if below := [(steps[1:], cells) for steps, cells in group if len(steps) > 1]:
            nodes.append(_Node(name, ("", "", ""), _tree(below)))
    return tuple(map(_shortened, _folded(nodes)))


def _folded(nodes: Sequence[_Node]) -> Iterator[_Node]:
    """Consecutively numbered nodes that are alike, such as layers, become one."""

    def likeness(numbered: tuple[int, _Node]) -> object:
        position, node = numbered
        is_number = node.name.isdecimal() and len(node.name) < 10
        return (int(node.name) - position, node[1:]) if is_number else position

    for _, run in groupby(enumerate(nodes), key=likeness):
        first, *rest = (node for _, node in run)
        yield first._replace(name=f"{{{first.name}..{rest[-1].name}}}") if rest else first


def _shortened(node: _Node) -> _Node:
    if len(node.children) != 1:
        return node
    return node.children[0]._replace(name=f"{node.name}.{node.children[0].name}")


def _rows(nodes: Sequence[_Node], indent: str) -> Iterator[tuple[str, ...]]:
    for name, cells, children in nodes:
        yield (f"{indent}{name}{'.' if children else ''}", *cells)
        yield from _rows(children, indent + "  ")


def _is_listed(value: Any) -> bool:
    """Whether the table of tensors says all that is known about it."""
    if isinstance(value, dict):
        return bool(value) and all(map(_is_listed, value.values()))
    return isinstance(value, torch.Tensor) and value.is_meta


def _state_lines(state: dict[Any, Any], indent: str) -> Iterator[str]:
    state = {key: value for key, value in state.items() if not _is_listed(value)}
    for key, value in list(state.items())[:_MOST_ENTRIES]:
        if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            yield f"{indent}{key}"
            yield from _state_lines(value, indent + "  ")
        else:
            yield f"{indent}{key} = {_Brief().repr(value)}"
    if len(state) > _MOST_ENTRIES:
        yield f"{indent}... and {len(state) - _MOST_ENTRIES:,} more, which --json lists"


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _WIDTH
        self.maxlevel = 3

    def repr1(self, x: Any, level: int) -> str:
        return describe(x) if isinstance(x, torch.Tensor | bytes) else super().repr1(x, level)


def _one_tensor(key: str, tensor: StoredTensor) -> Iterator[str]:
    shape, dtype, cut = _cells(tensor)
    size = format_size(tensor.nbytes)
    yield from table([("key", key), ("shape", f"{shape} {dtype}, {size}"), ("chunks", cut)])
    if tensor.chunks and tensor.shape:
        yield from ("", *draw(tensor.shape, tensor.chunks), "")
        rows = [(f"#{n}", str(box)) for n, box in enumerate(tensor.chunks[:_MOST_CHUNKS])]
        yield from table(rows)
        if rest := len(tensor.chunks) - len(rows):
            yield f"... and {rest:,} more, which --json lists"
