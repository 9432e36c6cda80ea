"""Job after job on a local tier. Each is killed in mid-copy, then a host or a file is harmed."""

import logging
import os
import random
import shutil
import signal
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import dist_ckpt
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.testing.samples import blank, matches
from tests.stress.oracle import Fault, state_of
from tests.support.helpers import flip
from tests.support.ranks import DIED, Ranks

HARMS = ["none", "host lost", "file damaged", "file cut", "file lost"]
MOMENTS = ["/own/", "/copies/", "/copies/", "deleting"]
_TENSORS = ("rows", "columns", "flat")


def _arm(moment, count, pids):
    """The whole job dies at this rank's `count`th use of its disk in that moment."""
    left = [count]

    def strike(path):
        left[0] -= moment in path
        if not left[0]:
            for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
                os.kill(pid, signal.SIGKILL)

    def hook(name, mark=""):
        real = getattr(LocalStore, name)

        def hooked(store, file, *arguments):
            strike(mark + store.path(file))
            return real(store, file, *arguments)

        setattr(LocalStore, name, hooked)

    hook("create")
    hook("rename")
    hook("delete", "deleting")


def _job(rank, folder, hosts, rooted, least, strike, pids):
    warnings.simplefilter("ignore", dist_ckpt.CheckpointWarning)  # That a step was passed over.
    logging.getLogger("dist_ckpt").setLevel(logging.CRITICAL)
    size, options = len(hosts), {"every_steps": 5} if rooted else {"run_id": "job"}

    def note_whole(stats):
        if rank == 0 and "/own" in stats.location:
            (folder / f"whole-{stats.location.split('/step-')[1].split('.')[0]}").touch()

    with dist_ckpt.CheckpointManager(
        folder / "root" if rooted else None,
        local_dir=folder / hosts[rank],
        local_every_steps=1,
        persistent=False,
        timeout=60,
        on_stats=note_whole,
        **options,
    ) as manager:
        state = blank(state_of(rank, size, 0))
        step = manager.restore(state) or 0
        if step < least:
            raise Fault(f"Resumed from step {step}, although step {least} had all its copies")
        expected = state_of(rank, size, step)
        if step and not all(matches(state[key].data, expected[key]) for key in _TENSORS):
            raise Fault(f"Resumed step {step} with wrong values")
        # One step must be whole on the new hosts before the next harm.
        manager.save(step + 1, state_of(rank, size, step + 1))
        manager.wait()
        if strike and strike[0] == rank:
            _arm(*strike[1:], pids)
        for later in range(step + 2, step + (40 if strike else 0)):
            manager.save(later, state_of(rank, size, later))
        return list(map(str, manager.failures))


def _harm(rng, harm, folder, hosts):
    host = rng.choice(hosts)
    if harm == "host lost":
        shutil.rmtree(folder / host)
        hosts.remove(host)
        return
    files = [file for file in (folder / host).rglob("*") if file.is_file() and file.stat().st_size]
    for file in rng.sample(sorted(files), min(len(files), 3)) if harm != "none" else ():
        if harm == "file damaged":
            flip(file, rng.randrange(file.stat().st_size))
        elif harm == "file cut":
            os.truncate(file, rng.randrange(file.stat().st_size))
        else:
            file.unlink()


def run_lost_hosts(rooted, count, seed, folder, s3=None):
    rng, counts = random.Random(f"{seed} {rooted}"), Counter()
    folder, hosts, least = Path(tempfile.mkdtemp(dir=folder)), [], 0
    harms = rng.sample(HARMS * count, len(HARMS) * count) if count > len(HARMS) else HARMS[1:]
    for number in range(count + 1):
        hosts += [f"host-{number}-{n}" for n in range(max(0, rng.choice([2, 3]) - len(hosts)))]
        placed = hosts + rng.sample(hosts, rng.randrange(4 - len(hosts)))
        rng.shuffle(placed)
        moment = rng.choice(MOMENTS)
        # Only a host's first rank is sure to fetch and to delete.
        strike = (placed.index(rng.choice(hosts)), moment, rng.randint(1, 12))
        with Ranks(len(placed)) as world:
            pids = [process.pid for process in world.processes]
            world.start(_job, folder, placed, rooted, least, number < count and strike, pids)
            replies = world.collect(200)
        for ok, value in replies:
            # A survivor may see the first deaths before its own.
            is_expected = not ok and number < count and any(own == DIED for _, own in replies)
            if not is_expected and (not ok or value or number < count):
                raise Fault(f"Job {number} on {placed}, with {strike}: {replies}")
        if number < count:
            least = max(int(file.name[6:]) for file in folder.glob("whole-*"))
            _harm(rng, harm := harms[number % len(harms)], folder, hosts)
            counts.update([("local tier", f"killed in {moment.strip('/')}"), ("local tier", harm)])
    return counts
