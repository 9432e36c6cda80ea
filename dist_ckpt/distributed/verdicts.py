"""What the ranks report in a round, and why a round fails."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import CheckpointingException, describe, name_ranks, public_type

MESSAGE_LIMIT = 20_000


class CallId(NamedTuple):
    """Tells a call from those before and after it."""

    label: str
    follows_interrupt: bool  # It is made while KeyboardInterrupt is being handled.
    step: int | None


class Posted(NamedTuple):
    phase: str
    outcome: Any  # The report, or a `Failure`.
    call: CallId | None = None  # Only in the first round.


class Failure(NamedTuple):
    kind: type[CheckpointingException]
    message: str
    absent: tuple[int, ...] | None = None  # Not None if these ranks cut the round short.
    call: CallId | None = None  # That of the rank that gave this verdict.
    has_given_up: bool = False  # The absent rank has left the call, rather than not come.
    are_ahead: bool = False  # The absent ranks are in a later call already.


def failure_of(error: BaseException) -> Failure:
    return Failure(public_type(error), describe(error)[:MESSAGE_LIMIT])


def first_failure(posts: Sequence[Posted]) -> Failure | None:
    if mismatch := _mismatch(posts):
        return mismatch
    failures = {r: own.outcome for r, own in enumerate(posts) if isinstance(own.outcome, Failure)}
    if not failures:
        return None
    first = next(iter(failures.values()))
    alike = [rank for rank, failure in failures.items() if failure == first]
    message = f"Failed on {name_ranks(alike)} while {posts[0].phase}: {first.message}"
    if others := failures.keys() - alike:
        message += f"\nIt also failed, with another message, on {name_ranks(others)}."
    return Failure(first.kind, message)


def _mismatch(posts: Sequence[Posted]) -> Failure | None:
    """If the ranks are not in the same call."""
    differences = (_difference(posts[0], own, rank) for rank, own in enumerate(posts))
    if not (message := next(filter(None, differences), None)):
        return None
    calls = [own.call for own in posts if own.call]
    has_steps = all(call.step is not None for call in calls)
    places = [(call.follows_interrupt, call.step if has_steps else 0) for call in calls]
    if len(set(places)) < 2:
        return Failure(CheckpointingException, message)
    furthest = max(places)
    ahead = tuple(rank for rank, place in enumerate(places) if place == furthest)
    return Failure(CheckpointingException, message, ahead, are_ahead=True)


def _difference(first: Posted, other: Posted, rank: int) -> str | None:
    ours, theirs = first.call, other.call
    same_order = "All ranks of the group must make the same calls in the same order"
    if ours and theirs and None not in (ours.step, theirs.step) and ours.step != theirs.step:
        return (
            f"The ranks passed different steps: rank 0 is at step-{ours.step}, and rank {rank} at "
            f"step-{theirs.step}. All ranks must call save with the same step"
        )
    if first.phase != other.phase:
        return f"Rank 0 is {first.phase} while rank {rank} is {other.phase}. {same_order}"
    # Labels alone prove nothing, since hosts may have different names for one folder.
    is_split = ours and theirs and ours.follows_interrupt != theirs.follows_interrupt
    if is_split and ours and theirs and ours.label != theirs.label:
        return f"Rank 0 is to {ours.label}, but rank {rank} to {theirs.label}. {same_order}"
    return None
