"""Turns leaves into boxes, and leads from each box back to its memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch

from ..errors import CheckpointLayoutError
from ..geometry import Box, Shape, flat_range_boxes, within_bounds
from ..memory import ShardMemory, dtype_name, why_not_dense
from ..planning.layout import OBJECT, Copies, ShardSpec
from ..runtime import runtime
from ..subclasses import PLAIN_TYPES
from .kinds import Kind, kind_of
from .leaves import InferredShard, is_main_replica, locate_object, locate_shard

_DECLARED = Copies.DECLARED  # Looking up a member of an enum is slow.


class LocalShards:
    """One rank's layout. A flattened range takes several positions in it, any other leaf one."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.leaves = leaves
        self.layout: list[ShardSpec] = []
        self.leaf_at: list[int] = []  # For each position, the index of its leaf.
        self._flat_starts: dict[int, int] = {}
        # The releases of Megatron that have flattened ranges load them only in a form of their own.
        self.flat_cells: dict[str, Shape] = {}
        samples = dict(zip(map(type, leaves), leaves, strict=True))
        objects = {cls for cls, leaf in samples.items() if kind_of(leaf) is Kind.OBJECT}
        # A subclass of Tensor may run the user's code at each look.
        kinds = {type(leaf.data) for leaf in leaves if type(leaf) not in objects}
        self.are_plain = kinds <= {*PLAIN_TYPES, type(None)}
        with runtime.pausing_collector(self.are_plain):
            for number, leaf in enumerate(leaves):
                if type(leaf) in objects:
                    self._add_object(number, leaf)
                else:
                    self._add_tensor(number, leaf)

    def leaf(self, position: int) -> Any:
        return self.leaves[self.leaf_at[position]]

    def whole_data(self, boxes: Iterable[tuple[int, Box]]) -> list[torch.Tensor | None]:
        """For each position and box, the leaf's `data` if it is just that box."""
        leaves, leaf_at, layout, flat = self.leaves, self.leaf_at, self.layout, self._flat_starts
        return [
            leaves[leaf_at[at]].data if at not in flat and box == layout[at].box else None
            for at, box in boxes
        ]

    def memory(self, position: int, data: torch.Tensor, box: Box) -> ShardMemory:
        """The part of a leaf's `data` that holds the box at `position`."""
        if (start := self._flat_starts.get(position)) is not None:
            whole = Box.whole(tuple(data.shape))
            data = ShardMemory(data, whole).view(whole)[start : start + box.volume]
        return ShardMemory(data, box)

    def _add_object(self, number: int, leaf: Any) -> None:
        shape, cell = locate_object(leaf)
        if not within_bounds(cell, shape):
            raise _out_of_bounds(leaf.key, cell, shape)
        self.leaf_at.append(number)
        self.layout.append(
            ShardSpec(leaf.key, OBJECT, 0, shape, cell, is_main_replica(leaf.replica_id))
        )

    def _add_tensor(self, number: int, leaf: Any) -> None:
        shape, cell, flat = locate_shard(leaf)
        data = leaf.data
        ordinary = (
            type(data) in PLAIN_TYPES and data.layout is torch.strided and not data.is_quantized
        )
        if not ordinary and data is not None and (reason := why_not_dense(data)):
            raise CheckpointLayoutError(f"The data of {leaf.key!r} cannot be used: {reason}")
        key, is_main = leaf.key, is_main_replica(leaf.replica_id)
        copies = leaf.copies if type(leaf) is InferredShard else _DECLARED
        flexible = bool(leaf.allow_shape_mismatch)
        forms = _forms(leaf.dtype, shape, cell, flat, is_main, flexible, copies)
        if not forms:
            raise _out_of_bounds(key, cell, shape)
        if flat and type(leaf).__module__.startswith("megatron.") and _is_in_grid(cell, shape):
            self.flat_cells[key] = cell.sizes
        start = 0
        for form in forms:
            spec = tuple.__new__(ShardSpec, (key, *form))  # Faster than its constructor.
            if flat and spec.box:
                self._flat_starts[len(self.layout)] = start
                start += spec.box.volume
            self.layout.append(spec)
            self.leaf_at.append(number)


@lru_cache(maxsize=4096)
def _forms(
    dtype: torch.dtype, shape: Shape, cell: Box, flat: range | None, *flags: Any
) -> list[tuple[Any, ...]]:
    """A leaf's specs without the key, which many leaves share. Empty if it is out of bounds."""
    boxes: Sequence[Box | None] = (None,)
    if 0 not in cell.sizes and (flat is None or flat):
        if not within_bounds(cell, shape):
            return []
        boxes = (cell,) if flat is None else flat_range_boxes(cell, flat.start, flat.stop)
    return [(dtype_name(dtype), dtype.itemsize, shape, box, *flags) for box in boxes]


def _is_in_grid(cell: Box, shape: Shape) -> bool:
    axes = zip(*cell, shape, strict=True)
    return not any(offset % size or length % size for offset, size, length in axes)


def _out_of_bounds(key: str, cell: Box, shape: Shape) -> CheckpointLayoutError:
    return CheckpointLayoutError(
        f"{key!r}: region {cell} leaves the bounds of global shape {shape}"
    )
