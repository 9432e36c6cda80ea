"""The plan of a save, and the cache of recent plans."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from ..geometry import Box
from .layout import OBJECT, Layout, TensorInfo
from .validation import merge_layouts
from .writers import (
    Assignment,
    Samples,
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


Annotate = Callable[[dict[str, TensorInfo], list[list[tuple[str, Box]]]], Sequence[Any]]


def plan_save(
    layouts: Sequence[Layout], options: PlanOptions, annotate: Annotate
) -> list[RankPlan]:
    entries = merge_layouts(layouts, exact=options.exact)
    tensors = tensor_catalog(entries)
    writes = assign_writers(entries, len(layouts), spread=options.spread)
    comparisons = assign_comparisons(entries if options.compare else {}, len(layouts))
    samples = assign_samples(entries if options.exact else {}, len(layouts))
    sampled = any(own.regions for own in samples)
    shares = [
        [(layout[at].key, box) for at, box in assignments if layout[at].dtype != OBJECT]
        for layout, assignments in zip(layouts, writes, strict=True)
    ]
    notes = annotate(tensors, shares)
    plan_id = uuid.uuid4().hex
    return [
        RankPlan(
            plan_id,
            writes[rank],
            comparisons[rank],
            {} if rank else tensors,
            notes[rank],
            samples[rank] if sampled else None,
        )
        for rank in range(len(layouts))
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
