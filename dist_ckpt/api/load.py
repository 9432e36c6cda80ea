"""The collective load."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from ..clock import DEFAULT_TIMEOUT
from ..distributed.rounds import CollectiveCall
from ..errors import abridge, checked_int
from ..loading.load import Load, LoadOptions
from ..planning.matching import LOGGING, RETURNING, StrictHandling, parse_strict
from ..plugins.megatron import asks_to_share_reads
from ..plugins.reading import DEFAULT_MEMORY_BUDGET, LoadShardedStrategy
from ..plugins.registry import StrategyName
from ..reporting import StatsCallback, issue_warnings, log, report_stats
from ..state.restoring import LiveState
from ..storage.location import Location, StorageOptions
from ..storage.urls import redact_url
from .arguments import chosen_strategy, finalize_saves_to

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def load(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: Location,
    strategy: LoadShardedStrategy | StrategyName | None = None,
    *,
    strict: StrictHandling | str | bool = StrictHandling.ASSUME_OK_UNEXPECTED,
    validate_access_integrity: bool = True,
    verify: bool = True,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    ranks_at_once: int | Literal["auto"] | None = None,
    share_reads: bool = False,
    process_group: ProcessGroup | None = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
    on_stats: StatsCallback = None,
    sharded_strategy: LoadShardedStrategy | StrategyName | None = None,
    common_strategy: tuple[str, int] | None = None,
    verify_integrity: bool = False,
    blocking_copies: bool = False,
) -> Any:
    """Fill the leaves' tensors in place, whatever layout saved them. All ranks must call it.

    Args:
        sharded_state_dict: Says what this rank wants. Modules, optimizers and other stateful
            objects are restored, and so are plain tensors of the stored shape and dtype.
        checkpoint_dir: The checkpoint.
        strategy: Needed only for tuning; the format is detected.
        strict: What to do about keys that only the request or only the checkpoint has.
        validate_access_integrity: Require that main replicas request each element once.
        verify: Check every byte that is read against its checksum.
        memory_budget: The most bytes of buffers to use for tensors.
        ranks_at_once: How many ranks of a host may read at a time; "auto" goes by free memory.
        share_reads: Let the replicas of a shard each read a part, and exchange the parts.
        process_group: The ranks that take part; by default all, or this process alone.
        timeout: How long to wait for another rank, or for storage that does not answer.
        storage_options: Settings for a remote store.
        on_stats: Called on each rank with its `CheckpointStats`.
        sharded_strategy: Megatron's name for `strategy`.
        common_strategy: Accepted for Megatron's callers; there is only ("torch", 1).
        verify_integrity: First compare all files with Megatron's list of SHA-256 digests.
        blocking_copies: Copy to CUDA tensors one piece at a time, without streams or pinned memory.

    Returns:
        The stored common state, with loaded values in the places of the leaves. With a `RETURN_*`
        mode of `strict`: that, the missing keys and the unexpected keys.
    """

    def options() -> LoadOptions:
        limited = ranks_at_once not in (None, "auto")
        chosen = chosen_strategy(strategy, sharded_strategy, common_strategy)
        return LoadOptions(
            location=checkpoint_dir,
            strategy=chosen,
            storage_options=storage_options,
            strict=parse_strict(strict),
            validate=bool(validate_access_integrity),
            verify=bool(verify),
            memory_budget=checked_int("memory_budget", memory_budget),
            ranks_at_once=checked_int("ranks_at_once", ranks_at_once) if limited else ranks_at_once,
            share_reads=bool(share_reads) or asks_to_share_reads(chosen),
            with_manifest=bool(verify_integrity),
            blocking_copies=bool(blocking_copies),
            keep_first=not isinstance(sharded_state_dict, LiveState),
        )

    finalize_saves_to(checkpoint_dir, storage_options, process_group)
    with CollectiveCall(process_group, f"load {redact_url(checkpoint_dir)}", timeout) as operation:
        steps = Load(operation)
        result = steps.run(sharded_state_dict, options)
    report_stats(steps.stats(), on_stats)
    if steps.options.strict in LOGGING:
        _log_mismatch(steps.missing if operation.rank == 0 else set(), steps.unexpected)
    issue_warnings(steps.warnings)
    if steps.options.strict in RETURNING:
        return result, steps.missing, steps.unexpected
    return result


def _log_mismatch(missing: set[str], unexpected: set[str]) -> None:
    if missing:
        log.warning("Missing keys, stored but not requested: %s", abridge(sorted(missing), 1000))
    if unexpected:
        log.warning("Unexpected keys, not stored: %s", abridge(sorted(unexpected), 1000))
