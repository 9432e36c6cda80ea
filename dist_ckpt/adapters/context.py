"""What the adapters share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import CheckpointLayoutError
from ..planning.layout import Copies, TensorInfo
from ..state.leaves import InferredShard
from ..state.tree import Path, follow, is_dtensor
from .dtensor import check_not_meta, dtensor_shards


@dataclass
class Stored:
    """The checkpoint that a load reads, and what the load has to say about it."""

    tensors: Mapping[str, TensorInfo]
    object_keys: Collection[str]
    read_common: Callable[[], dict[Any, Any]]
    is_foreign: bool
    tolerates_absence: bool
    unexpected: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    owners: set[str] = field(default_factory=set)  # The keys of the objects that are restored.
    aliases: set[str] = field(default_factory=set)  # Other names of tied parameters.

    def holds_plain_tensor(self, path: Path) -> bool:
        """As a checkpoint does that was given a module's state dict and not the module."""
        return isinstance(follow(self.read_common(), path), torch.Tensor)

    def note_absent(self, key: str) -> None:
        if not self.tolerates_absence:
            raise CheckpointLayoutError(
                f'The checkpoint holds nothing for {key!r}; strict="log_unexpected" skips it'
            )
        self.unexpected.add(key)


def unrestored_tensors(
    stored: Iterable[str], owners: Collection[str], requested: Collection[str]
) -> list[str]:
    """The stored tensors of restored objects that no rank has a place for."""
    prefixes = tuple(f"{owner}." for owner in owners)
    return [key for key in stored if key not in requested and key.startswith(prefixes)]


def key_of(path: Path) -> str:
    """The key that DCP gives to the same place."""
    return ".".join(map(str, path))


def shards_of(key: str, tensor: Any, copies: Copies = Copies.EQUAL) -> list[InferredShard]:
    """The leaves of a DTensor, or of a tensor of which each rank that has it has all."""
    if is_dtensor(tensor):
        return dtensor_shards(key, tensor)
    check_not_meta(key, tensor)
    data: torch.Tensor = tensor
    return [InferredShard.of(key, data, tuple(data.shape), (0,) * data.ndim, 0, copies)]
