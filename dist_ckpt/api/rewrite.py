"""Saves what is read from another checkpoint, without having its tensors in memory."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from ..plugins.writing import SaveShardedStrategy
from ..runtime import runtime
from ..state.leaves import ShardedObject, StateDict, StreamedTensor
from ..state.notes import NOTES, Notes
from ..storage.location import Location
from .save import start_save


def rewrite(
    location: Location,
    strategy: SaveShardedStrategy,
    *,
    tensors: Iterable[StreamedTensor],
    objects: Mapping[str, Any],
    common: StateDict,
    notes: Notes,
    common_as_item: bool = False,
    **options: Any,
) -> None:
    """`tensors` and `objects`, which go by unique key, are this rank's. `options` go to `save`."""
    leaves: list[object] = list(tensors)
    for unique_key, value in objects.items():
        leaf = ShardedObject.empty_from_unique_key(unique_key)
        leaf.data = value
        leaves.append(leaf)
    state = copy.copy(common)
    if leaves:
        state[object()] = leaves  # No key of the common state can be the same.
    if notes:
        state[NOTES] = notes
    with runtime.uninterrupted():
        start_save(
            state,
            location,
            {"common_as_item": common_as_item},
            strategy=strategy,
            keep_placeholders=True,
            preprocess_common_before_consistancy_check=lambda _: {},  # All ranks read the same.
            **options,
        )
