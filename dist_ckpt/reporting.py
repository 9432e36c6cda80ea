"""Tells the caller about an operation that succeeded: statistics and warnings."""

from __future__ import annotations

import inspect
import logging
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from .errors import CheckpointWarning

log = logging.getLogger("dist_ckpt")

_OUR_FRAMES = ("dist_ckpt", "contextlib")


@dataclass(frozen=True, kw_only=True)
class CheckpointStats:
    """What one save or load cost one rank. Times include waiting for other ranks."""

    operation: str  # "save" or "load"
    location: str
    rank: int
    nbytes: int  # Of the tensors and objects that this rank stored or received.
    plan_reused: bool = False
    planning_seconds: float = 0.0
    staging_seconds: float = 0.0
    writing_seconds: float = 0.0
    committing_seconds: float = 0.0
    reading_seconds: float = 0.0

    def __str__(self) -> str:
        phases = ", ".join(
            f"{field.name.removesuffix('_seconds')} {seconds:.3f} s"
            for field in fields(self)
            if field.name.endswith("_seconds") and (seconds := getattr(self, field.name))
        )
        return (
            f"{self.operation} {self.location} on rank {self.rank}: {self.nbytes} bytes, {phases}"
        )


StatsCallback = Callable[[CheckpointStats], object] | None


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start


# Call these after the last round: a callback or a warnings filter can raise on one rank alone.


def report_stats(stats: CheckpointStats, callback: StatsCallback, remark: str = "") -> None:
    log.log(logging.DEBUG if stats.rank else logging.INFO, "%s%s", stats, remark)
    if callback is not None:
        callback(stats)


def issue_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OUR_FRAMES:
            level, frame = level + 1, frame.f_back
        del frame
        warnings.warn(message, CheckpointWarning, stacklevel=level)
