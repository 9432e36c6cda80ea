"""Writes torch_dist and zarr checkpoints, through `save`."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import torch

from dist_ckpt import Box, SaveShardedStrategy, ShardedObject, StreamedTensor, save
from dist_ckpt.state.notes import NOTES

# In a checkout, mypy knows that package only as `strategies`.
from dist_ckpt.strategies import torch_dist, zarr  # type: ignore[import-not-found]

from .contents import ConversionPlan
from .destination import Destination
from .selection import array_key
from .sidecars import SidecarFiles
from .source import Meter, Piece, Progress
from .staging import Staging
from .team import Team

FORMATS = ("torch_dist", "zarr")

# Chunks up to this size are read along with their neighbours, and then copied.
_SMALL_CHUNK_BYTES = 1 << 20
_BATCHES_KEPT = 4
_LARGEST_ZARR_CHUNK = 4 << 20


def write_sharded(
    contents: ConversionPlan,
    boxes: Mapping[str, Sequence[Box]],
    backend: str,
    destination: Destination,
    team: Team,
    progress: Progress,
    timeout: float | None,
) -> list[str]:
    """Store each tensor in the given boxes. Returns what was left out."""
    source, staging = contents.source, Staging(destination.store)
    sidecars = team.each(lambda: SidecarFiles(source, contents.cast_to))
    team.on_first(lambda: check_destination(contents, destination))
    state = team.each(lambda: _state(contents, boxes, team, progress))
    if notes := contents.notes.renamed(contents.names):
        state[NOTES] = notes
    with staging.running(team):
        team.on_first(lambda: sidecars.draft(staging))
        save(
            state,
            destination.address,
            _strategy(backend, source.piece_bytes),
            overwrite=destination.overwrite,
            metrics=source.checkpoint.metrics,
            keep_placeholders=True,
            process_group=team.group,
            timeout=timeout,
            storage_options=destination.storage_options,
            preprocess_common_before_consistancy_check=lambda _: {},  # All ranks read the same.
        )
        team.on_first(lambda: sidecars.publish(staging))
    nesting = contents.nesting_lost(contents.sharded_keys)
    left_out = nesting + contents.notes.lost(contents.names, carried=True)
    left_out += sidecars.left_out(travel=True)
    if source.checkpoint.backend == "torch_dist" and nesting and contents.common:
        left_out.append("DCP's items for plain values; dcp.load cannot read them from common.pt")
    return left_out


def check_destination(contents: ConversionPlan, destination: Destination) -> None:
    destination.check(FORMATS, Staging(destination.store).leftovers())
    destination.spare(contents.source, [".metadata", "common.pt", "metadata.json"])


def _strategy(backend: str, piece_bytes: int) -> SaveShardedStrategy:
    strategy: SaveShardedStrategy = (
        zarr.ZarrSaveShardedStrategy(chunk_bytes=min(_LARGEST_ZARR_CHUNK, piece_bytes // 3))
        if backend == "zarr"
        else torch_dist.TorchDistSaveShardedStrategy(
            thread_count=2, per_thread_copy_ahead=piece_bytes
        )
    )
    return strategy


def _state(
    contents: ConversionPlan, boxes: Mapping[str, Sequence[Box]], team: Team, progress: Progress
) -> dict[object, object]:
    source, names = contents.source, contents.names
    chunks = [
        Piece(key, box)
        for key in contents.sharded_keys
        for box in boxes[key] or [source.whole(key).box]
    ]
    own = team.share(chunks, source.nbytes)
    feeder = _Feeder(contents, own, Meter(progress, sum(map(source.nbytes, own))))
    leaves: list[object] = [
        StreamedTensor(
            names[key], contents.dtypes[key], source.shapes[key], box, partial(feeder.fill, key)
        )
        for key, box in own
    ]
    for name, data in source.read_objects(team.share(contents.object_keys, lambda _: 0)).items():
        leaf = ShardedObject.empty_from_unique_key(name)
        leaf.key, leaf.data = names[array_key(name)], data
        leaves.append(leaf)
    state = copy.copy(contents.common_with_tensors())
    if leaves:
        state[object()] = leaves  # No key of the common state can be the same.
    return state


class _Feeder:
    """Gives writer threads what they ask for. Each goes through a run of the chunks in order."""

    def __init__(self, contents: ConversionPlan, chunks: Sequence[Piece], meter: Meter) -> None:
        self._contents, self._source, self._meter = contents, contents.source, meter
        counts: dict[str, int] = defaultdict(int)
        for key, _ in chunks:
            counts[key] += 1
        small = (
            self._source.whole(key)
            for key, count in counts.items()
            if 0
            < self._source.tensor_bytes(key)
            <= min(self._source.piece_bytes, count * _SMALL_CHUNK_BYTES)
        )
        self._batches = list(self._source.batches(small))
        self._batch_of = {key: n for n, batch in enumerate(self._batches) for key, _ in batch}
        self._batch = lru_cache(_BATCHES_KEPT)(self._read_batch)

    def fill(self, key: str, box: Box, out: torch.Tensor) -> None:
        source, contents = self._source, self._contents
        if key in self._batch_of:
            values = self._batch(self._batch_of[key])[key]
            if box.sizes != values.shape:
                values = values[box.slices_in(source.whole(key).box)]
            contents.cast(key, values, out)
        elif out.dtype == source.dtypes[key]:
            source.checkpoint.read_tensor(key, box, out)
        else:
            for _, part in contents.split(Piece(key, box)):
                contents.cast(
                    key, source.checkpoint.read_tensor(key, part), out[part.slices_in(box)]
                )
        self._meter.advance(source.nbytes(Piece(key, box)))

    def _read_batch(self, number: int) -> dict[str, torch.Tensor]:
        batch = self._batches[number]
        values = self._source.read(batch)
        return {piece.key: tensor for piece, tensor in zip(batch, values, strict=True)}
