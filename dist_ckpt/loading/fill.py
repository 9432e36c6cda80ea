"""Fills one rank's leaves from an opened checkpoint."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from types import MappingProxyType
from typing import Any

import torch

from ..device.uploads import Uploads
from ..errors import CheckpointCorruptError, CheckpointLayoutError, abridge
from ..geometry import Box
from ..memory import Cast, ShardMemory, can_cast, dtype_named, wait_for_devices
from ..planning.layout import OBJECT
from ..planning.matching import StrictHandling
from ..plugins.reading import ObjectRead, ReadJob
from ..plugins.tensor_read import TensorRead
from ..runtime import runtime
from ..serialization.decoding import Decoder
from ..state.kinds import ABSENT
from ..state.leaves import data_shape
from ..state.shards import LocalShards
from ..storage.store import Bytes
from ..subclasses import PLAIN_TYPES, plain_view
from .discover import Checkpoint
from .late_reads import reading_into


def placeholder_warnings(decoder: Decoder) -> list[str]:
    if not decoder.unknown:
        return []
    return [
        f"The checkpoint names {abridge(sorted(decoder.unknown))}, which loading does not allow, "
        "so such values are inert dist_ckpt.Placeholder objects. To restore them, import the "
        "enum, or pass the class to torch.serialization.add_safe_globals"
    ]


class ShardLoader:
    """The constructor checks the request and reads nothing; `fill` then reads."""

    def __init__(self, checkpoint: Checkpoint, shards: LocalShards, strict: StrictHandling) -> None:
        self._reader, matcher = checkpoint.serving(shards.layout)
        self._shards, self._guard = shards, checkpoint.store.guard
        self._sources, self.unexpected = matcher.match(shards.layout, strict)
        self.casts: list[Cast] = []
        self.nbytes = 0
        self._staged: dict[int, torch.Tensor] = {}  # The values for opaque tensors, by leaf.
        self.destinations: dict[int, ShardMemory] = {}  # By position in the layout.
        for position, spec in enumerate(shards.layout):
            if spec.dtype == OBJECT or self._sources[position] is None:
                continue
            leaf, stored = shards.leaf(position), self._reader.tensors[spec.key].dtype
            if type(leaf.data) in PLAIN_TYPES and not leaf.data.is_contiguous():
                _check_writable(spec.key, leaf.data)
            if stored != spec.dtype:
                if not can_cast(dtype_named(stored), leaf.dtype):
                    raise CheckpointLayoutError(
                        f"{spec.key!r} is stored as {stored}, which cannot be cast to {spec.dtype}"
                    )
                self.casts.append(Cast(spec.key, dtype_named(stored), leaf.dtype))

    def bytes_to_allocate(self) -> int:
        leaves = ((spec, self._shards.leaf(at).data) for at, spec in enumerate(self._shards.layout))
        return sum(
            spec.box.volume * spec.itemsize
            for spec, data in leaves
            if spec.box and spec.dtype != OBJECT and (data is None or data.is_meta)
        )

    def fill(
        self,
        decoder: Decoder,
        memory_budget: int,
        parts: Mapping[int, Sequence[Box]] = MappingProxyType({}),
        *,
        blocking_copies: bool = False,
    ) -> list[Any]:
        """The value of each leaf; ABSENT where the checkpoint lacks it.

        Of the positions in `parts`, only those boxes are read. Call `finish` once all are whole.
        """
        shards = self._shards
        values: list[Any] = [ABSENT] * len(shards.leaves)
        tensors: list[torch.Tensor] = []
        reads: list[TensorRead] = []
        padded: list[ShardMemory] = []
        objects: dict[int, ObjectRead] = {}
        uploads = None
        with runtime.pausing_collector(shards.are_plain):
            for position, (spec, sources) in enumerate(
                zip(shards.layout, self._sources, strict=True)
            ):
                number = shards.leaf_at[position]
                if sources is None:
                    continue
                if spec.dtype == OBJECT:
                    objects[number] = ObjectRead(spec.object_name)
                    continue
                if values[number] is ABSENT:
                    values[number] = _destination(shards.leaves[number])
                    tensors.append(values[number])
                    if type(data := values[number]) not in PLAIN_TYPES and plain_view(data) is None:
                        self._staged[number] = torch.empty(
                            data.shape, dtype=data.dtype, device="cpu"
                        )
                if spec.box is not None:
                    memory = shards.memory(
                        position, self._staged.get(number, values[number]), spec.box
                    )
                    if uploads is None and memory.tensor.is_cuda and not blocking_copies:
                        uploads = Uploads(memory.tensor.device)
                    dtype = dtype_named(self._reader.tensors[spec.key].dtype)
                    chunks = self._reader.chunks(spec.key)
                    regions: Sequence[tuple[int, Box]] = sources.regions
                    if position in parts:
                        self.destinations[position] = memory
                        met = (
                            (at, box.intersect(part))
                            for at, box in regions
                            for part in parts[position]
                        )
                        regions = [(at, box) for at, box in met if box]
                    for index, region in regions:
                        where = index, chunks[index], region
                        reads.append(TensorRead(spec.key, *where, dtype, memory, _uploads=uploads))
                    if sources.padded:
                        padded.append(memory)

        wait_for_devices(tensors)
        with reading_into(tensors, self._guard):
            for memory in padded:
                memory.zero()
            wait_for_devices(memory.tensor for memory in padded)
            job = ReadJob(reads, [*objects.values()], decoder.verify, memory_budget, uploads)
            with closing(uploads) if uploads else nullcontext():
                self._reader.read(job)
            wait_for_devices(tensors)
        for tensor_read in reads:
            tensor_read.check_filled()
            self.nbytes += tensor_read.region.volume * tensor_read.dtype.itemsize
        # Autograd cannot see writes to raw memory, and would use stale saved tensors unawares.
        torch.autograd.graph.increment_version(tensors)
        for number, read in objects.items():
            archive = read.take()
            self.nbytes += len(archive)
            values[number] = _decode_object(read, archive, decoder)
        return values

    def finish(self) -> None:
        """Give each opaque tensor its values in one `copy_`, since its scale may depend on all."""
        while self._staged:
            number, values = self._staged.popitem()
            if values.numel():
                with torch.no_grad():
                    data = self._shards.leaves[number].data
                    data.copy_(values.to(data.device))


def _check_writable(key: str, data: torch.Tensor) -> None:
    if any(size > 1 and not stride for size, stride in zip(data.shape, data.stride(), strict=True)):
        raise CheckpointLayoutError(
            f"The data of {key!r} is an expanded tensor, whose elements share memory; clone() it"
        )


def _destination(leaf: Any) -> torch.Tensor:
    data: torch.Tensor | None = leaf.data
    if data is None or data.is_meta:
        return torch.empty(data_shape(leaf), dtype=leaf.dtype, device="cpu")
    return data


def _decode_object(read: ObjectRead, data: Bytes, decoder: Decoder) -> Any:
    what = f"The object {read.key!r}" + (f" in {read.origin}" if read.origin else "")
    wrapped = decoder.decode(io.BytesIO(data), what)
    if not isinstance(wrapped, list) or len(wrapped) != 1:
        raise CheckpointCorruptError(f"{what} is not stored as a list of one")
    return wrapped[0]
