"""Copies a rank's share of a save into a staging buffer."""

from __future__ import annotations

import ctypes
import pickle
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..background.buffers import Buffer, BufferPool
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException
from ..memory import copy_values, is_raw
from ..planning.layout import OBJECT, Layout
from ..planning.plan import RankPlan
from ..planning.writers import Assignment
from ..runtime import runtime
from ..serialization.encoding import MemberData, TensorBytes
from ..storage.store import Bytes
from .local_state import LocalState, TensorPart
from .prepare import PreparedSave
from .staged_write import StagedWrite, TensorRow

_ALIGNMENT = 64
_LARGE_COPY_BYTES = 1 << 20


class _Arrangement(NamedTuple):
    """Where a plan's tensors lie in the buffer."""

    spans: dict[tuple[int, int], Assignment]
    rows: bytes
    end: int


class _Arrangements(deque[tuple[str, _Arrangement]]):
    def __init__(self) -> None:
        super().__init__(maxlen=4)  # As many as there are cached plans.


def _arrange(plan: RankPlan, layout: Layout, recent: _Arrangements) -> _Arrangement:
    if known := dict(recent).get(plan.plan_id):
        return known
    rows: list[TensorRow] = []
    spans = {}
    end = 0
    for position, box in plan.writes:
        spec = layout[position]
        if spec.dtype != OBJECT:
            start = end + -end % _ALIGNMENT
            end = start + box.volume * spec.itemsize
            rows.append((spec.key, spec.dtype, spec.shape, *box, start, end))
            spans[start, end] = Assignment(position, box)
    arrangement = _Arrangement(spans, pickle.dumps(rows), end)
    recent.append((plan.plan_id, arrangement))
    return arrangement


class Snapshot:
    """Holds a buffer from its constructor until `release`."""

    def __init__(self, operation: CollectiveCall, save: PreparedSave, contents: LocalState) -> None:
        folder, self._pool = save.folder, save.options.buffers or runtime.part(BufferPool)
        options, writes = save.options, save.rank_plan.writes
        arrangement = _arrange(save.rank_plan, contents.layout, operation.group.part(_Arrangements))
        objects = contents.object_chunks(writes)
        common = contents.common_members(folder)
        self.nbytes = sum(end - start for start, end in arrangement.spans)
        self.nbytes += sum(chunk.nbytes for chunk in objects)
        needed = arrangement.end + sum(chunk.nbytes for chunk in objects)
        needed += sum(map(len, common.values())) + _ALIGNMENT * len(common)
        self._events: list[torch.cuda.Event] = []
        self._sources: list[torch.Tensor] = []
        self._end = arrangement.end
        self.buffer = self._pool.acquire(needed, options.max_in_flight, operation.timeout)
        self._held = [self.buffer]
        try:
            common_spans = self._copy_common(common)
            rest = self._copy_whole_tensors(contents, arrangement)
            self._copy_tensors(contents.tensor_parts(list(rest.values())), list(rest))
            self.staged_write = StagedWrite(
                options.strategy,
                save.guard.store.address(),
                options.storage_options,
                folder,
                operation.rank,
                operation.timeout,
                save.rank_plan.note,
                arrangement.rows,
                [(chunk.key, *self._append(chunk.pieces())) for chunk in objects],
                common_spans,
                save.finite,
                contents.flat_cells,
            )
            if not options.overlap_staging:
                self.wait()
        except BaseException:
            self.release()
            raise

    def wait(self) -> None:
        """Returns once the copies from CUDA devices are done."""
        for event in self._events:
            event.synchronize()
        self._sources = []

    def release(self) -> None:
        try:
            self.wait()
        finally:
            while self._held:
                self._pool.release(self._held.pop())

    def _append(self, pieces: Iterable[Bytes]) -> tuple[int, int]:
        start = self._end
        for piece in pieces:
            self.buffer.memory[self._end : self._end + len(piece)] = piece
            self._end += len(piece)
        return start, self._end

    def _copy_common(self, members: Mapping[str, MemberData]) -> dict[str, tuple[int, int]]:
        """Never overlapped with training, which may change a plain value at any time."""
        memory, base, end = self.buffer.memory, _address(self.buffer), self._end
        use_threads = torch.get_num_threads() > 1
        spans, copies = {}, []
        for name, data in members.items():
            size = len(data)
            start = end + -end % _ALIGNMENT
            end = start + size
            spans[name] = start, end
            if not isinstance(data, TensorBytes):
                memory[start:end] = data
            elif data.address and not (use_threads and size >= _LARGE_COPY_BYTES):
                ctypes.memmove(base + start, data.address, size)
            elif size:
                copies.append((memory[start:end], data.tensor.detach()))
        self._end = end
        self._copy_values(copies)
        self.wait()
        return spans

    def _copy_whole_tensors(
        self, contents: LocalState, arrangement: _Arrangement
    ) -> dict[tuple[int, int], Assignment]:
        """Small plain tensors go by address, as views would cost more than the copy.

        Returns what is left.
        """
        base = _address(self.buffer)
        rest = {}
        for (start, end), assignment in arrangement.spans.items():
            data = contents.whole_data(*assignment)
            if data is not None and data.nbytes == end - start < _LARGE_COPY_BYTES and is_raw(data):
                ctypes.memmove(base + start, data.data_ptr(), end - start)
            else:
                rest[start, end] = assignment
        return rest

    def _copy_tensors(self, parts: Iterable[TensorPart], spans: Sequence[tuple[int, int]]) -> None:
        memory = self.buffer.memory
        use_threads = torch.get_num_threads() > 1
        copies = []
        for (_, shard, box), (start, end) in zip(parts, spans, strict=True):
            source = shard.memory(box)
            if source is not None and not (use_threads and end - start >= _LARGE_COPY_BYTES):
                # Unlike an assignment between views, numpy lets go of the GIL.
                np.copyto(
                    np.frombuffer(memory[start:end], np.uint8), np.frombuffer(source, np.uint8)
                )
            else:
                copies.append((memory[start:end], shard.view(box)))
        self._copy_values(copies)

    def _copy_values(self, sources: Iterable[tuple[memoryview, torch.Tensor]]) -> None:
        on_cuda = defaultdict(list)
        for memory, source in sources:
            target = torch.frombuffer(memory, dtype=source.dtype).view(source.shape)
            if source.is_cuda:
                on_cuda[source.device].append((target, source))
            else:
                copy_values(target, source)
        for device, copies in on_cuda.items():
            self._copy_from_cuda(device, copies)

    def _copy_from_cuda(
        self, device: torch.device, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            _pin(self.buffer)
            try:
                for target, source in copies:
                    # The allocator must not hand this memory out while the copy is under way.
                    self._sources.append(source)
                    copy_values(target, source, non_blocking=True)
            finally:
                self._events.append(stream.record_event())


def _address(buffer: Buffer) -> int:
    return torch.frombuffer(buffer.memory, dtype=torch.uint8).data_ptr()


def _pin(buffer: Buffer) -> None:
    """Without pinning, which a file's pages do not allow, copies are slower but still right."""
    if buffer.unpin is not None or not buffer.is_memory:
        return
    runtime: Any = torch.cuda.cudart()
    address = _address(buffer)
    for_all_devices = 1  # cudaHostRegisterPortable
    if status := int(runtime.cudaHostRegister(address, buffer.capacity, for_all_devices)):
        raise CheckpointingException(
            f"Cannot pin {buffer.capacity} bytes for the snapshot (CUDA error {status}); lower "
            "max_in_flight, or save synchronously"
        )
    buffer.unpin = partial(runtime.cudaHostUnregister, address)
