"""The steps of one collective load."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from ..adapters.context import Stored, unrestored_tensors
from ..adapters.dispatch import Adapters
from ..errors import CheckpointingException, abridge
from ..planning.layout import Layout
from ..planning.request import MINDING_MISSING, RAISING, StrictHandling
from ..planning.sharing import Transfers, assign_readers
from ..planning.transport import PackedLayout, pack_layout, unpack_layouts
from ..planning.validation import merge_layouts
from ..ranks.host import free_memory, host_name
from ..ranks.operation import Operation
from ..ranks.turns import Appetite, Turn, assign_turns, taking
from ..serialization.decoding import Decoder
from ..state.leaves import StateDict
from ..state.shards import LocalShards
from ..state.tree import StateTree
from ..storage.location import Location, StorageOptions, open_store
from ..storage.record import COMMON
from ..storage.watch import Watch
from .filling import Filling, placeholder_warnings
from .opening import Checkpoint, Located, locate
from .reporting import CheckpointStats, Stopwatch
from .sharing import exchange_parts, own_parts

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


class _Request(NamedTuple):
    layout: PackedLayout | Layout
    appetite: Appetite | None
    owners: set[str]
    aliases: set[str]


class _Orders(NamedTuple):
    missing: set[str]
    turn: Turn | None
    transfers: Transfers
    warnings: list[str]


class Load:
    options: LoadOptions
    missing: set[str]

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._stopwatch = Stopwatch()

    def run(self, state: Mapping[Any, Any], options: Callable[[], LoadOptions]) -> StateDict:
        """A step that calls the user's code, which may hold collectives, has a round to itself."""
        operation = self._operation
        with self._stopwatch.phase("planning"):
            located = operation.exchange(
                "preparing to load", lambda: self._prepare(options()), self._locate
            )
            operation.run("opening the checkpoint", lambda: self._open(located))
            self.missing, turn, transfers, self._warnings = operation.scatter(
                "checking the request", lambda: self._request(state), self._give_orders
            )
        with self._stopwatch.phase("reading"):
            operation.run("reading", lambda: self._read(turn, transfers))
            if self.options.share_reads:
                shards, budget = self._filling.destinations, self.options.memory_budget
                operation.run(
                    "sharing what was read",
                    lambda: exchange_parts(operation, transfers, shards, budget),
                )
            operation.run("restoring", self._assemble)
        return self._result

    @property
    def unexpected(self) -> set[str]:
        return self._filling.unexpected | self._stored.unexpected

    @property
    def warnings(self) -> list[str]:
        own = self._filling.warnings + self._stored.warnings + placeholder_warnings(self._decoder)
        return self._warnings + own

    def stats(self) -> CheckpointStats:
        return CheckpointStats(
            operation="load",
            location=self._watch.store.path(),
            rank=self._operation.rank,
            nbytes=self._filling.nbytes,
            planning_seconds=self._stopwatch.seconds["planning"],
            reading_seconds=self._stopwatch.seconds["reading"],
        )

    def _prepare(self, options: LoadOptions) -> dict[str, object]:
        """Returns the settings on which the ranks must agree."""
        self.options = options
        self._decoder = Decoder(verify=options.verify)
        store = open_store(options.location, options.storage_options)
        self._watch = Watch(store, self._operation.timeout, patient=self._operation.size > 1)
        return {
            "strict": options.strict in MINDING_MISSING,
            "validate_access_integrity": options.validate,
            "ranks_at_once": options.ranks_at_once,
            "share_reads": options.share_reads,
            "memory_budget": options.share_reads and options.memory_budget,
        }

    def _locate(self, settings: list[dict[str, object]]) -> Located:
        for name, value in settings[0].items():
            if any(own[name] != value for own in settings):
                raise CheckpointingException(f"All ranks must pass the same {name}")
        return self._watch.run(lambda: locate(self._watch.store, verify=self.options.verify))

    def _open(self, located: Located) -> None:
        strategy = self.options.strategy
        self._checkpoint = self._watch.run(lambda: Checkpoint(self._watch, located, strategy))

    def _read_common(self) -> StateDict:
        return self._watch.run(lambda: self._checkpoint.read_common(self._decoder))

    def _request(self, state: Mapping[Any, Any]) -> _Request:
        options, reader, operation = self.options, self._checkpoint.reader, self._operation
        common = cache(self._read_common)
        self._stored = Stored(
            reader.tensors,
            reader.object_keys,
            common,
            is_foreign=self._checkpoint.located.record is None,
            tolerates_absence=options.strict not in RAISING,
        )
        self._tree = StateTree(state, Adapters(state, operation.rank, operation.size, self._stored))
        common.cache_clear()
        shards = LocalShards(self._tree.leaves)
        self._filling = self._watch.run(lambda: Filling(self._checkpoint, shards, options.strict))
        shown = options.validate or options.share_reads or options.strict in MINDING_MISSING
        appetite = self._appetite() if options.ranks_at_once else None
        is_default = options.strict is StrictHandling.ASSUME_OK_UNEXPECTED
        owners = self._stored.owners if shown and is_default else set()
        layout = pack_layout(shards.layout, operation.rank) if shown else ()
        return _Request(layout, appetite, owners, self._stored.aliases)

    def _appetite(self) -> Appetite:
        common = self._watch.run(lambda: self._checkpoint.store.size(COMMON)) or 0
        passing = self.options.memory_budget + _COMMON_STATE_COPIES * common
        return Appetite(host_name(), free_memory(), passing, self._filling.bytes_to_allocate())

    def _give_orders(self, requests: list[_Request]) -> list[_Orders]:
        options, layouts = self.options, unpack_layouts(request.layout for request in requests)
        if options.validate:
            try:
                merge_layouts(layouts)
            except CheckpointingException as error:
                way_out = "To load any other selection, pass validate_access_integrity=False."
                raise type(error)(f"{error}\n{way_out}") from None
        missing = self._checkpoint.matcher.missing_keys(layouts, options.strict)
        turns = assign_turns(
            [request.appetite for request in requests if request.appetite],
            None if options.ranks_at_once == "auto" else options.ranks_at_once,
        )
        transfers: list[Transfers] = [{} for _ in requests]
        if options.share_reads:
            # Another library's item has one checksum, so a part of it costs as much as all.
            may_cut = not self._stored.is_foreign
            transfers = assign_readers(layouts, self._stored.tensors, may_cut=may_cut)
        warnings = self._warn_of_unrestored(requests, layouts)
        return [
            _Orders(missing, turns[rank] if turns else None, own, warnings)
            for rank, own in enumerate(transfers)
        ]

    def _warn_of_unrestored(self, requests: list[_Request], layouts: list[Layout]) -> list[str]:
        owners = {owner for request in requests for owner in request.owners}
        if not owners:
            return []
        requested = {spec.key for layout in layouts for spec in layout}
        requested.update(*(request.aliases for request in requests))
        keys = unrestored_tensors(self._stored.tensors, owners, requested)
        message = (
            f"The stored tensors {abridge(keys)} are not restored, since their object "
            "has no place for them. Let it make them before loading, and pass an optimizer "
            'itself, not a wrapper. strict="raise_unexpected" allows this silently'
        )
        return [message] if keys else []

    def _read(self, turn: Turn | None, transfers: Transfers) -> None:
        budget, parts = self.options.memory_budget, own_parts(transfers, self._operation.rank)
        with taking(turn, self._operation):
            self._common = self._read_common()
            self._tree.absorb(self._common)
            self._values = self._watch.run(lambda: self._filling.fill(self._decoder, budget, parts))

    def _assemble(self) -> None:
        self._result = self._tree.assemble(self._common, self._values)
