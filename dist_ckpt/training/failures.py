"""What `on_failure` means."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ..errors import CheckpointingException
from ..reporting import log


class Owner(Protocol):
    failures: list[CheckpointingException]


class Failures:
    def __init__(self, on_failure: str, owner: Owner) -> None:
        if on_failure not in ("raise", "continue"):
            raise CheckpointingException(
                f'on_failure must be "raise" or "continue", not {on_failure!r}'
            )
        self.continues = on_failure == "continue"
        self._owner = owner

    @contextmanager
    def noting(
        self, *, tolerant: bool, level: int = logging.ERROR, but: tuple[type, ...] = ()
    ) -> Iterator[None]:
        try:
            yield
        except CheckpointingException as error:
            if not tolerant or isinstance(error, but):
                raise
            self.note(error, level)

    def note(self, error: CheckpointingException, level: int = logging.ERROR) -> None:
        log.log(level, "A save failed, and training goes on: %s", error)
        # Without its traceback, which would keep the saved state alive.
        self._owner.failures.append(type(error)(str(error)))
