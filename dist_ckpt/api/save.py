"""The collective save."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from types import MappingProxyType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..clock import DEFAULT_TIMEOUT
from ..distributed.rounds import CollectiveCall
from ..errors import checked_int
from ..plugins.registry import StrategyName, resolve_save_strategy
from ..plugins.writing import SaveShardedStrategy
from ..reporting import StatsCallback
from ..runtime import runtime
from ..saving.job import SaveJob
from ..saving.local_state import LocalState
from ..saving.prepare import PreparedSave, SaveOptions, prepare
from ..state.leaves import StateDict
from ..storage.location import Location, StorageOptions
from ..storage.urls import redact_url
from .arguments import checked_metrics, chosen_strategy, finalize_saves_to
from .request import AsyncRequest, request_for

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
    async_strategy: str | None = None,
    verify_integrity: bool = False,
    device_memory_budget: int = 0,
    blocking_copies: bool = False,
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
        async_strategy: Accepted for Megatron's callers; it has no effect.
        verify_integrity: Also write Megatron's list of SHA-256 digests. The first rank reads the
            whole checkpoint again for it.
        device_memory_budget: An asynchronous save first clones up to this many bytes of CUDA
            tensors on their device, and copies those to the host while training goes on.
        blocking_copies: Copy CUDA tensors one piece at a time, without streams or pinned memory.
    """
    keywords = locals().copy()
    del keywords["sharded_state_dict"], keywords["checkpoint_dir"]
    with runtime.uninterrupted():
        job = start_save(sharded_state_dict, checkpoint_dir, **keywords)
        return request_for(job) if async_sharded_save else None


def start_save(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: Location,
    internal: Mapping[str, Any] = MappingProxyType({}),
    /,
    **keywords: Any,
) -> SaveJob:
    """`save`, for those who hold its job. `internal` has further fields of `SaveOptions`.

    Call it `uninterrupted`, together with what takes charge of the job.
    """
    given = _with_defaults(keywords)
    if not given.async_sharded_save:
        finalize_saves_to(checkpoint_dir, given.storage_options, given.process_group)
    label = f"save {redact_url(checkpoint_dir)}"
    operation = CollectiveCall(given.process_group, label, given.timeout, internal.get("step"))
    with operation.closing_on_error():
        prepared, local = prepare_save(
            operation, sharded_state_dict, checkpoint_dir, internal, keywords
        )
        if prepared.options.before_staging:
            prepared.options.before_staging(prepared.announcement)
        job = SaveJob(operation, prepared)
    if not given.async_sharded_save:
        job.save_now(local)
        return job
    job.stage(local)
    with runtime.deferring_termination():
        job.go_to_background()
    return job


def prepare_save(
    operation: CollectiveCall,
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: Location,
    internal: Mapping[str, Any],
    keywords: Mapping[str, Any],
) -> tuple[PreparedSave, LocalState]:
    given = _with_defaults(keywords)

    def options() -> SaveOptions:
        strategy = chosen_strategy(given.strategy, given.sharded_strategy, given.common_strategy)
        return SaveOptions(
            location=checkpoint_dir,
            strategy=resolve_save_strategy(strategy),
            storage_options=given.storage_options,
            validate=bool(given.validate_access_integrity),
            check_replicas=bool(given.check_replicas),
            overwrite=bool(given.overwrite),
            content_metadata=given.content_metadata,
            metrics=checked_metrics(given.metrics),
            preprocess_common=given.preprocess_common_before_consistancy_check,
            on_stats=given.on_stats,
            asynchronous=bool(given.async_sharded_save),
            overlap_staging=bool(given.async_sharded_save and given.overlap_staging),
            device_memory_budget=checked_int("device_memory_budget", given.device_memory_budget, 0),
            blocking_copies=bool(given.blocking_copies),
            keep_placeholders=bool(given.keep_placeholders),
            with_manifest=bool(given.verify_integrity),
            max_in_flight=checked_int("max_in_flight", given.max_in_flight),
            **internal,
        )

    with runtime.interruptible():
        return prepare(operation, sharded_state_dict, options)


def _with_defaults(keywords: Mapping[str, Any]) -> SimpleNamespace:
    bound = _SIGNATURE.bind(None, None, **keywords)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


_SIGNATURE = inspect.signature(save)
