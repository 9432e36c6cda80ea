"""What follows a missed deadline, and which time counts towards one."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import CheckpointTimeoutError, FileSystemAsyncWriter
from dist_ckpt.testing.samples import model_state
from tests.support.async_support import Gate, Scripted, until, workers
from tests.support.helpers import save_step, stored_step, whole
from tests.support.ranks import Ranks


@pytest.fixture
def stalled_load(tmp_path, monkeypatch):
    """A tensor whose first half a load that timed out will fill with 2, once the event is set."""
    for name, value in (("old", 1.0), ("new", 2.0)):
        dist_ckpt.save({"w": whole("w", torch.full((1000,), value))}, tmp_path / name)
    memory, is_back, read = torch.zeros(2000), threading.Event(), os.preadv

    def stall(descriptor, *arguments):
        file = os.readlink(f"/proc/self/fd/{descriptor}")
        if "/new/" in file and file.endswith(".distcp"):
            is_back.wait(60)
        return read(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", stall)
    with pytest.raises(CheckpointTimeoutError):
        dist_ckpt.load({"w": whole("w", memory[:1000])}, tmp_path / "new", timeout=1)
    yield memory, is_back
    is_back.set()


@pytest.mark.parametrize("part", [slice(1000), slice(999, 1999), slice(0, 2000, 2)], ids=str)
def test_a_load_into_memory_that_a_late_read_may_reach_is_refused(tmp_path, stalled_load, part):
    memory, _ = stalled_load
    with pytest.raises(CheckpointTimeoutError, match="still reading into these tensors"):
        dist_ckpt.load({"w": whole("w", memory[part])}, tmp_path / "old", timeout=1)
    assert not memory.any()
    dist_ckpt.load({"w": whole("w", memory[1000:])}, tmp_path / "old")  # As the message advises.
    assert memory[1000:].eq(1).all()


@pytest.mark.parametrize("kind", ["sharded", "plain", "module"])
def test_a_load_waits_for_a_late_read(tmp_path, stalled_load, kind):
    def state(tensor):
        module = torch.nn.Module()
        module.register_buffer("w", tensor)
        return {"w": {"sharded": whole("w", tensor), "plain": tensor, "module": module}[kind]}

    memory, is_back = stalled_load
    dist_ckpt.save(state(torch.ones(1000)), tmp_path / "other" / "step-1")
    timer = threading.Timer(0.5, is_back.set)
    timer.start()
    dist_ckpt.CheckpointManager(tmp_path / "other").restore(state(memory[:1000]))
    assert is_back.is_set()
    time.sleep(0.2)
    assert memory[:1000].eq(1).all()


def test_a_commit_that_may_have_happened_says_so(path, monkeypatch):
    save_step(0, 1, path, 1)
    is_back, replace = threading.Event(), os.replace

    def stall(source, target):
        if target.endswith("/.metadata"):
            is_back.wait(60)
        replace(source, target)

    monkeypatch.setattr(os, "replace", stall)
    with pytest.raises(CheckpointTimeoutError, match="unknown whether"):
        save_step(0, 1, path, 2, timeout=1)
    is_back.set()
    until(lambda: stored_step(path) == 2)


def test_a_write_that_timed_out_leaves_no_doubt(path, tmp_path):
    gate = Gate(tmp_path)
    with pytest.raises(CheckpointTimeoutError) as caught:
        save_step(0, 1, path, 2, strategy=Scripted({0: gate.wait}), timeout=1)
    gate.open()
    assert "unknown" not in str(caught.value)


def save_behind_a_gate(rank, path, gate, persistent):
    state, options = model_state(rank, 2, 3), {"strategy": Scripted({1: gate.wait}), "timeout": 6}
    dist.barrier()
    if persistent is None:
        dist_ckpt.save(state, path, **options)
        return
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        writer.warm_up()
        writer.save(state, path, **options)


@pytest.mark.parametrize("persistent", [None, True], ids=["sync", "process"])
def test_time_in_which_the_job_was_suspended_does_not_count(path, tmp_path, persistent):
    gate = Gate(tmp_path)
    with Ranks(2) as world:
        world.start(save_behind_a_gate, path, gate, persistent)
        gate.await_arrival()
        pids = [process.pid for process in world.processes]
        pids += [worker.pid for pid in pids for worker in workers(pid)]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(7)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        time.sleep(0.3)  # Whoever waits looks at its deadline.
        gate.open()
        assert world.collect() == [(True, None)] * 2
    assert stored_step(path) == 3
