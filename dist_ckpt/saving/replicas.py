"""Checks that the copies of a shard hold the same data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch

from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointLayoutError, abridge, name_ranks
from ..geometry import Box
from ..memory import tensor_bytes
from ..planning.writers import Assignment, Samples
from ..serialization.fingerprint import digest
from .local_state import LocalState

_PHASE = "comparing replicas"
_Digests = list[tuple[str, Box, bytes]]


def compare_whole(
    operation: CollectiveCall, local: LocalState, regions: Sequence[Assignment]
) -> None:
    advice = "check replica_id, and that tied weights are in step"
    operation.gather_and_decide(_PHASE, partial(local.digests, regions), partial(_compare, advice))


def compare_samples(operation: CollectiveCall, local: LocalState, samples: Samples) -> None:
    """Each rank sends one number. Their sum is zero if all copies agree."""
    digests: _Digests = []

    def weighted_sum() -> int:
        digests.extend(_sample_digests(local, samples.regions))
        numbers = (int.from_bytes(value, "little") for _, _, value in digests)
        return sum(map(int.__mul__, samples.weights, numbers))

    if operation.gather_and_decide(_PHASE, weighted_sum, lambda sums: sum(sums)):
        advice = (
            "tensors of modules and optimizers that several ranks hold under one key count as "
            "replicas. Use DTensors, ShardedTensors or distinct keys if they are not, "
            "PerRank to store each rank's own, or validate_access_integrity=False to store any "
            "one of them"
        )
        operation.gather_and_decide(_PHASE, lambda: digests, partial(_compare, advice))


def _sample_digests(local: LocalState, regions: Sequence[Assignment]) -> _Digests:
    parts = list(local.tensor_parts(regions))
    memories = [shard.memory(box) for _, shard, box in parts]
    # One copy for each device and dtype, since a copy from a GPU costs the same whatever its size.
    elsewhere: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for number, (_, shard, _) in enumerate(parts):
        if memories[number] is None:
            elsewhere[shard.tensor.device, shard.tensor.dtype].append(number)
    for numbers in elsewhere.values():
        views = [parts[number].shard.view(parts[number].box).reshape(-1) for number in numbers]
        rest = tensor_bytes(torch.cat(views))
        for number, view in zip(numbers, views, strict=True):
            memories[number], rest = rest[: view.nbytes], rest[view.nbytes :]
    return [
        (
            spec.key,
            box,
            digest([f"{spec.key}{box.offsets}".encode(errors="replace"), memory or b""]),
        )
        for (spec, _, box), memory in zip(parts, memories, strict=True)
    ]


def _compare(advice: str, digests: list[_Digests]) -> None:
    versions: dict[tuple[str, Box], dict[bytes, list[int]]] = defaultdict(dict)
    for rank, own in enumerate(digests):
        for key, region, value in own:
            versions[key, region].setdefault(value, []).append(rank)
    differing = [
        f"{key!r}, region {region}: {' against '.join(map(name_ranks, ranks.values()))}"
        for (key, region), ranks in versions.items()
        if len(ranks) > 1
    ]
    if differing:
        raise CheckpointLayoutError(
            f"Replicas hold different data; {advice}:\n  " + abridge(differing, separator="\n  ")
        )
