"""A run that has diverged: require_finite and rollback."""

import errno
import os
from collections import OrderedDict

import pytest
import torch
from torch import nn

import dist_ckpt
from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointManager,
    CheckpointNotFoundError,
)
from tests.support.async_support import Gate, Scripted
from tests.support.helpers import whole
from tests.support.runs import INCOMPLETE, resumed, snapshot, state_at, steps_in, train

MODES = [{"persistent": True}, {"persistent": False}, {"asynchronous": False}]
NAN, INF = float("nan"), float("inf")


def trained():
    model = nn.Sequential(OrderedDict(linear=nn.Linear(3, 2)))
    model.register_buffer("mask", torch.full((2, 2), -INF))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)  # Its best is infinite.
    plain = {"best": INF, "scores": torch.tensor([NAN])}
    return {"model": model, "optimizer": optimizer, "schedule": schedule, **plain}


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_step_that_is_not_finite_is_refused_by_key_and_evicts_nothing(path, mode):
    state = trained()
    weight = state["model"].linear.weight
    moment = state["optimizer"].state[weight]["exp_avg_sq"]
    as_dict = state | {"optimizer": state["optimizer"].state_dict()}
    cases = [
        (state, weight.data, "'model.linear.weight'"),
        (state, moment, "'optimizer.state.linear.weight.exp_avg_sq'"),
        (as_dict, moment, "'optimizer.state.0.exp_avg_sq'"),
        ({"loose": [weight]}, weight.data, "'loose.0'"),
    ]
    with CheckpointManager(path, keep_last=1, require_finite=True, **mode) as manager:
        manager.save(1, state)
        for step, (saved, tensor, key) in enumerate(cases, 2):
            tensor[1, 2] = NAN if step % 2 else -INF
            with pytest.raises(CheckpointingException, match=f"NaN or infinity in {key}, so"):
                manager.save(step, saved)
                manager.wait()
            tensor[1, 2] = 0
        assert manager.latest_step() == manager.restore(trained()) == 1


FLOATS = {
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype)
    and (dtype.is_floating_point or dtype.is_complex)
    and not name.startswith("float4")
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", sorted(FLOATS, key=str), ids=str)
def test_it_agrees_with_torch_on_what_is_finite(path, dtype):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(256, (200_000 * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    values = bits.view(dtype)
    is_finite = values.to(torch.complex128 if dtype.is_complex else torch.float64).isfinite()
    rows = bits.view(len(values), -1)
    good, bad = rows[is_finite].flatten(), rows[~is_finite]
    options = {"asynchronous": False, "require_finite": True, "on_failure": "continue"}
    with CheckpointManager(path, **options) as manager:
        assert manager.save(0, {"w": whole("w", good.view(dtype))})
        for number in bad[:4]:
            assert not manager.save(1, {"w": whole("w", torch.cat([good, number]).view(dtype))})
    assert len(manager.failures) == 4


def diverge_on_one_rank(rank, root):
    options = {"require_finite": True, "on_failure": "continue", "keep_last": 1}
    with CheckpointManager(root, persistent=False, **options) as manager:
        for step in (1, 2, 3):
            state = state_at(step, rank, 2)
            state["w"].data[5] = NAN if rank and step > 1 else step
            manager.save(step, state)
    return [str(error) for error in manager.failures], manager.latest_step()


def test_all_ranks_hear_of_one_ranks_nan(ranks, path):
    for failures, latest in ranks(2).run(diverge_on_one_rank, path):
        assert latest == 1 and len(failures) == 2
        assert all("rank 1" in own and "'w'" in own for own in failures)


def go_back_and_on(rank, root):
    with CheckpointManager(root, keep_last=3, persistent=False) as manager:
        for step in (1, 2, 3):
            manager.save(step, state_at(step, rank, 2))
        moved = manager.rollback(1)
        assert manager.restore(state_at(0, rank, 2)) == 1
        for step in range(2, 7):
            manager.save(step, state_at(10 * step, rank, 2))
    return moved


def test_rollback_keeps_the_later_steps_whatever_training_does_next(ranks, path):
    moved, on_other_rank = ranks(2).run(go_back_and_on, path)
    assert moved == on_other_rank and list(moved) == [2, 3] and steps_in(path) == [4, 5, 6]
    for step, location in moved.items():
        assert dist_ckpt.load_plain_tensors(location)["w"].eq(step).all()


def test_rollback_on_s3(s3):
    root, options = s3.url("run"), {"storage_options": s3.options}
    train(root, [1], **options)
    manager = CheckpointManager(root, asynchronous=False, **options)
    manager.save(2, state_at(2) | {"large": torch.arange(100_000)})
    dist_ckpt.open_store(root, s3.options).write_bytes("step-2/eval/scores.json", b"{}")
    [location] = manager.rollback(1).values()
    assert resumed(root, **options) == 1 and steps_in(root, **options) == [1]
    assert dist_ckpt.load({}, location, **options)["large"].equal(torch.arange(100_000))
    assert dist_ckpt.open_store(location, s3.options).read_bytes("eval/scores.json") == b"{}"


def test_rollback_on_a_mount_without_rename(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no rename here")

    train(path, [1, 2])
    before = snapshot(path / "step-2")
    monkeypatch.setattr(os, "replace", refuse)
    [location] = CheckpointManager(path).rollback(1).values()
    assert snapshot(type(path)(location)) == before and steps_in(path) == [1]


def test_rollback_changes_nothing_unless_that_step_can_be_resumed(path, tmp_path):
    train(path, [1, 2, 3])
    INCOMPLETE["data lost"](path / "step-2")
    with pytest.raises(CheckpointNotFoundError, match="step 0 to go back to; it has 3, 2, 1"):
        CheckpointManager(path).rollback(0)
    with pytest.raises(CheckpointCorruptError, match="Step 2 is incomplete"):
        CheckpointManager(path).rollback(2)
    gate = Gate(tmp_path)
    with CheckpointManager(path, strategy=Scripted({0: gate.wait}), persistent=False) as trainer:
        trainer.save(4, state_at(4))
        with pytest.raises(CheckpointingException, match="Step 4 is being saved"):
            CheckpointManager(path).rollback(1)
        gate.open()
    assert steps_in(path) == [1, 2, 3, 4]
