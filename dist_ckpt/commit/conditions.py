"""Finds out whether a server's conditional writes can be relied on. Some ignore the condition."""

from __future__ import annotations

from functools import partial

from ..concurrency import run_together
from ..storage.store import Store, version_of

_CONTENT = b"probe"
_OTHER_VERSION = f'"{"0" * 32}"'


def honours_conditions(store: Store, folder: str) -> bool:
    """Whether `put` and `copy` succeed if their condition holds, and only then.

    Each trial has a small file of its own in `folder`.
    """

    def trial(number: int, by_copy: bool, false_version: str | None) -> bool:
        name, holds = f"{folder}/probe-{number}", false_version is None
        store.put(name, _CONTENT)
        try:
            version = version_of(store.head(name, 1)) if holds else false_version
            if by_copy:
                return store.copy(name, name, version) == holds
            return store.put(name, _CONTENT, version) == holds
        finally:
            store.delete_file(name)

    cases = [(copy, version) for copy in (False, True) for version in (None, "", _OTHER_VERSION)]
    return all(run_together(*(partial(trial, n, *case) for n, case in enumerate(cases))))
