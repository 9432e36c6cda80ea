"""Steps of a run lose files while it goes on. It must keep its whole ones, and resume from them."""

import random
import tempfile
from collections import Counter

import dist_ckpt
from dist_ckpt import CheckpointManager, RunFolder
from dist_ckpt.testing.samples import blank, matches, model_state
from tests.stress.corruptions import strategy_of
from tests.stress.oracle import Fault, state_of, stored_serial

_DAMAGES_PER_RUN = 6


class _Run:
    def __init__(self, rng, target, root, options, counts):
        self._rng, self._options, self._counts = rng, options, counts
        self._folder, self._keep_last = RunFolder(root, storage_options=options), rng.randint(1, 3)
        self._start = lambda: CheckpointManager(
            root,
            keep_last=self._keep_last,
            strategy=strategy_of(target),
            asynchronous=rng.random() < 0.5,
            persistent=False,
            storage_options=options,
            on_commit=self._after_commit,
        )
        self.manager, self._step, self._is_doomed = self._start(), 0, False
        self._whole, self._damaged = [], []

    def save(self, is_doomed=False):
        """A doomed step is damaged between its commit and retention."""
        self._step, self._is_doomed = self._step + 1, is_doomed
        self._whole.append(self._step)
        self.manager.save(self._step, state_of(0, 1, self._step))
        self.manager.wait()
        there = {saved.step for saved in self._folder.scan()}
        kept = self._whole[-self._keep_last :]
        if lost := {*kept, *self._damaged} - there:
            raise Fault(f"Retention deleted {lost}. Whole: {self._whole}, damaged: {self._damaged}")
        self._whole = [step for step in self._whole if step in there]
        for step in kept:
            if stored_serial(self._folder.location(step), self._options) != step:
                raise Fault(f"Step {step} is gone")

    def damage_any(self):
        if self._whole:
            self._damage(self._rng.choice(self._whole))

    def restart(self):
        self.manager.close()
        self.manager, state = self._start(), blank(model_state(0, 1))
        try:
            self.manager.restore(state)
        except dist_ckpt.CheckpointWarning:  # An error in these tests, raised when all is loaded.
            self._counts["checked", "restores that fell back"] += 1
        except dist_ckpt.CheckpointCorruptError:
            if self._whole:
                raise
            return
        expected = model_state(0, 1, self._whole[-1])
        if state["step"] != expected["step"] or not matches(state["rows"].data, expected["rows"]):
            raise Fault(f"Resumed from step {state['step']}, or wrongly. Whole: {self._whole}")

    def _after_commit(self, step, _):
        if self._is_doomed:
            self._damage(step)

    def _damage(self, step):
        location = self._folder.location(step)
        try:
            checkpoint = dist_ckpt.open_checkpoint(location, storage_options=self._options)
            files = [own.name for own in checkpoint.files() if "/" in own.name and own.size]
        except dist_ckpt.CheckpointCorruptError:  # It loads, but has been damaged before.
            return
        store, name = checkpoint.store, self._rng.choice(files)
        content, kind = store.read_bytes(name), self._rng.choice(["a file lost", "a file cut"])
        store.delete(name)
        if kind == "a file cut":
            store.write_bytes(name, content[: self._rng.randrange(len(content))])
        self._counts.update([("damaged steps", "all"), ("damaged steps", kind)])
        try:
            if stored_serial(location, self._options):
                return  # Only other libraries need that file.
        except Fault as fault:
            if not isinstance(fault.__cause__, dist_ckpt.CheckpointCorruptError):
                raise
        self._whole.remove(step)
        self._damaged.append(step)


def run_damaged_steps(target, count, seed, folder, s3):
    """Returns counts by (heading, name)."""
    rng, counts = random.Random(f"{seed} {target}"), Counter()
    while (done := counts["damaged steps", "all"]) < count:
        place = (s3.url(), s3.options) if "s3" in target else (tempfile.mkdtemp(dir=folder), None)
        run = _Run(rng, target, *place, counts)
        run.save()
        while counts["damaged steps", "all"] < min(count, done + _DAMAGES_PER_RUN):
            action = rng.choice([run.save, run.save, run.restart, run.damage_any, None])
            action() if action else run.save(is_doomed=True)
        run.restart()
        run.save()
        run.manager.close()
    return counts
