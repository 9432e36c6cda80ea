"""Work on several threads, none of which can keep the process alive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

from . import clock
from .errors import CheckpointingException, CheckpointTimeoutError

Item = TypeVar("Item")
Result = TypeVar("Result")

# A lock that the threads of one save or load hold for a series of short calls. Each call of torch
# or of a checksum lets go of the GIL, which costs more than the call while others wait for it.
Turn = AbstractContextManager[object]
NO_TURN: Turn = nullcontext()


class Cancelled(CheckpointingException):
    """Work was stopped for a cause that is reported elsewhere."""


class Task(threading.Thread, Generic[Result]):
    """A daemon thread, unlike an executor's: one that is stuck must not keep the process alive."""

    def __init__(self, work: Callable[[], Result]) -> None:
        super().__init__(name="dist_ckpt", daemon=True)
        self.finished = threading.Event()
        self._work = work
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error
        self.finished.set()

    def join(self, timeout: float | None = None) -> None:
        """Before Python 3.13, a Ctrl-C within `Thread.join` makes a running thread look ended."""
        if not self.is_alive() or self.finished.wait(timeout):
            super().join()

    def result(self) -> Result:
        self.join()
        if self._error is not None:
            raise self._error
        return self._value


def wait_until(
    wait: Callable[[float], object], cancelled: Callable[[], bool], deadline: Callable[[], float]
) -> bool:
    """`wait` waits for at most so many seconds, as an event does. False at the deadline."""
    while not wait(0.05):
        if cancelled():
            raise Cancelled("The work was cancelled")
        if clock.now() > deadline():
            return False
    return True


@contextmanager
def alongside(work: Callable[[], object]) -> Iterator[None]:
    """Do `work`, which must have a deadline of its own, while the block runs."""
    task = Task(work)
    task.start()
    try:
        yield
    finally:
        task.join()
    task.result()


def run_interruptibly(
    work: Callable[[], Result], cancelled: Callable[[], bool], timeout: float
) -> Result:
    """Stop waiting for `work` when it is cancelled or overdue. It cannot itself be stopped."""
    task, deadline = Task(work), clock.now() + timeout
    task.start()
    if not wait_until(task.finished.wait, cancelled, lambda: deadline):
        raise CheckpointTimeoutError(f"The function gave no result for {timeout:g} s")
    return task.result()


def run_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """`map` on several threads. After a failure no further item starts, and it is raised."""
    results: dict[int, Result] = {}
    pending = iter(range(len(items)))
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while not errors and (position := next(pending, None)) is not None:
                results[position] = work(items[position])
        except BaseException as error:
            errors.append(error)

    helpers = [Task(drain) for _ in range(min(thread_count, len(items)) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]


def run_together(*steps: Callable[[], Any]) -> list[Any]:
    """The results of steps that do not depend on each other, in the time of the slowest."""
    return run_parallel(lambda step: step(), steps, len(steps))
