"""Tells the ranks when background work has ended on all of them, without making any wait."""

from __future__ import annotations

import time
from contextlib import suppress

from ..errors import CheckpointingException
from .polling import ConsistentPoll
from .rounds import ROLL_CALL_SECONDS, CollectiveCall

_FAILED = 1 << 32  # Added to the count of finished ranks, so one read tells both.
# A program that is ending cannot sit out the whole timeout for a host that has vanished.
SILENCE_SECONDS = 10.0
# Ranks that share a training loop are never this many polls apart.
_OUT_OF_STEP = 32


class CompletionTracker:
    def __init__(self, operation: CollectiveCall) -> None:
        self._operation = operation
        self._channel = operation.channel
        self._count = operation.shared_key("finished")
        decision = operation.shared_key("decision")
        self._poll = (
            ConsistentPoll(self._channel, decision, _OUT_OF_STEP) if self._channel else None
        )
        self._arrived = operation.shared_key("arrived")
        self._pulses = operation.shared_key("pulses")
        self._last_look = self._last_pulse = time.monotonic()
        self._finished_at = self._last_roll_call = float("inf")

    def pulse(self) -> None:
        """Show that this rank is still at work. Cheap enough to be called often."""
        if self._channel and time.monotonic() - self._last_pulse > SILENCE_SECONDS / 10:
            self._last_pulse = time.monotonic()
            with suppress(CheckpointingException):  # `finish` reports a store that is gone.
                self._channel.add(self._pulses, 1)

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
        if self._channel is None or now - self._last_look < ROLL_CALL_SECONDS:
            return False
        self._last_look = now
        try:
            failed = self._channel.add(self._count, 0) >= _FAILED
            return failed or bool(self._operation.dead_ranks())
        except CheckpointingException:
            return True

    def poll(self, finished_here: bool) -> bool:
        """The answer to every rank's n-th poll is the same: the first to get there decides it."""
        if self._channel is None or self._poll is None:
            return finished_here
        if finished_here:
            due = self._channel.add(self._count, 0) >= self._channel.size or self._is_hopeless()
        else:
            due = self.is_lost()  # Which spares most polls a trip to the store.
        return self._poll.ask(due)

    def await_all(self, seconds: float) -> None:
        if self._channel:
            for _ in self._channel.polls(seconds):
                if self._channel.add(self._count, 0) % _FAILED >= self._channel.size:
                    return

    def arrive(self) -> None:
        """This rank is about to finalize."""
        if self._channel and self._channel.rank == 0:
            self._channel.add(self._arrived, 1)

    def await_work(self) -> bool:
        """Wait for as long as another rank shows that it is at work. False if one fell silent."""
        if (channel := self._channel) is None:
            return True
        pulses, heard_at = 0, 0.0
        for waited in channel.polls(self._operation.timeout):
            all_done = channel.add(self._count, 0) >= channel.size
            if all_done or self._operation.has_verdict() or self.is_lost():
                return True
            if (latest := channel.add(self._pulses, 0)) != pulses:
                pulses, heard_at = latest, waited
            if waited - heard_at > SILENCE_SECONDS:
                break
        return False

    def await_first_rank(self, grace: float) -> bool:
        """Whether the current round can be finished without waiting on a rank that is elsewhere."""
        channel = self._channel
        if channel is None or channel.rank == 0:
            return True
        return any(
            channel.has(self._arrived) or self._operation.has_verdict()
            for _ in channel.polls(grace)
        )

    def _is_hopeless(self) -> bool:
        """Whether to stop polling for a rank that is dead or overdue, so that it gets reported."""
        now = time.monotonic()
        if self._channel is None or now - self._last_roll_call < ROLL_CALL_SECONDS:
            return False
        self._last_roll_call = now
        overdue = now - self._finished_at > self._operation.timeout
        return overdue or bool(self._operation.dead_ranks())
