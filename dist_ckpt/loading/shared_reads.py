"""Hands what one replica has read to the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import torch

from ..distributed.bulk import BulkLink
from ..distributed.rounds import CollectiveCall
from ..geometry import Box, split_by_volume
from ..memory import ShardMemory, allocate, copy_values, wait_for_devices
from ..planning.readers import Transfer, Transfers

_ALIGNMENT = 16
_LARGEST_BATCH = 8 << 20  # Larger ones are no faster, and leave the CPU's cache.
_SMALLEST_BATCH = 4096

_Batch = list[tuple[torch.Tensor, int]]  # Views of shards, each with its start in the buffer.


def own_parts(transfers: Transfers, rank: int) -> dict[int, list[Box]]:
    """For each shared position of the layout, the boxes that this rank reads itself."""
    parts: dict[int, list[Box]] = defaultdict(list)
    for group in transfers.values():
        for reader, position, box in group:
            parts[position] += [box] if reader == rank else []
    return parts


def exchange_parts(
    operation: CollectiveCall,
    transfers: Transfers,
    shards: Mapping[int, ShardMemory],
    memory_budget: int,
) -> None:
    """`memory_budget` must be the same on all ranks."""
    capacity = max(_SMALLEST_BATCH, min(memory_budget, _LARGEST_BATCH))
    buffer, _ = allocate(capacity)
    for ranks, group in transfers.items():
        with closing(BulkLink(operation, ranks)) as link:
            for reader, batch, length in _batches(group, shards, capacity):
                slots = [
                    (view, buffer[start : start + view.nbytes].view(view.dtype).view(view.shape))
                    for view, start in batch
                ]
                for view, slot in slots if reader == operation.rank else ():
                    copy_values(slot, view)
                link.broadcast(buffer[:length], reader)
                for view, slot in slots if reader != operation.rank else ():
                    copy_values(view, slot)
    wait_for_devices(shard.tensor for shard in shards.values())


def _batches(
    group: Sequence[Transfer], shards: Mapping[int, ShardMemory], capacity: int
) -> Iterator[tuple[int, _Batch, int]]:
    batch: _Batch = []
    sender = end = 0
    for reader, position, box in group:
        shard = shards[position]
        for part in split_by_volume(box, capacity // shard.tensor.itemsize):
            view = shard.view(part)
            start = end + -end % _ALIGNMENT
            if batch and (reader != sender or start + view.nbytes > capacity):
                yield sender, batch, end
                batch, start = [], 0
            batch.append((view, start))
            sender, end = reader, start + view.nbytes
    if batch:
        yield sender, batch, end
