"""Streams of our own, with the memory through which their copies go.

All that a lane was given to copy, from or to, must stay alive and unchanged until its `fence`.
Every CUDA call is made with the lane's device current: on a new thread that would be device 0,
where the call would open a context.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from ..compat import copy_each
from ..geometry import Shape, row_major_strides
from ..memory import INTEGERS, PLAIN_TYPES, allocate, copy_values, is_dense
from .pinning import warn_unpinned

# Each slab costs all threads a fixed time, so one of this size is faster than two of half of it.
LARGEST_SLAB = 8 << 20
DEVICE_BYTES = 256 << 20  # The most device memory that a call takes unasked.

# A tensor, and the start, dtype and strides of its values in some bytes. No strides: row-major.
Part = tuple[torch.Tensor, int, torch.dtype, Shape | None]


class Lane:
    """Its copies run in order, beside the device's other work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.cuda.device(device):
            self._stream = torch.cuda.Stream(device)
        self._fence: torch.cuda.Event | None = None
        self._scratch: torch.Tensor | None = None

    def follow_caller(self) -> None:
        """Later copies wait for what this thread's stream has been given so far."""
        with torch.cuda.device(self.device):
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def scratch(self, nbytes: int) -> torch.Tensor | None:
        """Device memory for this lane's copies, or None if the device is full."""
        if self._scratch is None or len(self._scratch) < nbytes:
            self.fence()
            self._scratch = None
            self._scratch = device_memory(self.device, nbytes)
            self.follow_caller()  # The allocator hands out memory that queued kernels still use.
        return self._scratch

    @contextmanager
    def submit(self) -> Iterator[None]:
        """What the block queues runs on this lane."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                with torch.inference_mode():
                    yield
            finally:
                self._fence = torch.cuda.Event(blocking=True)  # It sleeps where others spin.
                self._fence.record(self._stream)

    def fence(self) -> None:
        """Wait for all that was submitted."""
        if self._fence is not None:
            with torch.cuda.device(self.device):
                self._fence.synchronize()
            self._fence = None


class HostSlab:
    """Pinned memory, with a lane to each device that it has served."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        try:
            with torch.cuda.device(device):
                self.bytes, self.memory = allocate(nbytes, pinned=True)
        except RuntimeError as error:
            warn_unpinned(str(error).splitlines()[0])
            self.bytes, self.memory = allocate(nbytes)
        self._lanes: dict[torch.device, Lane] = {}

    def lane(self, device: torch.device) -> Lane:
        if device not in self._lanes:
            self._lanes[device] = Lane(device)
            self._lanes[device].follow_caller()
        return self._lanes[device]

    def fence(self) -> None:
        for lane in self._lanes.values():
            lane.fence()


def slab_size(limit: int) -> int:
    """A power of two, to which torch would round pinned memory up."""
    return 1 << max(min(limit, LARGEST_SLAB), 16).bit_length() - 1


def device_memory(device: torch.device, nbytes: int) -> torch.Tensor | None:
    try:
        with torch.cuda.device(device):
            return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except torch.cuda.OutOfMemoryError:
        return None


def copy_parts(memory: torch.Tensor, parts: Iterable[Part], *, to_memory: bool) -> None:
    """Dense ones of one width take one launch between them, since they come in thousands.

    They go as integers: that launch would change the bits of a float's NaN.
    """
    typed: dict[torch.dtype, torch.Tensor] = {}
    dense: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for tensor, start, dtype, strides in parts:
        is_plain = tensor.dtype is dtype and type(tensor) in PLAIN_TYPES and is_dense(tensor)
        if bits := is_plain and INTEGERS.get(dtype.itemsize):
            tensor, dtype = tensor.view(bits), bits
        if dtype not in typed:
            typed[dtype] = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
        shape = tensor.shape
        view = typed[dtype].as_strided(
            shape, strides or row_major_strides(shape), start // dtype.itemsize
        )
        target, source = (view, tensor) if to_memory else (tensor, view)
        if bits and view.is_contiguous():
            targets, sources = dense.setdefault(bits, ([], []))
            targets.append(target)
            sources.append(source)
        else:
            copy_values(target, source)
    for targets, sources in dense.values():
        copy_each(targets, sources)
