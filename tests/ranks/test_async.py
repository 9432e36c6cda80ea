"""Asynchronous requests and queues, in one process."""

import os
import shutil
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

import dist_ckpt
from dist_ckpt import (
    AsyncCallsQueue,
    AsyncRequest,
    CheckpointingException,
    CheckpointTimeoutError,
    ShardedObject,
    check_is_distributed_checkpoint,
)
from dist_ckpt.testing.samples import blank, matches, model_state, values
from tests.support.async_support import Gate, Scripted, append, buffers, fail, lines, until, workers
from tests.support.helpers import data_files, folders, loads_as, stored_step, whole

BOTH_MODES = pytest.mark.parametrize("persistent", [False, True], ids=["thread", "process"])


@pytest.fixture(params=[False, True], ids=["thread", "process"])
def queue(request):
    queue = AsyncCallsQueue(persistent=request.param)
    yield queue
    queue.close(abort=True)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


def request_for(path, step=0, action=None, **options):
    strategy = action and Scripted({0: action})
    return dist_ckpt.save(
        model_state(0, 1, step), path, strategy, async_sharded_save=True, **options
    )


def test_the_checkpoint_holds_the_values_at_the_call(queue, path, gate):
    def state():
        return {
            "changed": whole("changed", values("changed", (40, 30))),
            "freed": whole("freed", values("freed", (600, 600))),
            "transposed": whole("transposed", values("transposed", (7, 9)).T),
            "counter": whole("counter", torch.tensor(5)),
            "object": ShardedObject("object", {"seen": [1], "array": np.arange(4)}, (1,), (0,)),
            "plain": {"step": torch.tensor(5), "history": [1.0], "array": np.arange(3.0)},
        }

    live, metadata = state(), {"tags": ["a"]}
    request = dist_ckpt.save(
        live, path, Scripted({0: gate.wait}), async_sharded_save=True, content_metadata=metadata
    )
    live["changed"].data.zero_()
    live["freed"].data.untyped_storage().resize_(0)
    live["transposed"].data.zero_()
    live["counter"].data.add_(1)
    live["object"].data["seen"].append(2)
    live["object"].data["array"] += 1
    live["plain"]["step"] += 1
    live["plain"]["history"].clear()
    live["plain"]["array"][:] = 9
    metadata["tags"].append("b")
    queue.schedule_async_request(request)
    gate.open()
    queue.maybe_finalize_async_calls(blocking=True)

    loaded, expected = dist_ckpt.load(blank(state()) | {"plain": {}}, path), state()
    assert loaded["object"].pop("array").tolist() == [0, 1, 2, 3]
    assert loaded["plain"].pop("array").tolist() == [0, 1, 2]
    del expected["object"].data["array"], expected["plain"]["array"]
    assert all(matches(loaded[key], expected[key]) for key in expected)
    assert dist_ckpt.load_content_metadata(path) == {"tags": ["a"]}


def test_it_writes_the_same_data_files_as_a_synchronous_save(queue, path, tmp_path):
    dist_ckpt.save(model_state(0, 1), tmp_path / "sync")
    queue.schedule_async_request(request_for(path))
    queue.close()
    files = [file.read_bytes() for file in data_files(path)]
    assert files
    assert files == [file.read_bytes() for file in data_files(tmp_path / "sync")]


@pytest.mark.parametrize("state", [{}, {"step": 3}, {"none": whole("none", torch.empty(0, 4))}])
def test_a_state_without_tensor_data(queue, path, state):
    queue.schedule_async_request(dist_ckpt.save(state, path, async_sharded_save=True))
    queue.close()
    assert loads_as(state, path)


def test_a_checkpoint_appears_only_at_finalization(queue, path, tmp_path, gate):
    written = Gate(tmp_path, "written")
    written.open()
    assert queue.schedule_async_request(request_for(path, 1, gate.wait)) == 0
    assert queue.schedule_async_request(AsyncRequest(written.wait, (), [])) == 1
    assert queue.maybe_finalize_async_calls() == []
    assert queue.get_num_unfinalized_calls() == 2
    gate.open()
    written.await_arrival()
    assert data_files(path)
    assert not check_is_distributed_checkpoint(path)

    assert until(queue.maybe_finalize_async_calls)[0] == 0
    assert stored_step(path) == 1


def test_finalizers_run_in_order_once_and_after_the_commit(queue, path):
    seen = []
    for step in (1, 2):
        request = request_for(path, step)
        request.add_finalize_fn(lambda: seen.append(dist_ckpt.load_common_state_dict(path)["step"]))
        request.add_finalize_fn(lambda: seen.append("second"))
        queue.schedule_async_request(request)
    request.add_finalize_fn(lambda: seen.append("added late"))
    assert queue.maybe_finalize_async_calls(blocking=True) == [0, 1]
    assert queue.maybe_finalize_async_calls(blocking=True) == []
    queue.close()
    assert seen == [1, "second", 2, "second", "added late"]


def test_a_finalizer_that_fails_leaves_the_checkpoint_and_the_queue_usable(queue, path, tmp_path):
    request = request_for(path, 1)
    request.add_finalize_fn(fail)
    queue.schedule_async_request(request)
    queue.schedule_async_request(request_for(tmp_path / "next", 2))
    with pytest.raises(CheckpointingException, match=r"(?s)on fire.*itself had succeeded"):
        queue.maybe_finalize_async_calls(blocking=True)
    assert queue.maybe_finalize_async_calls(blocking=True) == [1]
    assert (stored_step(path), stored_step(tmp_path / "next")) == (1, 2)


def test_execute_sync_and_freeze(path):
    seen = []
    request = request_for(path, 4)
    request.add_finalize_fn(lambda: seen.append(stored_step(path)))
    frozen = request.freeze()
    with pytest.raises(RuntimeError, match="frozen"):
        frozen.add_finalize_fn(print)
    frozen.execute_sync()
    assert seen == [4]
    with pytest.raises(CheckpointingException, match="used already"):
        request.execute_sync()


def test_a_request_can_be_run_by_hand_as_megatron_does(path):
    request = request_for(path, 2)
    with pytest.raises(CheckpointingException, match="before it has been run"):
        request.finalize_fns[0]()
    request.async_fn(*request.async_fn_args)
    for finalizer in request.finalize_fns:
        finalizer()
    assert stored_step(path) == 2


def test_a_request_that_is_let_go_is_reported_and_leaves_nothing(path, caplog):
    dist_ckpt.save(model_state(0, 1, 1), path)
    request_for(path, 2)
    until(lambda: len(folders(path)) == 1)
    assert f"Dropped the save to {path}" in caplog.text
    assert stored_step(path) == 1


def test_a_users_own_request(queue, tmp_path, monkeypatch):
    file = tmp_path / "log"

    def work(file, text, *, suffix):
        append(file, f"{text}{suffix} {os.environ.get('ASYNC_TEST_TOKEN')} {os.getpid()}")

    for number, token in enumerate(["first", "renewed", None]):
        monkeypatch.delenv("ASYNC_TEST_TOKEN", raising=False)
        if token:
            monkeypatch.setenv("ASYNC_TEST_TOKEN", token)
        request = AsyncRequest(
            work, (file, None), [partial(append, file, "finalized")], {"suffix": "!"}, lambda: "hi"
        )
        queue.schedule_async_request(request)
        assert queue.maybe_finalize_async_calls(blocking=True) == [number]
    pid = int(lines(file)[0].split()[-1])
    assert lines(file)[::2] == [f"hi! {token} {pid}" for token in ("first", "renewed", None)]
    assert lines(file)[1::2] == ["finalized"] * 3
    assert (pid != os.getpid()) == queue.persistent


@pytest.mark.parametrize(
    ("function", "message"), [(fail, "on fire"), (partial(sys.exit, 3), "SystemExit: 3")]
)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_users_request_that_fails_runs_no_finalizer(queue, function, message):
    seen = []
    queue.schedule_async_request(AsyncRequest(function, (), [partial(seen.append, 1)]))
    with pytest.raises(CheckpointingException, match=message):
        queue.maybe_finalize_async_calls(blocking=True)
    assert (seen, queue.get_num_unfinalized_calls()) == ([], 0)


@BOTH_MODES
def test_a_users_request_has_a_deadline(persistent, gate):
    queue = AsyncCallsQueue(persistent, timeout=0.2)
    queue.schedule_async_request(AsyncRequest(gate.wait, (), []))
    with pytest.raises(CheckpointTimeoutError, match=r"no result for 0\.2 s"):
        queue.close()


def test_work_that_cannot_be_pickled_names_the_way_out(path):
    with AsyncCallsQueue(persistent=True) as queue:
        with pytest.raises(CheckpointingException, match="persistent=False"):
            queue.schedule_async_request(AsyncRequest(id, (threading.Lock(),), []))
        queue.schedule_async_request(request_for(path, 1, partial(id, threading.Lock())))
        with pytest.raises(CheckpointingException, match="persistent=False"):
            queue.maybe_finalize_async_calls(blocking=True)
    assert not folders(path)


def test_abort_drops_pending_saves_without_waiting_for_storage(queue, path, gate):
    seen, before = [], workers()
    dist_ckpt.save(model_state(0, 1, 1), path)
    for step in (2, 3):
        request = request_for(path, step, gate.wait)
        request.add_finalize_fn(partial(seen.append, step))
        queue.schedule_async_request(request)
    gate.await_arrival()
    queue.close(abort=True)
    assert (seen, stored_step(path), len(folders(path))) == ([], 1, 1)
    assert not buffers()
    assert not workers(besides=before)

    queue.schedule_async_request(request_for(path, 4))
    queue.close()
    assert stored_step(path) == 4


def test_an_exception_in_the_block_survives_and_good_saves_are_committed(
    queue, path, tmp_path, caplog
):
    with pytest.raises(ZeroDivisionError), queue:
        queue.schedule_async_request(request_for(tmp_path / "bad", 1, fail))
        queue.schedule_async_request(request_for(path, 2))
        raise ZeroDivisionError
    assert stored_step(path) == 2
    assert "on fire" in caplog.text


def test_a_caller_who_outruns_storage_waits_and_commits_keep_their_order(queue, tmp_path, gate):
    order, sizes = [], []

    def schedule(step):
        request = request_for(tmp_path / str(step), step, gate.wait)
        request.add_finalize_fn(partial(order.append, step))
        queue.schedule_async_request(request)
        sizes.append(len(buffers()))

    schedule(0)
    schedule(1)
    with pytest.raises(CheckpointTimeoutError, match="waiting for an earlier save"):
        request_for(tmp_path / "impatient", timeout=2)
    threading.Timer(0.1, gate.open).start()
    for step in range(2, 8):
        schedule(step)
    queue.close()
    assert max(sizes) == 2
    assert order == [stored_step(tmp_path / str(step)) for step in range(8)] == list(range(8))


def test_operations_on_one_path_happen_in_order(queue, path):
    def schedule(*steps):
        for step in steps:
            queue.schedule_async_request(request_for(path, step))

    schedule(1, 2)
    assert stored_step(path) == 2
    schedule(3, 4)
    dist_ckpt.save(model_state(0, 1, 5), path)
    assert queue.maybe_finalize_async_calls() == [0, 1, 2, 3]
    assert stored_step(path) == 5
    schedule(6, 7)
    dist_ckpt.remove_sharded_tensors(path, "rows")
    queue.close()
    assert "rows" not in dist_ckpt.load_plain_tensors(path)
    assert (dist_ckpt.load_common_state_dict(path)["step"], len(folders(path))) == (7, 1)


def test_an_older_request_never_replaces_a_newer_checkpoint(queue, path):
    older = request_for(path, 1)
    dist_ckpt.save(model_state(0, 1, 2), path)
    queue.schedule_async_request(older)
    with pytest.raises(CheckpointingException, match="later save"):
        queue.close()
    assert (stored_step(path), len(folders(path))) == (2, 1)


def test_two_queues_commit_to_one_path_in_order(queue, path):
    with AsyncCallsQueue() as other:
        queue.schedule_async_request(request_for(path, 1))
        other.schedule_async_request(request_for(path, 2))
    assert queue.maybe_finalize_async_calls() == [0]
    assert stored_step(path) == 2


def test_a_directory_that_is_deleted_under_a_save_is_reported(queue, path, gate):
    queue.schedule_async_request(request_for(path, 1, gate.wait))
    shutil.rmtree(path)
    gate.open()
    with pytest.raises(CheckpointingException, match="deleted"):
        queue.close()
    assert not check_is_distributed_checkpoint(path)


def test_keep_one_retention_spares_the_last_good_checkpoint(queue, tmp_path, gate):
    root = tmp_path / "run"
    root.mkdir()
    (root / "notes.txt").write_text("mine")

    def delete_older(step):
        for folder in root.glob("step-*"):
            if int(folder.name.removeprefix("step-")) < step:
                shutil.rmtree(folder)

    def schedule(step, action=None):
        request = request_for(root / f"step-{step}", step, action)
        request.add_finalize_fn(partial(delete_older, step))
        queue.schedule_async_request(request)

    schedule(1)
    schedule(2)
    schedule(3, lambda: (gate.wait(), fail()))
    until(lambda: 1 in queue.maybe_finalize_async_calls())
    assert sorted(os.listdir(root)) == ["notes.txt", "step-2", "step-3"]
    gate.open()
    with pytest.raises(CheckpointingException, match=r"step-3.*on fire"):
        queue.close()
    assert stored_step(root / "step-2") == 2
    assert not check_is_distributed_checkpoint(root / "step-3")
    assert (root / "notes.txt").read_text() == "mine"


@BOTH_MODES
def test_the_working_directory_may_change_or_vanish(persistent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with AsyncCallsQueue(persistent) as queue:
        request = request_for("relative", 1)
        os.mkdir("doomed")
        os.chdir("doomed")
        os.rmdir(tmp_path / "doomed")
        queue.schedule_async_request(request)
    os.chdir(tmp_path)
    assert stored_step("relative") == 1
