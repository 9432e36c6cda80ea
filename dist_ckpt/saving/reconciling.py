"""Stores the plain state that only some ranks have: a loader's own key, or a pipeline stage's.

It takes two rounds, and only if the ranks' digests differ. In the first, the first rank compares
what each has. In the second, it gets what it lacks, and notes who had what, so that a load can give
each rank its own.
"""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..adapters.recording import Label, OptimizerFacts, Revisions, stage_id
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException
from ..serialization.decoding import Decoder
from ..serialization.encoding import encode
from ..serialization.fingerprint import fingerprint
from ..state.kinds import Path, follow
from ..state.leaves import StateDict
from ..state.notes import HOLDERS, OWNERS, STAGES, Notes
from ..state.outlines import Comparison, Outline, outline_of, scope_of
from ..state.values import with_values
from .local_state import LocalState

_PHASE = "comparing plain values"


class Summary(NamedTuple):
    """What a rank has beside its shards, without the values."""

    places: Outline
    values: Outline | None  # Of the part that must agree between ranks. None if that is `places`.
    notes: set[tuple[str, Any]]
    optimizers: dict[str, OptimizerFacts]
    scopes: dict[Path, str]

    def digest(self) -> bytes:
        return fingerprint(tuple(self))


class Orders(NamedTuple):
    revisions: Revisions | None  # If it is not None on one rank, it is not on any.
    paths: list[Path]
    notes: list[tuple[str, Any]]
    stages: list[Path]
    is_anything_sent: bool


def summarize(
    local: LocalState, compared: Callable[[StateDict], Any] | None, compare: bool
) -> Summary:
    common, recording = local.common, local.recording
    places = outline_of(
        common, recording.stages, recording.scopes, compare=compare and not compared
    )
    values = None
    if compare and compared:
        values = outline_of(compared(common), recording.stages, (), compare=True)
    notes = {(section, key) for section, own in recording.notes.items() for key in own}
    scopes = {path: stage_id(stage) for path, stage in recording.scopes.items()}
    return Summary(places, values, notes, recording.optimizers, scopes)


def reconcile(
    operation: CollectiveCall,
    local: LocalState,
    summary: Summary,
    warn: Callable[[dict[str, list[int]]], object] | None,
    *,
    may_revise: bool,
    unite: bool,
) -> Revisions | None:
    """Returns how to describe the state again, or None once the first rank has all of it.

    `warn` is called on the first rank, with the ranks whose value differs, by key. Without
    `unite`, it adopts nothing, unless the ranks have objects whose state we describe ourselves.
    """
    recording = local.recording
    added: Notes = defaultdict(dict)

    def decide(reports: list[tuple[Summary, set[Path], dict[str, str]]]) -> list[Orders]:
        summaries, containers, forms = zip(*reports, strict=True)
        if may_revise and (revisions := _revisions(summaries, forms)):
            return [Orders(own, [], [], [], False) for own in revisions]
        scopes = [own.scopes for own in summaries]
        found = Comparison([own.places for own in summaries], containers, scopes)
        adopts = unite or any(own.notes or own.optimizers or own.scopes for own in summaries)
        if warn:
            outlines = [own.values or own.places for own in summaries]
            compared = Comparison(outlines, containers, scopes) if summary.values else found
            warn(compared.differing if adopts else compared.differing_or_added())
        if not adopts:
            return [Orders(None, [], [], [], False)] * len(summaries)
        if found.holders:
            added[HOLDERS] = {"size": operation.size, "ranks": found.holders}
        if owners := _owners(summaries):
            added[OWNERS] = owners
        return _orders(summaries, found)

    def send() -> bytes:
        common = local.common
        values = {path: follow(common, path) for path in orders.paths}
        notes = {(section, key): recording.notes[section][key] for section, key in orders.notes}
        known = recording.scopes | recording.stages
        stages = {path: (scope_of(known, path), follow(common, path)) for path in orders.stages}
        if not (values or notes or stages):
            return b""
        try:
            return b"".join(encode((values, notes, stages), "state").archive())
        except CheckpointingException:
            encode(common, "state")  # This names the value by its place in the state.
            raise

    def adopt(archives: list[bytes]) -> None:
        by_depth: dict[int, dict[Path, Any]] = defaultdict(dict)
        for archive in filter(None, archives):
            decoded = Decoder(verify=False).decode(io.BytesIO(archive), "Another rank's state")
            values, notes, stages = decoded
            for path, value in values.items():
                by_depth[len(path)][path] = value
            for (section, key), note in notes.items():
                added[section][key] = note
            for path, value in stages.items():
                added[STAGES].setdefault(path, []).append(value)
        common = local.common
        for depth in sorted(by_depth):  # An entry of one rank may lie in one of another.
            common = with_values(common, by_depth[depth])
        local.adopt(common, added)

    orders = operation.scatter(
        _PHASE, lambda: (summary, local.containers(), recording.forms), decide
    )
    if orders.is_anything_sent:
        operation.gather_and_decide("collecting plain values", send, adopt)
    return orders.revisions


def _orders(summaries: Sequence[Summary], found: Comparison) -> list[Orders]:
    stages = defaultdict(list)
    for path, ranks in found.stages.items():
        for rank in ranks:
            stages[rank].append(path)
    notes, seen = [], set(summaries[0].notes)
    for own in summaries:
        notes.append(list(own.notes - seen))
        seen |= own.notes
    differ = any(own.optimizers != summaries[0].optimizers for own in summaries)
    is_any = bool(differ or found.additions or found.holders or stages or any(notes))
    return [
        Orders(None, found.additions.get(rank, []), own, stages.get(rank, []), is_any)
        for rank, own in enumerate(notes)
    ]


def _by_optimizer(summaries: Sequence[Summary]) -> dict[str, dict[OptimizerFacts, list[int]]]:
    """Ranks that say the same are taken together, so that the work does not grow with them."""
    found: dict[str, dict[OptimizerFacts, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(summaries):
        for key, facts in own.optimizers.items():
            found[key][facts].append(rank)
    return found


def _revisions(summaries: Sequence[Summary], forms: Sequence[dict[str, str]]) -> list[Revisions]:
    """For each rank. None at all if every rank's state can stay as it is described."""
    first: dict[str, str] = {}
    apart = {
        key for own in forms for key, form in own.items() if first.setdefault(key, form) != form
    }
    named = set()
    stale: list[dict[str, frozenset[Label]]] = [{} for _ in summaries]
    for key, versions in _by_optimizer(summaries).items():
        if len({facts.stage for facts in versions}) > 1 and all(f.may_be_named for f in versions):
            named.add(key)
            continue
        updated = frozenset().union(*(facts.held - facts.untouched for facts in versions))
        for facts, ranks in versions.items():
            for rank in ranks if not facts.untouched.isdisjoint(updated) else ():
                stale[rank][key] = facts.untouched & updated
    return [Revisions(apart, named, own) for own in stale] if apart or named or any(stale) else []


def _owners(summaries: Sequence[Summary]) -> dict[str, Any]:
    """The ranks that hold a parameter's state, where others have the parameter without any."""
    notes: dict[str, Any] = {}
    for key, versions in _by_optimizer(summaries).items():
        idle = frozenset().union(*(facts.labels - facts.held for facts in versions))
        owners: dict[Label, list[int]] = defaultdict(list)
        stages: list[str | None] = [None] * len(summaries)
        for facts, ranks in versions.items():
            for label in facts.held & idle:
                owners[label] += ranks
            own_id = stage_id(facts.stage)
            for rank in ranks:
                stages[rank] = own_id
        if owners:
            notes[key] = {"stages": stages, "ranks": dict(owners)}
    return notes
