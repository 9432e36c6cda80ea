"""What `save` and `load` have in common towards their caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..background.pending import pending
from ..distributed.groups import group_for
from ..errors import CheckpointingException
from ..plugins.megatron import is_torch_common
from ..storage.location import Location, StorageOptions, open_store

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def chosen_strategy(strategy: object, sharded_strategy: object, common_strategy: object) -> object:
    """`strategy`, or the same under Megatron's keyword."""
    if strategy is not None and sharded_strategy is not None:
        raise CheckpointingException("Pass strategy or sharded_strategy, not both")
    if not is_torch_common(common_strategy):
        raise CheckpointingException("common_strategy must be None or ('torch', 1)")
    return sharded_strategy if strategy is None else strategy


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    try:
        return {
            str(name): float(value.item() if hasattr(value, "item") else value)
            for name, value in ({} if metrics is None else metrics).items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointingException(f"metrics must be a dict of numbers ({error})") from error


def finalize_saves_to(
    checkpoint_dir: Location, storage_options: StorageOptions, group: ProcessGroup | None
) -> None:
    """An operation on a location comes after the saves to it that were scheduled before."""
    if not pending().jobs:
        return
    try:
        location = open_store(checkpoint_dir, storage_options).path()
    except CheckpointingException:
        return  # The operation itself raises this, on all ranks.
    pending().finalize_at(location, group_for(group))
    pending().await_clean_ups(location)
