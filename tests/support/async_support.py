"""Work that waits or fails on cue, and a look at a trainer's resources. It imports no torch."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy

DEADLINE = 45
EARLIER_BUFFERS = set()  # Other tests', such as those of async_save's shared writer.


def until(condition, deadline=DEADLINE):
    """The first true result of `condition`."""
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.005)
    return result


class Gate:
    """Holds up work, in any process, until it is opened."""

    def __init__(self, folder, name="gate"):
        self._opened, self._reached = Path(folder, name), Path(folder, f"{name}-reached")

    def open(self):
        self._opened.touch()

    def wait(self):
        self._reached.touch()
        until(self._opened.exists, 2 * DEADLINE)  # A test that waits for this gives up first.

    def await_arrival(self, in_vain=bool):
        until(lambda: self._reached.exists() or in_vain())
        assert self._reached.exists()


class Scripted(TorchDistSaveShardedStrategy):
    """torch_dist, which first calls `actions[rank]` wherever it writes."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions

    def write(self, job):
        if job.rank in self.actions:
            self.actions[job.rank]()
        return super().write(job)


def fail():
    raise OSError("the disk is on fire")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def append(file, text):
    with open(file, "a") as stream:
        stream.write(f"{text}\n")


def lines(file):
    return Path(file).read_text().splitlines() if Path(file).exists() else []


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workers(trainer=None, besides=()):
    found = []
    for child in psutil.Process(trainer).children():
        with suppress(psutil.NoSuchProcess):
            if child not in besides and any(
                "background.worker" in word for word in child.cmdline()
            ):
                found.append(child)
    return found


def buffers():
    """The size of each staging buffer that this process holds, by its inode."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            status = link.stat()
            if "memfd:dist_ckpt" in os.readlink(link) and status.st_blocks * 512 >= 1 << 20:
                sizes[status.st_ino] = status.st_blocks * 512
    return {inode: size for inode, size in sizes.items() if inode not in EARLIER_BUFFERS}
