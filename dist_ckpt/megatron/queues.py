"""Lets Megatron's queues take our requests. They go on running all others themselves.

Each gets one of our queues as a companion. Ours that are pending always precede Megatron's, so
calls are finalized in order: a later one may announce an earlier one's checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from ..api.queue import AsyncCallsQueue
from ..api.request import is_ours

Method = Callable[..., Any]


class _Companion:
    def __init__(self, persistent: bool) -> None:
        self.queue = AsyncCallsQueue(persistent)
        self.numbers: dict[int, int] = {}  # Megatron's number for each of ours.
        self.finalized: list[int] = []  # Those that no poll has returned yet.


def _companion(theirs: Any) -> _Companion:
    if not hasattr(theirs, "_dist_ckpt"):
        theirs._dist_ckpt = _Companion(theirs.persistent)
    companion: _Companion = theirs._dist_ckpt
    return companion


def _schedule(stock: Method, theirs: Any, async_request: Any) -> Any:
    if not is_ours(async_request):
        return stock(theirs, async_request)
    own = _companion(theirs)
    if theirs.get_num_unfinalized_calls() > own.queue.get_num_unfinalized_calls():
        own.finalized = theirs.maybe_finalize_async_calls(blocking=True)
    number = own.queue.schedule_async_request(async_request)
    own.numbers[number] = theirs.call_idx = theirs.call_idx + 1
    return theirs.call_idx


def _finalize(
    stock: Method, theirs: Any, blocking: bool = False, *args: Any, **kwargs: Any
) -> list[int]:
    own = _companion(theirs)
    own.finalized += map(own.numbers.pop, own.queue.maybe_finalize_async_calls(blocking))
    if not own.queue.get_num_unfinalized_calls():
        own.finalized += stock(theirs, blocking, *args, **kwargs)
    finalized, own.finalized = own.finalized, []
    return finalized


def _count(stock: Method, theirs: Any) -> Any:
    return stock(theirs) + _companion(theirs).queue.get_num_unfinalized_calls()


def _close(stock: Method, theirs: Any, *args: Any, **kwargs: Any) -> None:
    # Older releases have no `abort`.
    _companion(theirs).queue.close(*args, **kwargs)
    stock(theirs, *args, **kwargs)


METHODS: dict[str, Method] = {
    "schedule_async_request": _schedule,
    "maybe_finalize_async_calls": _finalize,
    "get_num_unfinalized_calls": _count,
    "close": _close,
}


def extend(queue_class: Any) -> None:
    """The class is changed in place, since a trainer may have made its queue at import."""
    for name, method in METHODS.items():
        setattr(queue_class, name, _around(getattr(queue_class, name), method))
    if warm_up := getattr(queue_class, "warmup_persistent_caller", None):
        # Megatron's worker would idle, holding a CUDA context. Its own requests still start it.
        skip = _around(warm_up.__func__, lambda *args, **kwargs: None)
        queue_class.warmup_persistent_caller = classmethod(skip)


def _around(stock: Method, method: Method) -> Method:
    @wraps(stock)  # Trainers look at the signatures.
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return method(stock, *args, **kwargs)

    return replaced
