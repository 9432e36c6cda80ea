"""The end of a call. Rank 0 usually hosts the store, so it stays until the others have left."""

from __future__ import annotations

from collections.abc import Collection

from .communicator import Communicator

_FIRST_MARK = 1 << 32  # Above any count of ranks.


def depart(ranks: Communicator, key: str) -> None:
    ranks.add(key, 1 + _mark(ranks, ranks.rank))


def await_departures(
    ranks: Communicator, key: str, absent: Collection[int], seconds: float
) -> bool:
    """On rank 0. Returns whether all have left that are alive and not `absent`."""
    ended: list[int] = []

    def have_left() -> bool:
        count = ranks.add(key, 0)
        missing = {*absent, *(rank for rank in ended if not count & _mark(ranks, rank))}
        return count % _FIRST_MARK + len(missing - {0}) >= ranks.size - 1

    return ranks.wait_until(have_left, seconds, lambda: ended.extend(ranks.dead_neighbours()))


def _mark(ranks: Communicator, rank: int) -> int:
    """A bit for each neighbour of rank 0, so that one that leaves and exits counts once."""
    return {1: _FIRST_MARK, ranks.size - 1: 2 * _FIRST_MARK}.get(rank, 0)
