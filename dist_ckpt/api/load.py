"""The collective load."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ..engine.filling import DEFAULT_MEMORY_BUDGET, Filling, placeholder_warnings
from ..engine.opening import Checkpoint, Located, locate
from ..engine.reporting import (
    CheckpointStats,
    StatsCallback,
    Stopwatch,
    issue_warnings,
    log,
    report_stats,
)
from ..errors import CheckpointingException, abridge
from ..planning.layout import Layout
from ..planning.request import LOGGING, MINDING_MISSING, RETURNING, StrictHandling, parse_strict
from ..planning.validation import merge_layouts
from ..plugins.reading import LoadShardedStrategy
from ..plugins.registry import StrategyName
from ..ranks.operation import DEFAULT_TIMEOUT, Operation
from ..serialization.decoding import Decoder
from ..state.shards import LocalShards
from ..state.tree import StateTree
from ..storage.location import Location, StorageOptions, open_store
from ..storage.watch import Watch
from .arguments import chosen_strategy, finalize_saves_to, paused_gc, positive_int

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Request = tuple[tuple[bool, bool], Layout]


@paused_gc()
def load(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: Location,
    strategy: LoadShardedStrategy | StrategyName | None = None,
    *,
    strict: StrictHandling | str | bool = StrictHandling.ASSUME_OK_UNEXPECTED,
    validate_access_integrity: bool = True,
    verify: bool = True,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    process_group: ProcessGroup | None = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
    on_stats: StatsCallback = None,
    sharded_strategy: LoadShardedStrategy | StrategyName | None = None,
    common_strategy: tuple[str, int] | None = None,
) -> Any:
    """Fill the leaves' tensors in place, whatever layout saved them. All ranks must call it.

    Args:
        sharded_state_dict: Says what this rank wants. Its plain values are ignored.
        checkpoint_dir: The checkpoint.
        strategy: Needed only for tuning; the format is detected.
        strict: What to do about keys that only the request or only the checkpoint has.
        validate_access_integrity: Require that main replicas request each element once.
        verify: Check every byte that is read against its checksum.
        memory_budget: The most bytes of buffers to use for tensors.
        process_group: The ranks that take part; by default all, or this process alone.
        timeout: How long to wait for another rank, or for storage that does not answer.
        storage_options: Settings for a remote store.
        on_stats: Called on each rank with its `CheckpointStats`.
        sharded_strategy: Megatron's name for `strategy`.
        common_strategy: Accepted for Megatron's callers; there is only ("torch", 1).

    Returns:
        The stored common state, with loaded values in the places of the leaves. With a `RETURN_*`
        mode of `strict`: that, the missing keys and the unexpected keys.
    """
    finalize_saves_to(checkpoint_dir, storage_options, process_group)
    stopwatch = Stopwatch()
    with Operation(process_group, f"load {checkpoint_dir}", timeout) as operation:
        call = _Load(verify)

        def prepare() -> _Request:
            call.strategy = chosen_strategy(strategy, sharded_strategy, common_strategy)
            call.strict = parse_strict(strict)
            call.memory_budget = positive_int("memory_budget", memory_budget)
            store = open_store(checkpoint_dir, storage_options)
            call.watch = Watch(store, operation.timeout, patient=operation.size > 1)
            call.tree = StateTree(sharded_state_dict)
            call.shards = LocalShards(call.tree.leaves)
            needs = (bool(validate_access_integrity), call.strict in MINDING_MISSING)
            return needs, call.shards.layout if any(needs) else ()

        with stopwatch.phase("planning"):
            located = operation.exchange("preparing to load", prepare, call.locate)
            missing = operation.exchange(
                "checking the request", lambda: call.open(located), lambda _: call.missing_keys()
            )
        with stopwatch.phase("reading"):
            operation.run("reading", call.read)
    stats = CheckpointStats(
        operation="load",
        location=call.watch.store.path(),
        rank=operation.rank,
        nbytes=call.filling.nbytes,
        planning_seconds=stopwatch.seconds["planning"],
        reading_seconds=stopwatch.seconds["reading"],
    )
    report_stats(stats, on_stats)
    unexpected = call.filling.unexpected
    if call.strict in LOGGING:
        _log_mismatch(missing if operation.rank == 0 else set(), unexpected)
    issue_warnings(call.filling.warnings + placeholder_warnings(call.decoder))
    return (call.result, missing, unexpected) if call.strict in RETURNING else call.result


class _Load:
    """The steps of one load, and what each leaves for the next."""

    strategy: object
    strict: StrictHandling
    memory_budget: int
    watch: Watch
    tree: StateTree
    shards: LocalShards

    def __init__(self, verify: bool) -> None:
        self.decoder = Decoder(verify=verify)

    def locate(self, requests: list[_Request]) -> Located:
        if len({needs for needs, _ in requests}) > 1:
            raise CheckpointingException(
                "All ranks must pass the same strict and validate_access_integrity"
            )
        located = self.watch.run(lambda: locate(self.watch.store, verify=self.decoder.verify))
        self._layouts = [layout for _, layout in requests]
        (validate, _), _ = requests[0]
        if validate:
            try:
                merge_layouts(self._layouts)
            except CheckpointingException as error:
                way_out = "To load any other selection, pass validate_access_integrity=False."
                raise type(error)(f"{error}\n{way_out}") from None
        return located

    def open(self, located: Located) -> None:
        def work() -> None:
            self._checkpoint = Checkpoint(self.watch, located, self.strategy)
            self.filling = Filling(self._checkpoint, self.shards, self.strict)

        self.watch.run(work)

    def missing_keys(self) -> set[str]:
        return self._checkpoint.matcher.missing_keys(self._layouts, self.strict)

    def read(self) -> None:
        common = self.watch.run(lambda: self._checkpoint.read_common(self.decoder))
        values = self.watch.run(lambda: self.filling.fill(self.decoder, self.memory_budget))
        self.result = self.tree.assemble(common, values)


def _log_mismatch(missing: set[str], unexpected: set[str]) -> None:
    if missing:
        log.warning("Missing keys, stored but not requested: %s", abridge(sorted(missing), 1000))
    if unexpected:
        log.warning("Unexpected keys, not stored: %s", abridge(sorted(unexpected), 1000))
