"""Decides, alike on all ranks, when the clock or a signal calls for a save."""

from __future__ import annotations

import signal
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from ..distributed.communicator import Communicator, LocalCommunicator
from ..distributed.polling import ConsistentPoll, Question
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException
from ..runtime import runtime


class Preempted(SystemExit):
    """A rank got SIGTERM, and `step` is committed. If nothing catches it, the exit code is 143."""

    def __init__(self, step: int) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.step = step

    def __reduce__(self) -> tuple[Any, ...]:
        return Preempted, (self.step,)


class Triggers:
    """Asking costs two requests to the group's store, and waits for no rank unless it is a yes."""

    def __init__(
        self, begin: Callable[[int], CollectiveCall], seconds: float | None, on_sigterm: bool
    ) -> None:
        self._begin, self._seconds, self._on_sigterm = begin, seconds, on_sigterm
        self._since = time.monotonic()
        self._signalled = self._answered = False
        self._ranks: Communicator = LocalCommunicator()
        self._poll: ConsistentPoll | None = None
        self._key = uuid.uuid4().hex  # The first rank's, once the ranks have met.
        self._question: Question = [0, 0, 0]
        self.is_stopping = False  # Whether this rank knows of a SIGTERM to any.
        if on_sigterm:
            if threading.current_thread() is not threading.main_thread():
                raise CheckpointingException("save_on_sigterm needs the main thread")
            runtime.listen_for_sigterm(self._note_signal)

    def name_call(self, step: int) -> Question:
        """By its step, so that a rank that skips a call names the later ones as the others do."""
        restarts, last, repeats = self._question
        self._question = [restarts + (step < last), step, repeats + 1 if step == last else 0]
        return self._question

    def ask(self, step: int, is_due: bool) -> tuple[bool, bool]:
        """Whether the clock or a signal calls for a save in the call that was named last, and
        whether to stop afterwards. `is_due` says that there is a save anyway.
        """
        if self._seconds is None and not self._on_sigterm:
            return False, False
        self.is_stopping |= self._signalled
        if self._poll:
            self.is_stopping |= bool(self._ranks.add(f"{self._key}/stop", self._signalled))
            question, proposal = self._question, self.is_stopping or self._is_time()
            if not is_due and self._poll.latest_yes(question, proposal) != question:
                return False, False
        is_time, stop = self._meet(step)
        return is_time or stop, stop

    def note_stop(self) -> None:
        self._answered = True

    def note_save(self) -> None:
        self._since = time.monotonic()

    def close(self, *, stopping: bool) -> None:
        """A signal that came after the last question is delivered now, unless `stopping`."""
        was_listening = runtime.stop_listening(self._note_signal)
        if was_listening and self._signalled and not (stopping or self._answered):
            signal.raise_signal(signal.SIGTERM)

    def _is_time(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def _meet(self, step: int) -> tuple[bool, bool]:
        """Wait for all ranks, and hear their reasons."""
        with self._begin(step) as operation:
            is_time, stop, self._key = operation.gather_and_decide(
                "deciding whether to save",
                lambda: (self._is_time(), self._signalled),
                lambda votes: (any(v[0] for v in votes), any(v[1] for v in votes), self._key),
            )
            self._ranks = operation.communicator
            self._poll = ConsistentPoll(self._ranks, self._key)
        return is_time, stop

    def _note_signal(self) -> None:
        self._signalled, self._answered = True, False
