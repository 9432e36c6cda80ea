"""What `save` and `load` have in common towards their caller."""

from __future__ import annotations

import gc
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral

from ..errors import CheckpointingException, CheckpointWarning

CONTENT_METADATA = "content_metadata"

_OUR_FRAMES = ("dist_ckpt", "contextlib")


def chosen_strategy(strategy: object, sharded_strategy: object, common_strategy: object) -> object:
    """`strategy`, or the same under Megatron's keyword."""
    if strategy is not None and sharded_strategy is not None:
        raise CheckpointingException("Pass strategy or sharded_strategy, not both")
    if common_strategy not in (None, ("torch", 1)):
        raise CheckpointingException("common_strategy must be None or ('torch', 1)")
    return sharded_strategy if strategy is None else strategy


def checked_budget(memory_budget: object) -> int:
    if not isinstance(memory_budget, Integral) or int(memory_budget) < 1:
        raise CheckpointingException(
            f"memory_budget must be a positive number of bytes, not {memory_budget!r}"
        )
    return int(memory_budget)


def issue_warnings(messages: Iterable[str]) -> None:
    """Call this last: a filter can turn a warning into an exception, on one rank alone."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OUR_FRAMES:
        level, frame = level + 1, frame.f_back
    for message in messages:
        warnings.warn(message, CheckpointWarning, stacklevel=level)


@contextmanager
def paused_gc() -> Iterator[None]:
    """A call makes many small objects and no garbage; collecting would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
