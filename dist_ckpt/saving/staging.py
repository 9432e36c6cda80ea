"""Copies a rank's share of a save into a staging buffer."""

from __future__ import annotations

import copy
import ctypes
import pickle
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..background.buffers import Buffer, BufferPool
from ..device.downloads import ALIGNMENT, Placed, batches, copy_one_by_one
from ..device.offload import BATCH_BYTES, FREE_CLONE_BYTES, Offload
from ..device.pinning import Pins
from ..distributed.rounds import CollectiveCall
from ..memory import PLAIN_TYPES, copy_values, is_raw
from ..planning.layout import OBJECT, Layout
from ..planning.plan import RankPlan
from ..planning.writers import Assignment
from ..runtime import runtime
from ..serialization.encoding import MemberData, TensorBytes
from ..storage.store import Bytes
from .local_state import LocalState
from .prepare import PreparedSave, SaveOptions
from .staged_write import BufferLayout, TensorRow

_LARGE_COPY_BYTES = 1 << 20


class _Arrangement(NamedTuple):
    """Where a plan's tensors lie in the buffer."""

    spans: dict[tuple[int, int], Assignment]
    rows: bytes
    end: int


class _Arrangements(deque[tuple[object, _Arrangement]]):
    def __init__(self) -> None:
        super().__init__(maxlen=4)  # As many as there are cached plans.


def _arrange(plan: RankPlan, layout: Layout, on_cuda: bytes, recent: _Arrangements) -> _Arrangement:
    """CUDA tensors lie together, so that small ones can cross the bus together."""
    if known := dict(recent).get((plan.plan_id, on_cuda)):
        return known
    rows: dict[Assignment, TensorRow] = {}
    spans = {}
    end = 0
    writes = [write for write in plan.writes if layout[write.position].dtype != OBJECT]
    for write in sorted(writes, key=lambda own: on_cuda[own.position]) if on_cuda else writes:
        spec = layout[write.position]
        start = end + -end % ALIGNMENT
        end = start + write.box.volume * spec.itemsize
        rows[write] = (spec.key, spec.dtype, spec.shape, *write.box, start, end)
        spans[start, end] = write
    arrangement = _Arrangement(spans, pickle.dumps([rows[write] for write in writes]), end)
    recent.append(((plan.plan_id, on_cuda), arrangement))
    return arrangement


class Snapshot:
    """Holds a buffer from its constructor until `release`."""

    def __init__(self, operation: CollectiveCall, save: PreparedSave, local: LocalState) -> None:
        folder, self._pool = save.folder, save.options.buffers or runtime.part(BufferPool)
        options, recent = save.options, operation.group.part(_Arrangements)
        arrangement = _arrange(save.rank_plan, local.layout, local.on_cuda(), recent)
        objects = local.object_chunks(save.rank_plan.writes)
        common = local.common_members(folder)
        self.nbytes = sum(end - start for start, end in arrangement.spans)
        self.nbytes += sum(chunk.nbytes for chunk in objects)
        needed = arrangement.end + sum(chunk.nbytes for chunk in objects)
        needed += sum(map(len, common.values())) + ALIGNMENT * len(common)
        self._offload: Offload | None = None
        self._end = arrangement.end
        self.buffer = self._pool.acquire(needed, options.max_in_flight, operation.timeout)
        self._held = [self.buffer]
        try:
            common_spans, plain = self._copy_common(common)
            shards = self._copy_tensors(local, arrangement)
            object_spans = [(chunk.key, *self._append(chunk.pieces())) for chunk in objects]
            self.layout = BufferLayout(
                arrangement.rows, object_spans, common_spans, local.flat_cells
            )
            if shards or plain:
                self._copy_from_cuda(shards, plain, options)
        except BaseException:
            self.release()
            raise

    def share(self) -> Snapshot:
        """The same values for another job. The buffer is free once both have released it."""
        other = copy.copy(self)
        other._held = [self._pool.share(self.buffer)]
        return other

    def wait_staged(self) -> None:
        """Returns once the caller's tensors may change."""
        if self._offload:
            self._offload.wait_staged()

    def wait(self) -> None:
        """Returns once the buffer has all values, or raises."""
        if self._offload:
            self._offload.result()

    def release(self) -> None:
        if self._offload:
            self._offload.join()
        while self._held:
            self._pool.release(self._held.pop())

    def _append(self, pieces: Iterable[Bytes]) -> tuple[int, int]:
        start = self._end
        for piece in pieces:
            self.buffer.memory[self._end : self._end + len(piece)] = piece
            self._end += len(piece)
        return start, self._end

    def _copy_common(
        self, members: Mapping[str, MemberData]
    ) -> tuple[dict[str, tuple[int, int]], list[Placed]]:
        """Returns where each member lies, and the CUDA tensors, which are left."""
        memory, base, end = self.buffer.memory, self.buffer.address, self._end
        use_threads = torch.get_num_threads() > 1
        spans, left = {}, []
        for name, data in members.items():
            size = len(data)
            start = end + -end % ALIGNMENT
            end = start + size
            spans[name] = start, end
            if not isinstance(data, TensorBytes):
                memory[start:end] = data
            elif data.address and not (use_threads and size >= _LARGE_COPY_BYTES):
                ctypes.memmove(base + start, data.address, size)
            elif size:
                left += self._copy_unless_cuda(start, data.tensor.detach())
        self._end = end
        return spans, left

    def _copy_tensors(self, local: LocalState, arrangement: _Arrangement) -> list[Placed]:
        """Returns the CUDA tensors, which are left. Views would cost more than a small copy."""
        memory, base = self.buffer.memory, self.buffer.address
        use_threads = torch.get_num_threads() > 1
        left: list[Placed] = []
        wholes = local.whole_data(arrangement.spans.values())
        for ((start, end), write), data in zip(arrangement.spans.items(), wholes, strict=True):
            if data is not None and data.nbytes == end - start and type(data) in PLAIN_TYPES:
                if data.is_cuda:
                    left.append((start, data))
                    continue
                if end - start < _LARGE_COPY_BYTES and is_raw(data):
                    ctypes.memmove(base + start, data.data_ptr(), end - start)
                    continue
            [(_, shard, box)] = local.tensor_parts([write])
            source = shard.memory(box)
            if source is not None and not (use_threads and end - start >= _LARGE_COPY_BYTES):
                # Unlike an assignment between views, numpy lets go of the GIL.
                target = np.frombuffer(memory[start:end], np.uint8)
                np.copyto(target, np.frombuffer(source, np.uint8))
            else:
                left += self._copy_unless_cuda(start, shard.view(box))
        return left

    def _copy_unless_cuda(self, start: int, source: torch.Tensor) -> list[Placed]:
        if source.is_cuda:
            return [(start, source)]
        target = torch.frombuffer(
            self.buffer.memory[start : start + source.nbytes], dtype=source.dtype
        )
        copy_values(target.view(source.shape), source)
        return []

    def _copy_from_cuda(
        self, shards: Sequence[Placed], plain: Sequence[Placed], options: SaveOptions
    ) -> None:
        memory, tensors = torch.frombuffer(self.buffer.memory, dtype=torch.uint8), [*shards, *plain]
        if options.blocking_copies:
            for batch in batches(tensors, BATCH_BYTES):
                copy_one_by_one(batch, memory[batch.start : batch.end])
            return
        self._offload = Offload(memory, pin(self.buffer, tensors[0][1].device))
        budget = options.device_memory_budget
        if options.promise:
            promise = options.promise()
            held = [own for own in tensors if own[1].data_ptr() in promise.addresses]
            loose = [own for own in tensors if own[1].data_ptr() not in promise.addresses]
            self._offload.start(loose, held, max(budget, FREE_CLONE_BYTES), promise.tensors)
        elif options.overlap_staging:  # Training may change a plain value at any time.
            self._offload.start(plain, shards, budget, None)
        else:
            self._offload.start(tensors, (), budget, None)


def pin(buffer: Buffer, device: torch.device) -> Pins:
    """Without pinning, which a file's pages do not allow, copies are slower but still right."""
    pins = buffer.pins = buffer.pins or Pins(buffer.address, device)
    if buffer.is_memory:
        pins.extend(buffer.capacity)
    return pins
