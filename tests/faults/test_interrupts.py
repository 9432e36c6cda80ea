"""Ctrl-C at any point, a scheduler's signals, and what a save must leave as it found it."""

import contextlib
import gc
import logging
import os
import random
import shutil
import signal
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import CheckpointManager, FileSystemAsyncWriter, RunFolder, ShardedTensorFactory
from dist_ckpt.testing.samples import model_state
from tests.support.async_support import Gate, Scripted, buffers, until, workers
from tests.support.helpers import folders, stored_step, whole
from tests.support.runs import state_at

POINTS = int(os.environ.get("INTERRUPT_POINTS", 16))
PACKAGE = str(Path(dist_ckpt.__file__).parent)
MODES = {
    "sync": {"asynchronous": False},
    "thread": {"persistent": False},
    "clock": {"persistent": False, "every_minutes": 1e-6},
}


@contextlib.contextmanager
def ctrl_c_at(place, pids=()):
    """Python handles signals as a call begins, and as C returns. Yields the places passed."""
    passed = {}

    def watch(frame, event, _):
        if event in ("call", "c_return") and frame.f_back:
            here = (event, *((f.f_code.co_filename, f.f_lineno) for f in (frame, frame.f_back)))
            if any(file.startswith(PACKAGE) for file, _ in here[1:]):
                passed[here] = None
                if here == place:
                    ctrl_c()

    def ctrl_c():
        sys.setprofile(None)
        for pid in pids:
            os.kill(pid, signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        yield passed
        if place and place not in passed:  # Timing has led another way this time.
            ctrl_c()
    finally:
        sys.setprofile(None)


def some_of(places, count):
    """Half of them where a `with` block begins or ends, since that leaves the most undone."""
    edges = sorted(place for place in places if place[1][0] == contextlib.__file__)
    rng = random.Random(0)
    kinds = (edges, sorted(set(places) - set(edges)))
    return [place for kind in kinds for place in rng.sample(kind, min(len(kind), count // 2))]


def large_state(step, rank=0, size=1):
    ballast = torch.zeros(1 << 19)  # Enough for `buffers` to see its snapshot.
    return state_at(step, rank, size) | {"b": whole(f"b{rank}", ballast)}


def interrupted_run(rank, pids, root, mode, chosen=None, place=None):
    """The `chosen` rank interrupts all. Returns the places passed, and the steps saved."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("dist_ckpt").setLevel(logging.ERROR)
    gc.freeze()  # Or each collection below would go through all of torch.
    size, others, saved, passed = len(pids), set(pids) - {os.getpid()}, [], {}
    with CheckpointManager(root, timeout=30, **MODES[mode]) as manager:
        try:
            dist.barrier()
            with ctrl_c_at(place if rank == chosen else None, others) as passed:
                for step in (1, 2, 3):
                    if manager.save(step, large_state(step, rank, size)):
                        saved.append(step)
                manager.wait()
            if place:
                time.sleep(20)
                raise AssertionError(f"Ctrl-C was swallowed at {place}")
        except KeyboardInterrupt:
            assert manager.save(9, large_state(9, rank, size), force=True), place
            saved.append(9)
    gc.collect()
    gc.unfreeze()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, place
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not buffers(), place
    return list(passed), saved


def check_run(root, saved, size, place):
    found = {own.step: own.status for own in RunFolder(root).scan()}
    assert all(found.get(step) == "committed" for step in saved), (place, found)
    for step, status in found.items():
        assert len(folders(root / f"step-{step}")) == (status == "committed"), (place, found)
        if status == "committed":
            weights = dist_ckpt.load_plain_tensors(root / f"step-{step}")["w"]
            assert torch.equal(weights, torch.full((64 * size,), float(step))), place


@pytest.mark.timeout(10 * POINTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("size", "chosen"), [(1, 0), (2, 0), (2, 1)])
def test_ctrl_c_at_any_point(ranks, tmp_path, mode, size, chosen):
    world = ranks(size)
    pids = [process.pid for process in world.processes]
    places, _ = world.run(interrupted_run, pids, tmp_path / "calm", mode)[chosen]
    for number, place in enumerate(some_of(places, POINTS)):
        root = tmp_path / str(number)
        replies = world.run(interrupted_run, pids, root, mode, chosen, place)
        saved = {step for _, own in replies for step in own}
        assert 9 in saved
        check_run(root, saved, size, place)
        shutil.rmtree(root)


def wait_and_be_interrupted(rank, root, gate):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    strategy = Scripted({1: gate.wait})
    with CheckpointManager(root, persistent=False, strategy=strategy) as manager:
        manager.save(1, state_at(1, rank, 2))
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            manager.wait()
        dist.barrier()
        gate.open()
    return manager.latest_step()


def test_ctrl_c_ends_a_wait_for_a_slow_rank_and_the_save_goes_on(ranks, path, tmp_path):
    assert ranks(2).run(wait_and_be_interrupted, path, Gate(tmp_path)) == [1, 1]


def interrupt_twice():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(20)


def save_with_a_copy_that_hangs(rank, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, FileSystemAsyncWriter(persistent=False) as writer:
        patch.setattr(os, "posix_fallocate", lambda *_: interrupt_twice())
        with pytest.raises(KeyboardInterrupt):
            writer.save(large_state(1), path)
    return buffers()


def test_a_second_ctrl_c_takes_effect_at_once(ranks, path):
    assert ranks(1).run(save_with_a_copy_that_hangs, path) == [{}]
    assert not folders(path)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
@pytest.mark.parametrize("moment", ["starting", "writing"])
def test_a_schedulers_signal_does_not_kill_a_worker(path, tmp_path, number, moment):
    gate, others = Gate(tmp_path), workers()
    with FileSystemAsyncWriter(Scripted({0: gate.wait})) as writer:
        handle = writer.save(model_state(0, 1, 4), path)
        [worker] = until(lambda: workers(besides=others))
        if moment == "writing":
            gate.await_arrival()
        worker.send_signal(number)
        gate.open()
        handle.result()
        assert workers(besides=others) == [worker]
    assert stored_step(path) == 4


def test_dropping_a_writer_runs_no_code_in_which_ctrl_c_would_be_lost():
    writer = dist_ckpt.FileSystemAsyncWriter()
    gone = weakref.ref(writer)
    with ctrl_c_at(None) as passed:
        del writer
        gc.collect()
    assert gone() is None and not passed


def test_the_collector_runs_in_user_code_and_in_a_child_forked_meanwhile(path):
    seen = []

    def look(result):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        seen.append(gc.isenabled() and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1)
        return result

    class Counter:
        def state_dict(self):
            return look({"count": 1})

        def load_state_dict(self, state):
            look(None)

    def state():
        factory = ShardedTensorFactory(
            "f", torch.ones(2), lambda key, data, *_: look([whole(key, data)]), lambda p: look(p[0])
        )
        return {"counter": Counter(), "f": factory}

    dist_ckpt.save(state(), path, on_stats=look)
    dist_ckpt.load(state(), path, on_stats=look)
    assert len(seen) >= 7 and all(seen)


def test_one_writers_buffers_do_not_depend_on_anothers(tmp_path):
    gate = Gate(tmp_path)
    slow = FileSystemAsyncWriter(Scripted({0: gate.wait}), persistent=False, max_in_flight=1)
    with slow, FileSystemAsyncWriter(persistent=False, max_in_flight=1) as quick:
        slow.save(large_state(1), tmp_path / "slow")
        try:
            quick.save(large_state(1), tmp_path / "quick").result()
        finally:
            gate.open()
        slow.wait()
        both = buffers()
        slow.close()
        assert len(both) == 2 and len(buffers()) == 1
        quick.save(large_state(2), tmp_path / "quick").result()
        assert buffers().keys() < both.keys()
