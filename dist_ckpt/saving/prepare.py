"""The steps of one collective save."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..adapters.recording import Revisions
from ..commit.record import CLAIM, new_folder_name
from ..concurrency import Cancelled, alongside
from ..distributed.completion import CompletionTracker
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, CheckpointStorageError, abridge, name_ranks
from ..memory import wait_for_devices
from ..planning.plan import PlanCache, PlanOptions, RankPlan, agreed_plan, plan_save
from ..planning.transport import pack_layout, unpack_layouts
from ..plugins.writing import SaveShardedStrategy
from ..reporting import CheckpointStats, StatsCallback, Stopwatch, issue_warnings, report_stats
from ..state.leaves import StateDict
from ..storage.guard import StallGuard
from ..storage.location import Location, StorageOptions, open_store
from ..storage.store import MissingFileError
from . import pending
from .local_state import LocalState
from .publisher import Publisher
from .rank_write import RankWrite, WriteReceipt
from .reconciling import Summary, reconcile, summarize
from .replicas import compare_samples, compare_whole

WRITING = "writing"

_plans = PlanCache()
_known_to_differ: set[str] = set()  # The plain values that earlier saves have warned of.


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
    max_in_flight: int = 2
    keep_placeholders: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)


class _Report(NamedTuple):
    settings: dict[str, object]
    plan_ids: list[str]
    plain_digest: bytes


class Save:
    """Call `plan`, `claim`, have every rank's share written, `publish`, and always `end`.

    It keeps no reference to the caller's state, so a pending save holds no tensor alive.
    """

    options: SaveOptions
    guard: StallGuard
    rank_plan: RankPlan
    folder: str

    def __init__(self, operation: CollectiveCall) -> None:
        self.operation = operation
        self.stopwatch = Stopwatch()
        self.nbytes = 0
        self.entry: pending.Pending | None = None
        self._warnings: list[str] = []
        self._publisher: Publisher | None = None

    def plan(self, state: Mapping[Any, Any], options: Callable[[], SaveOptions]) -> LocalState:
        """Validate, and agree on who writes what. Storage is not touched."""
        operation = self.operation
        contents: LocalState
        offers: dict[str, RankPlan] = {}
        summary: Summary
        revisions: Revisions | None = None

        def describe() -> _Report:
            nonlocal contents, summary
            contents, digest = self._take(state, options(), revisions), b""
            if operation.size > 1:
                summary = summarize(contents, self.options.preprocess_common, self.options.validate)
                digest = summary.digest()
            offers.update(_plans.offers(self._plan_context(), contents.layout))
            return _Report(self._settings(), list(offers), digest)

        with self.stopwatch.phase("planning"):
            while True:
                offers.clear()
                plan_id, differs, self.folder = operation.gather_and_decide(
                    "preparing to save", describe, _compare
                )
                warn = self._warn if self.options.validate else None
                if not differs:
                    break
                revisions = reconcile(operation, contents, summary, warn, may_revise=not revisions)
                if revisions is None:
                    break
            self._plan_reused = plan_id is not None
            self.rank_plan = offers[plan_id] if plan_id else self._plan_anew(contents)
            if operation.channel and self.options.validate:
                operation.channel.may_be_out_of_step = False
            if self.options.check_replicas:
                compare_whole(operation, contents, self.rank_plan.comparisons)
            elif self.rank_plan.samples is not None:
                compare_samples(operation, contents, self.rank_plan.samples)
        return contents

    def claim(self, meanwhile: Callable[[], object] | None = None) -> None:
        """Make the save's folder, and see that every rank finds it."""
        begin = self._begin if self.operation.rank == 0 else lambda: None

        def work() -> None:
            # Making the folder is mostly waiting for storage, which a snapshot's copy can hide.
            with alongside(begin):
                if meanwhile:
                    meanwhile()

        with self.stopwatch.phase("staging" if meanwhile else "planning"):
            self.operation.run_on_all("starting the save", work)
        with self.stopwatch.phase("planning"):
            self.operation.run_on_all("checking the directory", self._check_shared)
        self.entry = pending.register(self.guard.store.path(), self.operation.channel)

    def write(self, contents: LocalState) -> WriteReceipt | None:
        """Write this rank's share straight from the caller's tensors, unless another rank fails."""
        progress = CompletionTracker(self.operation)
        try:
            return self._write(contents, progress.is_lost)
        except Cancelled:
            return None
        except BaseException:
            progress.give_up()
            raise

    def _write(self, contents: LocalState, cancelled: Callable[[], bool]) -> WriteReceipt:
        with self.stopwatch.phase("writing"):
            writes = self.rank_plan.writes
            share = RankWrite(
                self.options.strategy,
                self.folder,
                self.operation.rank,
                contents.tensor_chunks(writes),
                contents.object_chunks(writes),
                contents.common_members(self.folder),
                self.rank_plan.note,
            )
            self.nbytes = sum(chunk.nbytes for chunk in (*share.tensors, *share.objects))
            # A watch of its own, so that cancelling the write does not prevent cleaning up.
            return share.write(self.guard.another(), cancelled)

    def finalize_earlier_saves(self) -> None:
        pending.finalize_pending(self.guard.store.path(), self.operation.channel, self.entry)

    def publish(self, written: Sequence[WriteReceipt | None]) -> None:
        """On the first rank."""
        complete = [share for share in written if share is not None]
        if len(complete) < len(written):
            raise CheckpointingException("A rank stopped writing when it lost contact with another")
        if self.entry and self.entry.superseded:
            raise CheckpointingException(
                f"A later save to {self.entry.location} is committed already, so this one is "
                "dropped; schedule requests in the order in which they were made"
            )
        if self._publisher:
            self._publisher.prepare(self.rank_plan.tensors, complete)
            self._publisher.publish()

    def leave_line(self, *, committed: bool) -> None:
        """From here on, other operations on the location do not wait for this save."""
        if self.entry:
            pending.unregister(self.entry, committed=committed)
            self.entry = None

    def end(self, error: BaseException | None = None) -> None:
        self.leave_line(committed=error is None)
        try:
            self.operation.close(error)
        finally:
            if self._publisher:
                self._publisher.clean_up()

    def report(self) -> None:
        report_stats(self.stats(), self.options.on_stats)
        issue_warnings(self._warnings + (self._publisher.warnings if self._publisher else []))

    def stats(self) -> CheckpointStats:
        seconds = self.stopwatch.seconds
        return CheckpointStats(
            operation="save",
            location=self.guard.store.path(),
            rank=self.operation.rank,
            nbytes=self.nbytes,
            plan_reused=self._plan_reused,
            planning_seconds=seconds["planning"],
            staging_seconds=seconds["staging"],
            writing_seconds=seconds["writing"],
            committing_seconds=seconds["committing"],
        )

    def _take(
        self, state: Mapping[Any, Any], options: SaveOptions, revisions: Revisions | None
    ) -> LocalState:
        self.options = options
        store = open_store(options.location, options.storage_options)
        self.guard = StallGuard(
            store, self.operation.timeout, retry_missing_files=self.operation.size > 1
        )
        contents = LocalState(
            state,
            options.content_metadata,
            rank=self.operation.rank,
            size=self.operation.size,
            replicas_may_write=not options.validate,
            keep_placeholders=options.keep_placeholders,
            revisions=revisions,
        )
        if options.asynchronous and contents.streamed:
            raise CheckpointingException("A StreamedTensor can only be saved synchronously")
        if not options.overlap_staging:
            wait_for_devices(contents.tensors)
        return contents

    def _settings(self) -> dict[str, object]:
        options = self.options
        return {
            "strategy": (options.strategy.backend, options.strategy.version),
            "spread_replicas": options.strategy.spread_replicas,
            "validate_access_integrity": options.validate,
            "check_replicas": options.check_replicas,
            "overwrite": options.overwrite,
            "async_sharded_save": options.asynchronous,
        }

    def _plan_context(self) -> tuple[PlanOptions, int, int, type, str]:
        options = self.options
        how = PlanOptions(
            options.validate, options.strategy.spread_replicas, options.check_replicas
        )
        tuning = (type(options.strategy), repr(vars(options.strategy)))
        return how, self.operation.rank, self.operation.size, *tuning

    def _plan_anew(self, contents: LocalState) -> RankPlan:
        context = self._plan_context()
        plan = self.operation.scatter(
            "planning",
            lambda: pack_layout(contents.layout, self.operation.rank),
            lambda sent: plan_save(unpack_layouts(sent), context[0], self.options.strategy.plan),
        )
        _plans.remember(context, contents.layout, plan)
        return plan

    def _warn(self, ranks_by_key: Mapping[str, list[int]]) -> None:
        if not ranks_by_key:
            return
        keys = [f"state{key} ({name_ranks(ranks)})" for key, ranks in ranks_by_key.items()]
        channel = self.operation.channel
        if channel and channel.may_be_out_of_step and ranks_by_key.keys() - _known_to_differ:
            raise CheckpointingException(
                f"A rank missed an earlier call, and now plain values differ: {abridge(keys)}. "
                "The ranks seem to be saving different steps; restart the job"
            )
        _known_to_differ.update(ranks_by_key)
        self._warnings.append(
            f"Plain values differ from rank 0's, which alone are stored: {abridge(keys, 30)}. "
            "Wrap per-rank values in PerRank or ShardedObject"
        )

    def _begin(self) -> None:
        options = self.options
        self._publisher = Publisher(
            self.guard,
            options.strategy,
            self.folder,
            overwrite=options.overwrite,
            metrics=options.metrics,
        )
        self._publisher.claim()

    def _check_shared(self) -> None:
        try:
            self.guard.run(partial(self.guard.store.within(self.folder).existing_size, CLAIM))
        except MissingFileError:
            raise CheckpointStorageError(
                f"This rank does not see {self.guard.store.path(self.folder)}, which rank 0 "
                "created. All ranks must save to one shared directory, not to node-local disks, "
                "and no other job may be saving there"
            ) from None


def _compare(reports: list[_Report]) -> tuple[str | None, bool, str]:
    """The plan that all ranks have cached, if any, whether plain state differs, and the folder."""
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
    )
