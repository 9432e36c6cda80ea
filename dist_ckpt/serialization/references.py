"""Tensors as a pickle describes them, before any of their bytes are read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import torch

from ..geometry import Shape
from .limits import MAX_INFLATED_BYTES, checked_numbers, checked_shape


@dataclass(frozen=True, slots=True)
class StorageRef:
    key: str
    count: int  # Of elements of the storage's own type.
    nbytes: int


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A view of a storage. `offset` and `strides` count elements."""

    storage: StorageRef
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape
    is_conj: bool
    is_neg: bool

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            raise ValueError("a tensor has a dtype that this torch does not know")
        checked_numbers((self.offset,))
        count, reach = _extent(checked_numbers(self.shape), checked_numbers(self.strides))
        if count and (self.offset + reach) * self.dtype.itemsize > self.storage.nbytes:
            raise ValueError("a tensor reaches beyond its storage")
        if count * self.dtype.itemsize > self.storage.nbytes + MAX_INFLATED_BYTES:
            raise ValueError(f"a tensor expands its storage by over {MAX_INFLATED_BYTES} bytes")


@lru_cache(maxsize=1024)
def _extent(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The number of elements, and of those that lie from the first to the last."""
    axes = zip(checked_shape(shape), strides, strict=True)
    return prod(shape), 1 + sum((size - 1) * stride for size, stride in axes)
