"""From the host to devices: what one read brings crosses the bus as one copy."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..geometry import Shape
from ..storage.ranged import Delivery, Scratch
from ..storage.store import Store
from .lanes import DEVICE_BYTES, LARGEST_SLAB, HostSlab, Part, copy_parts, slab_size


class _Lease(threading.local):
    slab: HostSlab
    parts: dict[int, list[Part]]  # By device.
    data: memoryview | None = None  # What is being delivered, and where it lies in the slab.
    start = 0


class Uploads(Scratch):
    """The scratch memory of one load. The destinations hold their values only after `close`."""

    is_quick = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: deque[HostSlab] = deque()  # In the order in which they were submitted.
        self._room = self._held = 0  # Bytes that the slabs may take, and that they do.
        self._lock = threading.Lock()
        self._lease = _Lease()

    def divide(self, store: Store, thread_count: int, budget: int) -> tuple[int, int]:
        """Spare room lets a thread read into one slab while another is in flight."""
        budget, slabs = min(budget, DEVICE_BYTES), 1 if store.is_remote else 2
        if not store.is_remote:
            thread_count = min(thread_count, max(2, budget // LARGEST_SLAB))
        thread_count, share = self._share(thread_count, budget)
        size = slab_size(share)
        self._room = max(self._room, thread_count * size, min(budget, slabs * thread_count * size))
        return thread_count, size

    @contextmanager
    def lease(self, nbytes: int) -> Iterator[memoryview]:
        self._lease.slab = slab = self._take(nbytes)
        try:
            slab.fence()
            yield slab.memory
        finally:
            vars(self._lease).clear()
            self._idle.append(slab)

    def empty(self, memory: memoryview, deliveries: Sequence[Delivery]) -> None:
        lease = self._lease
        lease.parts = defaultdict(list)
        for deliver, lease.start, end in deliveries:
            lease.data = memory[lease.start : end]
            deliver(lease.data)
        while lease.parts:
            _submit(lease.slab, lease.parts.popitem()[1], deliveries[-1][2])

    def deliver(
        self, target: torch.Tensor | None, data: memoryview, dtype: torch.dtype, strides: Shape
    ) -> bool:
        """Have the values in `data` copied, if they lie in the slab that this thread holds."""
        if target is None or data is not (lease := self._lease).data:
            return False
        lease.parts[target.get_device()].append((target, lease.start, dtype, strides))
        return True

    def close(self) -> None:
        while self._idle:
            self._idle.popleft().fence()

    def _take(self, nbytes: int) -> HostSlab:
        with self._lock:
            while self._idle and self._held + nbytes > self._room:
                slab = self._idle.popleft()
                if len(slab.memory) == nbytes:
                    return slab
                slab.fence()
                self._held -= len(slab.memory)
            self._held += nbytes
        return HostSlab(nbytes, self._device)


def _submit(slab: HostSlab, parts: list[Part], end: int) -> None:
    first, start, _, _ = parts[0]
    lane = slab.lane(first.device)
    scratch = lane.scratch(len(slab.memory))
    with lane.submit():
        if scratch is not None:  # Otherwise the device is full, and they cross one by one.
            span = slice(start, end)
            scratch[span].copy_(slab.bytes[span], non_blocking=True)
        copy_parts(slab.bytes if scratch is None else scratch, parts, to_memory=False)
