"""All that dist_ckpt keeps for a whole process, and its only hooks into the process's life.

State lives in parts, which a forked child does not inherit. Work that is pending when the program
ends, by return, by exception or by SIGTERM, is finished first.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import inspect
import logging
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

Part = TypeVar("Part")

log = logging.getLogger("dist_ckpt")


class PendingWork(Protocol):
    def is_pending(self) -> bool: ...

    def wind_down(self) -> None:
        """Finish what can be finished and release everything, without raising."""

    def disown(self) -> None:
        """In a forked child, which must not touch its parent's work."""


class Parts:
    def __init__(self) -> None:
        self._parts: dict[type, Any] = {}

    def part(self, kind: type[Part]) -> Part:
        """The one instance of a class that is kept here."""
        if kind not in self._parts:
            self._parts.setdefault(kind, kind())
        part: Part = self._parts[kind]
        return part


class Runtime(Parts):
    def __init__(self) -> None:
        super().__init__()
        self._work: PendingWork | None = None
        self._trainer: threading.Thread | None = None
        self._listeners: list[Callable[[], object]] = []
        self._previous_handler: Any = None  # The program's own, while listeners replace it.
        self._depth = 0
        self._is_terminating = False
        self._interrupt_handler: Any = None  # The program's own, while Ctrl-C is held back.
        self._is_interrupted = False
        self._pausing: set[int] = set()  # The threads that have paused the collector.

    def finish_at_exit(self, work: PendingWork) -> bool:
        """The calling thread is the trainer's. Returns False if the program is ending already."""
        if self._trainer is None:
            atexit.register(self._wind_down)
            # Unlike atexit, the hook that executors use also runs in multiprocessing's children,
            # and while threads can still be started. It refuses once the main thread has ended.
            with suppress(AttributeError, RuntimeError):
                threading._register_atexit(self._on_main_thread_end)  # type: ignore[attr-defined]
        self._work, self._trainer = work, threading.current_thread()
        return self._trainer.is_alive()

    def when_collected(self, owner: object, chore: Callable[[], object]) -> None:
        """Do `chore` on a thread once `owner` is garbage.

        The collector runs anywhere, even within a call to another rank, so it only hands it over.
        For that it runs no Python code, in which a Ctrl-C would be printed and then forgotten.
        """

        def start() -> None:
            _watched.pop(id(hand_over), None)
            threading.Thread(target=_attempt, args=(chore,), name="dist_ckpt", daemon=True).start()

        hand_over = partial(next, map(_thread.start_new_thread, [start], [()]))
        _watched[id(hand_over)] = weakref.ref(owner, hand_over)

    @contextmanager
    def pausing_collector(self, condition: bool = True) -> Iterator[None]:
        """Around a loop that makes objects for each of many tensors.

        They would set off full collections, which take longer than the loop itself. The pause is
        the whole process's, so the block must neither wait for anything nor run the user's code.
        """
        if not (condition and gc.isenabled()):
            yield
            return
        try:
            self._pausing.add(threading.get_ident())
            gc.disable()
            yield
        finally:
            gc.enable()
            self._pausing.discard(threading.get_ident())

    def listen_for_sigterm(self, listener: Callable[[], object]) -> None:
        """From the main thread. The signal then only calls the latest listener."""
        previous = signal.signal(signal.SIGTERM, self._on_sigterm)
        if previous != self._on_sigterm:
            self._previous_handler = previous
        self._listeners.append(listener)

    def stop_listening(self, listener: Callable[[], object]) -> bool:
        """Returns False if it had stopped already, or the program has set a handler of its own."""
        if listener not in self._listeners:
            return False
        self._listeners.remove(listener)
        if not self._has_handler():
            return False
        if not self._listeners:
            signal.signal(signal.SIGTERM, self._previous_handler or signal.SIG_DFL)
            self._previous_handler = None
            self._hold_sigterm(bool(self._work and self._work.is_pending()))
        return True

    @contextmanager
    def deferring_termination(self) -> Iterator[None]:
        """Around code that changes pending work: SIGTERM or Ctrl-C takes effect when it is done."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with self.uninterrupted():
            self._depth += 1
            self._hold_sigterm(True)
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    if self._is_terminating:
                        self._terminate()
                    # A handler cannot run while a collective blocks, so it stays only if needed.
                    self._hold_sigterm(bool(self._work and self._work.is_pending()))

    def review_sigterm(self) -> None:
        """Hold it back if work is pending, and otherwise give it back. Only the main thread can."""
        with self.deferring_termination():
            pass

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Around steps that belong together: Ctrl-C waits for their end, unless it is repeated."""
        return self._holding_interrupt(True)

    def interruptible(self, allowed: bool = True) -> AbstractContextManager[None]:
        """Around a wait among those steps that can be left, or taken up again, at any point."""
        return self._holding_interrupt(False) if allowed else nullcontext()

    @contextmanager
    def _holding_interrupt(self, hold: bool) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or hold == bool(self._interrupt_handler):
            yield
            return
        afterwards = not hold
        try:
            self._hold_interrupt(hold)
            yield
        except GeneratorExit:
            # Ctrl-C hit the `with` statement itself, so this runs after the block around it.
            afterwards = False
            raise
        finally:
            self._hold_interrupt(afterwards)

    def _hold_interrupt(self, hold: bool) -> None:
        current, own = signal.getsignal(signal.SIGINT), self._interrupt_handler
        if hold and callable(current) and not own:
            signal.signal(signal.SIGINT, partial(self._on_interrupt, current))
            self._interrupt_handler = current
        elif own and not hold:
            self._interrupt_handler = None
            if getattr(current, "func", None) == self._on_interrupt:
                signal.signal(signal.SIGINT, own)
            if self._is_interrupted:
                self._on_interrupt(own, signal.SIGINT, inspect.currentframe())

    def _on_interrupt(self, handler: Callable[..., object], *arguments: object) -> None:
        self._is_interrupted = not self._is_interrupted
        if self._is_interrupted:
            log.warning("Ctrl-C takes effect once the save is safe; a second one does at once")
        else:
            handler(*arguments)

    def _has_handler(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._on_sigterm)

    def _hold_sigterm(self, hold: bool) -> None:
        """The program's own handler, if it has one, is left alone."""
        is_ours = self._has_handler() or signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if is_ours and not (self._is_terminating or self._listeners):
            signal.signal(signal.SIGTERM, self._on_sigterm if hold else signal.SIG_DFL)

    def _on_sigterm(self, *_: object) -> None:
        if self._listeners:
            self._listeners[-1]()
        # Otherwise the program has set its own handler, which calls the one that it replaced.
        elif self._has_handler():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one ends the process at once.
            log.warning("SIGTERM: finishing pending saves before the process ends")
            self._is_terminating = True
            if not self._depth:
                self._terminate()

    def _terminate(self) -> None:
        self._depth += 1
        try:
            self._wind_down()
        finally:
            signal.raise_signal(signal.SIGTERM)

    def _wind_down(self) -> None:
        if self._work:
            self._work.wind_down()

    def _on_main_thread_end(self) -> None:
        trainer = self._trainer
        goes_on = trainer and trainer.is_alive() and not trainer.daemon
        if trainer is threading.current_thread() or not goes_on:
            self._wind_down()

    def _before_fork(self) -> None:
        """Python drops a signal that reaches a child before its hooks have run."""
        if self._has_handler():
            _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def _after_fork(self) -> None:
        if (mask := vars(_forking).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _after_fork_in_child(self) -> None:
        """A child never saves, so it would ignore the SIGTERM with which a pool ends it."""
        if self._work:
            self._work.disown()
        if self._has_handler():
            signal.signal(signal.SIGTERM, self._previous_handler or signal.SIG_DFL)
        if self._interrupt_handler:
            signal.signal(signal.SIGINT, self._interrupt_handler)
        if self._pausing:  # The child lacks the thread that would end the pause.
            gc.enable()
        _watched.clear()
        _inherited.append(self._parts)
        self.__init__()  # type: ignore[misc]
        self._after_fork()


def _attempt(chore: Callable[[], object]) -> None:
    try:
        chore()
    except Exception:
        log.exception("Clearing up in the background failed")


runtime = Runtime()
_forking = threading.local()
# A child keeps its parent's parts alive: their destructors would close what the parent still uses.
_inherited: list[object] = []
_watched: dict[int, weakref.ref[Any]] = {}
atexit.register(_watched.clear)  # No thread can be started later.
os.register_at_fork(
    before=runtime._before_fork,
    after_in_parent=runtime._after_fork,
    after_in_child=runtime._after_fork_in_child,
)
