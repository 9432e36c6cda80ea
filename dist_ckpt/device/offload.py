"""Copies a snapshot's CUDA tensors into its buffer, beside training where that is safe.

A tensor is *held* if it is promised to stay as it is for a while, and *loose* otherwise. Loose ones
are cloned on their device as far as a budget allows, and the rest of them is copied at once. A
thread then copies the held ones, lets the optimizers go on, and copies the clones.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..compat import write_count
from ..concurrency import Task
from ..errors import CheckpointingException, abridge
from ..runtime import runtime
from .downloads import Placed, batches, download
from .lanes import DEVICE_BYTES, Lane, device_memory
from .pinning import Pins

# The trainer's own copies to the host wait behind all that is queued, so only two of these are.
# With one, the bus would stand still while the next is queued.
BATCH_BYTES = 32 << 20
FREE_CLONE_BYTES = DEVICE_BYTES - 2 * BATCH_BYTES
_LARGEST_CLONE = 256 << 20  # Training waits for each allocation.


class _UnderWay(dict["Offload", bool]):
    """Those that have a thread, each with whether optimizers must wait for it."""


class Offload:
    def __init__(self, memory: torch.Tensor, pins: Pins) -> None:
        self._memory, self._pins = memory, pins
        self._lanes: dict[torch.device, deque[Lane]] = {}
        self._held: Sequence[Placed] = ()
        self._clones: deque[Placed] = deque()
        self._versions: dict[str, tuple[torch.Tensor, int]] = {}
        self._is_staged = threading.Event()
        self._thread: Task[None] | None = None

    def start(
        self,
        loose: Sequence[Placed],
        held: Sequence[Placed],
        budget: int,
        watched: Mapping[str, torch.Tensor] | None,
    ) -> None:
        """Returns once the current stream may change the loose tensors.

        With `watched`, optimizers wait for the held ones, and a change to any of these is an error.
        """
        if budget:
            for earlier in list(runtime.part(_UnderWay)):  # Its clones count too.
                earlier.join()
        rest = self._clone(loose, budget) if budget else loose
        one_each = {tensor.get_device(): tensor for _, tensor in chain(loose, held)}
        for device in (tensor.device for tensor in one_each.values()):
            self._lanes[device] = deque([Lane(device), Lane(device)])
        for lane in self._all_lanes():
            if held:  # Later, its memory would have to wait for all that training has queued since.
                lane.scratch(BATCH_BYTES)
            lane.follow_caller()
        try:
            self._download(rest)
            for lane in () if held else self._all_lanes():
                with lane.submit():  # So the fence covers the clones, and any stream may go on.
                    pass
        finally:
            self._fence()
        if not (held or self._clones):
            self._lanes.clear()
            return
        self._held = held
        if is_watched := bool(held and watched):
            self._versions = {key: (own, write_count(own)) for key, own in (watched or {}).items()}
            _make_optimizers_wait()
        self._thread = Task(self._finish)
        runtime.part(_UnderWay)[self] = is_watched
        self._thread.start()

    def wait_staged(self) -> None:
        """Until the held tensors may change."""
        if self._thread:
            self._is_staged.wait()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def result(self) -> None:
        """Wait until the buffer has all values, or raise."""
        if self._thread:
            self._thread.result()

    def _clone(self, loose: Iterable[Placed], budget: int) -> list[Placed]:
        """Returns what does not fit."""
        rest = []
        for batch in batches(loose, min(max(budget // 16, BATCH_BYTES), _LARGEST_CLONE)):
            nbytes = batch.end - batch.start
            clone = device_memory(batch.device, nbytes) if nbytes <= budget else None
            if clone is None:
                budget = 0 if nbytes <= budget else budget  # A failure to allocate is slow.
                rest += batch.parts
                continue
            with torch.inference_mode():
                batch.gather(clone)
            self._clones.append((batch.start, clone))
            budget -= nbytes
        return rest

    def _finish(self) -> None:
        try:
            self._download(self._held)
            self._fence()
            self._check_promise()
            self._held, self._versions = (), {}
            self._is_staged.set()
            while self._clones:
                self._download([self._clones[0]])
                self._fence()
                self._clones.popleft()
        finally:
            try:
                self._fence()
            finally:
                self._held, self._versions, self._lanes = (), {}, {}
                self._clones.clear()
                self._is_staged.set()
                del runtime.part(_UnderWay)[self]

    def _download(self, tensors: Iterable[Placed]) -> None:
        for batch in batches(tensors, BATCH_BYTES):
            lanes, target = self._lanes[batch.device], self._memory[batch.start : batch.end]
            lanes.rotate()
            lanes[0].fence()
            download(lanes[0], batch, target, BATCH_BYTES, self._pins.split)

    def _all_lanes(self) -> Iterable[Lane]:
        return chain.from_iterable(self._lanes.values())

    def _fence(self) -> None:
        for lane in self._all_lanes():
            lane.fence()

    def _check_promise(self) -> None:
        changed = [key for key, (own, then) in self._versions.items() if write_count(own) != then]
        if changed:
            raise CheckpointingException(
                f"{abridge([*map(repr, changed)])} changed outside an optimizer's step while "
                "the snapshot was being taken, which overlap_staging=True forbids. Use "
                "device_memory_budget instead, which is safe in any training loop"
            )


@cache
def _make_optimizers_wait() -> None:
    """For good, since removing a hook fails a step that is running the hooks."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: object) -> None:
    for offload, is_watched in list(runtime.part(_UnderWay).items()):
        if is_watched:
            offload.wait_staged()
