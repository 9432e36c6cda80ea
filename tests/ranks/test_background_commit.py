"""What happens around a commit without the trainer: the index, publishing, callbacks, deleting."""

import os
import threading
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointManager, FileSystemAsyncWriter, RunFolder
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.testing.samples import model_state
from tests.support.async_support import Gate, Scripted, append, die, fail, lines, until
from tests.support.helpers import folders, save_step, stored_step
from tests.support.ranks import DIED, Ranks

BOTH_MODES = pytest.mark.parametrize("persistent", [False, True], ids=["thread", "process"])
is_there = dist_ckpt.check_is_distributed_checkpoint


class NotingIndex(Scripted):
    def __init__(self):
        super().__init__({})
        self.threads = []

    def build_index(self, summary):
        self.threads.append(threading.current_thread())
        return super().build_index(summary)


def test_the_index_is_built_ahead_and_nothing_shows_before_finalization(path):
    save_step(0, 1, path, 1)
    strategy = NotingIndex()
    with FileSystemAsyncWriter(strategy, persistent=False) as writer:
        handle = writer.save(model_state(0, 1, 2), path)
        until(lambda: len(list(path.glob("save-*/index"))) == 2)
        assert dist_ckpt.load_common_state_dict(path)["step"] == 1
        handle.result()
    [thread] = strategy.threads
    assert thread is not threading.current_thread()
    assert (stored_step(path), len(folders(path))) == (2, 1)


def test_finalizing_does_not_wait_for_the_deletion_of_what_it_replaced(path, tmp_path):
    save_step(0, 1, path, 1)
    [old], gate, delete = folders(path), Gate(tmp_path), LocalStore.delete

    def slow_delete(store, name):
        if name == os.path.basename(old):
            gate.wait()
        delete(store, name)

    with mock.patch.object(LocalStore, "delete", slow_delete):
        with FileSystemAsyncWriter(persistent=False) as writer:
            writer.save(model_state(0, 1, 2), path).result()
            gate.await_arrival()
            assert (dist_ckpt.load_common_state_dict(path)["step"], len(folders(path))) == (2, 2)
            gate.open()
        assert len(folders(path)) == 1


def commit_without_a_call(rank, persistent, path, gate):
    dist.barrier()
    before = dist.group.WORLD._get_sequence_number_for_group()
    with FileSystemAsyncWriter(persistent=persistent, auto_commit=True) as writer:
        handle = writer.save(model_state(rank, 3, 1), path, strategy=Scripted({2: gate.wait}))
        early = None
        if rank == 2:
            gate.await_arrival()
            until(lambda: len(list(path.glob("save-*/*.distcp"))) >= 2)
            early = is_there(path)
            gate.open()
        until(partial(is_there, path))
        assert handle.result().location == str(path)
    return early, dist.group.WORLD._get_sequence_number_for_group() - before


@BOTH_MODES
def test_auto_commit_publishes_once_all_ranks_have_written(ranks, persistent, path, tmp_path):
    results = ranks(3).run(commit_without_a_call, persistent, path, Gate(tmp_path))
    assert results == [(None, 0), (None, 0), (False, 0)]
    assert stored_step(path) == 1


def fail_on_one_rank(rank, path):
    with FileSystemAsyncWriter(persistent=False, auto_commit=True) as writer:
        writer.save(model_state(rank, 2, 1), path).result()
        failing = writer.save(model_state(rank, 2, 2), path, strategy=Scripted({1: fail}))
        with pytest.raises(CheckpointingException, match="on fire"):
            failing.result()


def test_auto_commit_does_not_publish_a_save_that_failed_on_one_rank(ranks, path):
    ranks(2).run(fail_on_one_rank, path)
    assert (stored_step(path), len(folders(path))) == (1, 1)


@BOTH_MODES
def test_saves_to_one_path_commit_by_themselves_in_order(persistent, path):
    with FileSystemAsyncWriter(persistent=persistent, auto_commit=True, max_in_flight=4) as writer:
        handles = [writer.save(model_state(0, 1, step), path) for step in range(1, 5)]
        until(lambda: is_there(path) and dist_ckpt.load_common_state_dict(path)["step"] == 4)
        for handle in handles:
            handle.result()
    assert (stored_step(path), len(folders(path))) == (4, 1)


def crash_after_saving(rank, root):
    manager = CheckpointManager(root, persistent=False)
    manager.save(7, model_state(rank, 2, 7))
    until(lambda: manager.latest_step() == 7)
    dist.barrier()
    die()


def test_a_managers_save_survives_a_crash_before_its_next_call(path):
    with Ranks(2) as doomed:
        doomed.start(crash_after_saving, path)
        assert [fate for _, fate in doomed.collect()] == [DIED, DIED]
    assert stored_step(path / "step-7") == 7


def note_commit(file, step, location):
    is_background = threading.current_thread() is not threading.main_thread()
    found = dist_ckpt.load_common_state_dict(location)["step"]
    append(file, f"{step} {found} {dist.get_rank()} {is_background}")


def run_with_callback(rank, root, file, mode):
    stats_threads = []
    options = {
        "on_commit": partial(note_commit, file),
        "on_stats": lambda _: stats_threads.append(threading.current_thread()),
    }
    with CheckpointManager(root, keep_last=1, **options, **mode) as manager:
        for step in (1, 2, 3):
            manager.save(step, model_state(rank, 2, step))
    return stats_threads == [threading.current_thread()] * 3


@pytest.mark.parametrize(
    "mode", [{"persistent": True}, {"persistent": False}, {"asynchronous": False}], ids=str
)
def test_on_commit_runs_in_order_on_a_thread_of_the_first_rank(ranks, path, tmp_path, mode):
    assert ranks(2).run(run_with_callback, path, tmp_path / "log", mode) == [True, True]
    assert lines(tmp_path / "log") == [f"{step} {step} 0 True" for step in (1, 2, 3)]
    assert os.listdir(path) == ["step-3"]


def test_a_step_is_not_pruned_until_its_on_commit_returns(path, tmp_path):
    gate, found = Gate(tmp_path), []

    def upload(step, location):
        if step == 1:
            gate.wait()
        found.append(stored_step(location))

    with CheckpointManager(path, keep_last=1, persistent=False, on_commit=upload) as manager:
        for step in range(1, 5):
            manager.save(step, model_state(0, 1, step))
        until(lambda: manager.latest_step() == 4)
        assert [saved.step for saved in RunFolder(path).scan()] == [1, 2, 3, 4]
        gate.open()
    assert (found, os.listdir(path)) == ([1, 2, 3, 4], ["step-4"])


def failing_upload(step, location):
    if step == 1:
        raise ConnectionError("the upload broke off")


def run_with_failing_callback(rank, root, on_failure, steps):
    manager = CheckpointManager(
        root, persistent=False, on_commit=failing_upload, on_failure=on_failure
    )
    try:
        with manager:
            for step in range(1, steps + 1):
                manager.save(step, model_state(rank, 2, step))
    except CheckpointingException as error:
        return "raised", [str(error)]
    return "continued", [str(error) for error in manager.failures]


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(("policy", "ending"), [("raise", "raised"), ("continue", "continued")])
def test_an_error_of_on_commit_follows_on_failure(ranks, path, policy, ending, steps):
    message = "Step 1 is committed, but on_commit raised ConnectionError: the upload broke off"
    results = ranks(2).run(run_with_failing_callback, path, policy, steps)
    assert results == [(ending, [message])] * 2
    assert stored_step(path / "step-1") == 1


def test_on_commit_must_be_a_function(path):
    with pytest.raises(CheckpointingException, match="on_commit must be a function"):
        CheckpointManager(path, on_commit="upload.sh")


def test_threads_of_one_process_take_turns(tmp_path):
    committed = []

    def work(name):
        for step in range(8):
            location = tmp_path / f"{name}{step}"
            dist_ckpt.async_save(model_state(0, 1, step), location, persistent=False).result()
            committed.append(stored_step(location) == step)

    threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert committed == [True] * 24


def save_from_a_second_thread(rank, root, gate):
    with FileSystemAsyncWriter(persistent=False) as writer:
        handle = writer.save(model_state(rank, 2, 1), root, strategy=Scripted({0: gate.wait}))
        waiter = threading.Thread(target=handle.result)
        waiter.start()
        until(lambda: repr(writer._queue._lock).startswith("<locked"))
        with pytest.raises(CheckpointingException, match="Another thread is using"):
            writer.save(model_state(rank, 2, 2), root)
        dist.barrier()
        gate.open()
        waiter.join()


def test_with_several_ranks_a_second_thread_is_refused_at_once(ranks, path, tmp_path):
    ranks(2).run(save_from_a_second_thread, path, Gate(tmp_path))
    assert stored_step(path) == 1
