"""Pins a snapshot's buffer, so that a device can copy into it by itself."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from ..concurrency import Task
from ..reporting import log
from ..runtime import runtime

# While one call pins, the process's other CUDA calls wait, so each pins only this much.
_WINDOW_BYTES = 64 << 20
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


class _Warned(dict[None, object]):
    pass


def warn_unpinned(reason: str) -> None:
    """Once, whichever thread comes first."""
    if runtime.part(_Warned).setdefault(None, claim := object()) is claim:
        log.warning("Memory cannot be pinned, so copies to and from the GPU are slower: %s", reason)


class Pins:
    """The pinned start of some memory that may grow."""

    def __init__(self, address: int, device: torch.device) -> None:
        self._address, self._device = address, device
        self._ends = [0]  # Of the windows.
        self._has_failed = False

    def extend(self, nbytes: int) -> None:
        def pin(cuda: Any) -> None:
            while (start := self._ends[-1]) < nbytes:
                length = min(_WINDOW_BYTES, nbytes - start)
                status = int(cuda.cudaHostRegister(self._address + start, length, _FOR_ALL_DEVICES))
                if status:
                    self._has_failed = True
                    warn_unpinned(f"CUDA error {status} after {start} of {nbytes} bytes")
                    return
                self._ends.append(start + length)

        if self._ends[-1] < nbytes and not self._has_failed:
            self._call(pin)

    def split(self, start: int, end: int) -> list[tuple[int, int]]:
        """CUDA refuses a copy that reaches over the edge of a window."""
        edges = self._ends[bisect_right(self._ends, start) : bisect_left(self._ends, end)]
        return list(pairwise([start, *edges, end]))

    def release(self) -> None:
        def unpin(cuda: Any) -> None:
            for start in self._ends[:-1]:
                if status := int(cuda.cudaHostUnregister(self._address + start)):
                    log.warning("A snapshot's buffer cannot be unpinned: CUDA error %d", status)
            del self._ends[1:]

        if len(self._ends) > 1:
            self._call(unpin)

    def _call(self, work: Callable[[Any], None]) -> None:
        """CUDA keeps a failure for its thread's next call to raise, so that thread must be ours."""

        def run() -> None:
            torch.cuda.set_device(self._device)
            work(torch.cuda.cudart())

        task = Task(run)
        task.start()
        task.result()
