"""Tells the ranks when background work has ended on all of them, without making any wait."""

from __future__ import annotations

import time
from contextlib import suppress

from .. import clock
from ..errors import CheckpointingException
from .communicator import ROLL_CALL_SECONDS
from .polling import ConsistentPoll, Question
from .rounds import CollectiveCall

_FAILED = 1 << 32  # Added to the count of finished ranks, so one read tells both.
# A program that is ending cannot sit out the whole timeout for a host that has vanished.
SILENCE_SECONDS = 10.0
# Ranks that share a training loop are never this many polls apart.
_OUT_OF_STEP = 32


class CompletionTracker:
    def __init__(self, operation: CollectiveCall) -> None:
        self._operation = operation
        self._ranks = operation.communicator
        self._count = operation.shared_key("finished")
        self._poll = ConsistentPoll(self._ranks, operation.shared_key("decision"))
        self._polls = 0
        self._arrived = operation.shared_key("arrived")
        self._pulses = operation.shared_key("pulses")
        self._last_look = self._last_pulse = time.monotonic()
        self._waiting_since = self._last_roll_call = float("inf")

    def pulse(self) -> None:
        """Show that this rank is still at work. Cheap enough to be called often."""
        if time.monotonic() - self._last_pulse > SILENCE_SECONDS / 10:
            self._last_pulse = time.monotonic()
            with suppress(CheckpointingException):  # `finish` reports a store that is gone.
                self._ranks.add(self._pulses, 1)

    def start_waiting(self) -> None:
        """The other ranks' timeout runs from now."""
        self._waiting_since = self._last_roll_call = time.monotonic()

    def finish(self, *, failed: bool) -> None:
        self._ranks.add(self._count, 1 + _FAILED * failed)

    def give_up(self) -> None:
        with suppress(CheckpointingException):  # If the store is gone, the others know too.
            self.finish(failed=True)

    def is_lost(self) -> bool:
        """Whether the work is in vain, because another rank has failed or cannot be reached.

        Cheap enough to be asked often. The next round tells the cause.
        """
        now = time.monotonic()
        if now - self._last_look < ROLL_CALL_SECONDS:
            return False
        self._last_look = now
        try:
            return self._finished() >= _FAILED or bool(self._operation.dead_ranks())
        except CheckpointingException:
            return True

    def is_over(self, finished_here: bool) -> bool:
        """As this rank sees it."""
        if finished_here:
            return self._finished() >= self._ranks.size or self._is_hopeless()
        return self.is_lost()  # Which spares most polls a trip to the store.

    def poll(self, proposal: bool, question: Question | None) -> bool:
        """All ranks get the same answer to one question, which by default is their n-th."""
        self._polls += 1
        question = question or [self._polls]
        yes = self._poll.latest_yes(question, proposal)
        return bool(yes) and (yes <= question or yes[0] - question[0] > _OUT_OF_STEP)

    def await_all(self, seconds: float) -> None:
        self._ranks.wait_until(lambda: self._finished() % _FAILED >= self._ranks.size, seconds)

    def arrive(self) -> None:
        """This rank is about to finalize."""
        if self._ranks.rank == 0:
            self._ranks.add(self._arrived, 1)

    def await_work(self) -> bool:
        """Wait for as long as another rank shows that it is at work. False if one fell silent."""
        pulses, heard_at = 0, clock.now()

        def is_over() -> bool:
            all_done = self._finished() >= self._ranks.size
            return all_done or self._operation.has_verdict() or self.is_lost()

        def is_silent() -> bool:
            nonlocal pulses, heard_at
            if (latest := self._ranks.add(self._pulses, 0)) != pulses:
                pulses, heard_at = latest, clock.now()
            return clock.now() - heard_at > SILENCE_SECONDS

        return self._ranks.wait_until(is_over, self._operation.timeout, is_silent)

    def await_first_rank(self, grace: float) -> bool:
        """Whether the current round can be finished without waiting on a rank that is elsewhere."""
        return self._ranks.rank == 0 or self._ranks.wait_until(
            lambda: self._ranks.has(self._arrived) or self._operation.has_verdict(), grace
        )

    def _finished(self) -> int:
        return self._ranks.add(self._count, 0)

    def _is_hopeless(self) -> bool:
        """Whether to stop polling for a rank that is dead or overdue, so that it gets reported."""
        now = time.monotonic()
        if now - self._last_roll_call < ROLL_CALL_SECONDS:
            return False
        self._last_roll_call = now
        overdue = now - self._waiting_since > self._operation.timeout
        return overdue or bool(self._operation.dead_ranks())
