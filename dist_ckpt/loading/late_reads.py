"""Keeps a load out of memory that an earlier one may still write to.

A read that was given up on cannot be stopped, and lands in its tensor whenever the storage answers.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch

from .. import clock
from ..errors import CheckpointTimeoutError
from ..runtime import runtime
from ..storage.guard import StallGuard
from ..subclasses import PLAIN_TYPES, plain_view


class _Reads(dict[threading.Event, tuple[StallGuard, Sequence[torch.Tensor]]]):
    """Those that are under way, each by the event of its end."""


@contextmanager
def reading_into(tensors: Sequence[torch.Tensor], guard: StallGuard) -> Iterator[None]:
    reads, ended = runtime.part(_Reads), threading.Event()
    reads[ended] = guard, tensors
    try:
        guard.note_progress()  # If it was given up on before now, a later load has not seen it.
        yield
    finally:
        del reads[ended]
        ended.set()


def await_late_reads(wanted: Callable[[], Iterable[object]], timeout: float) -> None:
    """Wait until no read that was given up on can change the `wanted` tensors."""
    deadline = clock.now() + timeout
    for ended, (guard, tensors) in runtime.part(_Reads).copy().items():
        if not (guard.is_abandoned and _overlap(_spans(tensors), _spans(wanted()))):
            continue
        while not ended.wait(0.05):
            if clock.now() > deadline:
                raise CheckpointTimeoutError(
                    f"A load from {guard.path} was given up on, but is still reading into "
                    "these tensors. Wait until that storage answers, load into new tensors, or "
                    "restart the process"
                )


def _spans(values: Iterable[object]) -> list[tuple[int, int]]:
    """The first address of each tensor, and that after its last."""
    spans = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensor = value if type(value) in PLAIN_TYPES else plain_view(value)
            if tensor is not None and tensor.layout is torch.strided and tensor.numel():
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                length = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
                spans.append((tensor.data_ptr(), tensor.data_ptr() + length))
    return sorted(spans)


def _overlap(some: list[tuple[int, int]], others: list[tuple[int, int]]) -> bool:
    reach = [0, *accumulate((end for _, end in some), max)]  # Of the first n of `some`.
    return any(reach[bisect_left(some, (end, 0))] > start for start, end in others)
