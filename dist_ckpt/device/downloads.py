"""From a device to the host. Small tensors cross the bus together, and large ones in slabs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..concurrency import Turn
from ..geometry import Box, split_by_volume
from ..memory import copy_values, is_dense
from .lanes import HostSlab, Lane, copy_parts, slab_size
from .streaming import DeviceBytes

ALIGNMENT = 64

Placed = tuple[int, torch.Tensor]  # Where its values are to begin, in bytes.


class Batch(NamedTuple):
    """Tensors of one device, for the bytes from `start` to `end`. Only padding lies between."""

    start: int
    end: int
    parts: list[Placed]

    @property
    def device(self) -> torch.device:
        return self.parts[0][1].device

    def gather(self, memory: torch.Tensor) -> None:
        """Queue the copies into the start of some bytes, on the current stream."""
        parts = ((part, start - self.start, part.dtype, None) for start, part in self.parts)
        copy_parts(memory, parts, to_memory=True)


def batches(tensors: Iterable[Placed], limit: int) -> Iterator[Batch]:
    parts: list[Placed] = []
    first = end = number = 0
    for start, part in _cut(tensors, limit):
        is_next = 0 <= start - end < ALIGNMENT and not (start - first) % part.itemsize
        fits = start + part.nbytes - first <= limit and part.get_device() == number
        if parts and not (is_next and fits):
            yield Batch(first, end, parts)
            parts = []
        if not parts:
            first, number = start, part.get_device()
        parts.append((start, part))
        end = start + part.nbytes
    if parts:
        yield Batch(first, end, parts)


def _cut(tensors: Iterable[Placed], limit: int) -> Iterator[Placed]:
    for start, tensor in tensors:
        if tensor.nbytes > limit:
            tensor = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()
            whole = Box.whole(tuple(tensor.shape))
            for box in split_by_volume(whole, limit // tensor.itemsize):
                yield start, tensor[box.slices_in(whole)]
                start += box.volume * tensor.itemsize
        elif tensor.nbytes:
            yield start, tensor


def download(
    lane: Lane,
    batch: Batch,
    target: torch.Tensor,
    scratch_bytes: int,
    split: Callable[[int, int], Iterable[tuple[int, int]]] = lambda *span: [span],
) -> None:
    """Submit the copy to the start of the bytes `target`, in the spans that `split` makes of it."""
    [(_, first), *others], scratch = batch.parts, None
    if (others or not is_dense(first)) and (scratch := lane.scratch(scratch_bytes)) is None:
        with lane.submit():  # The device is full.
            copy_one_by_one(batch, target)
        return
    with lane.submit():
        if scratch is None:
            source = first.as_strided((first.numel(),), (1,)).view(torch.uint8)
        else:
            batch.gather(source := scratch)
        for start, end in split(batch.start, batch.end):
            span = slice(start - batch.start, end - batch.start)
            target[span].copy_(source[span], non_blocking=True)


def copy_one_by_one(batch: Batch, target: torch.Tensor) -> None:
    """The plain way. It goes through pageable memory, since `target` may be pinned in windows."""
    for start, part in batch.parts:
        values = torch.empty(part.shape, dtype=part.dtype, device="cpu")
        copy_values(values, part)
        start -= batch.start
        target[start : start + part.nbytes] = values.view(-1).view(torch.uint8)


class CudaBytes(DeviceBytes):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return self.tensor.nbytes

    @staticmethod
    def stream(
        contents: Sequence[CudaBytes], copy_ahead: int, turn: Turn
    ) -> Generator[list[memoryview], None, None]:
        """If there is room for two slabs, one is in flight while the caller has the other."""
        placed, end = [], 0
        for content in contents:
            placed.append((start := end + -end % ALIGNMENT, content.tensor))
            end = start + len(content)
        size = slab_size(min(copy_ahead, 2 * end))
        most = 2 if 2 * size <= copy_ahead else 1
        waiting, idle = batches(placed, size), list[HostSlab]()
        in_flight: deque[tuple[HostSlab, list[memoryview]]] = deque()

        def submit() -> bool:
            if (batch := next(waiting, None)) is None:
                return False
            slab = idle.pop() if idle else HostSlab(size, batch.device)
            spans = ((start - batch.start, part.nbytes) for start, part in batch.parts)
            in_flight.append((slab, [slab.memory[at : at + nbytes] for at, nbytes in spans]))
            download(slab.lane(batch.device), batch, slab.bytes, size)
            return True

        try:
            while True:
                with turn:
                    while len(in_flight) < most and submit():
                        pass
                if not in_flight:
                    return
                slab, pieces = in_flight[0]
                slab.fence()
                yield pieces
                idle.append(in_flight.popleft()[0])
        finally:
            for slab, _ in in_flight:
                slab.fence()
