"""Starts job after job on one location, has signals sent to each, and checks what it leaves."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from typing import NamedTuple

import psutil

import dist_ckpt
from tests.stress.assassin import Journal
from tests.stress.oracle import Fault, Ledger, step_of
from tests.stress.reader import reading_beside
from tests.stress.trainer import TIMEOUT, Job, train
from tests.support.ranks import DIED, Ranks

# All ranks share a host, so a death must be noticed long before the timeout.
_DEADLINE = TIMEOUT - 5
_LONGEST_JOB = 5 * TIMEOUT
_SHORT_TIMEOUT = 20  # For jobs that are stopped for longer than that.
_STRIKES = 4  # In a job that lives on after each.


class Series(NamedTuple):
    target: str  # "torch_dist", "zarr", "no rename" or "s3"; the last two take either format.
    mode: str  # "sync", "thread" or "process"
    habit: str  # "overwrite" or "retention"


ALL_SERIES = [
    Series(target, mode, habit)
    for mode in ("process", "thread", "sync")
    for target in ("s3", "zarr", "no rename", "torch_dist")
    for habit in ("retention", "overwrite")
]


def run_series(series, wanted, seed, folder, s3, victim=None):
    """Sends at least the `wanted` number of each signal. Returns counts by (heading, name).

    The seed fixes all choices, but not the scheduler's.
    """
    rng, counts, durations = random.Random(f"{seed} {series}"), Counter(), {}
    folder = tempfile.mkdtemp(dir=folder)
    root, options = (s3.url(), s3.options) if series.target == "s3" else (f"{folder}/run", None)
    ledger, journal = Ledger(root, options, series.habit == "retention"), Journal(folder)
    newest = None
    for number in range(1, 3 * sum(wanted.values()) + 10):
        left = {name: count - counts["signals", name] for name, count in wanted.items()}
        names = [name for name, count in left.items() for _ in range(count)]
        is_last = not names
        size = rng.choice([2, 2, 2, 3])
        choices = _choose(
            rng, series, size, victim, signal.Signals[rng.choice(names or ["SIGKILL"])]
        )
        if is_last:
            choices |= {"victim": None, "begins_calmly": True}
        job = Job(number, ledger, journal, resume_from=newest, durations=durations, **choices)
        try:
            with reading_beside(ledger, counts):
                _run_job(job, size, counts)
            for serial in journal.read("committed"):
                ledger.promise(serial)
            newest = ledger.audit()
            is_bucket = series.target == "s3"
            if is_last and is_bucket and s3.open_uploads(ledger.location(step_of(newest))):
                raise Fault("Uploads were left open")
        except Fault as fault:
            where = f"{series}, job {number} of {size} ranks, {choices}"
            raise Fault(f"{where}, last struck in {journal.phase_of_kill()!r}: {fault}") from fault
        if is_last:
            return counts
        durations = durations | dict(journal.read("duration"))
        counts["checked", "reported commits"] += len(set(journal.read("committed")))
        is_kill = job.signal == signal.SIGKILL
        for phase in filter(None, [journal.phase_of_kill()] if is_kill else journal.read("struck")):
            facts = {"signals": job.signal.name, "phase": phase, "victim": job.victim}
            counts.update((facts | series._asdict()).items())
    raise Fault(f"{series}: most jobs ended before their signal")


def _choose(rng, series, size, victim, number):
    victims = ["first rank"] * 3 + ["other rank"] * 2 + ["all ranks"]
    victim = victim or rng.choice(victims + ["worker"] * 6 * (series.mode == "process"))
    victim = "all ranks" if number == signal.SIGINT else victim
    is_long = number == signal.SIGSTOP and rng.random() < 0.2
    strikes = 1 if is_long or number == signal.SIGKILL else _STRIKES
    phases = ["planning", "claiming"] + ["writing"] * 2 + ["committing"] * 4
    phases += ["staging"] * (series.mode != "sync") + ["retention"] * 4 * (
        series.habit == "retention"
    )
    ranks = {"other rank": range(1, size), "worker": range(size)}.get(victim, [0])
    strategy = series.target
    if strategy in ("s3", "no rename"):
        strategy = rng.choice(["torch_dist"] * 4 + ["zarr"])
    return {
        "strategy": strategy,
        "mode": series.mode,
        "can_rename": series.target != "no rename",
        "large": rng.random() < (0.2 if series.target == "s3" else 0.05),
        # Otherwise the kill may hit the very first save, or one that is clearing leftovers.
        "begins_calmly": victim == "worker" or rng.random() < 0.6,
        "victim": victim,
        "victim_rank": rng.choice(ranks),
        "signal": number,
        "strikes": [
            ("writing" if victim == "worker" else rng.choice(phases), rng.random())
            for _ in range(strikes)
        ],
        "pause": _SHORT_TIMEOUT + 2 if is_long else rng.random(),
        "timeout": _SHORT_TIMEOUT if is_long else TIMEOUT,
    }


def _run_job(job, size, counts):
    job.journal.clear()
    with Ranks(size) as world:
        world.start(train, job, [process.pid for process in world.processes])
        replies = _collect(world, job)
        dead = [rank for rank, (_, value) in enumerate(replies) if value == DIED]
        if job.signal == signal.SIGKILL:
            _check_replies(job, replies, dead, counts)
        else:
            _check_survivors(job, replies, counts)
        _await_workers(job, dead)
    _await_workers(job, range(size))
    counts["checked", "workers that ended"] += len(job.journal.read("worker"))


def _collect(world, job):
    deadline, is_killed = time.monotonic() + _LONGEST_JOB, False
    while not all(world.has_replied(rank, 0.05) for rank in range(world.size)):
        if job.signal == signal.SIGSTOP:
            _continue_after_pause(world, job)
        elif job.signal == signal.SIGKILL and not is_killed and job.journal.phase_of_kill():
            deadline, is_killed = time.monotonic() + _DEADLINE, True
        if time.monotonic() > deadline:
            raise Fault("A rank hangs")
    return world.collect()


def _continue_after_pause(world, job):
    pids = [own.pid for own in world.processes] + [pid for _, pid in job.journal.read("worker")]
    if any(map(_is_stopped, pids)):
        time.sleep(job.pause)
        for pid in filter(_is_stopped, pids[::-1]):
            os.kill(pid, signal.SIGCONT)


def _is_stopped(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:  # A worker that was given up on.
        return False


def _check_survivors(job, replies, counts):
    """Only a part of a job that is stopped for longer than the timeout may cost a save."""
    may_fail = job.pause > job.timeout and job.victim != "all ranks"
    for rank, (ok, value) in enumerate(replies):
        if not ok and not (may_fail and isinstance(value[0], dist_ckpt.CheckpointingException)):
            raise Fault(f"Rank {rank} failed:\n{value if value == DIED else value[1]}")
    lost = set(job.journal.read("started")) - set(job.journal.read("committed"))
    if lost and not may_fail:
        raise Fault(f"The saves {sorted(lost)} were started, and never committed")
    counts["checked", "stops beyond the timeout"] += job.pause > job.timeout


def _check_replies(job, replies, dead, counts):
    is_killed = bool(job.journal.phase_of_kill())
    victims = {"all ranks": list(range(len(replies))), "worker": []}.get(
        job.victim, [job.victim_rank]
    )
    if dead != (victims if is_killed else []):
        raise Fault(f"The ranks {dead} died; the others gave {replies}")
    for rank, (ok, value) in enumerate(replies):
        if rank in dead:
            continue
        if ok and dead:
            raise Fault(f"Rank {rank} went on saving without the ranks {dead}")
        if not ok and not (dead and isinstance(value[0], dist_ckpt.CheckpointingException)):
            raise Fault(f"Rank {rank} failed:\n{value[1]}")
        counts["checked", "survivors that raised"] += not ok
    if not dead:
        errors = [value for _, value in replies]
        if any(own != errors[0] for own in errors) or len(errors[0]) > is_killed:
            raise Fault(f"A worker's death must fail at most one save, on all ranks: {errors}")
        counts["checked", "saves failed by a worker's death"] += len(errors[0])


def _await_workers(job, ranks):
    deadline = time.monotonic() + _DEADLINE
    for rank, pid in job.journal.read("worker"):
        while rank in ranks and _is_worker(pid):
            if time.monotonic() > deadline:
                raise Fault(f"The worker {pid} outlives rank {rank}")
            time.sleep(0.02)


def _is_worker(pid):
    try:
        return "dist_ckpt.background.worker" in " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:  # It has ended; a zombie has no command line either.
        return False
