"""The byte ranges that fill a region from a strided view of stored bytes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ..geometry import Box, Shape, cut, row_major_strides
from ..serialization.references import TensorRef
from ..storage.ranged import Slab
from .tensor_read import TensorRead


class View(NamedTuple):
    """Where a chunk's elements lie in its blob. `offset` and `strides` count elements."""

    offset: int = 0
    strides: Shape | None = None  # None for row-major order.
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: TensorRef) -> View:
        return cls(tensor.offset, tensor.strides, tensor.is_conj, tensor.is_neg)

    def slabs(self, read: TensorRead, slab_bytes: int, gap_bytes: int) -> list[Slab]:
        strides = self.strides
        if strides is None or _is_plain(self._replace(offset=0), read.chunk.sizes):
            return read.slabs(self.offset * read.dtype.itemsize, slab_bytes)
        return list(self._slabs(read, read.region, strides, slab_bytes, gap_bytes))

    def _slabs(
        self, read: TensorRead, region: Box, strides: Shape, slab_bytes: int, gap_bytes: int
    ) -> Iterator[Slab]:
        itemsize = read.dtype.itemsize
        axes = list(zip(*region, read.chunk.offsets, strides, strict=True))
        first = self.offset + sum((start - origin) * stride for start, _, origin, stride in axes)
        length = itemsize * (1 + sum((size - 1) * stride for _, size, _, stride in axes))
        step = axis = 0
        if length > itemsize:
            axis = max(range(len(axes)), key=lambda a: strides[a] * (region.sizes[a] > 1))
            pitch = strides[axis] * itemsize
            row_length = length - (region.sizes[axis] - 1) * pitch
            if pitch - row_length > gap_bytes:
                step = 1
            elif length > slab_bytes and row_length <= slab_bytes:
                step = 1 + (slab_bytes - row_length) // pitch
            elif length > slab_bytes:
                step = 1
        if not step:
            yield Slab(first * itemsize, length, partial(self._copy_out, read, region, strides))
            return
        for part in cut(region, axis, step):
            yield from self._slabs(read, part, strides, slab_bytes, gap_bytes)

    def _copy_out(self, read: TensorRead, region: Box, strides: Shape, data: memoryview) -> None:
        if not (self.is_conj or self.is_neg):
            read._take(region, strides, data)
            return
        flat = torch.frombuffer(data, dtype=read.dtype)
        flat = flat.conj().resolve_conj() if self.is_conj else flat
        flat = flat.neg() if self.is_neg else flat
        read.fill_values(flat.as_strided(region.sizes, strides), region)


@lru_cache(maxsize=4096)
def _is_plain(view: View, sizes: Shape) -> bool:
    axes = zip(sizes, view.strides or (), row_major_strides(sizes), strict=True)
    in_order = all(size == 1 or stride == expected for size, stride, expected in axes)
    return in_order and not view.is_conj and not view.is_neg
