"""A collective call as a series of rounds, each of which ends alike on all ranks.

Each rank posts a report, and the first rank decides. A round's verdict is one key that can be set
only once: by the first rank, or by any rank that gives up. So no two ranks see different endings.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..clock import DEFAULT_TIMEOUT, parse_timeout
from ..errors import (
    CheckpointingException,
    CheckpointTimeoutError,
    describe,
    name_ranks,
)
from ..runtime import runtime
from .departures import await_departures, depart
from .groups import group_for
from .verdicts import MESSAGE_LIMIT, CallId, Failure, Posted, failure_of, first_failure

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Report = TypeVar("Report")
Reply = TypeVar("Reply")
Call = TypeVar("Call", bound="CollectiveCall")

_FAREWELL_SECONDS = 10.0
_CATCH_UP_SECONDS = 10.0


@dataclass
class _PerRank:
    """A decision that differs from rank to rank."""

    replies: Sequence[Any]


class CollectiveCall:
    """One collective call. Its `label`, and a manager's `step`, tell it from other calls.

    A round that Ctrl-C has interrupted can be played again, and then goes on where it was.
    """

    def __init__(
        self,
        group: ProcessGroup | None,
        label: str,
        timeout: float | timedelta | None,
        step: int | None = None,
    ) -> None:
        self.group = group_for(group)
        self.communicator = self._ranks = self.group.communicator()
        self.rank, self.size = self._ranks.rank, self._ranks.size
        self.is_interruptible = True  # Whether Ctrl-C may end a wait for other ranks.
        self.waited_seconds = 0.0
        self._is_closed = False
        self._gathered: list[Any] | None = None  # The current round's reports, if fetched ahead.
        self._id = CallId(label, isinstance(sys.exc_info()[1], KeyboardInterrupt), step)
        self._number = 0  # Taken late, so that a call that never began leaves no gap.
        self._round = 0
        self._report: tuple[object, Exception | None] | None = None  # For the current round.
        self._own_result: object = None
        self._failure: Failure | None = None
        self._posted: dict[str, int] = {}
        self._submitted: dict[str, int] = {}
        self._bad_timeout: CheckpointingException | None = None
        try:
            self.timeout = parse_timeout(timeout)
        except CheckpointingException as error:
            # The other ranks must hear of it, so the first round raises it.
            self.timeout, self._bad_timeout = DEFAULT_TIMEOUT, error

    def run_on_all(self, phase: str, work: Callable[[], Report]) -> Report:
        """This rank's result of `work`. If it fails on any rank, raise the same error on all."""

        def report() -> None:
            self._own_result = work()

        self.gather_and_decide(phase, report, lambda _: None)
        result, self._own_result = self._own_result, None
        return cast(Report, result)

    def run_on_first(self, phase: str, work: Callable[[], Reply]) -> Reply:
        """Once all ranks are here, do `work` on the first. All get its result or its error."""
        return self.gather_and_decide(phase, lambda: None, lambda _: work())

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
        self._begin()
        if self._report is None:
            # This stands if `report` is interrupted, since it must not run twice.
            self._report = Failure(CheckpointingException, "Interrupted"), None
            self._report = self._attempt(report)
        outcome, cause = self._report

        def conclude(posts: list[Posted]) -> Reply | Failure:
            nonlocal cause
            try:
                return first_failure(posts) or decide([own.outcome for own in posts])
            except Exception as error:
                cause = error
                return failure_of(error)

        play = partial(self._play_round, phase, outcome, conclude)
        decision = play() if self._round else self._find_the_others(play)
        self._round, self._report = self._round + 1, None
        if isinstance(decision, Failure):
            self._failure = decision
            if self.size == 1 and type(cause) is decision.kind:
                raise cause
            raise decision.kind(decision.message) from cause
        return cast(Reply, decision.replies[0] if isinstance(decision, _PerRank) else decision)

    def submit(self, phase: str, report: Callable[[], object]) -> None:
        """Send the next round's report ahead, from any thread. Not for the first round."""
        if self.rank != 0:
            self._send_report(phase, self._attempt(report)[0])

    def gather_ahead(
        self, phase: str, report: Report, should_stop: Callable[[], bool]
    ) -> list[Report] | None:
        """On the first rank, from any thread: the next round's reports, once all are submitted.

        None if a rank has failed or is overdue, which the round itself will tell.
        """
        keys = [self._key(rank) for rank in range(1, self.size)]
        self._ranks.wait_until(lambda: self._ranks.has(*keys) or should_stop(), self.timeout)
        if not self._ranks.has(*keys) or self.has_verdict():
            return None
        self._gathered = self._ranks.get(keys)
        posts = [Posted(phase, report), *self._gathered]
        return None if first_failure(posts) else [own.outcome for own in posts]

    def approve_ahead(self) -> None:
        """After `gather_ahead`: the round has succeeded, and has no reply. No rank need wait."""
        self._announce(None)

    def is_in_doubt(self) -> bool:
        """After a round has raised: whether the first rank may have acted on all reports."""
        failure = self._failure
        return failure is None or failure.has_given_up or 0 in (failure.absent or ())

    def dead_ranks(self) -> list[int]:
        """The ranks that the current round needs and that are known to have died."""
        dead = self._ranks.dead_neighbours()
        return [rank for rank in dead if rank == 0 or not self._ranks.has(self._key(rank))]

    def has_verdict(self) -> bool:
        return self._ranks.has(self._key("verdict"))

    def skip_round(self) -> None:
        """Leave a round whose report is submitted, so that the others can finish it alone."""
        self._round += 1

    def shared_key(self, name: str) -> str:
        """A key of the ranks that lasts as long as the operation."""
        self._posted[f"{self._number}/{name}"] = 0
        return f"{self._number}/{name}"

    def __enter__(self: Call) -> Call:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None, *, is_patient: bool = False) -> None:
        """End the call. An `error` that the other ranks have not heard of is passed to them.

        With `is_patient`, the first rank waits the whole timeout for ranks that are elsewhere.
        """
        if self._is_closed:
            return
        self._is_closed = True
        if error is not None and self._failure is None:
            self.abandon(error)
            return
        if not (self._number and self._ranks.join()):
            return
        cut_short = self._failure.absent if self._failure else None
        left = f"{self._number}/left"
        if self.rank != 0:
            depart(self._ranks, left)
            return
        patience = self.timeout if is_patient else _FAREWELL_SECONDS
        with runtime.interruptible(is_patient):
            seconds = patience if cut_short is None else 1.0
            all_left = await_departures(self._ranks, left, cut_short or (), seconds)
        if all_left and cut_short is None:  # Otherwise a latecomer still needs the verdict.
            for key, extra_parts in self._posted.items():
                self._ranks.delete(key, extra_parts)
            for finished in range(self._round):
                self._ranks.delete(f"{self._number}/{finished}/verdict")
            self._ranks.delete(left)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Around the first steps of a call that outlives the block."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def abandon(self, error: BaseException) -> None:
        """Make the call fail on the other ranks."""
        message = f"Rank {self.rank} gave up: {describe(error)}"[:MESSAGE_LIMIT]
        failure = Failure(CheckpointingException, message, (self.rank,), self._id, True)
        try:
            self._begin()
            # The current round may be settled already, in which case the next one is waiting.
            for unfinished in (self._round, self._round + 1):
                self._ranks.settle(f"{self._number}/{unfinished}/verdict", failure)
        except CheckpointingException:
            return  # The store is gone, which the others notice too; `error` is on its way up.

    def _attempt(self, report: Callable[[], object]) -> tuple[object, Exception | None]:
        try:
            if self._bad_timeout:
                raise self._bad_timeout
            return report(), None
        except Exception as error:
            return failure_of(error), error

    def _send_report(self, phase: str, outcome: object) -> None:
        key = self._key(self.rank)
        if key in self._submitted:
            return
        try:
            self._submitted[key] = self._ranks.put(key, self._stamp(phase, outcome))
        except CheckpointingException:
            raise
        except Exception as error:  # A strategy's receipt that cannot be pickled.
            self._submitted[key] = self._ranks.put(key, self._stamp(phase, failure_of(error)))

    def _stamp(self, phase: str, outcome: object) -> Posted:
        return Posted(phase, outcome, None if self._round else self._id)

    def _begin(self) -> None:
        self._ranks.use(self.timeout)
        if not self._number:
            self._take_next_number()

    def _take_next_number(self) -> None:
        self._number = self._ranks.calls = self._ranks.calls + 1

    def _find_the_others(self, play: Callable[[], Any]) -> Any:
        """Play the first round, under further numbers if this one belongs to another call."""
        timeout, mismatch = self.timeout, None
        try:
            while isinstance(decision := play(), Failure) and decision.absent:
                if decision.are_ahead and self.rank in decision.absent:
                    # The others lose their call, and may get to this one soon.
                    mismatch, self.timeout = decision, min(timeout, _CATCH_UP_SECONDS)
                elif not self._has_skipped(decision):
                    self._ranks.may_be_out_of_step |= self._id.step is None
                    if mismatch and not decision.are_ahead:
                        return decision._replace(kind=mismatch.kind, message=mismatch.message)
                    break
                self._take_next_number()
        except CheckpointingException:
            if mismatch is None:
                raise
            return mismatch  # Of which the other ranks have died.
        finally:
            self.timeout = timeout
        return decision

    def _has_skipped(self, failure: Failure) -> bool:
        """Whether it is about a call that this rank never made."""
        was_missed = failure.has_given_up or self.rank in (failure.absent or ())
        return was_missed and failure.call not in (None, self._id)

    def _key(self, name: str | int) -> str:
        return f"{self._number}/{self._round}/{name}"

    def _play_round(
        self,
        phase: str,
        outcome: object,
        conclude: Callable[[list[Posted]], Any],
    ) -> Any:
        verdict = self._key("verdict")
        if self.rank == 0:
            return self._lead_round(phase, outcome, conclude)
        if failure := self._wait(phase, self._ranks.join):
            return failure
        self._send_report(phase, outcome)
        standing = self._wait(phase, lambda: self._ranks.has(verdict))
        standing = standing or self._ranks.get([verdict])[0]
        failed = isinstance(standing, Failure)
        if not (failed and standing.absent):  # A late rank 0 may be about to read the report.
            self._ranks.delete(self._key(self.rank), self._submitted[self._key(self.rank)])
        if failed:
            return standing
        reply = f"reply{self.rank}" if standing == "each" else "reply"
        return self._ranks.get([self._key(reply)])[0]

    def _lead_round(
        self,
        phase: str,
        outcome: object,
        conclude: Callable[[list[Posted]], Any],
    ) -> Any:
        verdict = self._key("verdict")
        reports = [self._key(rank) for rank in range(1, self.size)]

        def gathered() -> bool:
            if self._round == 0:
                self._ranks.admit()
            return self._ranks.has(*reports) or self._ranks.has(verdict)

        self._post("0", None)
        self._wait(phase, gathered)
        if self._ranks.has(verdict):
            [standing], self._gathered = self._ranks.get([verdict]), None
            return standing if isinstance(standing, Failure) else None
        others, self._gathered = self._gathered, None
        posts = [self._stamp(phase, outcome), *(others or self._ranks.get(reports))]
        return self._announce(conclude(posts))

    def _announce(self, decision: Any) -> Any:
        verdict = self._key("verdict")
        if isinstance(decision, Failure):
            return self._ranks.settle(verdict, decision)
        if isinstance(decision, _PerRank):
            for rank in range(1, self.size):
                self._post(f"reply{rank}", decision.replies[rank])
        else:
            self._post("reply", decision)
        standing = self._ranks.settle(verdict, "each" if isinstance(decision, _PerRank) else "all")
        return standing if isinstance(standing, Failure) else decision

    def _post(self, name: str, value: object) -> None:
        self._posted[self._key(name)] = self._ranks.put(self._key(name), value)

    def _wait(self, phase: str, ready: Callable[[], bool]) -> Any:
        """None once `ready`. At the deadline or a rank's death, the verdict that then stands."""
        start = time.perf_counter()
        with runtime.interruptible(self.is_interruptible):
            is_ready = self._ranks.wait_until(ready, self.timeout, self.dead_ranks)
        self.waited_seconds += time.perf_counter() - start
        if is_ready:
            return None
        if dead := self.dead_ranks():
            message = f"The process of {name_ranks(dead)} died before or while {phase}"
            return self._cut_short(CheckpointingException, message, dead)
        absent = [0]
        if self._ranks.join():
            absent = [
                rank for rank in range(self.size) if not self._ranks.has(self._key(rank))
            ] or [0]
        message = (
            f"Timed out after {self.timeout:g} s while {phase}: no answer from "
            f"{name_ranks(absent)}. Every rank of the group must make this call; "
            "if a rank is only slow, pass a longer timeout"
        )
        return self._cut_short(CheckpointTimeoutError, message, absent)

    def _cut_short(
        self,
        kind: type[CheckpointingException],
        message: str,
        absent: list[int],
    ) -> Any:
        failure = Failure(kind, message, tuple(absent), self._id)
        return self._ranks.settle(self._key("verdict"), failure)
