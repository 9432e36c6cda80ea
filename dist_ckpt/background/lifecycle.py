"""Finishes pending saves when the program ends, by return, by exception or by SIGTERM."""

from __future__ import annotations

import atexit
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from ..reporting import log
from .job import Call


class Queue(Protocol):
    def wind_down(self) -> None:
        """Finalize what can be finalized and release everything, without raising."""

    def disown(self) -> None: ...


class _State:
    def __init__(self) -> None:
        self.queues: dict[Queue, None] = {}  # Held on to, in case their owner lets go of them.
        self.calls: weakref.WeakSet[Call] = weakref.WeakSet()
        self.trainer: threading.Thread | None = None
        self.depth = 0
        self.terminating = False


_state = _State()


def track_queue(queue: Queue) -> None:
    _hook_exit()
    _state.queues[queue] = None


def forget_queue(queue: Queue) -> None:
    _state.queues.pop(queue, None)


def track_call(call: Call) -> None:
    _hook_exit()
    if _state.trainer is threading.main_thread() and not _state.trainer.is_alive():
        log.warning("The program is ending, so %s counts only if it is waited for", call.title)
    _state.calls.add(call)


@contextmanager
def deferring_termination() -> Iterator[None]:
    """Around code that changes calls or queues: a SIGTERM takes effect when it is done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _state.depth += 1
    _hold_sigterm(True)
    try:
        yield
    finally:
        _state.depth -= 1
        if not _state.depth:
            if _state.terminating:
                _terminate()
            # A Python handler cannot run while a collective blocks, so it stays only if needed.
            _hold_sigterm(any(not call.finalized for call in _state.calls))


def _hold_sigterm(hold: bool) -> None:
    """The program's own handler, if it has one, is left alone."""
    if not _state.terminating and signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _on_sigterm):
        signal.signal(signal.SIGTERM, _on_sigterm if hold else signal.SIG_DFL)


def _on_sigterm(*_: object) -> None:
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        return  # The program has since set its own handler, which calls the one that it replaced.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one ends the process at once.
    log.warning("SIGTERM: finishing pending saves before the process ends")
    _state.terminating = True
    if not _state.depth:
        _terminate()


def _terminate() -> None:
    _state.depth += 1
    try:
        _wind_down()
    finally:
        signal.raise_signal(signal.SIGTERM)


def _wind_down() -> None:
    for call in list(_state.calls):
        if not call.taken:
            call.abort("the program is ending, and its request was never scheduled")
    for queue in list(_state.queues):
        queue.wind_down()
    for call in list(_state.calls):
        call.abort("the program is ending, and it was never finalized")


def _hook_exit() -> None:
    if _state.trainer is None:
        atexit.register(_wind_down)
        # Unlike atexit, the hook that executors use also runs in multiprocessing's children, and
        # runs while threads can still be started. It refuses once the main thread has ended.
        with suppress(AttributeError, RuntimeError):
            threading._register_atexit(_on_main_thread_end)  # type: ignore[attr-defined]
    _state.trainer = threading.current_thread()


def _on_main_thread_end() -> None:
    trainer = _state.trainer
    goes_on = trainer and trainer.is_alive() and not trainer.daemon
    if trainer is threading.current_thread() or not goes_on:
        _wind_down()


def _forget_in_child() -> None:
    """A forked child, such as a data loader, must not touch its parent's saves."""
    for queue in _state.queues:
        queue.disown()
    _state.__init__()  # type: ignore[misc]
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_in_child)
