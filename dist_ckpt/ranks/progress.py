"""Tells the ranks when background work has ended on all of them, without making any wait."""

from __future__ import annotations

import time
from contextlib import suppress

from ..errors import CheckpointingException
from .operation import Operation

_FAILED = 1 << 32  # Added to the count of finished ranks, so one read tells both.
_ROLL_CALL_SECONDS = 0.5
# Ranks that share a training loop are never this many polls apart.
_OUT_OF_STEP = 32


class Progress:
    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._channel = operation.channel
        self._count = operation.shared_key("finished")
        self._decision = operation.shared_key("decision")
        self._arrived = operation.shared_key("arrived")
        self._polls = 0
        self._seen = b""
        self._last_look = time.monotonic()
        self._finished_at = self._last_roll_call = float("inf")

    def finish(self, *, failed: bool) -> None:
        self._finished_at = self._last_roll_call = time.monotonic()
        if self._channel:
            self._channel.add(self._count, 1 + _FAILED * failed)

    def give_up(self) -> None:
        with suppress(CheckpointingException):  # If the store is gone, the others know too.
            self.finish(failed=True)

    def is_lost(self) -> bool:
        """Whether the work is in vain, because another rank has failed or cannot be reached.

        Cheap enough to be asked often. The next round tells the cause.
        """
        now = time.monotonic()
        if self._channel is None or now - self._last_look < _ROLL_CALL_SECONDS:
            return False
        self._last_look = now
        try:
            failed = self._channel.add(self._count, 0) >= _FAILED
            return failed or bool(self._operation.dead_ranks())
        except CheckpointingException:
            return True

    def poll(self, finished_here: bool) -> bool:
        """The answer to every rank's n-th poll is the same: the first to get there decides it."""
        if self._channel is None:
            return finished_here
        self._polls += 1
        if finished_here:
            due = self._channel.add(self._count, 0) >= self._channel.size or self._is_hopeless()
        else:
            due = self.is_lost()  # Which spares most polls a trip to the store.
        proposal = b"%c%d" % (b"Y" if due else b"N", self._polls)
        while True:
            # The key holds the latest poll that was decided; all polls before it got a no.
            undecided = not self._seen or (
                self._seen.startswith(b"N") and int(self._seen[1:]) < self._polls
            )
            self._seen = self._channel.swap(
                self._decision, self._seen, proposal if undecided else self._seen
            )
            polls_to_go = int(self._seen[1:]) - self._polls
            if self._seen.startswith(b"Y"):
                return not 0 < polls_to_go <= _OUT_OF_STEP
            if polls_to_go >= 0:
                return False

    def await_all(self, seconds: float) -> None:
        if self._channel:
            for _ in self._channel.polls(seconds):
                if self._channel.add(self._count, 0) % _FAILED >= self._channel.size:
                    return

    def arrive(self) -> None:
        """This rank is about to finalize."""
        if self._channel and self._channel.rank == 0:
            self._channel.add(self._arrived, 1)

    def await_first_rank(self, grace: float) -> bool:
        """Whether the current round can be finished without waiting on a rank that is elsewhere.

        The grace begins once all have done their work, since a slow rank is not a stuck one.
        """
        channel, operation = self._channel, self._operation
        if channel is None or channel.rank == 0:
            return True

        def is_there() -> bool:
            return channel.has(self._arrived) or operation.has_verdict()

        for _ in channel.polls(operation.timeout):
            if is_there() or channel.add(self._count, 0) >= channel.size or self.is_lost():
                break
        return any(is_there() for _ in channel.polls(grace))

    def _is_hopeless(self) -> bool:
        """Whether to stop polling for a rank that is dead or overdue, so that it gets reported."""
        now = time.monotonic()
        if self._channel is None or now - self._last_roll_call < _ROLL_CALL_SECONDS:
            return False
        self._last_roll_call = now
        overdue = now - self._finished_at > self._operation.timeout
        return overdue or bool(self._operation.dead_ranks())
