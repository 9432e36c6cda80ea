"""Ranks that skip a call of their manager, come late to it, or disagree on its arguments."""

import logging
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointManager, RunFolder
from tests.support.async_support import Scripted, die, fail
from tests.support.ranks import Ranks
from tests.support.runs import state_at

SCHEDULES = {
    "steps": {"every_steps": 2},
    "steps and signal": {"every_steps": 2, "save_on_sigterm": True},
    "clock": {"every_steps": 2, "every_minutes": 60},
}


def whole_steps(root, size=2):
    steps = [saved.step for saved in RunFolder(root).scan() if saved.status == "committed"]
    for step in steps:
        weights = dist_ckpt.load_plain_tensors(root / f"step-{step}")["w"]
        assert torch.equal(weights, torch.full((64 * size,), float(step)))
    return steps


def train(rank, root, odd_call, delay, **options):
    """`odd_call`, a rank and a step, is made after `delay`, or with None never."""
    options = {"on_failure": "continue", "timeout": 3, "persistent": False} | options
    with CheckpointManager(root, **options) as manager:
        for step in range(1, 9):
            dist.barrier()  # The training step.
            if (rank, step) == odd_call:
                if delay is None:
                    continue
                time.sleep(delay)
            # With no plain value that tells the steps apart.
            manager.save(step, {"w": state_at(step, rank, 2)["w"]})
    return len(manager.failures)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("skipped", "asynchronous"),
    [((1, 3), True), ((0, 3), True), ((1, 4), True), ((0, 4), False), ((1, 1), False)],
    ids=str,
)
def test_a_skipped_call_costs_at_most_its_own_save(path, schedule, skipped, asynchronous):
    with Ranks(2) as world:
        world.run(train, path, skipped, None, asynchronous=asynchronous, **SCHEDULES[schedule])
    assert whole_steps(path) == [step for step in (2, 4, 6, 8) if step != skipped[1]]


@pytest.mark.parametrize("schedule", ["steps", "clock"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_late_once_costs_one_save(path, schedule, rank):
    with Ranks(2) as world:
        assert world.run(train, path, (rank, 4), 4.5, **SCHEDULES[schedule]) == [1, 1]
    assert whole_steps(path) == [2, 6, 8]


def save_at_own_step(rank, root):
    CheckpointManager(root, asynchronous=False, timeout=2).save(5 + rank, state_at(5, rank, 2))


def test_ranks_that_pass_different_steps_are_told_so(path):
    with Ranks(2) as world:
        message = world.fail(CheckpointingException, save_at_own_step, path)
    assert "different steps: rank 0 is at step-5, and rank 1 at step-6" in message
    assert not whole_steps(path)


def save_at_own_path(rank, folder):
    dist_ckpt.save(state_at(5, rank, 2), folder / f"run{rank}")


def test_ranks_that_pass_different_paths_are_told_so(ranks, tmp_path):
    message = ranks(2).fail(CheckpointingException, save_at_own_path, tmp_path)
    assert f"different paths: rank 0 saves to {tmp_path}/run0, and rank 1 to" in message


class Unwilling:
    def state_dict(self):
        raise RuntimeError("not now")

    def load_state_dict(self, state):
        pass


def fail_in_every_way(rank, root):
    (root / "step-7").touch()
    faults = {
        2: ({"odd": Unwilling()} if rank else {}, {}),
        3: ({"odd": lambda: None}, {}),
        4: (state_at(4, 0, 2), {}),
        5: ({}, {"strategy": Scripted({1: fail})}),
        6: ({}, {"strategy": Scripted({0: die})}),
        8: ({}, {"metrics": {"loss": "low"}}),
    }
    with CheckpointManager(root, on_failure="continue", keep_last=2) as manager:
        for step in range(1, 10):
            extra, options = faults.get(step, ({}, {}))
            manager.save(step, state_at(step, rank, 2) | extra, **options)
    return sorted(map(str, manager.failures))


def test_training_continues_however_a_save_fails(ranks, path):
    path.mkdir()
    first, second = ranks(2).run(fail_in_every_way, path)
    assert first == second and len(first) == 7
    assert whole_steps(path) == [1, 9]


def log_of_a_save(rank, path):
    lines, logger = [], logging.getLogger("dist_ckpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "isEnabledFor", lambda _: True)
        patch.setattr(logger, "handle", lambda record: lines.append(record.getMessage()))
        dist_ckpt.save(state_at(1, rank, 3), path, Scripted({2: partial(time.sleep, 2)}))
    return lines


def test_the_log_line_names_the_slowest_rank(ranks, path):
    [line] = ranks(3).run(log_of_a_save, path)[0]
    assert "the slowest was rank 2" in line
