"""The plan of a save, and the cache of recent plans."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..geometry import Box
from .layout import OBJECT, Layout, TensorInfo
from .table import NO_BOX, ShardTable, TensorName
from .validation import merge_layouts
from .writers import (
    Assignment,
    Samples,
    Writes,
    assign_comparisons,
    assign_samples,
    assign_writers,
    tensor_catalog,
)


class PlanOptions(NamedTuple):
    exact: bool
    spread: bool
    compare: bool


class RankPlan(NamedTuple):
    """One rank's part of a plan. Only the first rank's holds `tensors`."""

    plan_id: str
    writes: list[Assignment]
    comparisons: list[Assignment]
    tensors: dict[str, TensorInfo]
    note: Any
    samples: Samples | None = None  # None if no rank has any.


class PackedPlan(NamedTuple):
    """A RankPlan as it travels: without the boxes that its rank knows already."""

    plan_id: str
    writes: Writes
    comparisons: Sequence[Assignment]
    tensors: dict[str, TensorInfo]
    note: Any
    sample_weights: bytes | None

    def unpack(self, layout: Layout) -> RankPlan:
        writes, weights = self.writes.unpack(spec.box for spec in layout), self.sample_weights
        samples = None if weights is None else Samples.of(layout, weights)
        return RankPlan(self.plan_id, writes, [*self.comparisons], self.tensors, self.note, samples)


Share = list[tuple[str, Box]]
Annotate = Callable[[dict[str, TensorInfo], Sequence[Share]], Sequence[Any]]


class _Shares(Sequence[Share]):
    """By rank, the keys and boxes that it writes. Most strategies never look, so it is lazy."""

    def __init__(self, table: ShardTable[TensorName], writes: Sequence[Writes]) -> None:
        self._table, self._writes = table, writes

    def __len__(self) -> int:
        return len(self._writes)

    def __getitem__(self, rank: Any) -> Any:
        return self._all[rank]

    @cached_property
    def _all(self) -> list[Share]:
        table, shares = self._table, []
        columns = table.by_source(table.name), table.by_source(table.box)
        for own, name_column, box_column in zip(self._writes, *columns, strict=True):
            names = [table.names[number] for number in name_column.tolist()]
            writes = own.unpack(
                None if n == NO_BOX else table.box_at(n) for n in box_column.tolist()
            )
            shares.append([(names[at][0], box) for at, box in writes if names[at][1] != OBJECT])
        return shares


def plan_save(
    table: ShardTable[TensorName], options: PlanOptions, annotate: Annotate
) -> list[PackedPlan]:
    merged = merge_layouts(table, exact=options.exact)
    tensors = tensor_catalog(merged)
    writes = assign_writers(merged, spread=options.spread)
    comparisons = assign_comparisons(merged) if options.compare else None
    samples = assign_samples(merged) if options.exact else None
    notes = annotate(tensors, _Shares(table, writes))
    plan_id = uuid.uuid4().hex
    return [
        PackedPlan(
            plan_id,
            writes[rank],
            comparisons[rank] if comparisons else (),
            {} if rank else tensors,
            notes[rank],
            samples[rank] if samples else None,
        )
        for rank in range(table.source_count)
    ]


class PlanCache:
    """One rank's recent plans, each with the very layout that it was made for.

    A plan is reused only if all ranks offer its id. Ids are random, so a plan cannot be
    mistaken for one that was made for other ranks or another layout on any rank.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[Hashable, Layout, RankPlan]] = deque(maxlen=4)

    def offers(self, context: Hashable, layout: Layout) -> dict[str, RankPlan]:
        return {
            plan.plan_id: plan
            for plan_context, plan_layout, plan in list(self._recent)
            if plan_context == context and plan_layout == layout
        }

    def remember(self, context: Hashable, layout: Layout, plan: RankPlan) -> None:
        self._recent.append((context, layout, plan))


def agreed_plan(offers: Sequence[Collection[str]]) -> str | None:
    return min(set(offers[0]).intersection(*offers[1:]), default=None)
