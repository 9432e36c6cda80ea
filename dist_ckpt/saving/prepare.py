"""Validates a state and agrees on who writes what. Storage is not touched."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from ..adapters.recording import Revisions
from ..background.buffers import BufferPool
from ..commit.record import new_folder_name
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, abridge, name_ranks
from ..memory import wait_for_devices
from ..planning.plan import PlanCache, PlanOptions, RankPlan, agreed_plan, plan_save
from ..planning.table import ShardTable, pack_layout
from ..plugins.writing import SaveShardedStrategy
from ..reporting import StatsCallback
from ..state.leaves import StateDict
from ..storage.guarded_store import GuardedStore
from ..storage.location import Location, StorageOptions, open_store
from ..storage.urls import redact_url
from .finite import FiniteCheck
from .local_state import LocalState
from .rank_write import EarlierWrite, WriteReceipt
from .reconciling import Summary, reconcile, summarize
from .replicas import compare_samples, compare_whole


class Promise(NamedTuple):
    """The CUDA tensors that only an optimizer's step will change."""

    addresses: Collection[int]
    tensors: Mapping[str, torch.Tensor]


class Reuse(Protocol):
    """Links a save to the one before it, whose write on this rank is over by then."""

    def earlier(self) -> EarlierWrite: ...

    def note(self, folder: str, receipt: WriteReceipt | bytes) -> None: ...


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    location: Location
    strategy: SaveShardedStrategy
    storage_options: StorageOptions = None
    validate: bool = True
    check_replicas: bool = False
    overwrite: bool = True
    content_metadata: Mapping[Any, Any] | None = None
    preprocess_common: Callable[[StateDict], Any] | None = None
    on_stats: StatsCallback = None
    asynchronous: bool = False
    overlap_staging: bool = False
    promise: Callable[[], Promise] | None = None  # Limits `overlap_staging` to its tensors.
    device_memory_budget: int = 0
    blocking_copies: bool = False
    max_in_flight: int = 2
    keep_placeholders: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    require_finite: bool = False
    with_manifest: bool = False
    common_as_item: bool = False  # As Megatron stores the common state from 0.19 on.
    unite: bool = True  # Whether to store the plain values that the first rank lacks.
    auto_commit: bool = False
    on_commit: Callable[[], object] | None = None  # On the first rank, on whichever thread commits.
    on_staged: Callable[[PreparedSave, Any], object] | None = None  # Gets the snapshot.
    reuse: Reuse | None = None
    buffers: BufferPool | None = None
    step: int | None = None  # A manager's, by which the ranks' calls are matched.
    announcement: Mapping[str, Any] = field(default_factory=dict)  # The first rank's reaches all.
    before_staging: Callable[[Mapping[str, Any]], object] | None = None  # Gets that announcement.


@dataclass(frozen=True, kw_only=True)
class PreparedSave:
    options: SaveOptions
    store: GuardedStore
    folder: str
    rank_plan: RankPlan
    plan_reused: bool
    finite: FiniteCheck | None
    planning_seconds: float
    warnings: Sequence[str]
    first_location: str  # The first rank's name for it.
    announcement: Mapping[str, Any]


class _Described(NamedTuple):
    """What one rank knows before it has heard from the others."""

    options: SaveOptions
    store: GuardedStore
    local: LocalState
    summary: Summary | None  # None in a single process.
    offers: dict[str, RankPlan]


class _Report(NamedTuple):
    settings: dict[str, object]
    plan_ids: list[str]
    plain_digest: bytes
    location: str
    announcement: Mapping[str, Any]


class _KnownToDiffer(set[str]):
    """The plain values that a group's earlier saves have warned of."""


def prepare(
    operation: CollectiveCall, state: Mapping[Any, Any], options: Callable[[], SaveOptions]
) -> tuple[PreparedSave, LocalState]:
    """`options` is called within the first round, so that all ranks hear of a bad argument."""
    start, warnings = time.perf_counter(), list[str]()
    own: _Described
    revisions: Revisions | None = None

    def report() -> _Report:
        nonlocal own
        own = _describe(operation, state, options(), revisions)
        digest = own.summary.digest() if own.summary else b""
        where, announcement = redact_url(own.options.location), own.options.announcement
        return _Report(_settings(own.options), list(own.offers), digest, where, announcement)

    while True:
        plan_id, differs, folder, first = operation.gather_and_decide(
            "preparing to save", report, _compare
        )
        if not (differs and own.summary):
            break
        warn = partial(_warn, operation, warnings) if own.options.validate else None
        revisions = reconcile(
            operation,
            own.local,
            own.summary,
            warn,
            may_revise=not revisions,
            unite=own.options.unite,
        )
        if revisions is None:
            break
    own.store.use_cores(operation.communicator.cores())
    plan = own.offers[plan_id] if plan_id else _plan_anew(operation, own)
    if own.options.validate:
        operation.communicator.may_be_out_of_step = False
    if own.options.check_replicas:
        compare_whole(operation, own.local, plan.comparisons)
    elif plan.samples is not None:
        compare_samples(operation, own.local, plan.samples)
    prepared = PreparedSave(
        options=own.options,
        store=own.store,
        folder=folder,
        rank_plan=plan,
        plan_reused=plan_id is not None,
        finite=own.local.finite_check() if own.options.require_finite else None,
        planning_seconds=time.perf_counter() - start,
        warnings=warnings,
        first_location=first.location,
        announcement=first.announcement,
    )
    return prepared, own.local


def _describe(
    operation: CollectiveCall,
    state: Mapping[Any, Any],
    options: SaveOptions,
    revisions: Revisions | None,
) -> _Described:
    store = open_store(options.location, options.storage_options, operation.timeout)
    store.guard.retry_missing_files = operation.size > 1
    local = LocalState(
        state,
        options.content_metadata,
        rank=operation.rank,
        size=operation.size,
        replicas_may_write=not options.validate,
        keep_placeholders=options.keep_placeholders,
        blocking_copies=options.blocking_copies,
        revisions=revisions,
    )
    if options.reuse and not options.strategy._reuses_files:
        raise CheckpointingException('reuse_unchanged needs the strategy "torch_dist"')
    if options.asynchronous and local.streamed:
        raise CheckpointingException("A StreamedTensor can only be saved synchronously")
    if not options.overlap_staging:
        wait_for_devices(local.tensors)
    summary = None
    if operation.size > 1:
        summary = summarize(local, options.preprocess_common, options.validate)
    offers = operation.group.part(PlanCache).offers(_plan_context(options), local.layout)
    return _Described(options, store, local, summary, offers)


def _settings(options: SaveOptions) -> dict[str, object]:
    return {
        "strategy": (options.strategy.backend, options.strategy.version),
        "spread_replicas": options.strategy.spread_replicas,
        "validate_access_integrity": options.validate,
        "check_replicas": options.check_replicas,
        "overwrite": options.overwrite,
        "async_sharded_save": options.asynchronous,
    }


def _plan_context(options: SaveOptions) -> tuple[PlanOptions, type, str]:
    how = PlanOptions(options.validate, options.strategy.spread_replicas, options.check_replicas)
    return how, type(options.strategy), repr(vars(options.strategy))


def _plan_anew(operation: CollectiveCall, own: _Described) -> RankPlan:
    context, layout = _plan_context(own.options), own.local.layout
    plan = operation.scatter(
        "planning",
        lambda: pack_layout(layout),
        lambda sent: plan_save(ShardTable(sent), context[0], own.options.strategy.plan),
    ).unpack(layout)
    operation.group.part(PlanCache).remember(context, layout, plan)
    return plan


def _warn(
    operation: CollectiveCall, warnings: list[str], ranks_by_key: Mapping[str, list[int]]
) -> None:
    if not ranks_by_key:
        return
    keys = [f"state{key} ({name_ranks(ranks)})" for key, ranks in ranks_by_key.items()]
    known = operation.group.part(_KnownToDiffer)
    if operation.communicator.may_be_out_of_step and ranks_by_key.keys() - known:
        raise CheckpointingException(
            f"A rank missed an earlier call, and now plain values differ: {abridge(keys)}. "
            "The ranks seem to be saving different steps; restart the job"
        )
    known.update(ranks_by_key)
    warnings.append(
        f"Plain values differ from rank 0's, which alone are stored: {abridge(keys, 30)}. "
        "Wrap per-rank values in PerRank or ShardedObject"
    )


def _compare(reports: list[_Report]) -> tuple[str | None, bool, str, _Report]:
    """A plan that all have cached, whether plain state differs, the folder, the first report."""
    first = reports[0]
    for rank, report in enumerate(reports):
        for name, value in report.settings.items():
            if value != first.settings[name]:
                raise CheckpointingException(
                    f"All ranks must save with the same {name}, but rank 0 has "
                    f"{first.settings[name]!r} and rank {rank} has {value!r}"
                )
    return (
        agreed_plan([report.plan_ids for report in reports]),
        any(report.plain_digest != first.plain_digest for report in reports),
        new_folder_name(),
        first,
    )
