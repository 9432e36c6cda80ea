"""Writes torch_dist and zarr checkpoints, through the streaming rewrite."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch
from torch.distributed import ProcessGroup

from dist_ckpt import Box, CheckpointLayoutError, StreamedTensor
from dist_ckpt.api.rewrite import rewrite
from dist_ckpt.commit.files import leftover_drafts
from dist_ckpt.commit.record import COMMON_PT, DCP_METADATA, MEGATRON_JSON
from dist_ckpt.state.notes import NOTES

# In a checkout, mypy knows that package only as `strategies`.
from dist_ckpt.strategies import torch_dist, zarr  # type: ignore[import-not-found]

from .conversion_plan import ConversionPlan
from .destination import Destination
from .ranks import ToolCall, own_share
from .source import Meter, Piece, Progress

FORMATS = ("torch_dist", "zarr")

# Chunks up to this size are read along with their neighbours, and then copied.
_SMALL_CHUNK_BYTES = 1 << 20
_BATCHES_KEPT = 4
_LARGEST_ZARR_CHUNK = 4 << 20


def write_sharded(
    contents: ConversionPlan,
    boxes: Callable[[str], Sequence[Box]],
    backend: str,
    destination: Destination,
    call: ToolCall,
    progress: Progress,
    process_group: ProcessGroup | None,
) -> list[str]:
    """Store each tensor in the boxes given for its key. Returns what was left out."""
    source, sidecars, names = contents.source, contents.sidecars, contents.names

    def own_state() -> tuple[list[StreamedTensor], dict[str, Any], dict[Any, Any]]:
        keys = contents.sharded_keys
        chunks = [Piece(key, box) for key in keys for box in boxes(key) or [source.whole(key).box]]
        own = own_share(call, chunks, source.nbytes)
        fill = _Feeder(contents, own, Meter(progress, sum(map(source.nbytes, own)))).fill
        tensors = [
            StreamedTensor(names[k], contents.dtypes[k], source.shapes[k], box, partial(fill, k))
            for k, box in own
        ]
        stored = source.read_objects(own_share(call, contents.object_keys))
        objects = {contents.object_name(key): value for key, value in stored.items()}
        return tensors, objects, contents.common_with_tensors()

    call.run_on_first("checking the destination", lambda: check_destination(contents, destination))
    tensors, objects, common = call.run_on_all("reading values", own_state)
    with ExitStack() as stack:
        call.run_on_first("copying files", lambda: sidecars.draft(destination.store, stack))
        rewrite(
            destination.address,
            _strategy(backend, source.piece_bytes),
            tensors=tensors,
            objects=objects,
            common=common,
            notes=contents.notes.renamed(names),
            overwrite=destination.overwrite,
            metrics=source.metrics,
            process_group=process_group,
            **destination.storage.keywords,
        )
        call.run_on_first("publishing", sidecars.publish)
    nesting = contents.nesting_lost(contents.sharded_keys)
    left_out = nesting + contents.notes.lost(contents.names, carried=True)
    left_out += sidecars.left_out(travel=True)
    if source.checkpoint.backend == "torch_dist" and nesting and contents.common:
        left_out.append("DCP's items for plain values; dcp.load cannot read them from common.pt")
    return left_out


def check_destination(contents: ConversionPlan, destination: Destination) -> None:
    if NOTES in contents.common:
        raise CheckpointLayoutError(f"A save reserves the key {NOTES!r}; use --exclude")
    destination.check(FORMATS, leftover_drafts(destination.store))
    destination.spare(contents.source, [DCP_METADATA, COMMON_PT, MEGATRON_JSON])


def _strategy(backend: str, piece_bytes: int) -> Any:
    if backend == "zarr":
        return zarr.ZarrSaveShardedStrategy(chunk_bytes=min(_LARGEST_ZARR_CHUNK, piece_bytes // 3))
    return torch_dist.TorchDistSaveShardedStrategy(
        thread_count=2, per_thread_copy_ahead=piece_bytes
    )


class _Feeder:
    """Gives writer threads what they ask for. Each goes through a run of the chunks in order."""

    def __init__(self, contents: ConversionPlan, chunks: Sequence[Piece], meter: Meter) -> None:
        source = contents.source
        self._contents, self._source, self._meter = contents, source, meter
        small = (
            source.whole(key)
            for key, count in Counter(key for key, _ in chunks).items()
            if 0 < source.tensor_bytes(key) <= min(source.piece_bytes, count * _SMALL_CHUNK_BYTES)
        )
        self._batches = list(source.batches(small))
        self._batch_of = {key: n for n, batch in enumerate(self._batches) for key, _ in batch}
        self._batch = lru_cache(_BATCHES_KEPT)(self._read_batch)
        # Reused, since malloc would keep many freed ones for each thread.
        self._buffers: list[torch.Tensor] = []

    def fill(self, key: str, box: Box, out: torch.Tensor) -> None:
        source, contents = self._source, self._contents
        if key in self._batch_of:
            values = self._batch(self._batch_of[key])[key]
            if box.sizes != values.shape:
                values = values[box.slices_in(source.whole(key).box)]
            contents.cast(key, values, out)
        elif out.dtype == source.dtypes[key]:
            source.read_into([(Piece(key, box), out)])
        else:
            try:
                buffer = self._buffers.pop()
            except IndexError:
                buffer = source.new_buffer()
            for part in contents.split(Piece(key, box)):
                [values] = source.read([part], buffer)
                contents.cast(key, values, out[part.box.slices_in(box)])
            self._buffers.append(buffer)
        self._meter.advance(source.nbytes(Piece(key, box)))

    def _read_batch(self, number: int) -> dict[str, torch.Tensor]:
        batch = self._batches[number]
        values = self._source.read(batch)
        return {piece.key: tensor for piece, tensor in zip(batch, values, strict=True)}
