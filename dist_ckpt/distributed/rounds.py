"""A collective call as a series of rounds, each of which ends alike on all ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from ..errors import (
    CheckpointingException,
    CheckpointTimeoutError,
    describe,
    name_ranks,
    public_type,
)
from .communicator import StoreCommunicator, channel_for

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Report = TypeVar("Report")
Reply = TypeVar("Reply")

DEFAULT_TIMEOUT = 1800.0
_FAREWELL_SECONDS = 10.0
ROLL_CALL_SECONDS = 0.5
_FIRST_MARK = 1 << 32  # Above any count of ranks.
_MESSAGE_LIMIT = 20_000


@dataclass
class _PerRank:
    """A decision that differs from rank to rank."""

    replies: Sequence[Any]


class _Failure(NamedTuple):
    kind: type[CheckpointingException]
    message: str
    absent: tuple[int, ...] | None = None  # Not None if the round was cut short.
    label: str = ""


def parse_timeout(timeout: float | timedelta | None) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds <= 0:
        raise CheckpointingException(
            f"timeout must be a positive number of seconds or a timedelta, not {timeout!r}"
        )
    return seconds


class CollectiveCall:
    """One collective call. `label` tells it from the calls before and after it."""

    def __init__(
        self, group: ProcessGroup | None, label: str, timeout: float | timedelta | None
    ) -> None:
        self.channel = self._channel = channel_for(group)
        self.rank = self._channel.rank if self._channel else 0
        self.size = self._channel.size if self._channel else 1
        self._label = label
        self._round = 0
        self._failure: _Failure | None = None
        self._posted: dict[str, int] = {}
        self._submitted: dict[str, int] = {}
        self._take_next_number()
        self._bad_timeout: CheckpointingException | None = None
        try:
            self.timeout = parse_timeout(timeout)
        except CheckpointingException as error:
            # The other ranks must hear of it, so the first round raises it.
            self.timeout, self._bad_timeout = DEFAULT_TIMEOUT, error
        if self._channel is not None:
            self._channel.use(self.timeout)

    def run_on_all(self, phase: str, work: Callable[[], object]) -> None:
        """Do `work` on every rank. If it fails on any, raise the same error on all."""

        def report() -> None:
            work()

        self.gather_and_decide(phase, report, lambda _: None)

    def scatter(
        self,
        phase: str,
        report: Callable[[], Report],
        decide: Callable[[list[Report]], Sequence[Reply]],
    ) -> Reply:
        """As `gather_and_decide`, but `decide` makes one reply for each rank."""
        return cast(
            Reply, self.gather_and_decide(phase, report, lambda reports: _PerRank(decide(reports)))
        )

    def gather_and_decide(
        self, phase: str, report: Callable[[], Report], decide: Callable[[list[Report]], Reply]
    ) -> Reply:
        """Gather every rank's report on rank 0, and return what `decide` makes of them there."""
        outcome, cause = self._attempt(report)

        def conclude(outcomes: list[tuple[str, Any]]) -> Reply | _Failure:
            nonlocal cause
            try:
                return _first_failure(outcomes) or decide([value for _, value in outcomes])
            except Exception as error:
                cause = error
                return _failure_of(error)

        if self._channel is None:
            decision = conclude([(phase, outcome)])
        else:
            self._channel.use(self.timeout)
            decision = self._play_round(self._channel, phase, outcome, conclude)
            while self._skipped_that_call(decision):
                self._take_next_number()
                decision = self._play_round(self._channel, phase, outcome, conclude)
            if isinstance(decision, _Failure) and decision.absent and self._round == 0:
                self._channel.may_be_out_of_step = True
        self._round += 1
        if isinstance(decision, _Failure):
            self._failure = decision
            if self._channel is None and type(cause) is decision.kind:
                raise cause
            raise decision.kind(decision.message) from cause
        return cast(Reply, decision.replies[0] if isinstance(decision, _PerRank) else decision)

    def submit(self, phase: str, report: Callable[[], object]) -> None:
        """Send the next round's report ahead, from any thread. Not for the first round."""
        if self._channel is not None and self.rank != 0:
            self._send_report(self._channel, phase, self._attempt(report)[0])

    def dead_ranks(self) -> list[int]:
        """The ranks that the current round needs and that are known to have died."""
        if (channel := self._channel) is None:
            return []
        dead = channel.dead_neighbours()
        return [rank for rank in dead if rank == 0 or not channel.has(self._key(rank))]

    def has_verdict(self) -> bool:
        return self._channel is None or self._channel.has(self._key("verdict"))

    def skip_round(self) -> None:
        """Leave a round whose report is submitted, so that the others can finish it alone."""
        self._round += 1

    def shared_key(self, name: str) -> str:
        """A key on the channel that lasts as long as the operation."""
        self._posted[f"{self._number}/{name}"] = 0
        return f"{self._number}/{name}"

    def __enter__(self) -> CollectiveCall:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        """End the call. An `error` that the other ranks have not heard of is passed to them."""
        channel, self._channel = self._channel, None
        if channel is None:
            return
        if error is not None and self._failure is None:
            self.abandon(error)
            return
        if not channel.join():
            return
        cut_short = self._failure.absent if self._failure else None
        left = f"{self._number}/left"
        if self.rank != 0:
            channel.add(left, 1 + self._mark(self.rank))
            return
        all_left = self._wait_for_departures(channel, left, cut_short)
        if all_left and cut_short is None:  # Otherwise a latecomer still needs the verdict.
            for key, extra_parts in self._posted.items():
                channel.delete(key, extra_parts)
            for finished in range(self._round):
                channel.delete(f"{self._number}/{finished}/verdict")
            channel.delete(left)

    def abandon(self, error: BaseException) -> None:
        """Make the call fail on the other ranks."""
        if self.channel is None:
            return
        message = f"Rank {self.rank} gave up: {describe(error)}"[:_MESSAGE_LIMIT]
        failure = _Failure(CheckpointingException, message, (self.rank,), self._label)
        try:
            # The current round may be settled already, in which case the next one is waiting.
            for unfinished in (self._round, self._round + 1):
                self.channel.settle(f"{self._number}/{unfinished}/verdict", failure)
        except CheckpointingException:
            return  # The store is gone, which the others notice too; `error` is on its way up.

    def _wait_for_departures(
        self, channel: StoreCommunicator, left: str, absent: tuple[int, ...] | None
    ) -> bool:
        """Rank 0 usually hosts the store, so it must not exit before the others have their answer.

        Returns whether all that are alive have left.
        """
        for waited in channel.polls(_FAREWELL_SECONDS if absent is None else 1.0):
            ended = channel.dead_neighbours() if waited >= ROLL_CALL_SECONDS else []
            count = channel.add(left, 0)
            missing = {*(absent or ()), *(rank for rank in ended if not count & self._mark(rank))}
            if count % _FIRST_MARK + len(missing - {0}) >= self.size - 1:
                return True
        return False

    def _mark(self, rank: int) -> int:
        """Rank 0's neighbours sign as they leave, so that one that then ends counts only once."""
        return {1: _FIRST_MARK, self.size - 1: 2 * _FIRST_MARK}.get(rank, 0)

    def _attempt(self, report: Callable[[], object]) -> tuple[object, Exception | None]:
        try:
            if self._bad_timeout:
                raise self._bad_timeout
            return report(), None
        except Exception as error:
            return _failure_of(error), error

    def _send_report(self, channel: StoreCommunicator, phase: str, outcome: object) -> None:
        key = self._key(self.rank)
        if key in self._submitted:
            return
        try:
            self._submitted[key] = channel.put(key, (phase, outcome))
        except CheckpointingException:
            raise
        except Exception as error:  # A strategy's receipt that cannot be pickled.
            self._submitted[key] = channel.put(key, (phase, _failure_of(error)))

    def _take_next_number(self) -> None:
        self._number = 0
        if self._channel is not None:
            self._number = self._channel.calls = self._channel.calls + 1

    def _skipped_that_call(self, decision: object) -> bool:
        """Whether the others waited in vain for a different call, which this rank never made."""
        return (
            isinstance(decision, _Failure)
            and self._round == 0
            and self.rank in (decision.absent or ())
            and decision.label != self._label
        )

    def _key(self, name: str | int) -> str:
        return f"{self._number}/{self._round}/{name}"

    def _play_round(
        self,
        channel: StoreCommunicator,
        phase: str,
        outcome: object,
        conclude: Callable[[list[tuple[str, Any]]], Any],
    ) -> Any:
        verdict = self._key("verdict")
        if self.rank == 0:
            return self._lead_round(channel, phase, outcome, conclude)
        if failure := self._wait(channel, phase, channel.join):
            return failure
        self._send_report(channel, phase, outcome)
        standing = self._wait(channel, phase, lambda: channel.has(verdict))
        standing = standing or channel.get([verdict])[0]
        failed = isinstance(standing, _Failure)
        if not (failed and standing.absent):  # A late rank 0 may be about to read the report.
            channel.delete(self._key(self.rank), self._submitted[self._key(self.rank)])
        if failed:
            return standing
        return channel.get([self._key(f"reply{self.rank}" if standing == "each" else "reply")])[0]

    def _lead_round(
        self,
        channel: StoreCommunicator,
        phase: str,
        outcome: object,
        conclude: Callable[[list[tuple[str, Any]]], Any],
    ) -> Any:
        verdict = self._key("verdict")
        reports = [self._key(rank) for rank in range(1, self.size)]

        def gathered() -> bool:
            if self._round == 0:
                channel.admit()
            return channel.has(*reports) or channel.has(verdict)

        self._post(channel, "0", None)
        self._wait(channel, phase, gathered)
        if channel.has(verdict):
            return channel.get([verdict])[0]
        decision = conclude([(phase, outcome), *channel.get(reports)])
        if isinstance(decision, _Failure):
            return channel.settle(verdict, decision)
        if isinstance(decision, _PerRank):
            for rank in range(1, self.size):
                self._post(channel, f"reply{rank}", decision.replies[rank])
        else:
            self._post(channel, "reply", decision)
        standing = channel.settle(verdict, "each" if isinstance(decision, _PerRank) else "all")
        return standing if isinstance(standing, _Failure) else decision

    def _post(self, channel: StoreCommunicator, name: str, value: object) -> None:
        self._posted[self._key(name)] = channel.put(self._key(name), value)

    def _wait(self, channel: StoreCommunicator, phase: str, ready: Callable[[], bool]) -> Any:
        """None once `ready`. At the deadline or a rank's death, the verdict that then stands."""
        next_roll_call = ROLL_CALL_SECONDS
        for waited in channel.polls(self.timeout):
            if ready():
                return None
            if waited >= next_roll_call:
                next_roll_call = waited + ROLL_CALL_SECONDS
                if dead := self.dead_ranks():
                    message = f"The process of {name_ranks(dead)} died before or while {phase}"
                    return self._cut_short(channel, CheckpointingException, message, dead)
        absent = [0]
        if channel.join():
            absent = [rank for rank in range(self.size) if not channel.has(self._key(rank))] or [0]
        message = (
            f"Timed out after {self.timeout:g} s while {phase}: no answer from "
            f"{name_ranks(absent)}. Every rank of the group must make this call; "
            "if a rank is only slow, pass a longer timeout"
        )
        return self._cut_short(channel, CheckpointTimeoutError, message, absent)

    def _cut_short(
        self,
        channel: StoreCommunicator,
        kind: type[CheckpointingException],
        message: str,
        absent: list[int],
    ) -> Any:
        failure = _Failure(kind, message, tuple(absent), self._label)
        return channel.settle(self._key("verdict"), failure)


def _failure_of(error: Exception) -> _Failure:
    return _Failure(public_type(error), describe(error)[:_MESSAGE_LIMIT])


def _first_failure(outcomes: list[tuple[str, Any]]) -> _Failure | None:
    phase = outcomes[0][0]
    for rank, (other_phase, _) in enumerate(outcomes):
        if other_phase != phase:
            return _Failure(
                CheckpointingException,
                f"Rank 0 is {phase} while rank {rank} is {other_phase}. "
                "All ranks of the group must make the same calls in the same order",
            )
    failures = {r: value for r, (_, value) in enumerate(outcomes) if isinstance(value, _Failure)}
    if not failures:
        return None
    first = next(iter(failures.values()))
    alike = [rank for rank, failure in failures.items() if failure == first]
    message = f"Failed on {name_ranks(alike)} while {phase}: {first.message}"
    if others := failures.keys() - alike:
        message += f"\nIt also failed, with another message, on {name_ranks(others)}."
    return _Failure(first.kind, message)
