"""Readers of a run whose trainer goes on committing and pruning."""

import itertools
import os
import threading
from unittest import mock

import pytest

import dist_ckpt
from dist_ckpt import CheckpointManager, CheckpointNotFoundError, RunFolder
from tests.support.runs import resumed, state_at, train


def at_each_look(monkeypatch, number, action):
    """Do `action` before this process's n-th look at storage. Returns whether it got that far."""
    counter, done = itertools.count(), []

    def hooked(real):
        def call(*arguments, **options):
            if not done and next(counter) == number:
                done.append(True)
                action()
            return real(*arguments, **options)

        return call

    for name in ("stat", "open", "listdir"):
        monkeypatch.setattr(os, name, hooked(getattr(os, name)))
    return done


def test_restore_moves_on_whenever_its_step_is_pruned(tmp_path, monkeypatch):
    for number in itertools.count():
        root = tmp_path / str(number)
        train(root, [1])
        with monkeypatch.context() as patch:
            done = at_each_look(patch, number, lambda root=root: train(root, [2], keep_last=1))
            assert resumed(root) in (1, 2)
        if not done:
            break
    assert number > 20


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_checkpoint_that_goes_during_a_load_is_never_called_corrupt(tmp_path, monkeypatch, fate):
    messages = []
    for number in itertools.count():
        root, step = tmp_path / str(number), 2 if fate == "deleted" else 1
        train(root, [1])
        with monkeypatch.context() as patch:
            done = at_each_look(patch, number, lambda r=root, s=step: train(r, [s], keep_last=1))
            try:
                assert dist_ckpt.load(state_at(0), root / "step-1")["w"].eq(1).all()
            except CheckpointNotFoundError as error:
                messages.append(str(error))
        if not done:
            break
    assert any(f"is gone: it was {fate}" in message for message in messages)


def test_an_opened_checkpoint_that_was_pruned_is_gone(path):
    train(path, [1])
    opened = dist_ckpt.open_checkpoint(path / "step-1")
    train(path, [2], keep_last=1)
    with pytest.raises(CheckpointNotFoundError, match="is gone"):
        opened.read_tensor("w")


class Overtaken:
    """Lets the trainer commit and prune between the choice of a step and its reading."""

    def __init__(self, root, rank, times):
        self.root, self.rank, self.steps = root, rank, iter(range(2, 2 + times))

    def state_dict(self):
        if not self.rank and (step := next(self.steps, None)):
            options = {"keep_last": 1, "process_group": dist_ckpt.distributed.groups.ALONE}
            train(self.root, [step], **options)
        return {}

    def load_state_dict(self, state):
        pass


def restore_overtaken(rank, root, times):
    state = state_at(0) | {"hook": Overtaken(root, rank, times)}
    options = {"validate_access_integrity": False}
    return CheckpointManager(root, timeout=4).restore(state, **options), state["n"]


def test_all_ranks_move_on_together(ranks, path):
    train(path, [1])
    assert ranks(2).run(restore_overtaken, path, 1) == [(2, 2)] * 2


def test_a_reader_that_is_always_too_slow_gives_up(path):
    train(path, [1])
    with pytest.raises(CheckpointNotFoundError, match="is gone"):
        restore_overtaken(0, path, 50)


def test_follow_yields_each_new_step_once(path):
    steps = RunFolder(path).follow(after=1, every=0.01)
    trainer = threading.Timer(0.1, train, (path, [1, 2, 3]), {"losses": {1: 1, 2: 0.5, 3: 0.25}})
    trainer.start()
    assert [(own.step, own.metrics["loss"]) for own in (next(steps), next(steps))] == [
        (2, 0.5),
        (3, 0.25),
    ]
    trainer.join()
    (path / "step-4").mkdir()  # Not finished.
    train(path, [5, 6, 7])
    assert next(steps).step == 5
    train(path, [8], keep_last=2)
    assert [next(steps).step for _ in range(2)] == [7, 8]
    CheckpointManager(path).rollback(7)
    train(path, [8])
    assert next(steps).step == 8
    with mock.patch("time.sleep", side_effect=TimeoutError), pytest.raises(TimeoutError):
        next(steps)
