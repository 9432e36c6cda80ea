"""From the host to devices: what one read brings crosses the bus as one copy."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..geometry import Shape
from ..memory import copy_values
from ..storage.ranged import Scratch
from ..storage.store import Store
from .lanes import DEVICE_BYTES, HostSlab, Views, copy_all, slab_size

# Each slab takes the GIL several times, so more threads on smaller slabs are slower.
_GOOD_SLAB = 4 << 20


class _Delivery(NamedTuple):
    target: torch.Tensor
    start: int
    end: int
    dtype: torch.dtype
    strides: Shape


class _Lease(threading.local):
    addresses = range(0)
    deliveries: dict[torch.device, list[_Delivery]]


class Uploads(Scratch):
    """The scratch memory of one load. The destinations hold their values only after `close`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: deque[HostSlab] = deque()  # In the order in which they were submitted.
        self._room = self._held = 0  # Bytes that the slabs may take, and that they do.
        self._lock = threading.Lock()
        self._lease = _Lease()

    def divide(self, store: Store, thread_count: int, budget: int) -> tuple[int, int]:
        """A thread reads into one slab while another is in flight, unless storage is far slower."""
        budget, slabs = min(budget, DEVICE_BYTES), 1 if store.is_remote else 2
        if not store.is_remote:
            thread_count = min(thread_count, max(2, budget // (slabs * _GOOD_SLAB)))
        thread_count, share = self._share(thread_count, budget // slabs)
        self._room = max(self._room, slabs * thread_count * slab_size(share))
        return thread_count, slab_size(share)

    @contextmanager
    def lease(self, nbytes: int) -> Iterator[memoryview]:
        slab, lease = self._take(nbytes), self._lease
        try:
            slab.fence()
            lease.addresses = range(slab.bytes.data_ptr(), slab.bytes.data_ptr() + nbytes)
            lease.deliveries = defaultdict(list)
            yield slab.memory
            for device, deliveries in lease.deliveries.items():
                _submit(slab, device, deliveries)
        finally:
            lease.addresses, lease.deliveries = range(0), {}
            self._idle.append(slab)

    def deliver(
        self, target: torch.Tensor | None, data: memoryview, dtype: torch.dtype, strides: Shape
    ) -> bool:
        """Have the values in `data` copied, if they lie in the slab that this thread holds."""
        address, lease = ctypes.addressof(ctypes.c_char.from_buffer(data)), self._lease
        if target is None or address not in lease.addresses:
            return False
        start = address - lease.addresses.start
        lease.deliveries[target.device].append(
            _Delivery(target, start, start + len(data), dtype, strides)
        )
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


def _submit(slab: HostSlab, device: torch.device, deliveries: list[_Delivery]) -> None:
    lane = slab.lane(device)
    scratch = lane.scratch(len(slab.memory))
    with lane.submit():
        views = Views(slab.bytes if scratch is None else scratch)
        pairs = [
            (target, views.at(start, dtype, target.shape, strides))
            for target, start, _, dtype, strides in deliveries
        ]
        if scratch is None:  # The device is full.
            for pair in pairs:
                copy_values(*pair)
            return
        span = slice(deliveries[0].start, deliveries[-1].end)
        scratch[span].copy_(slab.bytes[span], non_blocking=True)
        copy_all(pairs)
