"""Functions that one rank can call alone, with or without a process group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..adapters.load_context import LoadContext
from ..commit.record import DCP_METADATA
from ..errors import (
    CheckpointingException,
    CheckpointNotFoundError,
    CheckpointStorageError,
    CheckpointTimeoutError,
    abridge,
    public_type,
)
from ..loading import discover
from ..loading.own_values import new_subclasses
from ..memory import dtype_named
from ..planning.layout import Layout
from ..planning.matching import StrictHandling, parse_strict
from ..planning.table import ShardTable, pack_layout
from ..planning.validation import MergedLayouts, merge_layouts
from ..planning.writers import tensor_catalog
from ..plugins.reading import LoadShardedStrategy
from ..plugins.registry import StrategyName
from ..reporting import issue_warnings
from ..state.leaves import ShardedObject, ShardedTensor, StateDict
from ..state.notes import CONTENT_METADATA
from ..state.shards import LocalShards
from ..state.tree import StateTree
from ..state.values import with_values
from ..storage.guarded_store import GuardedStore
from ..storage.location import Location, StorageOptions, open_store
from .opened import OpenCheckpoint, open_checkpoint

_Strategy = LoadShardedStrategy | StrategyName | None


def check_is_distributed_checkpoint(
    checkpoint_dir: Location, *, storage_options: StorageOptions = None
) -> bool:
    """Whether the location holds a committed checkpoint. It need not be undamaged."""
    return bool(checkpoint_dir) and holds_checkpoint(open_store(checkpoint_dir, storage_options))


def holds_checkpoint(store: GuardedStore) -> bool:
    try:
        discover.locate(store, verify=False, distributed_only=True)
    except CheckpointNotFoundError:
        return False
    except (CheckpointStorageError, CheckpointTimeoutError):
        raise
    except CheckpointingException:
        # A caller who heard "no" would start from scratch, and save over what can be rescued.
        return store.size(DCP_METADATA) is not None
    return True


def load_common_state_dict(
    checkpoint_dir: Location,
    *,
    storage_options: StorageOptions = None,
    cache_metadata: bool = False,
) -> StateDict:
    """All values that are not sharded. `cache_metadata` is Megatron's, and has no effect."""
    checkpoint = open_checkpoint(checkpoint_dir, storage_options=storage_options)
    stored = LoadContext(checkpoint._source(), 0, 1, tolerates_absence=False)
    subclasses, leaves = new_subclasses(stored, stored.places)
    if leaves:
        stored.source.read(leaves)
    issue_warnings(stored.warnings)
    common: StateDict = with_values(checkpoint.read_common(), subclasses)
    return common


def load_content_metadata(
    checkpoint_dir: Location | None = None,
    *,
    preloaded_state_dict: Mapping[Any, Any] | None = None,
    storage_options: StorageOptions = None,
) -> dict[Any, Any] | None:
    """What was saved as `content_metadata`, from the checkpoint or from a loaded state dict."""
    if preloaded_state_dict is None:
        if checkpoint_dir is None:
            raise CheckpointingException("Pass checkpoint_dir or preloaded_state_dict")
        preloaded_state_dict = load_common_state_dict(
            checkpoint_dir, storage_options=storage_options
        )
    return preloaded_state_dict.get(CONTENT_METADATA)


def load_tensors_metadata(
    checkpoint_dir: Location,
    sharded_strategy: _Strategy = None,
    *,
    storage_options: StorageOptions = None,
) -> dict[str, ShardedTensor]:
    """For each key, a leaf without data that stands for the whole tensor."""
    checkpoint = open_checkpoint(checkpoint_dir, sharded_strategy, storage_options=storage_options)
    return _whole_tensors(checkpoint)


def load_sharded_metadata(
    checkpoint_dir: Location,
    sharded_strategy: _Strategy = None,
    *,
    storage_options: StorageOptions = None,
) -> dict[str, ShardedTensor | ShardedObject]:
    """As `load_tensors_metadata`, and a leaf for every stored object, under its `unique_key`."""
    checkpoint = open_checkpoint(checkpoint_dir, sharded_strategy, storage_options=storage_options)
    objects = {key: ShardedObject.empty_from_unique_key(key) for key in checkpoint.object_keys}
    return {**objects, **_whole_tensors(checkpoint)}


def load_plain_tensors(
    checkpoint_dir: Location,
    *,
    common_tensors: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, torch.Tensor]:
    """Every global tensor, whole and on the CPU, by key.

    With `common_tensors`, the plain tensors of the common state too.
    """
    checkpoint = open_checkpoint(
        checkpoint_dir, common_tensors=common_tensors, storage_options=storage_options
    )
    if unsupported := [f"{key!r}: {why}" for key, why in checkpoint.unsupported.items()]:
        raise CheckpointingException(
            "Some tensors are unsupported; open_checkpoint(...).read_tensor reads the others:\n  "
            + abridge(unsupported, separator="\n  ")
        )
    return checkpoint.read(_whole_tensors(checkpoint))


def validate_sharding_integrity(global_metadata: Iterable[Any]) -> None:
    """Raise unless the ranks' leaves form their global tensors, as `save` requires.

    `global_metadata` has a list of leaves, or a sharded state dict, for each rank. The leaves
    need no data.
    """
    tensor_catalog(_merged(_layouts(global_metadata)))


def validate_against_checkpoint(
    global_metadata: Iterable[Any],
    checkpoint_dir: Location,
    *,
    strict: StrictHandling | str | bool = StrictHandling.ASSUME_OK_UNEXPECTED,
    validate_access_integrity: bool = True,
    storage_options: StorageOptions = None,
) -> tuple[set[str], set[str]]:
    """Raise what `load` would raise on such ranks before reading any data.

    Returns the missing and the unexpected keys that `strict` tolerates.
    """
    mode, layouts = parse_strict(strict), _layouts(global_metadata)
    if validate_access_integrity:
        _merged(layouts)
    store = open_store(checkpoint_dir, storage_options)
    checkpoint = discover.open_checkpoint(store)
    matcher = checkpoint.matcher
    unexpected: set[str] = set()
    for rank, layout in enumerate(layouts):
        with _on_rank(rank):
            _, own = store.run(partial(checkpoint.serving, layout))
            unexpected |= own.match(layout, mode).unexpected
    requested = {spec.key for layout in layouts for spec in layout}
    matcher.missing_keys(requested, mode)
    return matcher.missing_keys(requested, StrictHandling.RETURN_ALL), unexpected


def _merged(layouts: list[Layout]) -> MergedLayouts:
    return merge_layouts(ShardTable([pack_layout(layout) for layout in layouts]))


def _layouts(global_metadata: Iterable[Any]) -> list[Layout]:
    layouts: list[Layout] = []
    for rank, leaves in enumerate(global_metadata):
        with _on_rank(rank):
            if not isinstance(leaves, Mapping | list | tuple):
                raise CheckpointingException(
                    f"Expected a list of leaves or a state dict, not a {type(leaves).__name__}"
                )
            state = leaves if isinstance(leaves, Mapping) else {"leaves": leaves}
            layouts.append(LocalShards(StateTree(state).leaves).layout)
    return layouts


@contextmanager
def _on_rank(rank: int) -> Iterator[None]:
    try:
        yield
    except CheckpointingException as error:
        raise public_type(error)(f"On rank {rank}: {error}") from error


def _whole_tensors(checkpoint: OpenCheckpoint) -> dict[str, ShardedTensor]:
    return {
        key: ShardedTensor(
            key, None, dtype_named(dtype), shape, shape, (0,) * len(shape), (1,) * len(shape)
        )
        for key, (dtype, shape) in checkpoint.tensors.items()
    }
