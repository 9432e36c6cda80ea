"""A question that all ranks ask again and again, and that gets the same answer on each."""

from __future__ import annotations

import json

from .communicator import Communicator

# Names one asking. Each rank's questions ascend, but a rank may leave some out.
Question = list[int]


class ConsistentPoll:
    """The first rank to put a question decides it, so none waits.

    The key holds the latest question that was decided, and the latest that got a yes.
    """

    def __init__(self, ranks: Communicator, key: str) -> None:
        self._ranks, self._key = ranks, key
        self._seen = b""

    def latest_yes(self, question: Question, proposal: bool) -> Question:
        """Once `question` is decided. It is empty if there has been none."""
        decided, yes = json.loads(self._seen or b"[[], []]")
        while True:
            vote = json.dumps([question, question if proposal else yes]).encode()
            desired = vote if decided < question else self._seen
            self._seen = self._ranks.swap(self._key, self._seen, desired)
            decided, yes = json.loads(self._seen)
            if decided >= question:
                return list(yes)
