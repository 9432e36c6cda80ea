"""FileSystemAsyncWriter, its handles and its worker, in one process."""

import logging
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import dist_ckpt
from dist_ckpt import (
    AsyncCallsQueue,
    CheckpointingException,
    CheckpointTimeoutError,
    FileSystemAsyncWriter,
)
from dist_ckpt.saving.publisher import Publisher
from dist_ckpt.testing.samples import model_state
from tests.support.async_support import Gate, Scripted, buffers, die, fail, until, workers
from tests.support.helpers import folders, stored_step, whole

BOTH_MODES = pytest.mark.parametrize("persistent", [False, True], ids=["thread", "process"])


@BOTH_MODES
def test_a_handle(persistent, path, tmp_path):
    gate = Gate(tmp_path)
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        handle = writer.save(model_state(0, 1, 1), path, strategy=Scripted({0: gate.wait}))
        handle.wait_staged()
        assert (handle.done(), writer.poll()) == (False, 1)
        gate.open()
        until(handle.done)
        assert handle.result().location == str(path)
        assert dist_ckpt.load_common_state_dict(path)["step"] == 1

        failing = writer.save(model_state(0, 1, 2), path, strategy=Scripted({0: fail}))
        for finalize in (writer.wait, failing.result, failing.result):
            with pytest.raises(CheckpointingException, match="on fire"):
                finalize()
        assert failing.done()
    assert stored_step(path) == 1


@BOTH_MODES
def test_statistics_reach_the_callback_and_the_log(persistent, path, caplog):
    caplog.set_level(logging.INFO, "dist_ckpt")
    seen, state = [], {"w": whole("w", torch.ones(1000))}
    with FileSystemAsyncWriter(persistent=persistent, on_stats=seen.append) as writer:
        first = writer.save(state, path)
        assert not seen
        results = [first.result(), writer.save(state, path).result()]
    dist_ckpt.load(state, path, on_stats=seen.append)

    *saves, load = seen
    assert saves == results
    assert saves[1].plan_reused
    for stats in saves:
        assert (stats.operation, stats.rank, stats.nbytes) == ("save", 0, 4000)
        phases = ("planning", "staging", "writing", "committing")
        assert all(getattr(stats, f"{phase}_seconds") > 0 for phase in phases)
    assert (load.operation, load.nbytes, load.reading_seconds > 0) == ("load", 4000, True)
    assert all(str(stats) in caplog.messages for stats in seen)


@BOTH_MODES
def test_warm_up_prepares_all_that_the_first_save_uses(persistent, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state, before = {"warm": whole(f"warm {persistent}", torch.ones(1 << 20))}, workers()
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        writer.warm_up(state)
        prepared = (workers(besides=before), buffers())
        assert len(prepared[0]) == persistent
        assert not os.listdir()
        assert writer.save(state, path).result().plan_reused
        assert (workers(besides=before), buffers()) == prepared
    assert (workers(besides=before), buffers()) == ([], {})


def test_warm_up_meets_the_faults_of_the_first_save(monkeypatch):
    with FileSystemAsyncWriter() as writer:
        half = dist_ckpt.ShardedTensor.from_rank_offsets("w", torch.ones(2), (0, 0, 2))
        with pytest.raises(dist_ckpt.CheckpointLayoutError, match="'w'"):
            writer.warm_up({"w": half})
        monkeypatch.setattr("sys.executable", shutil.which("false"))
        with pytest.raises(CheckpointingException, match=r"worker process \d+ died"):
            writer.warm_up()


def test_one_small_worker_without_torch_serves_all_saves(path, tmp_path):
    state, before = {"w": whole("w", torch.ones(16 << 20))}, workers()
    with FileSystemAsyncWriter() as writer:
        writer.warm_up()
        [worker] = workers(besides=before)
        for _ in range(2):
            writer.save(state, path).result()
        assert workers(besides=before) == [worker]
        assert "libtorch" not in Path(f"/proc/{worker.pid}/maps").read_text()
        assert worker.environ()["CUDA_VISIBLE_DEVICES"] == ""
        status = Path(f"/proc/{worker.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
        [buffer] = buffers().values()
        assert buffer < 1.05 * state["w"].data.nbytes
        assert peak - buffer < 80e6


def test_a_worker_that_died_is_replaced(path):
    before = workers()
    with FileSystemAsyncWriter() as writer:
        with pytest.raises(CheckpointingException, match=r"died \(exit status -9\)"):
            writer.save(model_state(0, 1, 1), path, strategy=Scripted({0: die})).result()
        writer.save(model_state(0, 1, 2), path).result()
        [idle] = workers(besides=before)
        idle.kill()
        os.waitid(os.P_PID, idle.pid, os.WEXITED | os.WNOWAIT)
        writer.save(model_state(0, 1, 3), path).result()
    assert stored_step(path) == 3


def test_a_frozen_worker_is_given_up_however_large_its_job(path):
    state, before = {n: whole(f"{n:0500}", torch.ones(1)) for n in range(1000)}, workers()
    with FileSystemAsyncWriter() as writer:
        writer.warm_up()
        [worker] = workers(besides=before)
        worker.send_signal(signal.SIGSTOP)
        handle = writer.save(state, path, timeout=2)
        with pytest.raises(CheckpointTimeoutError, match="worker process gave no result"):
            handle.result()
        assert not worker.is_running()


@BOTH_MODES
def test_without_memfd_the_buffer_is_a_file_without_a_name(persistent, path, tmp_path, monkeypatch):
    AsyncCallsQueue().close()  # So that no idle buffer is left to reuse.
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        writer.save(model_state(0, 1, 1), path).result()
        assert not buffers()
        assert os.listdir(tmp_path) == [path.name]
    assert stored_step(path) == 1


@BOTH_MODES
def test_a_writer_keeps_at_most_max_in_flight_saves_open(persistent, path):
    with FileSystemAsyncWriter(persistent=persistent, max_in_flight=1) as writer:
        for step in range(4):
            writer.save(model_state(0, 1, step), path)
            assert len(buffers()) == 1
            assert not step or dist_ckpt.load_common_state_dict(path)["step"] == step - 1
        with pytest.raises(CheckpointingException, match="max_in_flight"):
            writer.save({}, path, max_in_flight=0)
    assert stored_step(path) == 3


def test_an_interrupted_finalization_is_reported(path, caplog, monkeypatch):
    monkeypatch.setattr(Publisher, "publish", mock.Mock(side_effect=KeyboardInterrupt))
    with FileSystemAsyncWriter(persistent=False) as writer:
        handle = writer.save(model_state(0, 1), path)
        with pytest.raises(KeyboardInterrupt):
            handle.result()
    assert f"Interrupted while finalizing the save to {path}" in caplog.text
    with pytest.raises(CheckpointingException, match="Interrupted"):
        handle.result()
    assert not folders(path)
