"""Keeps this process's operations on one location in the order in which they were asked for."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

_tickets = itertools.count()


@dataclass(eq=False)
class Pending:
    """A save that has claimed its location and is not committed yet."""

    location: str
    group: object  # Equal for operations of the same ranks.
    ticket: int = field(default_factory=lambda: next(_tickets))
    finalize: Callable[[], None] | None = None  # Set once a queue has taken the save.
    superseded: bool = False


_pending: weakref.WeakSet[Pending] = weakref.WeakSet()
os.register_at_fork(after_in_child=_pending.clear)


def register(location: str, group: object) -> Pending:
    entry = Pending(location, group)
    _pending.add(entry)
    return entry


def unregister(entry: Pending, *, committed: bool) -> None:
    _pending.discard(entry)
    for other in pending_at(entry.location):
        other.superseded |= committed and other.ticket < entry.ticket


def any_pending() -> bool:
    return bool(_pending)


def pending_at(location: str) -> list[Pending]:
    entries = (entry for entry in _pending if entry.location == location)
    return sorted(entries, key=lambda entry: entry.ticket)


def finalize_pending(location: str, group: object, before: Pending | None = None) -> None:
    """Finalize the group's scheduled saves to a location. All of its ranks must call this."""
    for entry in pending_at(location):
        if entry is before:
            return
        if entry.group is group and entry.finalize is not None and entry in _pending:
            entry.finalize()
