"""A question that all ranks ask again and again, and that gets the same answer on each."""

from __future__ import annotations

import math

from .communicator import Communicator


class ConsistentPoll:
    """The first rank to ask for the n-th time decides, so none waits. It ends with a yes.

    A rank that is more than `out_of_step` questions behind that yes gets it at once.
    """

    def __init__(self, ranks: Communicator, key: str, out_of_step: float = math.inf) -> None:
        self._ranks, self._key, self._out_of_step = ranks, key, out_of_step
        self._asked = 0
        self._seen = b""

    def ask(self, proposal: bool) -> bool:
        self._asked += 1
        vote = b"%c%d" % (b"Y" if proposal else b"N", self._asked)
        while True:
            # The key holds the latest question that was decided; all before it got a no.
            undecided = not self._seen or (
                self._seen.startswith(b"N") and int(self._seen[1:]) < self._asked
            )
            self._seen = self._ranks.swap(self._key, self._seen, vote if undecided else self._seen)
            to_go = int(self._seen[1:]) - self._asked
            if self._seen.startswith(b"Y"):
                return not 0 < to_go <= self._out_of_step
            if to_go >= 0:
                return False
