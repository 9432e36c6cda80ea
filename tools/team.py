"""The ranks that share an operation. Without a process group, this process alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch.distributed as dist

import dist_ckpt
from dist_ckpt import CheckpointingException

Item = TypeVar("Item")


class Team:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if joined else 0
        self.size = dist.get_world_size(group) if joined else 1

    def on_all(self, work: Callable[[], Item]) -> list[Item]:
        """The result of every rank. If `work` fails on any, all raise the same error."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: object = work()
        except Exception as error:
            outcome = _portable(error, self.rank)
        try:
            dist.all_gather_object(outcomes, outcome, self.group)
        except RuntimeError as error:
            raise CheckpointingException(f"Lost contact with another rank: {error}") from error
        for other in outcomes:
            if isinstance(other, CheckpointingException):
                raise other
        return outcomes

    def on_first(self, work: Callable[[], Item]) -> Item:
        """Do `work` on the first rank, and give its result to all."""
        return cast(Item, self.on_all(lambda: None if self.rank else work())[0])

    def each(self, work: Callable[[], Item]) -> Item:
        """As `on_all`, for a result that stays with its rank."""
        own: list[Item] = []
        self.on_all(lambda: own.append(work()))
        return own[0]

    def share(self, items: Sequence[Item], weight: Callable[[Item], int]) -> list[Item]:
        """This rank's run of the items. All runs weigh about the same."""
        weights = [weight(item) + 1 for item in items]
        total, done, own = sum(weights), 0, []
        for item, size in zip(items, weights, strict=True):
            if (done + size // 2) * self.size // total == self.rank:
                own.append(item)
            done += size
        return own


def _portable(error: Exception, rank: int) -> Exception:
    for kind in type(error).__mro__:
        if issubclass(kind, CheckpointingException) and kind.__name__ in dir(dist_ckpt):
            return kind(str(error))
    return CheckpointingException(f"Rank {rank} failed: {type(error).__name__}: {error}")
