"""The states that are saved, and what a location must hold afterwards."""

from dataclasses import dataclass

import torch

import dist_ckpt
from dist_ckpt.testing.samples import blank, matches, model_state, slab

KEEP_LAST, KEEP_EVERY = 2, 10
_STEPS_PER_JOB = 1_000_000
_BALLAST_ELEMENTS = 9 << 18  # On each of two ranks, enough for an upload in parts.


class Fault(AssertionError):
    """A guarantee was broken."""


def serial_of(job, step):
    """What all values depend on. A step that is saved again by a later job gets other values."""
    return job * _STEPS_PER_JOB + step


def step_of(serial):
    return serial % _STEPS_PER_JOB


def state_of(rank, size, serial, large=False):
    state = model_state(rank, size, serial) | {"large": large}
    if serial % 3:  # A common state that is stored once.
        state["plain"] = torch.arange(20_000, dtype=torch.int32).add_(serial)
    if large:
        ballast = torch.arange(2 * _BALLAST_ELEMENTS, dtype=torch.int32).add_(serial)
        start, stop = (len(ballast) * part // size for part in (rank, rank + 1))
        state["ballast"] = slab("ballast", ballast, 0, start, stop)
    return state


def stored_serial(location, options):
    """Which save the location holds, every value of which must be right; None if it holds none."""
    try:
        common = dist_ckpt.load_common_state_dict(location, storage_options=options)
        expected = state_of(0, 1, common["step"], common["large"])
        loaded = dist_ckpt.load(blank(expected), location, storage_options=options)
    except dist_ckpt.CheckpointNotFoundError:
        return None
    except dist_ckpt.CheckpointingException as error:
        raise Fault(f"{location} does not load: {error}") from error
    if not matches(loaded, expected):
        raise Fault(f"Wrong values in {location}")
    return common["step"]


@dataclass
class Ledger:
    """The saves whose commit was reported, or that were seen to load, in one location or run."""

    root: str
    options: dict | None
    has_retention: bool

    def __post_init__(self):
        self._promised = {}

    def location(self, step):
        return f"{self.root}/step-{step}" if self.has_retention else self.root

    def promise(self, serial):
        location = self.location(step_of(serial))
        self._promised[location] = max(serial, self._promised.get(location, 0))

    def audit(self):
        """Load all that is there, and see that nothing is lost. Returns the newest serial."""
        locations = [self.root]
        if self.has_retention:
            names = dist_ckpt.open_store(self.root, self.options).list()
            locations = [f"{self.root}/{name}" for name in names]
        found = {at: serial for at in locations if (serial := stored_serial(at, self.options))}
        for location, serial in found.items():
            if location != self.location(step_of(serial)):
                raise Fault(f"{location} holds the values of save {serial}")
            self.promise(serial)
        for location, serial in self._promised.items():
            if found.get(location, 0) < serial and not self._may_be_pruned(serial, found):
                raise Fault(f"Save {serial} was committed, and is lost; there are only {found}")
        return max(found.values(), key=step_of, default=None)

    def _may_be_pruned(self, serial, found):
        newer = [other for other in found.values() if step_of(other) > step_of(serial)]
        return self.has_retention and step_of(serial) % KEEP_EVERY and len(newer) >= KEEP_LAST

    def check_tidy(self, newest):
        """After a save that ran to its end, nothing may be left of earlier ones that did not."""
        if self.has_retention:
            names = dist_ckpt.open_store(self.root, self.options).list()
            steps = sorted(int(name.removeprefix("step-")) for name in names)
            # Later steps were begun by a killed job, and are cleared when the run gets there.
            earlier = [step for step in steps if step <= newest]
            if any(step % KEEP_EVERY for step in earlier[:-KEEP_LAST]):
                raise Fault(f"Retention left the steps {steps} in {self.root}")
        names = dist_ckpt.open_store(self.location(newest), self.options).list()
        if len(set(names) - {".metadata", "common.pt", "metadata.json"}) != 1:
            raise Fault(f"Leftovers in {self.location(newest)}: {names}")
