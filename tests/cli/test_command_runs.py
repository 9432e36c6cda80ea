"""ls, prune, verify --all and rollback on a run with faults."""

import os
import threading

import pytest

from tests.support.command import refused, run, run_json
from tests.support.helpers import data_files, flip
from tests.support.runs import INCOMPLETE, resumed, steps_in, train


@pytest.fixture
def faulty(path):
    """Step 4 has a flipped bit, 5 has lost a file, and 6 was never finished."""
    train(path, range(1, 6))
    flip(file := data_files(path / "step-4")[0], file.stat().st_size // 2)
    INCOMPLETE["data lost"](path / "step-5")
    (path / "step-6").mkdir()
    return path


def test_ls_marks_a_step_that_is_incomplete(faulty):
    statuses = [step["status"] for step in run_json("ls", faulty)["steps"]]
    assert statuses == [*["committed"] * 4, "incomplete", "unfinished"]
    assert "step 5: Files are missing or too short: save-" in run("ls", faulty).stdout


def test_prune_counts_whole_steps_and_can_read_their_bytes(faulty):
    found = run_json("prune", faulty, "--keep-last", 1, "--dry-run")
    assert [step["step"] for step in found["deleted"]] == [1, 2, 3]
    found = run_json("prune", faulty, "--keep-last", 1, "--verify")
    assert steps_in(faulty) == [3, 4, 5, 6]
    assert [step["status"] for step in found["kept"][:3]] == ["committed", "damaged", "incomplete"]


def test_verify_all_checks_every_step(faulty):
    found = run_json("verify", faulty, "--all", code=1)
    verdicts = {step["step"]: step["ok"] for step in found["steps"]}
    assert verdicts == {1: True, 2: True, 3: True, 4: False, 5: False}
    summary = run("verify", faulty, "--all", code=1).stdout.splitlines()[-1]
    assert summary == "3 of 5 steps in order; the newest is step 3"
    assert "memory" in refused("verify", faulty, "--all", "--memory", "lots")


def test_rollback_sets_the_later_steps_aside(faulty):
    assert "incomplete" in refused("rollback", faulty, 5, code=4)
    assert "no checkpoint of step 9" in refused("rollback", faulty, 9, code=3)
    moved = run_json("rollback", faulty, 2)["set_aside"]
    assert [own["step"] for own in moved] == [3, 4, 5, 6] and resumed(faulty) == 2
    run("verify", moved[0]["path"])
    run("verify", faulty, "--all")
    assert "Set 0 steps aside" in run("rollback", faulty, 2).stdout


@pytest.mark.parametrize("command", [["ls"], ["prune", "--keep-last", 1], ["rollback", 1]], ids=str)
def test_storage_that_hangs_ends_the_command(faulty, monkeypatch, command):
    release, read = threading.Event(), os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: (release.wait(60), read(*arguments))[1])
    try:
        line = refused(command[0], faulty, *command[1:], "--timeout", 0.3, code=5)
    finally:
        release.set()
    assert "did not answer for 0.3 s" in line
