"""What the ranks of one job do: resume, and save again and again while signals arrive."""

import errno
import logging
import os
import signal
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt.testing.samples import blank, matches
from tests.stress.assassin import Assassin, Journal, follow_workers
from tests.stress.oracle import (
    KEEP_EVERY,
    KEEP_LAST,
    Fault,
    Ledger,
    serial_of,
    state_of,
    step_of,
)

TIMEOUT = 60
_MOST_SAVES = 50


@dataclass(frozen=True)
class Job:
    number: int
    ledger: Ledger
    journal: Journal
    strategy: str
    mode: str  # "sync", "thread" or "process"
    can_rename: bool
    large: bool
    resume_from: int | None  # A serial.
    begins_calmly: bool  # Whether the first save runs to its end, and must clear all leftovers.
    victim: str | None  # "first rank", "other rank", "all ranks" or "worker"
    victim_rank: int
    signal: signal.Signals  # SIGKILL, SIGINT or SIGSTOP
    strikes: list  # For each signal, a phase and how far into it.
    pause: float  # How long a stopped process stays so.
    timeout: float
    durations: dict


class _Trainer:
    def __init__(self, rank, size, job):
        self._rank, self._size, self._job = rank, size, job
        self.step = step_of(job.resume_from or 0)
        self._in_flight = {}
        self._options = {"timeout": job.timeout, "storage_options": job.ledger.options}
        shared = {"persistent": job.mode == "process", "strategy": job.strategy}
        self._writer = dist_ckpt.FileSystemAsyncWriter(**shared)
        self._manager = None
        if job.ledger.has_retention:
            self._manager = dist_ckpt.CheckpointManager(
                job.ledger.root,
                keep_last=KEEP_LAST,
                keep_every=KEEP_EVERY,
                asynchronous=job.mode != "sync",
                on_stats=lambda stats: self._report(self._in_flight[stats.location], stats),
                **shared | self._options,
            )

    def resume(self):
        expected = state_of(self._rank, self._size, self._job.resume_from)
        state = blank(expected)
        if self._manager:
            step = self._manager.restore(state)
            if step != self.step:
                raise Fault(f"Resumed from step {step}, not from {self.step}")
            is_right = all(
                matches(state[key].data, expected[key]) for key in ("rows", "columns", "flat")
            )
        else:
            loaded = dist_ckpt.load(state, self._job.ledger.root, **self._options)
            is_right = matches(loaded | {"large": False}, expected)
        if not is_right:
            raise Fault("Resumed with wrong values")

    def save(self):
        job = self._job
        self.step += 1
        serial, location = serial_of(job.number, self.step), job.ledger.location(self.step)
        state = state_of(self._rank, self._size, serial, job.large)
        options = self._options | {"on_stats": partial(self._report, serial)}
        if self._manager:
            self._in_flight[location] = serial
            self._manager.save(self.step, state)
        elif job.mode == "sync":
            dist_ckpt.save(state, location, job.strategy, **options)
        else:
            self._writer.save(state, location, **options)
        job.journal.add("started", serial)
        state["rows"].data.zero_()  # Training goes on, which the snapshot must not see.

    def wait(self):
        (self._manager or self._writer).wait()

    def save_calmly(self):
        self.save()
        self.wait()
        if serial_of(self._job.number, self.step) not in self._job.journal.read("committed"):
            raise Fault("A save returned without reporting its commit")
        if self._rank == 0:
            self._job.ledger.check_tidy(self.step)

    def _report(self, serial, stats):
        self._job.journal.add("committed", serial)


def _refuse_rename(*args):
    raise OSError(errno.ENOSYS, "Function not implemented")


def _victims(job, rank, pids):
    if job.victim == "worker":
        return [pid for owner, pid in job.journal.read("worker") if owner == rank]
    if job.victim != "all ranks":
        return [pids[job.victim_rank]]
    # A terminal or a scheduler signals the workers too. After a SIGKILL they must end unasked.
    workers = [] if job.signal == signal.SIGKILL else job.journal.read("worker")
    return [pid for _, pid in workers] + pids[::-1]


def train(rank, job, pids):
    """A rank that survives another raises. If a worker is killed, the job goes on and returns."""
    logging.getLogger("dist_ckpt").setLevel(logging.CRITICAL)
    if not job.can_rename:
        os.replace = _refuse_rename
    follow_workers(job.journal, rank)
    assassin = None
    # The first rank goes through every phase, so it picks the moment for all ranks.
    if job.victim and rank == (job.victim_rank if job.victim == "worker" else 0):
        victims = partial(_victims, job, rank, pids)
        assassin = Assassin(job.journal, job.signal, job.durations, victims)
    trainer = _Trainer(rank, len(pids), job)
    if job.resume_from:
        trainer.resume()
    if job.begins_calmly:
        trainer.save_calmly()
    if job.victim == "worker":  # The first write's duration includes the worker's start.
        trainer.save_calmly()
    if job.signal == signal.SIGINT:
        return _save_when_interrupted(trainer, assassin, job)
    _meet()
    if assassin:
        assassin.arm(job.strikes)
    if job.signal == signal.SIGSTOP:
        for _ in range(2 * len(job.strikes)):
            trainer.save()
        trainer.save_calmly()
        if assassin:
            assassin.is_armed = False
    elif job.victim == "worker":
        return _survive_the_worker(trainer, assassin, job.journal)
    elif job.victim:
        for _ in range(_MOST_SAVES):
            trainer.save()
    return []


def _meet():
    """A barrier. It also introduces the ranks: an unknown one's death shows only at the timeout."""
    dist_ckpt.AsyncCallsQueue(timeout=TIMEOUT).warm_up()


def _save_when_interrupted(trainer, assassin, job):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for strike in job.strikes:
        last = trainer.step + _MOST_SAVES
        try:
            _meet()
            if assassin:
                assassin.arm([strike])
            while trainer.step < last:
                trainer.save()
            raise Fault("Ctrl-C had no effect")
        except KeyboardInterrupt:
            trainer.step = last  # It may have reached the ranks in different steps.
            trainer.save_calmly()
    return []


def _survive_the_worker(trainer, assassin, journal):
    errors = []

    def attempt(call):
        try:
            call()
        except dist_ckpt.CheckpointingException as error:
            errors.append(str(error))

    for _ in range(_MOST_SAVES):
        attempt(trainer.save)
        is_killed = torch.tensor(len(journal.phase_of_kill()))
        dist.all_reduce(is_killed)
        if is_killed:
            break
    if assassin:
        assassin.is_armed = False
    attempt(trainer.wait)
    attempt(trainer.wait)  # Two saves may have been in flight.
    trainer.save_calmly()
    return errors
