"""The time in which deadlines count. It stands still while the process is suspended.

Whoever waits for a deadline looks at the clock several times a second. So a longer gap between two
looks means that nobody was waiting, or that the process could not run, and it is left out.
"""

from __future__ import annotations

import math
import time
from datetime import timedelta

from .errors import CheckpointingException

DEFAULT_TIMEOUT = 1800.0
_LONGEST_GAP = 0.25

# The system's time and ours at the last look. Racing threads can only make ours a little slow.
_last_look = time.monotonic(), 0.0


def now() -> float:
    global _last_look
    then, ours = _last_look
    real = time.monotonic()
    ours += min(real - then, _LONGEST_GAP)
    _last_look = real, ours
    return ours


def sleep(seconds: float) -> None:
    """Keeps the clock running meanwhile."""
    end = now() + seconds
    while (left := end - now()) > 0:
        time.sleep(min(left, _LONGEST_GAP / 2))


def parse_timeout(timeout: float | timedelta | None, name: str = "timeout") -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds <= 0:
        raise CheckpointingException(
            f"{name} must be a positive number of seconds or a timedelta, not {timeout!r}"
        )
    return seconds
