"""Runs a conversion of weights on tensors without values, to learn where each element comes from.

A result that was only cut, joined or transposed is a list of boxes of the inputs, so a rank can
read just its share. Any other result is computed whole, by running the same calls on real tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..compat import disabled_subclasses
from ..errors import CheckpointLayoutError
from ..geometry import Box, Shape, replace_item


class Part(NamedTuple):
    """A box of a result that is a copy of a box of the input `key`."""

    key: str
    start: Shape  # In the input.
    box: Box
    axes: tuple[int | None, ...]  # For each axis of the result, that of the input.

    def within(self, region: Box) -> Part | None:
        if (box := self.box.intersect(region)) is None:
            return None
        start = list(self.start)
        for axis, new, old in zip(self.axes, box.offsets, self.box.offsets, strict=True):
            if axis is not None:
                start[axis] += new - old
        return Part(self.key, tuple(start), box, self.axes)

    def as_input(self, values: torch.Tensor, holding: Box) -> torch.Tensor:
        """This part of `values`, which are a box of the result, as a view with the input's axes."""
        if self.box == holding and self.axes == tuple(range(len(self.start))):
            return values
        view = values.detach()[self.box.slices_in(holding)]
        view = view.squeeze([at for at, axis in enumerate(self.axes) if axis is None])
        axes = [axis for axis in self.axes if axis is not None]
        dropped = [axis for axis in range(len(self.start)) if axis not in axes]
        view = view[(..., *[None] * len(dropped))]
        return view.permute([[*axes, *dropped].index(axis) for axis in range(len(self.start))])

    def moved(self, axis: int, distance: int) -> Part:
        offsets = replace_item(self.box.offsets, axis, self.box.offsets[axis] + distance)
        return self._replace(box=Box(offsets, self.box.sizes))

    def rearranged(self, order: Sequence[int | None]) -> Part:
        """`order` has the present axis for each new one, or None for an added axis."""
        offsets = tuple(0 if at is None else self.box.offsets[at] for at in order)
        sizes = tuple(1 if at is None else self.box.sizes[at] for at in order)
        axes = tuple(None if at is None else self.axes[at] for at in order)
        return Part(self.key, self.start, Box(offsets, sizes), axes)


class _Call:
    def __init__(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords


class Traced(torch.Tensor):
    """A meta tensor that knows how it was made. `parts` is None unless it consists of copies."""

    parts: list[Part] | None
    inputs: frozenset[str]
    _origin: str | tuple[_Call, int | None]  # An input's key, or a call and which of its results.

    @classmethod
    def of_input(cls, key: str, shape: Shape, dtype: torch.dtype) -> Traced:
        traced = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        whole = Part(key, (0,) * len(shape), Box.whole(shape), tuple(range(len(shape))))
        traced.parts, traced.inputs, traced._origin = [whole], frozenset([key]), key
        return traced

    def parts_within(self, region: Box) -> Iterator[Part]:
        return filter(None, (part.within(region) for part in self.parts or ()))

    def compute(self, read: Callable[[str], torch.Tensor], known: dict[object, Any]) -> Any:
        """The whole tensor. `known` keeps intermediate results, which other tensors may share."""
        if isinstance(self._origin, str):
            if self._origin not in known:
                known[self._origin] = read(self._origin)
            return known[self._origin]
        call, index = self._origin
        if call not in known:
            arguments, keywords = _replace_traced(
                (call.arguments, call.keywords), lambda own: own.compute(read, known)
            )
            known[call] = call.function(*arguments, **keywords)
        return known[call] if index is None else known[call][index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, operands = kwargs or {}, func.__name__, []

        def note(operand: Traced) -> Traced:
            operands.append(operand)
            return operand

        # The copy matters, since a conversion may change its lists afterwards.
        call = _Call(func, *_replace_traced((args, kwargs), note))
        if name == "__setitem__" or name.rstrip("_") + "_" == name or "out" in kwargs:
            raise CheckpointLayoutError(f"The model converts its weights in place, with {name}")
        with disabled_subclasses():
            result = func(*args, **kwargs)
            is_single = isinstance(result, torch.Tensor)
            results = [result] if is_single else result
            if not (isinstance(results, list | tuple) and all(map(torch.is_tensor, results))):
                return result
            if not results:  # The shape of a scalar.
                return result
            rule = _RULES.get(name) if all(own.parts is not None for own in operands) else None
            all_parts = rule(results, *args, **kwargs) if rule else [None] * len(results)
            traced = [own.detach().as_subclass(cls) for own in results]
        inputs = frozenset().union(*(own.inputs for own in operands))
        for index, (own, parts) in enumerate(zip(traced, all_parts, strict=True)):
            own.parts, own.inputs, own._origin = parts, inputs, (call, None if is_single else index)
        return traced[0] if is_single else tuple(traced)


class Computer:
    """Computes traced tensors, and keeps what those with the same inputs have in common."""

    def __init__(self, read: Callable[[str], torch.Tensor]) -> None:
        self._read = read
        self._inputs: frozenset[str] = frozenset()
        self._known: dict[object, Any] = {}

    def __call__(self, traced: Traced) -> torch.Tensor:
        if traced.inputs != self._inputs:
            self._inputs, self._known = traced.inputs, {}
        values: torch.Tensor = traced.compute(self._read, self._known)
        return values


def _replace_traced(value: Any, replace: Callable[[Traced], Any]) -> Any:
    if isinstance(value, Traced):
        return replace(value)
    if type(value) is dict:
        return {key: _replace_traced(own, replace) for key, own in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace_traced(own, replace) for own in value)
    return value


# Each rule gets a call's results and then its arguments, and gives the parts of each result.


def _cat(results: Any, tensors: Any, dim: int = 0) -> list[Any]:
    parts, start = [], 0
    for tensor in tensors:
        parts += [part.moved(dim, start) for part in tensor.parts]
        start += tensor.shape[dim]
    return [parts]


def _stack(results: Any, tensors: Any, dim: int = 0) -> list[Any]:
    order: list[int | None] = list(range(tensors[0].ndim))
    order.insert(dim % results[0].ndim, None)
    return [[p.rearranged(order).moved(dim, n) for n, own in enumerate(tensors) for p in own.parts]]


def _split(results: Any, tensor: Any, _: Any = None, dim: int = 0, **__: Any) -> list[Any]:
    pieces, start = [], 0
    for result in results:
        region = Box(replace_item((0,) * tensor.ndim, dim, start), tuple(result.shape))
        pieces.append([part.moved(dim, -start) for part in tensor.parts_within(region)])
        start += result.shape[dim]
    return pieces


def _transpose(results: Any, tensor: Any, dim0: int, dim1: int) -> list[Any]:
    order = list(range(tensor.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return [[part.rearranged(order) for part in tensor.parts]]


def _squeeze(results: Any, tensor: Any, dim: Any = None) -> list[Any]:
    if not isinstance(dim, int) or tensor.shape[dim] != 1:
        return [None]
    order = list(range(tensor.ndim))
    del order[dim]
    return [[part.rearranged(order) for part in tensor.parts]]


_RULES: dict[str, Callable[..., list[Any]]] = {
    "cat": _cat,
    "stack": _stack,
    "chunk": _split,
    "split": _split,
    "transpose": _transpose,
    "squeeze": _squeeze,
    "contiguous": lambda results, tensor, **_: [tensor.parts],
}
