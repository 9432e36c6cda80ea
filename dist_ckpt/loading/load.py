"""The steps of one collective load."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from ..adapters.dispatch import LoadAdapters
from ..adapters.load_context import LoadContext, Need
from ..commit.record import COMMON_PT
from ..distributed.host import free_memory, host_name
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, CheckpointNotFoundError
from ..memory import cast_warnings
from ..planning.matching import MINDING_MISSING, RAISING, StrictHandling
from ..planning.readers import Transfers, assign_readers
from ..planning.table import PackedShards, ShardTable, TensorName, pack_layout
from ..planning.validation import merge_layouts
from ..reporting import CheckpointStats, Stopwatch
from ..runtime import runtime
from ..serialization.decoding import Decoder
from ..serialization.manifest import require_manifest
from ..state.kinds import Path, key_of
from ..state.leaves import StateDict
from ..state.notes import is_part_of
from ..state.shards import LocalShards
from ..state.tree import StateTree
from ..storage.location import Location, StorageOptions, open_store
from .conflicts import check_unrestored, separate_differing_ties
from .discover import Checkpoint, CheckpointRef, locate
from .fill import ShardLoader, placeholder_warnings
from .late_reads import await_late_reads
from .own_values import entries_of_others, entries_of_some, read_own_values
from .shared_reads import exchange_parts, own_parts
from .source import CheckpointSource
from .throttle import MemoryNeed, Turn, assign_turns, taking

# A pickle is in memory as bytes, as text (protocol 2 stores arrays so) and as its value.
_COMMON_STATE_COPIES = 3


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    location: Location
    strategy: object
    storage_options: StorageOptions
    strict: StrictHandling
    validate: bool
    verify: bool
    memory_budget: int
    ranks_at_once: int | Literal["auto"] | None
    share_reads: bool
    with_manifest: bool = False
    blocking_copies: bool = False
    # Whether all ranks get the plain values that only the first rank had.
    keep_first: bool = True


class _Request(NamedTuple):
    layout: PackedShards
    need: MemoryNeed | None
    objects: dict[str, Need]
    served: set[str]  # Keys that are asked for by another name, or were read while planning.
    named: set[Path]  # Of the entries that only some ranks had, those that the request has.


class _LoadPlan(NamedTuple):
    missing: set[str]
    turn: Turn | None
    transfers: Transfers
    warnings: list[str]
    named: set[Path]  # By any rank, if the world size has changed.
    unasked: list[str]


class Load:
    options: LoadOptions
    missing: set[str]

    def __init__(self, operation: CollectiveCall) -> None:
        self._operation = operation
        self._stopwatch = Stopwatch()

    def run(self, state: Mapping[Any, Any], options: Callable[[], LoadOptions]) -> StateDict:
        """A step that calls the user's code, which may hold collectives, has a round to itself."""
        operation = self._operation
        with self._stopwatch.phase("planning"):
            located, first_location = operation.gather_and_decide(
                "preparing to load", lambda: self._prepare(options()), self._locate
            )
            operation.run_on_all(
                "opening the checkpoint", lambda: self._open(located, first_location)
            )
            plan = operation.scatter(
                "checking the request", lambda: self._request(state), self._plan
            )
        self.missing, self._warnings, transfers = plan.missing, plan.warnings, plan.transfers
        with self._stopwatch.phase("reading"):
            operation.run_on_all("reading", lambda: self._read(plan))
            if self.options.share_reads:
                shards, budget = self._loader.destinations, self.options.memory_budget
                operation.run_on_all(
                    "sharing what was read",
                    lambda: exchange_parts(operation, transfers, shards, budget),
                )
            operation.run_on_all("restoring", self._assemble)
        return self._result

    @property
    def unexpected(self) -> set[str]:
        return self._loader.unexpected | self._stored.unexpected

    @property
    def warnings(self) -> list[str]:
        own = cast_warnings(self._loader.casts) + self._stored.warnings
        return self._warnings + own + placeholder_warnings(self._decoder)

    def stats(self) -> CheckpointStats:
        return CheckpointStats(
            operation="load",
            location=self._store.path(),
            rank=self._operation.rank,
            nbytes=self._loader.nbytes,
            planning_seconds=self._stopwatch.seconds["planning"],
            reading_seconds=self._stopwatch.seconds["reading"],
        )

    def _prepare(self, options: LoadOptions) -> tuple[str, dict[str, object]]:
        """Returns the location, and the settings on which the ranks must agree."""
        self.options = options
        self._decoder = Decoder(verify=options.verify)
        self._store = open_store(options.location, options.storage_options, self._operation.timeout)
        self._store.guard.retry_missing_files = self._operation.size > 1
        return self._store.path(), {
            "strict": options.strict in MINDING_MISSING,
            "validate_access_integrity": options.validate,
            "ranks_at_once": options.ranks_at_once,
            "share_reads": options.share_reads,
            "memory_budget": options.share_reads and options.memory_budget,
        }

    def _locate(self, reports: list[tuple[str, dict[str, object]]]) -> tuple[CheckpointRef, str]:
        where, settings = reports[0]
        for name, value in settings.items():
            if any(own[name] != value for _, own in reports):
                raise CheckpointingException(f"All ranks must pass the same {name}")
        try:
            located = locate(self._store, verify=self.options.verify)
        except CheckpointNotFoundError as error:
            for rank, (other, _) in enumerate(reports):
                if other != where:
                    message = f"{error}. {_different_paths(where, rank, other)}"
                    raise CheckpointNotFoundError(message) from error
            raise
        if self.options.with_manifest:
            self._store.run(partial(require_manifest, self._store.child(located.folder)))
        return located, where

    def _open(self, located: CheckpointRef, first_location: str) -> None:
        store, strategy = self._store, self.options.strategy
        store.use_cores(self._operation.communicator.cores())
        try:
            self._checkpoint = store.run(lambda: Checkpoint(store, located, strategy))
        except CheckpointNotFoundError as error:
            # Paths may differ, as long as they lead to copies of one save.
            if (own := store.path()) == first_location:
                raise
            message = _different_paths(first_location, self._operation.rank, own)
            raise CheckpointingException(message) from error

    def _request(self, state: Mapping[Any, Any]) -> _Request:
        options, operation = self.options, self._operation
        self._source = source = CheckpointSource(
            self._checkpoint,
            self._decoder,
            options.memory_budget,
            blocking_copies=options.blocking_copies,
        )
        self._stored = stored = LoadContext(
            source, operation.rank, operation.size, options.strict not in RAISING
        )
        adapters = LoadAdapters(state, stored)
        self._tree = tree = StateTree(adapters.request, adapters)
        adapters.finish_planning()
        # Less than the whole timeout, so that the other ranks hear the reason.
        await_late_reads(tree.data, operation.timeout / 2)
        shards = self._match()
        if separate_differing_ties(stored, shards, tree.leaves):
            shards = self._match()
        self._named = set(filter(tree.has, entries_of_some(stored)))
        need = None
        if options.ranks_at_once:
            need = self._memory_need()
            # The common state waits for this rank's turn, with the memory that it takes.
            source.whole_values = None
            vars(stored).pop("outline", None)
        is_default = options.strict is StrictHandling.ASSUME_OK_UNEXPECTED
        objects = {key_of(path): need for path, need in stored.objects.items() if is_default}
        shown = options.validate or options.share_reads or options.strict in MINDING_MISSING
        with runtime.pausing_collector():
            layout = pack_layout(shards.layout if shown else ())
        served = set(stored.spoken_for)
        if stored.ties or (objects and not shown):
            keys = {spec.key for spec in shards.layout}
            served |= {stored.ties[key] for key in keys & stored.ties.keys()}
            served |= set() if shown else keys
        served |= stored.taken & stored.places.keys()
        return _Request(layout, need, objects, served, self._named)

    def _match(self) -> LocalShards:
        shards, strict = LocalShards(self._tree.leaves), self.options.strict
        self._loader = self._store.run(lambda: ShardLoader(self._checkpoint, shards, strict))
        return shards

    def _memory_need(self) -> MemoryNeed:
        store, record = self._checkpoint.store, self._checkpoint.located.record
        common = record.common.size if record else store.size(COMMON_PT) or 0
        transient = self.options.memory_budget + _COMMON_STATE_COPIES * common
        return MemoryNeed(host_name(), free_memory(), transient, self._loader.bytes_to_allocate())

    def _plan(self, requests: list[_Request]) -> list[_LoadPlan]:
        options = self.options
        with runtime.pausing_collector():
            table = ShardTable[TensorName]([own.layout for own in requests])
            try:
                if options.validate:
                    merge_layouts(table)
            except CheckpointingException as error:
                way_out = "To load any other selection, pass validate_access_integrity=False."
                raise type(error)(f"{error}\n{way_out}") from None
        served = {key for request in requests for key in request.served}
        # A subclass that stood among plain values comes back as they do, asked for or not.
        unasked = [key for key in self._stored.places if key not in served]
        if unasked:
            served |= set(filter(partial(is_part_of, set(unasked)), self._source.tensors))
        requested = served.union(key for key, _, _, _ in table.names)
        missing = self._checkpoint.matcher.missing_keys(requested, options.strict)
        turns = assign_turns(
            [request.need for request in requests if request.need],
            None if options.ranks_at_once == "auto" else options.ranks_at_once,
        )
        transfers: list[Transfers] = [{} for _ in requests]
        if options.share_reads:
            # Another library's item has one checksum, so a part of it costs as much as all.
            may_cut = not self._source.is_foreign
            transfers = assign_readers(table, self._source.tensors, may_cut=may_cut)
        warnings = []
        if objects := {key: need for request in requests for key, need in request.objects.items()}:
            warnings = check_unrestored(self._source.tensors, objects, requested)
        named: set[Path] = set()
        if self._stored.saved_size != len(requests):
            named = named.union(*(request.named for request in requests))
        return [
            _LoadPlan(missing, turns[rank] if turns else None, own, warnings, named, unasked)
            for rank, own in enumerate(transfers)
        ]

    def _read(self, plan: _LoadPlan) -> None:
        options, stored = self.options, self._stored
        budget, parts = options.memory_budget, own_parts(plan.transfers, self._operation.rank)
        others = entries_of_others(stored, self._named, plan.named, keep_first=options.keep_first)
        with taking(plan.turn, self._operation):
            self._common = read_own_values(self._source, stored, self._tree, others, plan.unasked)
            self._loader.casts += self._tree.absorb(self._common)
            fill = partial(self._loader.fill, blocking_copies=options.blocking_copies)
            self._values = self._store.run(partial(fill, self._decoder, budget, parts))

    def _assemble(self) -> None:
        self._loader.finish()
        for step in self._stored.before_restoring:
            step()
        self._result = self._tree.assemble(self._common, self._values)


def _different_paths(first: str, rank: int, other: str) -> str:
    return (
        f"The ranks passed different paths: rank 0 loads {first}, and rank {rank} {other}. "
        "All ranks must name the same checkpoint"
    )
