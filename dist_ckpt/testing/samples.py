"""Tensors whose every element depends on key, position and step, and ways to shard them."""

from __future__ import annotations

import zlib
from itertools import pairwise
from typing import Any

import torch

from ..geometry import Shape
from ..memory import same_bits
from ..state.leaves import ShardedObject, ShardedTensor


def values(
    key: str, shape: Shape, dtype: torch.dtype = torch.float32, step: int = 0
) -> torch.Tensor:
    """Random bits, so NaNs and denormals are among them."""
    count = torch.Size(shape).numel() * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{key} {step}".encode()))
    limit = 2 if dtype is torch.bool else 256
    bits = torch.randint(limit, (count,), dtype=torch.uint8, generator=generator)
    return bits.view(dtype).view(shape)


def slab(
    key: str, whole: torch.Tensor, axis: int, start: int, stop: int, **fields: Any
) -> ShardedTensor:
    """An uneven shard that is a view of `whole`."""
    data = whole.narrow(axis, start, stop - start)
    offset = tuple(start if index == axis else 0 for index in range(whole.ndim))
    return ShardedTensor(key, data, data.dtype, data.shape, whole.shape, offset, None, **fields)


def slabs(key: str, whole: torch.Tensor, axis: int, cuts: list[int]) -> list[ShardedTensor]:
    bounds = pairwise([0, *cuts, whole.shape[axis]])
    return [slab(key, whole, axis, start, stop) for start, stop in bounds]


def flat_slabs(key: str, whole: torch.Tensor, cuts: list[int]) -> list[ShardedTensor]:
    return [
        ShardedTensor.from_rank_offsets_flat(
            key, whole.reshape(-1)[start:stop], whole.shape, flattened_range=slice(start, stop)
        )
        for start, stop in pairwise([0, *cuts, whole.numel()])
    ]


def model_state(rank: int, size: int, step: int = 0) -> dict[str, Any]:
    """One rank's part of a small state with every kind of shard, for any number of ranks."""

    def cuts(length: int) -> list[int]:
        return [length * part * part // (size * size) for part in range(1, size)]

    def replica(key: str, shape: Shape, dtype: torch.dtype) -> ShardedTensor:
        return ShardedTensor.from_rank_offsets(
            key, values(key, shape, dtype, step), replica_id=rank
        )

    return {
        "rows": slabs("rows", values("rows", (37, 50), step=step), 0, cuts(37))[rank],
        "columns": slabs("columns", values("columns", (9, 41), torch.bfloat16, step), 1, cuts(41))[
            rank
        ],
        "flat": flat_slabs("flat", values("flat", (5, 7, 11), step=step), cuts(385))[rank],
        "copies": [replica("wide", (300, 200), torch.float32), replica("count", (), torch.int64)],
        "notes": ShardedObject("notes", {"step": step}, (1,), (0,), replica_id=rank),
        "step": step,
    }


def blank(state: Any) -> Any:
    """The same leaves, with tensors that hold none of the right values."""
    if isinstance(state, dict):
        return {key: blank(value) for key, value in state.items()}
    if isinstance(state, list):
        return [blank(value) for value in state]
    if not isinstance(state, ShardedTensor | ShardedObject):
        return None
    leaf = state.without_data()
    if isinstance(leaf, ShardedTensor) and state.data is not None:
        leaf.data = values("blank", tuple(state.data.shape), leaf.dtype)
    return leaf


def matches(loaded: Any, state: Any) -> bool:
    """Whether `loaded` is, bit for bit, what loading a save of `state` should give."""
    if isinstance(state, ShardedTensor | ShardedObject):
        return matches(loaded, state.data)
    if isinstance(state, torch.Tensor):
        return isinstance(loaded, torch.Tensor) and same_bits(loaded, state)
    if type(loaded) is not type(state):
        return False
    if isinstance(state, dict):
        return loaded.keys() == state.keys() and all(matches(loaded[k], state[k]) for k in state)
    if isinstance(state, list | tuple):
        return len(loaded) == len(state) and all(map(matches, loaded, state))
    return bool(loaded == state)
