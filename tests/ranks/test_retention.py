"""Retention never leaves a run without a step that loads, and no odd step stops it."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

import dist_ckpt
from dist_ckpt import CheckpointManager, CheckpointStorageError, Retention, RunFolder
from tests.support.async_support import Gate, Scripted, until
from tests.support.helpers import data_files, warnings_of
from tests.support.runs import (
    INCOMPLETE,
    ODD,
    folder_of_ordinary_user,
    resumed,
    snapshot,
    state_at,
    steps_in,
    train,
)


def reports(caplog, name):
    return [line for line in caplog.messages if f"{name}," in line]


@pytest.mark.parametrize("damage", INCOMPLETE)
def test_an_incomplete_step_neither_counts_nor_is_deleted(path, caplog, damage):
    with CheckpointManager(path, keep_last=2, asynchronous=False) as manager:
        for step in range(1, 9):
            manager.save(step, state_at(step))
            manager.wait()
            if step == 3:  # It has been seen whole, and step 2 would go on the strength of it.
                INCOMPLETE[damage](path / "step-3")
            if step == 4:
                assert steps_in(path) == [2, 3, 4]
    assert steps_in(path) == [3, 7, 8] and len(reports(caplog, "step-3")) == 1


def test_a_step_that_lost_a_file_as_it_was_committed_displaces_nothing(path):
    def lose(step, location):
        if step > 1:
            data_files(location)[0].unlink()

    train(path, [1, 2, 3], keep_last=1, on_commit=lose)
    assert steps_in(path) == [1, 2, 3] and warnings_of(resumed, path)[0] == 1


def test_an_incomplete_step_is_not_the_best(path):
    train(path, [1, 2, 3, 4], losses={1: 3.0, 2: 1.0, 3: 2.0, 4: 9.0})
    INCOMPLETE["data lost"](path / "step-2")
    deleted = RunFolder(path).prune(Retention(keep_best=1, best_metric="loss"))
    assert [saved.step for saved in deleted] == [1] and steps_in(path) == [2, 3, 4]


def test_an_incomplete_zarr_step_does_not_count(path):
    train(path, [1, 2], strategy="zarr")
    next(path.glob("step-2/save-*/arrays/w/c.0")).unlink()
    assert RunFolder(path).prune(Retention(keep_last=1)) == []


def test_an_incomplete_step_does_not_count_on_s3(s3):
    root, options = s3.url("run"), {"storage_options": s3.options}
    train(root, [1, 2, 3], **options)
    newest = dist_ckpt.open_checkpoint(f"{root}/step-3", **options)
    newest.store.delete(next(file.name for file in newest.files() if "distcp" in file.name))
    RunFolder(root, **options).prune(Retention(keep_last=1))
    assert steps_in(root, **options) == [2, 3]


@pytest.mark.parametrize("oddity", ODD)
def test_an_odd_step_stops_neither_retention_nor_a_restore(caplog, oddity):
    with folder_of_ordinary_user() as root:
        train(root, [1])
        ODD[oddity](root / "step-1")
        before = snapshot(root) if "protected" in oddity else None
        train(root, range(2, 9), keep_last=2)
        assert sorted(os.listdir(root)) == ["step-1", "step-7", "step-8"]
        assert resumed(root) == RunFolder(root).latest_step() == 8
        assert before is None or before.items() <= snapshot(root).items()
    # What holds no save at all is none of retention's business.
    assert len(reports(caplog, "step-1")) == (
        oddity not in ("a pipe", "a link to nothing", "a file")
    )


def test_a_restore_passes_loudly_over_a_step_that_it_may_not_read():
    with folder_of_ordinary_user() as root:
        train(root, [1, 2])
        data_files(root / "step-2")[0].chmod(0)
        step, [warning] = warnings_of(resumed, root)
        assert step == 1 and "Permission denied" in warning
        (root / "step-1").chmod(0)
        with pytest.raises(CheckpointStorageError, match="Permission denied"):
            resumed(root)


def test_storage_that_fails_is_no_reason_to_resume_from_an_older_step(path, monkeypatch):
    train(path, [1, 2])
    read = os.preadv

    def failing(descriptor, *arguments):
        if "step-2" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.EIO, "Input/output error")
        return read(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", failing)
    with pytest.raises(CheckpointStorageError, match="Input/output"):
        resumed(path)


def test_a_deletion_that_fails_holds_up_no_other_and_is_tried_again(path, caplog):
    remove = shutil.rmtree

    def failing(folder):
        if "step-1" in folder:
            raise OSError(errno.EBUSY, "Device or resource busy")
        remove(folder)

    train(path, [1, 2, 3])
    with CheckpointManager(path, keep_last=1, asynchronous=False) as manager:
        with mock.patch.object(shutil, "rmtree", failing):
            with pytest.raises(CheckpointStorageError, match="busy"):
                RunFolder(path).prune(Retention(keep_last=1))
            assert steps_in(path) == [1, 3]
            caplog.clear()
            for step in (4, 5):
                manager.save(step, state_at(step))
                manager.wait()
        manager.save(6, state_at(6))
    assert steps_in(path) == [6] and len(reports(caplog, "step-1")) == 1


@pytest.mark.parametrize("is_overwrite", [False, True])
def test_another_managers_pending_save_is_no_debris(path, tmp_path, is_overwrite):
    gate = Gate(tmp_path)
    train(path, [5] * is_overwrite)
    with CheckpointManager(path, strategy=Scripted({0: gate.wait}), persistent=False) as slow:
        slow.save(5, state_at(5))
        train(path, [6, 7], keep_last=1)
        gate.open()
    assert dist_ckpt.load_plain_tensors(path / "step-5")["w"].eq(5).all()


PENDING = """
import sys, time, dist_ckpt
request = dist_ckpt.save({}, sys.argv[1], async_sharded_save=True)
print("staged", flush=True)
time.sleep(100)
"""


def test_another_processes_save_is_debris_only_once_that_is_known(path):
    rules = Retention(keep_last=1)
    train(path, [6])
    command = [sys.executable, "-c", PENDING, path / "step-5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline() and RunFolder(path).prune(rules) == []
        finally:
            trainer.kill()
    [folder] = path.glob("step-5/save-*")
    for step, hours in ((3, 25), (4, 23)):  # As from a host whose processes cannot be seen.
        name = f"save-{int(time.time() - 3600 * hours) * 1000:012x}-{folder.name[-12:]}"
        copy = shutil.copytree(folder, path / f"step-{step}" / name)
        (copy / "claim").write_text("another-host 1")
    assert [saved.step for saved in RunFolder(path).prune(rules)] == [3, 5]


@pytest.mark.parametrize(
    "rules",
    [{}, {"keep_every": 2}, {"keep_every": 2, "keep_best": 1, "best_metric": "loss"}],
    ids=str,
)
def test_the_work_after_a_commit_does_not_grow_with_the_run(tmp_path, rules):
    def calls_in_a_run_of(length):
        root = tmp_path / str(length)
        train(root, [0], losses={0: 1.0})
        for step in range(2, 2 * length, 2):
            shutil.copytree(root / "step-0", root / f"step-{step}")
        with CheckpointManager(root, asynchronous=False, **rules) as manager:
            manager.save(1000, state_at(0))
            manager.wait()
            with mock.patch.object(os, "stat", wraps=os.stat) as stat:
                for step in range(1001, 1005):
                    manager.save(step, state_at(step))
                    manager.wait()
        return stat.call_count

    assert calls_in_a_run_of(150) <= 1.1 * calls_in_a_run_of(5)


def test_slow_deletions_pile_up_no_threads(path):
    remove, release = shutil.rmtree, threading.Event()
    slow = mock.patch.object(shutil, "rmtree", lambda folder: (release.wait(60), remove(folder)))
    with slow, CheckpointManager(path, keep_last=1, asynchronous=False) as manager:
        before = threading.active_count()
        for step in range(20):
            manager.save(step, {})
        until(lambda: threading.active_count() <= before + 3, 5)
        release.set()
    assert steps_in(path) == [19]
