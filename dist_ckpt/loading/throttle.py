"""Lets the ranks of a host do something a few at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, CheckpointTimeoutError, name_ranks

_USABLE_SHARE = 0.8  # Of the free memory, since needs are estimates.


class MemoryNeed(NamedTuple):
    """A rank's host, the memory that is free there, and what its turn needs."""

    host: str
    free: int
    transient: int  # Freed when the turn ends.
    retained: int


class Turn(NamedTuple):
    host: int
    after: int  # How many ranks of the host must have finished first.
    waves: int  # The most turns in a row on any host.
    hosts: int


def assign_turns(needs: Sequence[MemoryNeed], at_once: int | None) -> list[Turn]:
    """Without `at_once`, as many ranks of each host go at once as its memory allows."""
    by_host: dict[str, list[int]] = defaultdict(list)
    for rank, need in enumerate(needs):
        by_host[need.host].append(rank)
    places: dict[int, tuple[int, int]] = {}
    waves = 1
    for host, ranks in enumerate(by_host.values()):
        local = [needs[rank] for rank in ranks]
        room = _USABLE_SHARE * min(a.free for a in local) - sum(a.retained for a in local)
        limit = at_once or max(1, int(room // max(a.transient for a in local)))
        waves = max(waves, -(-len(ranks) // limit))
        places |= {rank: (host, place + 1 - limit) for place, rank in enumerate(ranks)}
    return [Turn(*places[rank], waves, len(by_host)) for rank in range(len(needs))]


@contextmanager
def taking(turn: Turn | None, operation: CollectiveCall) -> Iterator[None]:
    """Wait for the turn. It is passed on however the block ends."""

    def roll_call() -> None:
        if dead := operation.dead_ranks():
            error = CheckpointingException(f"The process of {name_ranks(dead)} died")
            operation.abandon(error)
            raise error
        if operation.has_verdict():
            raise CheckpointingException("Another rank gave up")

    ranks = operation.communicator
    if turn is None or turn.waves == 1:
        yield
        return
    # The first rank clears the keys away, so it must know them all.
    finished = [operation.shared_key(f"turns{host}") for host in range(turn.hosts)][turn.host]
    operation.timeout *= turn.waves  # The first to finish waits for all the others.
    try:
        if not ranks.wait_until(
            lambda: ranks.add(finished, 0) >= turn.after, operation.timeout, roll_call
        ):
            raise CheckpointTimeoutError(f"This rank got no turn in {operation.timeout:g} s")
        yield
    finally:
        ranks.add(finished, 1)
