"""A manager's local tier: it starts local saves, keeps them in order, and reports how they end."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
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
from .copying import LocalSaveJob
from .folders import LocalSave
from .hosts import Hosts, TierOptions
from .identity import write_identity
from .restoring import LocalSteps

# A durable save's snapshot, which the local save of the same step then holds too.
Staged = tuple[PreparedSave, Snapshot]


class LocalTier:
    """All ranks must make the same calls. A save's outcome is the same on all."""

    def __init__(
        self, options: TierOptions, begin: Callable[..., CollectiveCall], persistent: bool
    ) -> None:
        self._options, self._begin = options, begin
        self._worker = WorkerProcess() if persistent else None
        self._hosts: Hosts | None = None
        self._running: deque[tuple[LocalSaveJob, threading.Thread]] = deque()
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
        operation = self._begin(step)
        with operation.closing_on_error(), ExitStack() as on_error:
            if staged:
                on_error.callback(staged[1].release)
            hosts = self._find_hosts(operation)
            if staged:
                # A call gets its number in its first round, and the trainer's order must count.
                operation.run_on_all("starting a local save", lambda: None)
                job = LocalSaveJob(operation, hosts, step, staged[0])
                job.share(staged[1])
            else:
                keywords = {**options, "strategy": None, "async_sharded_save": True}
                prepared, local = prepare_save(
                    operation, state, hosts.directory, internal, keywords
                )
                job = LocalSaveJob(operation, hosts, step, prepared)
                job.stage(local)
            on_error.pop_all()
        with runtime.deferring_termination():
            job.take()
            job.go_to_background()
            job.note_scheduled(lambda: None)  # It ends without anybody's help.
            before = self._running[-1][1] if self._running else None
            self._running.append((job, pending().follow_up(partial(self._run, job), before)))
        issue_warnings(() if staged else job.prepared.warnings)

    def unfinished(self) -> int:
        return len(self._running)

    def finish_next(self) -> None:
        """Wait for the oldest save with its copies, and raise its error."""
        job, thread = self._running[0]
        with runtime.interruptible():
            while thread.is_alive():
                thread.join(0.05)
        self._running.popleft()
        if job.error:
            raise job.error
        report_stats(job.stats(), job.prepared.options.on_stats)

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
            (job, thread), deadline = self._running[0], clock.now() + EXIT_GRACE_SECONDS
            while thread.is_alive():
                thread.join(0.05)
                if job.is_working:
                    deadline = clock.now() + EXIT_GRACE_SECONDS
                elif clock.now() > deadline:
                    job.operation.abandon(CheckpointingException("Its program is ending"))
                    deadline = clock.now() + EXIT_GRACE_SECONDS
            self._running.popleft()  # Only now: a SIGTERM meanwhile must wait for it too.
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

    def _run(self, job: LocalSaveJob) -> None:
        try:
            with job.ending():
                job.run_alone(self._worker, partial(self._is_obsolete, job))
                self.note_whole(job.save.step, job.save)
                self._failed.clear()
        except Exception as error:
            self._failed.add(job.save)
            message = f"The local save of step {job.save.step} failed: {describe(error)}"
            job.error = public_type(error)(message)
            log.warning("%s", message)

    def _is_obsolete(self, job: LocalSaveJob, save: LocalSave) -> bool:
        """Later steps are of a run that was abandoned, and stay until this one has passed them."""
        if save in (self._latest, job.save):
            return False
        if save in self._failed or save.is_rolled_back(job.hosts.identity.rollbacks):
            return True
        return self.latest_step is not None and save.step <= self.latest_step
