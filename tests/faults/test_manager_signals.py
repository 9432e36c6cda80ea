"""A signal while a manager waits for its background threads, or has just stopped waiting."""

import signal
import subprocess
import sys
import threading

import pytest
import torch

from dist_ckpt import CheckpointManager
from tests.support.async_support import until

START = """
import os, signal, sys, threading, time, torch, dist_ckpt
from pathlib import Path
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
folder, ending, number = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
def get_a_signal():
    time.sleep(0.5)
    os.kill(os.getpid(), number)
    time.sleep(1)
def end():
    if ending == "raise":
        raise ZeroDivisionError
    if ending == "train":
        time.sleep(30)
"""
LOCAL = """
from dist_ckpt.saving.staged_write import StagedWrite
write = StagedWrite.write
StagedWrite.write = lambda *arguments: get_a_signal() or write(*arguments)
with dist_ckpt.CheckpointManager(None, local_dir=folder, run_id="run", persistent=False) as manager:
    manager.save(1, {"w": torch.ones(3)})
    end()
"""
ON_COMMIT = """
def upload(step, location):
    saved.wait()
    get_a_signal()
    (folder / "uploaded").touch()
saved = threading.Event()
with dist_ckpt.CheckpointManager(folder, on_commit=upload, asynchronous=False) as manager:
    manager.save(1, {"w": torch.ones(3)})
    saved.set()
    end()
"""
ENDINGS = pytest.mark.parametrize(
    ("ending", "number"),
    [("raise", signal.SIGTERM), ("train", signal.SIGTERM), ("close", signal.SIGINT)],
)


def run(program, folder, ending, number):
    command = [sys.executable, "-c", START + program, folder, ending, str(int(number))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == -number, done.stderr


@ENDINGS
def test_a_local_save_is_finished_first(tmp_path, ending, number):
    run(LOCAL, tmp_path, ending, number)
    with CheckpointManager(None, local_dir=tmp_path, run_id="run") as manager:
        assert manager.restore(state := {"w": torch.zeros(3)}) == 1
    assert state["w"].eq(1).all()


@ENDINGS
def test_on_commit_is_finished_first(tmp_path, ending, number):
    run(ON_COMMIT, tmp_path, ending, number)
    assert (tmp_path / "uploaded").exists()


def test_sigterm_is_given_back_once_on_commit_has_returned(tmp_path):
    may_return, state = threading.Event(), {"w": torch.ones(3)}
    options = {"every_steps": 1000, "asynchronous": False}
    with CheckpointManager(
        tmp_path, on_commit=lambda *_: may_return.wait(60), **options
    ) as manager:
        manager.save(0, state)
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        may_return.set()
        until(lambda: manager.save(1, state) or signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
