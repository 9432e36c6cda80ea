"""The collective save."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ..plugins.registry import DEFAULT_BACKEND, StrategyAction, StrategyName, resolve_strategy
from ..plugins.writing import SaveShardedStrategy
from ..ranks.operation import DEFAULT_TIMEOUT, Operation
from ..state.leaves import StateDict
from ..storage.location import Location, StorageOptions, open_store
from .arguments import chosen_strategy, issue_warnings, paused_gc
from .saving import Save, SaveArguments

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@paused_gc()
def save(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: Location,
    strategy: SaveShardedStrategy | StrategyName | None = None,
    *,
    validate_access_integrity: bool = True,
    content_metadata: Mapping[Any, Any] | None = None,
    overwrite: bool = True,
    check_replicas: bool = False,
    process_group: ProcessGroup | None = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
    sharded_strategy: SaveShardedStrategy | StrategyName | None = None,
    common_strategy: tuple[str, int] | None = None,
    preprocess_common_before_consistancy_check: Callable[[StateDict], Any] | None = None,
) -> None:
    """Save a sharded state dict, atomically and durably. All ranks must call it.

    Args:
        sharded_state_dict: Leaves and plain values, nested in dicts and lists. It is not changed.
        checkpoint_dir: A directory that all ranks share. It is created if need be.
        strategy: The format and its tuning; by default "torch_dist".
        validate_access_integrity: Require that main replicas hold each element once, and warn of
            plain values that differ between ranks.
        content_metadata: Stored with the common state, for `load_content_metadata`.
        overwrite: Whether to replace a checkpoint that is there.
        check_replicas: Raise if copies of a shard hold different data.
        process_group: The ranks that take part; by default all, or this process alone.
        timeout: How long to wait for another rank, or for storage that does not answer.
        storage_options: Settings for a remote store.
        sharded_strategy: Megatron's name for `strategy`.
        common_strategy: Accepted for Megatron's callers; there is only ("torch", 1).
        preprocess_common_before_consistancy_check: Returns the part of the common state that
            must agree between ranks. It must not change its argument.
    """

    def arguments() -> SaveArguments:
        given = chosen_strategy(strategy, sharded_strategy, common_strategy)
        return SaveArguments(
            sharded_state_dict,
            open_store(checkpoint_dir, storage_options),
            resolve_strategy(
                StrategyAction.SAVE_SHARDED, DEFAULT_BACKEND if given is None else given
            ),
            bool(validate_access_integrity),
            bool(check_replicas),
            bool(overwrite),
            content_metadata,
            preprocess_common_before_consistancy_check,
        )

    call = Save(Operation(process_group, f"save {checkpoint_dir}", timeout))
    try:
        share = call.prepare(arguments)
        call.commit(lambda: share.write(call.watch))
    except BaseException as error:
        call.end(error)
        raise
    call.end()
    issue_warnings(call.warnings)
