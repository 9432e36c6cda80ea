"""CheckpointManager: intervals, retention, restoring, failures and signals."""

import errno
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointLayoutError,
    CheckpointManager,
    CheckpointStorageError,
    PerRank,
    Preempted,
    Retention,
    RunFolder,
    ShardedObject,
)
from dist_ckpt.testing.samples import blank, matches, model_state
from tests.support.helpers import data_files, flip, save_step, warnings_of, whole


def steps_in(root, **options):
    return [saved.step for saved in RunFolder(root, **options).scan()]


def run(rank, size, root, steps, **options):
    with CheckpointManager(root, **{"persistent": False} | options) as manager:
        return [step for step in steps if manager.save(step, model_state(rank, size, step))]


def restored_step(rank, size, root, **options):
    state = blank(model_state(rank, size))
    with CheckpointManager(root, **options) as manager:
        step = manager.restore(state)
    expected = model_state(rank, size, step)
    assert state["step"] == step and state["notes"].data == {"step": step}
    assert all(matches(state[key].data, expected[key]) for key in ("rows", "columns", "flat"))
    return step


@pytest.mark.parametrize(
    "mode", [{"persistent": True}, {"persistent": False}, {"asynchronous": False}], ids=str
)
def test_saves_at_intervals_keeps_the_last_and_resumes_on_other_ranks(ranks, path, mode):
    saved = ranks(2).run(run, 2, path, range(1, 14), every_steps=3, keep_last=2, **mode)
    assert saved == [[3, 6, 9, 12]] * 2
    assert sorted(os.listdir(path)) == ["step-12", "step-9"]
    assert ranks(3).run(restored_step, 3, path) == [12] * 3


def test_on_s3(ranks, s3):
    root, options = s3.url("run"), {"storage_options": s3.options}
    assert CheckpointManager(root, **options).restore({}) is None
    ranks(2).run(run, 2, root, range(4), keep_last=2, persistent=True, **options)
    assert dist_ckpt.open_store(root, s3.options).list() == ["step-2", "step-3"]
    assert restored_step(0, 1, root, **options) == 3


def test_a_save_is_visible_only_once_it_is_finalized(path):
    with CheckpointManager(path, persistent=False, every_steps=100) as manager:
        assert manager.restore({}) is None and manager.latest_step() is None
        assert not manager.save(1, {"x": 1}) and manager.save(2, {"x": 2}, force=True)
        assert manager.latest_step() is None
        deadline = time.monotonic() + 30
        while manager.latest_step() is None and time.monotonic() < deadline:
            manager.save(3, {"x": 3})
        assert manager.latest_step() == 2


def test_restore_puts_every_kind_of_value_into_the_state(path):
    def make(n):
        nested = {"lr": n, "list": [n, whole("v", torch.full((1,), n))], "pair": (n, n)}
        leaves = {"o": ShardedObject("o", n, (1,), (0,)), "own": PerRank(n)}
        return {"nested": nested, "t": torch.full((2,), n), **leaves}

    state = make(0)
    nested, tensor = state["nested"], state["t"]
    with CheckpointManager(path, persistent=False) as manager:
        manager.save(0, make(5) | {"extra": "new"})
        assert manager.restore(state) == 0
    assert state["nested"] is nested and (nested["lr"], nested["pair"]) == (5, (5, 5))
    assert nested["list"][0] == nested["list"][1].data.item() == 5
    assert state["t"] is tensor and tensor.tolist() == [5, 5]
    assert (state["o"].data, state["own"].value, state["extra"]) == (5, 5, "new")


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_last": 2, "keep_every": 4}, [4, 6, 7]),
        ({"keep_best": 2, "best_metric": "loss"}, [2, 5, 7]),
        ({"keep_best": 1, "best_metric": "loss", "best_mode": "max", "keep_last": 2}, [1, 6, 7]),
    ],
    ids=str,
)
def test_retention_rules_hold_across_restarts(path, rules, kept):
    losses = {1: 9.0, 2: torch.tensor(1.0), 3: float("nan"), 5: 2.0, 6: 3.0, 7: 4.0}
    for steps in ([1, 2, 3], [4, 5, 6, 7]):
        with CheckpointManager(path, persistent=False, **rules) as manager:
            for step in steps:
                manager.save(step, {}, metrics={"loss": losses[step]} if step in losses else None)
    assert steps_in(path) == kept


def test_only_our_committed_checkpoints_count_and_only_our_files_go(path):
    run(0, 1, path, [1, 2, 3, 4])
    for name in ("notes.txt", "step-1/eval.json", "step-x/file", "step-007/file"):
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("mine")
    for name in (".metadata", "metadata.json", "common.pt"):
        (path / "step-2" / name).unlink()
    flip(path / "step-3/.metadata", -20)
    (path / "step-0").mkdir()
    torch.save({"w": torch.ones(1)}, path / "step-0/pytorch_model.bin")
    folder = RunFolder(path)
    statuses = {saved.step: saved.status for saved in folder.scan()}
    assert statuses == {0: "foreign", 1: "committed", 2: "unfinished", 3: "damaged", 4: "committed"}
    assert [saved.step for saved in folder.prune(Retention(keep_last=2), dry_run=True)] == [2]
    run(0, 1, path, [5], keep_last=1)
    assert steps_in(path) == [0, 3, 5] and not (path / "step-2").exists()
    assert os.listdir(path / "step-1") == ["eval.json"]
    assert all((path / name).exists() for name in ("notes.txt", "step-x/file", "step-007/file"))


def test_a_step_that_is_a_link_loses_only_the_link(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run(0, 1, old, [100])
    new.mkdir()
    (new / "step-100").symlink_to(old / "step-100")
    assert restored_step(0, 1, new) == 100
    run(0, 1, new, [101], keep_last=1)
    assert steps_in(new) == [101] and restored_step(0, 1, old) == 100


def test_the_rest_of_an_abandoned_run_displaces_nothing_and_is_not_resumed_silently(path):
    run(0, 1, path, [100, 200, 300])
    with CheckpointManager(path, keep_last=3, asynchronous=False) as manager:
        manager.restore(blank(model_state(0, 1)), step=100)
        manager.save(150, model_state(0, 1, 150))
        step, [warning] = warnings_of(restored_step, 0, 1, path)
        assert step == 300 and "Step 150 was saved more recently" in warning
        manager.save(310, model_state(0, 1, 310))
    assert steps_in(path) == [100, 150, 200, 300, 310]


def test_saving_a_step_again_keeps_its_metrics(path):
    options = {"keep_best": 1, "best_metric": "loss", "asynchronous": False}
    with CheckpointManager(path, **options) as manager:
        manager.save(1, {}, metrics={"loss": torch.tensor(0.5)})
        manager.save(1, {}, force=True)
    with CheckpointManager(path, **options) as manager:
        manager.save(manager.restore({}), {}, force=True)
        manager.save(2, {}, metrics={"loss": 4.0})
    assert [saved.metrics for saved in RunFolder(path).scan()] == [{"loss": 0.5}, {"loss": 4.0}]


def test_a_misspelt_metric_is_named_at_the_first_save(path):
    with CheckpointManager(path, keep_best=1, best_metric="val_loss", persistent=False) as manager:
        _, [warning] = warnings_of(manager.save, 1, {}, metrics={"val/loss": 1.0})
    assert "['val/loss'], but not 'val_loss'" in warning


def test_both_the_managers_and_one_saves_on_stats_are_called(path):
    every, once = [], []
    with CheckpointManager(path, on_stats=every.append, persistent=False) as manager:
        manager.save(1, {}, on_stats=once.append)
        manager.save(2, {})
    assert len(every) == 2 and once == every[:1]


def save_until_the_disk_fills(rank, root, **options):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with CheckpointManager(root, keep_last=1, persistent=False, **options) as manager:
        manager.save(1, model_state(rank, 2, 1))
        manager.wait()
        with mock.patch.object(os, "writev", full if rank else os.writev):
            for step in (2, 3):
                manager.save(step, model_state(rank, 2, step))
                manager.wait()
        assert steps_in(root)[0] == 1
        dist.barrier()
        manager.save(4, model_state(rank, 2, 4))
    return [str(error) for error in manager.failures]


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_failed_save_never_costs_the_last_good_checkpoint(ranks, path, asynchronous):
    options = {"asynchronous": asynchronous}
    message = ranks(2).fail(CheckpointStorageError, save_until_the_disk_fills, path, **options)
    assert "No space left" in message
    assert restored_step(0, 1, path) == 1
    for failures in ranks(2).run(save_until_the_disk_fills, path, on_failure="continue", **options):
        assert ["No space left" in failure for failure in failures] == [True, True]
    assert steps_in(path) == [4]


def restore_loudly(rank, root):
    return warnings_of(restored_step, rank, 2, root)


@pytest.mark.parametrize("damage", ["data", "record", "no record"])
def test_restore_falls_back_loudly(ranks, path, damage):
    run(0, 1, path, [1, 2, 3])
    if damage == "data":
        flip(file := data_files(path / "step-3")[0], file.stat().st_size // 2)
    elif damage == "record":
        flip(path / "step-3/.metadata", -20)
    else:
        (path / "step-3/.metadata").unlink()
    for step, [warning] in ranks(2).run(restore_loudly, path):
        assert step == 2 and "step 3 cannot be used" in warning
    with pytest.raises(CheckpointCorruptError):
        CheckpointManager(path).restore(blank(model_state(0, 1)), step=3)


def test_a_corrupt_checkpoint_does_not_displace_good_ones(path):
    run(0, 1, path, [10, 30])
    flip(data_files(path / "step-30")[0], 1000)
    with CheckpointManager(path, keep_last=2, persistent=False) as manager:
        assert warnings_of(manager.restore, blank(model_state(0, 1)))[0] == 10
        manager.save(20, model_state(0, 1, 20))
        manager.wait()
        assert steps_in(path) == [10, 20, 30]
        manager.save(40, model_state(0, 1, 40))
    assert steps_in(path) == [20, 30, 40]


def test_it_never_starts_from_scratch_silently(path):
    save_step(0, 1, path / "iter_0000100", 100)
    step, [warning] = warnings_of(CheckpointManager(path).restore, {})
    assert step is None and "iter_0000100" in warning
    run(0, 1, path, [1, 2])
    with pytest.raises(CheckpointLayoutError, match="'other'"):
        CheckpointManager(path).restore({"w": whole("other", torch.ones(1))})
    for step in (1, 2):
        data_files(path / f"step-{step}")[0].unlink()
    with pytest.raises(CheckpointCorruptError, match="No checkpoint of the run can be used"):
        restored_step(0, 1, path)


def save_by_the_clock(rank, root):
    saved = []
    with CheckpointManager(root, every_minutes=0.1 / 60, persistent=False) as manager:
        time.sleep(0.05 * rank)
        for step in range(150):
            time.sleep(0.004 * rank)  # The first rank runs far ahead of the others.
            if manager.save(step, model_state(rank, 3, step)):
                saved.append(step)
            time.sleep(0.001)
    return saved


def test_all_ranks_agree_on_when_it_is_time(ranks, path):
    first, *others = ranks(3).run(save_by_the_clock, path)
    assert others == [first, first] and 0 < len(first) < 150
    assert steps_in(path) == first


def train_until_signalled(rank, root, victim):
    try:
        options = {"every_steps": 4, "save_on_sigterm": True, "persistent": False}
        with CheckpointManager(root, **options) as manager:
            for step in range(1, 50):
                dist.barrier()
                if (rank, step) == (victim, 5):
                    os.kill(os.getpid(), signal.SIGTERM)
                manager.save(step, model_state(rank, 3, step))
    except Preempted as stop:
        return stop.step, stop.code, signal.getsignal(signal.SIGTERM)
    return None


@pytest.mark.parametrize("victim", [0, 2])
def test_sigterm_to_one_rank_saves_one_step_and_stops_all(ranks, path, victim):
    [(step, code, handler)] = set(ranks(3).run(train_until_signalled, path, victim))
    assert step in (5, 6) and code == 143 and handler == signal.SIG_DFL
    assert steps_in(path) == [4, step] and restored_step(0, 1, path) == step


def test_a_sigterm_after_the_last_save_is_passed_on(path):
    received = []
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(steps_in(path)))
    try:
        with CheckpointManager(path, save_on_sigterm=True, persistent=False) as manager:
            manager.save(1, {})
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == [[1]]


def catch_preemption(rank, root):
    with CheckpointManager(root, save_on_sigterm=True, asynchronous=False) as manager:
        if rank:
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Preempted):
            manager.save(1, {})
    return "alive"


def test_a_sigterm_that_was_answered_is_not_passed_on(ranks, path):
    assert ranks(2).run(catch_preemption, path) == ["alive"] * 2


def test_a_forked_child_still_dies_of_sigterm(path):
    with CheckpointManager(path, save_on_sigterm=True, asynchronous=False):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join()
        assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    assert child.exitcode == -signal.SIGTERM


def test_an_exception_in_the_block_survives_and_the_save_is_committed(path):
    with pytest.raises(KeyError), CheckpointManager(path, persistent=False) as manager:
        manager.save(1, model_state(0, 1, 1))
        raise KeyError
    assert restored_step(0, 1, path) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_best": 1},
        {"best_mode": "low"},
        {"every_steps": 1.5},
        {"every_minutes": -1},
        {"on_failure": "ignore"},
    ],
    ids=str,
)
def test_bad_settings_are_refused(path, options):
    with pytest.raises(CheckpointingException, match=next(iter(options))):
        CheckpointManager(path, **options)


def test_bad_steps_and_metrics_are_refused(path):
    with CheckpointManager(path, persistent=False) as manager:
        with pytest.raises(CheckpointingException, match="step must be"):
            manager.save("latest", {})
        with pytest.raises(CheckpointingException, match="metrics must be"):
            manager.save(1, {}, metrics={"loss": "low"})
    assert not path.exists()
