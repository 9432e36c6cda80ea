"""The collective save."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from ..background.job import SaveCall
from ..background.lifecycle import deferring_termination, track_call
from ..distributed.rounds import DEFAULT_TIMEOUT, CollectiveCall
from ..plugins.registry import StrategyName, resolve_save_strategy
from ..plugins.writing import SaveShardedStrategy
from ..reporting import StatsCallback
from ..saving.local_state import LocalState
from ..saving.prepare import WRITING, Save, SaveOptions
from ..saving.staging import Snapshot
from ..state.leaves import StateDict
from ..storage.location import Location, StorageOptions
from ..storage.urls import redact_url
from .arguments import checked_metrics, chosen_strategy, finalize_saves_to, paused_gc, positive_int
from .request import AsyncRequest, request_for

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@paused_gc()
def save(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: Location,
    strategy: SaveShardedStrategy | StrategyName | None = None,
    *,
    async_sharded_save: bool = False,
    validate_access_integrity: bool = True,
    content_metadata: Mapping[Any, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    overwrite: bool = True,
    check_replicas: bool = False,
    process_group: ProcessGroup | None = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
    on_stats: StatsCallback = None,
    max_in_flight: int = 2,
    overlap_staging: bool = False,
    keep_placeholders: bool = False,
    sharded_strategy: SaveShardedStrategy | StrategyName | None = None,
    common_strategy: tuple[str, int] | None = None,
    preprocess_common_before_consistancy_check: Callable[[StateDict], Any] | None = None,
) -> AsyncRequest | None:
    """Save a sharded state dict, atomically and durably. All ranks must call it.

    Args:
        sharded_state_dict: Leaves and plain values, nested in dicts and lists. It is not changed.
        checkpoint_dir: A directory that all ranks share. It is created if need be.
        strategy: The format and its tuning; by default "torch_dist".
        async_sharded_save: Only take a snapshot, and return the request that writes and commits it.
        validate_access_integrity: Require that main replicas hold each element once, and warn of
            plain values that differ between ranks.
        content_metadata: Stored with the common state, for `load_content_metadata`.
        metrics: Numbers by name, such as a loss, which `RunFolder` lists. The first rank's count.
        overwrite: Whether to replace a checkpoint that is there.
        check_replicas: Raise if copies of a shard hold different data.
        process_group: The ranks that take part; by default all, or this process alone.
        timeout: How long to wait for another rank, or for storage that does not answer.
        storage_options: Settings for a remote store.
        on_stats: Called on each rank with its `CheckpointStats`, after the commit.
        max_in_flight: An asynchronous save waits while this many snapshots are being written.
        overlap_staging: Let an asynchronous save return while CUDA tensors are still being copied.
            They must not change until the request's `wait_staged()` has returned.
        keep_placeholders: Store each `Placeholder` as the value that it stands for, and do not
            check that plain values can be loaded. For state that comes from another checkpoint.
        sharded_strategy: Megatron's name for `strategy`.
        common_strategy: Accepted for Megatron's callers; there is only ("torch", 1).
        preprocess_common_before_consistancy_check: Returns the part of the common state that
            must agree between ranks. It must not change its argument.
    """

    def options() -> SaveOptions:
        given = chosen_strategy(strategy, sharded_strategy, common_strategy)
        return SaveOptions(
            location=checkpoint_dir,
            strategy=resolve_save_strategy(given),
            storage_options=storage_options,
            validate=bool(validate_access_integrity),
            check_replicas=bool(check_replicas),
            overwrite=bool(overwrite),
            content_metadata=content_metadata,
            metrics=checked_metrics(metrics),
            preprocess_common=preprocess_common_before_consistancy_check,
            on_stats=on_stats,
            asynchronous=bool(async_sharded_save),
            overlap_staging=bool(async_sharded_save and overlap_staging),
            keep_placeholders=bool(keep_placeholders),
            max_in_flight=positive_int("max_in_flight", max_in_flight),
        )

    if not async_sharded_save:
        finalize_saves_to(checkpoint_dir, storage_options, process_group)
    steps = Save(CollectiveCall(process_group, f"save {redact_url(checkpoint_dir)}", timeout))
    try:
        contents = steps.plan(sharded_state_dict, options)
        if async_sharded_save:
            return _stage(steps, contents)
        steps.claim()
        with steps.stopwatch.phase("committing"):
            steps.operation.gather_and_decide(
                WRITING, partial(steps.write, contents), steps.publish
            )
        steps.stopwatch.seconds["committing"] -= steps.stopwatch.seconds["writing"]
    except BaseException as error:
        steps.end(error)
        raise
    steps.end()
    steps.report()
    return None


def _stage(steps: Save, contents: LocalState) -> AsyncRequest:
    taken: list[Snapshot] = []
    try:
        steps.claim(lambda: taken.append(Snapshot(steps, contents, steps.folder)))
    except BaseException:
        for snapshot in taken:
            snapshot.release()
        raise
    with deferring_termination():
        call = SaveCall(steps, taken[0])
        track_call(call)
        return request_for(call)
