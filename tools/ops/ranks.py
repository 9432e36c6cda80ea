"""Divides an operation among the ranks of a `CollectiveCall`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch.distributed import ProcessGroup

from dist_ckpt.distributed.rounds import CollectiveCall, Reply
from dist_ckpt.storage.location import Location, Storage

from . import PATIENCE
from .locations import resolve

Item = TypeVar("Item")


class ToolCall(CollectiveCall):
    def gather(self, phase: str, work: Callable[[], Item]) -> list[Item]:
        """The result of every rank."""
        return self.gather_and_decide(phase, work, list)

    def gather_and_decide(
        self, phase: str, report: Callable[[], Item], decide: Callable[[list[Item]], Reply]
    ) -> Reply:
        """A lone process plays no round, which would give a bug as one of our errors."""
        if self.size == 1:
            return decide([report()])
        return super().gather_and_decide(phase, report, decide)


@contextmanager
def call_on(
    source: Location, storage: Storage, group: ProcessGroup | None, verb: str
) -> Iterator[tuple[ToolCall, str, list[str]]]:
    """The call, and what `resolve` gives. Only the wait for ranks to arrive is of usual length."""
    with ToolCall(group, f"start to {verb}", None) as arrival:
        address, notes = arrival.run_on_first(f"about to {verb}", lambda: resolve(source, storage))
    with ToolCall(group, verb, PATIENCE) as call:
        yield call, address, notes


def worst_of_all(code: int) -> int:
    """The highest exit code of any rank, once all have one."""
    with ToolCall(None, "end the command", PATIENCE) as call:
        return max(call.gather("ending", lambda: code))


def own_share(
    call: ToolCall, items: Sequence[Item], weight: Callable[[Item], int] = lambda _: 0
) -> list[Item]:
    """This rank's run of the items. All runs weigh about the same."""
    weights = [weight(item) + 1 for item in items]
    total, done, own = sum(weights), 0, []
    for item, size in zip(items, weights, strict=True):
        if (done + size // 2) * call.size // total == call.rank:
            own.append(item)
        done += size
    return own
