"""A manager's local tier: it starts local saves, keeps them in order, and reports how they end."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import clock
from ..api.save import prepare_save
from ..background.job import EXIT_GRACE_SECONDS
from ..background.pending import pending
from ..background.process import WorkerProcess
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException, describe, public_type
from ..reporting import issue_warnings, log, report_stats
from ..runtime import runtime
from ..saving.prepare import PreparedSave
from ..saving.staging import Snapshot
from .copying import LocalWrite
from .folders import LocalSave
from .hosts import Hosts, TierOptions
from .identity import write_identity
from .restoring import LocalSteps

# A durable save's snapshot, which the local save of the same step then holds too.
Staged = tuple[PreparedSave, Snapshot]


@dataclass
class _Running:
    write: LocalWrite
    thread: threading.Thread | None = None
    error: CheckpointingException | None = None


class LocalTier:
    """All ranks must make the same calls. A save's outcome is the same on all."""

    def __init__(
        self, options: TierOptions, begin: Callable[..., CollectiveCall], persistent: bool
    ) -> None:
        self._options, self._begin = options, begin
        self._worker = WorkerProcess() if persistent else None
        self._hosts: Hosts | None = None
        self._running: deque[_Running] = deque()
        # What to fall back on while the next save is written. The step may be the root's.
        self.latest_step: int | None = None
        self._latest: LocalSave | None = None
        self._failed: set[LocalSave] = set()

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        internal: Mapping[str, Any],
        options: Mapping[str, Any],
        staged: Staged | None,
    ) -> None:
        """Returns once the state may change. It releases `staged`, also if it fails."""
        operation, taken = self._begin(step), [staged[1]] if staged else []
        try:
            hosts = self._find_hosts(operation)
            if staged:
                prepared, seconds = staged[0], 0.0
                # A call gets its number in its first round, and the trainer's order must count.
                operation.run_on_all("starting a local save", lambda: None)
            else:
                keywords = {**options, "strategy": None, "async_sharded_save": True}
                prepared, local = prepare_save(
                    operation, state, hosts.directory, internal, keywords
                )
                start, operation.is_interruptible = time.perf_counter(), False
                operation.run_on_all(
                    "staging a local save",
                    lambda: taken.append(Snapshot(operation, prepared, local)),
                )
                seconds = time.perf_counter() - start
        except BaseException as error:
            for snapshot in taken:
                snapshot.release()
            operation.close(error)
            raise
        with runtime.deferring_termination():
            taken[0].buffer.scheduled = True
            own = _Running(LocalWrite(operation, hosts, step, prepared, taken[0], seconds))
            pending().unattended.add(own.write)
            before = self._running[-1].thread if self._running else None
            own.thread = pending().follow_up(partial(self._run, own), before)
            self._running.append(own)
        issue_warnings(() if staged else prepared.warnings)

    def unfinished(self) -> int:
        return len(self._running)

    def finish_next(self) -> None:
        """Wait for the oldest save with its copies, and raise its error."""
        own = self._running[0]
        with runtime.interruptible():
            while own.thread and own.thread.is_alive():
                own.thread.join(0.05)
        self._running.popleft()
        if own.error:
            raise own.error
        report_stats(own.write.stats(), own.write.prepared.options.on_stats)

    def steps(self) -> LocalSteps:
        """What the hosts hold now."""
        self._forget_hosts()  # The run may have been rolled back from outside.
        with self._begin() as operation:
            hosts = self._find_hosts(operation)
        return LocalSteps(self._begin, hosts)

    def note_whole(self, step: int, save: LocalSave | None) -> None:
        self.latest_step, self._latest = step, save

    def note_rollback(self, step: int) -> None:
        """The hosts note it too, for `gather`. Where there is a root, they learn it from there."""
        self._forget_hosts()
        with self._begin(step) as operation:
            hosts = self._find_hosts(operation)
            if self._options.root is None:
                write = partial(write_identity, identity=hosts.identity.after_rollback(step))
                operation.run_on_all("rolling back", lambda: hosts.is_first and hosts.run(write))
        self._forget_hosts()
        self.latest_step = self._latest = None

    def wind_down(self) -> None:
        """For a rank that may be the only one to stop. It waits while it has work of its own."""
        while self._running:
            own, deadline = self._running.popleft(), clock.now() + EXIT_GRACE_SECONDS
            while own.thread and own.thread.is_alive():
                own.thread.join(0.05)
                if own.write.is_working:
                    deadline = clock.now() + EXIT_GRACE_SECONDS
                elif clock.now() > deadline:
                    own.write.operation.abandon(CheckpointingException("Its program is ending"))
                    deadline = clock.now() + EXIT_GRACE_SECONDS
        self._forget_hosts()
        if self._worker:
            self._worker.stop()
        pending().queues.pop(self, None)

    def disown(self) -> None:
        self._running.clear()
        self._hosts, self._worker = None, self._worker and WorkerProcess()

    def _find_hosts(self, operation: CollectiveCall) -> Hosts:
        if self._hosts and not (self._hosts.is_settled or self._running):
            self._forget_hosts()
        if self._hosts is None:
            pending().queues[self] = None
            runtime.finish_at_exit(pending())
            self._hosts = Hosts(operation, self._options)
        return self._hosts

    def _forget_hosts(self) -> None:
        if self._hosts:
            self._hosts.close()
        self._hosts = None

    def _run(self, own: _Running) -> None:
        write, failure = own.write, None
        try:
            write.run(self._worker, partial(self._is_obsolete, write))
            self.note_whole(write.save.step, write.save)
            self._failed.clear()
        except Exception as error:
            failure = error
            self._failed.add(write.save)
            message = f"The local save of step {write.save.step} failed: {describe(error)}"
            own.error = public_type(error)(message)
            log.warning("%s", message)
        finally:
            try:
                write.operation.close(failure, is_patient=False)
            finally:
                pending().unattended.discard(write)

    def _is_obsolete(self, write: LocalWrite, save: LocalSave) -> bool:
        """Later steps are of a run that was abandoned, and stay until this one has passed them."""
        if save in (self._latest, write.save):
            return False
        if save in self._failed or save.is_rolled_back(write.hosts.identity.rollbacks):
            return True
        return self.latest_step is not None and save.step <= self.latest_step
