"""Decides, alike on all ranks, when the clock or a signal calls for a save."""

from __future__ import annotations

import signal
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from ..distributed.communicator import Communicator, LocalCommunicator
from ..distributed.polling import ConsistentPoll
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
        self, begin: Callable[[], CollectiveCall], seconds: float | None, on_sigterm: bool
    ) -> None:
        self._begin, self._seconds, self._on_sigterm = begin, seconds, on_sigterm
        self._since = time.monotonic()
        self._signalled = self._answered = False
        self._ranks: Communicator = LocalCommunicator()
        self._poll: ConsistentPoll | None = None
        self._key = ""
        if on_sigterm:
            if threading.current_thread() is not threading.main_thread():
                raise CheckpointingException("save_on_sigterm needs the main thread")
            runtime.listen_for_sigterm(self._note_signal)

    def ask(self) -> tuple[bool, bool]:
        """Whether to save now, and whether to stop afterwards."""
        if self._seconds is None and not self._on_sigterm:
            return False, False
        if self._poll:
            flags = self._ranks.add(f"{self._key}/stop", self._signalled)
            if not self._poll.ask(bool(flags) or self._is_time()):
                return False, False
        return self._meet()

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

    def _meet(self) -> tuple[bool, bool]:
        """Wait for all ranks, hear their reasons, and start a new poll."""
        with self._begin() as operation:
            is_time, stop, key = operation.gather_and_decide(
                "deciding whether to save",
                lambda: (self._is_time(), self._signalled),
                lambda votes: (*map(any, zip(*votes, strict=True)), uuid.uuid4().hex),
            )
            self._ranks = ranks = operation.communicator
            for old in (self._key, f"{self._key}/stop") if self._key and not ranks.rank else ():
                ranks.delete(old)
            self._key, self._poll = str(key), ConsistentPoll(ranks, str(key))
        return bool(is_time or stop), bool(stop)

    def _note_signal(self) -> None:
        self._signalled, self._answered = True, False
