"""Brings the bytes of stored chunks into destination tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from ..device.uploads import Uploads
from ..errors import CheckpointCorruptError, CheckpointingException
from ..geometry import Box, Shape, cut, flat_span, outermost_axis, row_major_strides
from ..memory import ShardMemory, copy_values
from ..storage.ranged import Slab
from ..storage.store import Bytes

# Rows that lie further apart than this are worth a read each.
_WIDE_GAP_BYTES = 128 << 10


@dataclass(slots=True)
class TensorRead:
    """A region of a stored chunk that is wanted. Boxes count from the global tensor's origin."""

    key: str
    chunk_index: int  # The chunk's position in `CheckpointReader.chunks(key)`.
    chunk: Box
    region: Box
    dtype: torch.dtype  # As stored.
    _destination: ShardMemory
    _filled: bool = False
    _uploads: Uploads | None = None

    def fill(self, data: Bytes) -> None:
        """Take the region from the bytes of the whole chunk."""
        nbytes = self.chunk.volume * self.dtype.itemsize
        if len(data) != nbytes:
            raise CheckpointCorruptError(
                f"Chunk {self.chunk} of {self.key!r} has {len(data)} bytes, not {nbytes}"
            )
        memory = memoryview(data)
        for start, length, target in self.slabs(0, 4 << 20):
            if isinstance(target, memoryview):
                target[:] = memory[start : start + length]
            else:  # The copy is writable and aligned, which torch needs.
                target(memoryview(bytearray(memory[start : start + length])))

    def fill_values(self, values: torch.Tensor, part: Box | None = None) -> None:
        """Take the region, or one of the parts that make it up, from a tensor of that shape."""
        region = self.region if part is None else part
        if values.shape != region.sizes:
            raise CheckpointCorruptError(
                f"Region {region} of {self.key!r} cannot hold shape {tuple(values.shape)}"
            )
        self._filled = True
        copy_values(self._destination.view(region), values)

    def check_filled(self) -> None:
        if not self._filled:
            raise CheckpointingException(f"The load strategy did not fill {self.key!r}")

    def slabs(self, chunk_start: int, slab_bytes: int) -> list[Slab]:
        """The byte ranges that fill the region, if the chunk's bytes begin at `chunk_start`."""
        self._filled = True
        if (region := self.region) == self.chunk:
            if (memory := self._in_place(region)) is not None:
                return [Slab(chunk_start, len(memory), memory)]
            if self._uploads and (length := region.volume * self.dtype.itemsize) <= slab_bytes:
                take = partial(self._take, region, row_major_strides(region.sizes))
                return [Slab(chunk_start, length, take)]
        return list(self._slabs(region, chunk_start, slab_bytes))

    def _in_place(self, region: Box) -> memoryview | None:
        same_dtype = self._destination.tensor.dtype is self.dtype
        return self._destination.memory(region) if same_dtype else None

    def _slabs(self, region: Box, chunk_start: int, slab_bytes: int) -> Iterator[Slab]:
        itemsize = self.dtype.itemsize
        first, count = flat_span(region, self.chunk)
        start, length = chunk_start + first * itemsize, count * itemsize
        if count == region.volume and (memory := self._in_place(region)) is not None:
            yield Slab(start, length, memory)
            return
        axis, step = _cut_for_reading(region, self.chunk, itemsize, slab_bytes)
        if not step:
            yield Slab(start, length, partial(self._copy_out, region))
            return
        for part in cut(region, axis, step):
            yield from self._slabs(part, chunk_start, slab_bytes)

    def _copy_out(self, region: Box, data: memoryview) -> None:
        same_dtype = self._destination.tensor.dtype is self.dtype
        if same_dtype and self._destination.take_rows(region, data, self.chunk.sizes):
            return
        self._take(region, row_major_strides(self.chunk.sizes), data)

    def _take(self, region: Box, strides: Shape, data: memoryview) -> None:
        self._filled = True
        if self._uploads and self._uploads.deliver(
            self._destination.on_cuda(region), data, self.dtype, strides
        ):
            return
        values = torch.frombuffer(data, dtype=self.dtype).as_strided(region.sizes, strides)
        copy_values(self._destination.view(region), values)


@lru_cache(maxsize=4096)
def _cut_for_reading(region: Box, chunk: Box, itemsize: int, slab_bytes: int) -> tuple[int, int]:
    """An axis and a step along it; the step is 0 if the region is best read in one piece."""
    length = flat_span(region, chunk)[1] * itemsize
    if length == itemsize:
        return 0, 0
    axis = outermost_axis(region)
    row_bytes = row_major_strides(chunk.sizes)[axis] * itemsize
    if region.sizes[axis] * row_bytes - length >= _WIDE_GAP_BYTES:
        return axis, 1
    return axis, max(1, slab_bytes // row_bytes) if length > slab_bytes else 0
