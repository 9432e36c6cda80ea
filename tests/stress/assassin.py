"""Runs inside a rank: follows the phases of its saves, and sends signals during some of them."""

import functools
import json
import mmap
import os
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from dist_ckpt.background import process
from dist_ckpt.saving.job import SaveJob
from dist_ckpt.saving.publisher import Publisher
from dist_ckpt.saving.staging import Snapshot
from dist_ckpt.training.retention import Pruner

# Background work overlaps the next save, so several of these can be under way at once.
PHASES = {
    "committing": [(Publisher, "prepare"), (Publisher, "publish"), (Publisher, "clean_up")],
    "retention": [(Pruner, "prune")],
    "claiming": [(SaveJob, "_claim")],
    "staging": [(Snapshot, "__init__")],
    "writing": [(SaveJob, "_write"), (SaveJob, "_work")],
    "planning": [(sys.modules["dist_ckpt.api.save"], "prepare")],
}
_NOTE_BYTES = 32


class Journal:
    """What the ranks of a job tell the supervisor, in files that outlast them."""

    def __init__(self, folder):
        self._events, self.kill_note = Path(folder, "events"), Path(folder, "kill")

    def clear(self):
        self._events.write_bytes(b"")
        self.kill_note.write_bytes(b" " * _NOTE_BYTES)

    def add(self, kind, value):
        with open(self._events, "ab", buffering=0) as file:
            file.write(json.dumps([kind, value]).encode() + b"\n")

    def read(self, kind):
        lines = self._events.read_text().split("\n")[:-1]
        return [value for name, value in map(json.loads, lines) if name == kind]

    def phase_of_kill(self):
        return self.kill_note.read_text().strip()


def follow_workers(journal, rank):
    start = process._start

    def noting_start():
        running = start()
        journal.add("worker", [rank, running[0].pid])
        return running

    process._start = noting_start


class Assassin:
    """A strike waits for its phase, and then for `moment` times that phase's last duration."""

    def __init__(self, journal, number, durations, victims):
        self.is_armed = False
        self._journal, self._signal, self._phase = journal, number, None
        self._durations, self._victims = dict(durations), victims
        self._active = Counter()
        self._has_begun = threading.Event()
        with open(journal.kill_note, "r+b") as file:
            self._note = mmap.mmap(file.fileno(), 0)
        for name, places in PHASES.items():
            for owner, method in places:
                setattr(owner, method, self._followed(name, getattr(owner, method)))

    def arm(self, strikes):
        def strike_all():
            for strike in strikes:
                self._strike(*strike)

        self.is_armed, self._phase = True, strikes[0][0]
        self._has_begun.clear()
        threading.Thread(target=strike_all, daemon=True).start()

    def _followed(self, name, function):
        @functools.wraps(function)
        def followed(*args, **kwargs):
            start = time.monotonic()
            self._active[name] += 1
            if self.is_armed and name == self._phase:
                self._has_begun.set()
            try:
                return function(*args, **kwargs)
            finally:
                self._active[name] -= 1
                self._durations[name] = time.monotonic() - start
                self._journal.add("duration", [name, self._durations[name]])

        return followed

    def _strike(self, phase, moment):
        self._phase = phase
        self._has_begun.wait()
        time.sleep(moment * self._durations.get(phase, 0.005))
        while self.is_armed:
            victims = self._victims()
            # Nothing from here to the signal blocks, so the note names the phase that it hit.
            under_way = [name for name in (phase, *PHASES) if self._active[name]]
            if victims and under_way:
                self._has_begun.clear()
                self._note[:] = under_way[0].ljust(_NOTE_BYTES).encode()
                for pid in victims:
                    os.kill(pid, self._signal)
                if self._signal != signal.SIGKILL:
                    self._journal.add("struck", under_way[0])
                return
            time.sleep(0.0005)
