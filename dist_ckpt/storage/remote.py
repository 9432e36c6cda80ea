"""What remote stores share: requests that are retried under a deadline, and safe messages."""

from __future__ import annotations

import copy
import itertools
import random
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from .. import clock
from ..errors import CheckpointingException, CheckpointStorageError, describe
from .store import Result, Store, Supervisor, checked_name
from .urls import redact_url, scrubbed, url_above, url_below

PASSING_STATUSES = {408, 429, 500, 502, 503, 504}

_LONGEST_PATIENCE = 120.0
_FEWEST_ATTEMPTS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0


class Failure(Enum):
    FINAL = "trying again cannot help"
    PASSING = "the server is busy, or the connection broke"
    UNREACHABLE = "the server may not be there at all"


@dataclass
class _Health:
    """What all requests of a store have learned about the server."""

    has_answered: bool = False
    failing_since: float | None = None
    last_failure: float = 0.0


class RemoteStore(Store):
    is_remote = True
    request_bytes = 8 << 20
    gap_bytes = 256 << 10

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._shown = redact_url(url).rstrip("/")
        self._health = _Health()
        self._supervisor: Supervisor | None = None

    def path(self, name: str = "") -> str:
        return url_below(self._shown, checked_name(name)) if name else self._shown

    def address(self) -> str:
        return self._url

    def parent(self) -> Store | None:
        # A password may hold a slash, so the address alone could be cut within it.
        has_parent = url_above(self._shown)[1]
        return type(self)(url_above(self._url)[0], self._options) if has_parent else None

    def supervised_by(self, supervisor: Supervisor) -> Store:
        twin = copy.copy(self)
        twin._supervisor = supervisor
        return twin

    @abstractmethod
    def _classify(self, error: Exception) -> Failure: ...

    def _request(
        self, action: str, name: str, attempt: Callable[[], Result], *, is_cleanup: bool = False
    ) -> Result:
        """Repeat `attempt` while its failure may pass. Only cleanup goes on once abandoned."""
        health, supervisor = self._health, self._supervisor
        patience = min(_LONGEST_PATIENCE, supervisor.timeout / 2 if supervisor else 30.0)
        since = clock.now()
        if time.monotonic() - health.last_failure > 2 * _LONGEST_PAUSE:
            health.failing_since = None
        for count in itertools.count(1):
            if supervisor and not is_cleanup:
                supervisor.note_progress()
            try:
                result = attempt()
            except CheckpointingException:
                raise
            except Exception as error:
                failure, cause = self._classify(error), describe(error)
            else:
                health.has_answered, health.failing_since = True, None
                return result
            if failure is Failure.FINAL:
                break
            # The cleanup after an outage does not wait through a second one.
            now, health.last_failure = clock.now(), time.monotonic()
            health.failing_since = health.failing_since or now
            since = min(since, health.failing_since)
            # Every call begins by looking, so a write cannot be going to a mistyped address.
            mistyped = failure is Failure.UNREACHABLE and not health.has_answered
            left = 0.0 if mistyped and action != "write" else since + patience - now
            if left <= 0 and count >= _FEWEST_ATTEMPTS:
                cause += f" (tried {count} times)"
                break
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(count, 10), max(left, _FIRST_PAUSE))
            clock.sleep(pause * _jitter.uniform(0.5, 1))
        # Outside the handler, so that the original error, with its secrets, is not attached.
        raise self._failed(action, name, cause)

    def _failed(self, action: str, name: str, cause: str) -> CheckpointStorageError:
        cause = scrubbed(cause, self._url, self._options)
        return CheckpointStorageError(f"Cannot {action} {self.path(name)}: {cause}")


# Not the module's generator: a retry must not change the trainer's random numbers.
_jitter = random.SystemRandom()
