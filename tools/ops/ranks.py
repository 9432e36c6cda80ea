"""Divides an operation among the ranks of a `CollectiveCall`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

from torch.distributed import ProcessGroup

from dist_ckpt.distributed.rounds import CollectiveCall
from dist_ckpt.storage.location import Location

from . import PATIENCE
from .locations import resolve
from .storage import Storage

Item = TypeVar("Item")


@contextmanager
def call_on(
    source: Location, storage: Storage, group: ProcessGroup | None, verb: str
) -> Iterator[tuple[CollectiveCall, str, list[str]]]:
    """The call, and what `resolve` gives. Only the wait for ranks to arrive is of usual length."""
    with CollectiveCall(group, f"start to {verb}", None) as arrival:
        address, notes = from_first(arrival, f"about to {verb}", lambda: resolve(source, storage))
    with CollectiveCall(group, verb, PATIENCE) as call:
        yield call, address, notes


def from_all(call: CollectiveCall, phase: str, work: Callable[[], Item]) -> list[Item]:
    """The result of every rank. A round would give a lone process's bug as one of our errors."""
    return [work()] if call.size == 1 else call.gather_and_decide(phase, work, list)


def from_first(call: CollectiveCall, phase: str, work: Callable[[], Item]) -> Item:
    return cast(Item, from_all(call, phase, lambda: None if call.rank else work())[0])


def on_each(call: CollectiveCall, phase: str, work: Callable[[], Item]) -> Item:
    """For a result that stays with its rank."""
    own: list[Item] = []
    from_all(call, phase, lambda: own.append(work()))
    return own[0]


def own_share(
    call: CollectiveCall, items: Sequence[Item], weight: Callable[[Item], int] = lambda _: 0
) -> list[Item]:
    """This rank's run of the items. All runs weigh about the same."""
    weights = [weight(item) + 1 for item in items]
    total, done, own = sum(weights), 0, []
    for item, size in zip(items, weights, strict=True):
        if (done + size // 2) * call.size // total == call.rank:
            own.append(item)
        done += size
    return own
