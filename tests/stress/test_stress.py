"""A short run of `make stress`, and proof that its checks can fail."""

import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import dist_ckpt
from dist_ckpt import Retention, RunFolder
from dist_ckpt.training.steps import FileCheck
from tests.stress.corruptions import KINDS, TARGETS, run_corruptions
from tests.stress.damaged_runs import run_damaged_steps
from tests.stress.kills import Series, run_series
from tests.stress.lost_hosts import run_lost_hosts
from tests.stress.oracle import Fault, Ledger, state_of
from tests.support.helpers import data_files, flip, folders


@pytest.mark.timeout(400)
def test_kills_lose_nothing(tmp_path, s3):
    plans = [
        (Series("torch_dist", "process", "retention"), 1, "worker"),
        (Series("torch_dist", "process", "overwrite"), 1, "first rank"),
        (Series("s3", "sync", "overwrite"), 2, None),
        (Series("zarr", "thread", "retention"), 2, None),
        (Series("no rename", "sync", "retention"), 3, None),
    ]
    with ThreadPoolExecutor(3) as lanes:
        runs = [
            lanes.submit(run_series, series, {"SIGKILL": kills}, 0, tmp_path, s3, victim)
            for series, kills, victim in plans
        ]
    counts = sum((run.result() for run in runs), Counter())
    assert counts["signals", "SIGKILL"] == 9
    assert counts["checked", "survivors that raised"] and counts["checked", "workers that ended"]


@pytest.mark.timeout(400)
def test_interrupts_and_stops_lose_nothing(tmp_path, s3):
    plans = [
        Series("torch_dist", "process", "retention"),
        Series("s3", "thread", "retention"),
        Series("zarr", "sync", "overwrite"),
    ]
    wanted = {"SIGINT": 4, "SIGSTOP": 2}
    with ThreadPoolExecutor(3) as lanes:
        runs = [lanes.submit(run_series, series, wanted, 0, tmp_path, s3) for series in plans]
    counts = sum((run.result() for run in runs), Counter())
    assert counts["signals", "SIGINT"] >= 12 and counts["signals", "SIGSTOP"] >= 6
    assert counts["checked", "reads beside a job"]


@pytest.mark.timeout(400)
def test_a_run_with_damaged_steps_keeps_one_that_loads(tmp_path, s3):
    counts = sum((run_damaged_steps(target, 5, 0, tmp_path, s3) for target in TARGETS), Counter())
    assert counts["damaged steps", "all"] == 25 and counts["checked", "restores that fell back"]


def test_retention_that_counts_a_damaged_step_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(FileCheck, "_check_anew", lambda *_: None)
    with pytest.raises(Fault, match="deleted"):
        run_damaged_steps("torch_dist", 100, 0, tmp_path, None)


def test_damage_gives_an_error_or_the_right_values(tmp_path, s3):
    runs = (run_corruptions(target, 6, 0, tmp_path, s3) for target in TARGETS)
    counts = sum(runs, Counter())
    assert counts["outcome", "error"] and all(counts["damage", kind] for kind in KINDS)


def test_wrong_values_are_noticed_when_checksums_are_off(tmp_path):
    with pytest.raises(Fault, match="Wrong values"):
        run_corruptions("torch_dist", 500, 0, tmp_path, None, verify=False)


def ledger_of(path, steps, has_retention):
    ledger = Ledger(str(path), None, has_retention)
    for step in steps:
        dist_ckpt.save(state_of(0, 1, step), ledger.location(step))
        ledger.promise(step)
    assert ledger.audit() == steps[-1]
    return ledger


def test_a_location_that_went_back_or_is_damaged_or_untidy_is_noticed(path):
    ledger = ledger_of(path, [2], False)
    dist_ckpt.save(state_of(0, 1, 1), path)
    with pytest.raises(Fault, match="lost"):
        ledger.audit()
    (path / "save-000000000000-000000000000").mkdir()
    with pytest.raises(Fault, match="Leftovers"):
        ledger.check_tidy(1)
    file = max(data_files(path), key=lambda file: file.stat().st_size)
    flip(file, file.stat().st_size // 2)
    with pytest.raises(Fault, match="does not load"):
        ledger.audit()


@pytest.mark.parametrize("lost", [10, 12, 13])
def test_retention_that_deletes_too_much_is_noticed(path, lost):
    ledger = ledger_of(path, [10, 11, 12, 13], True)
    shutil.rmtree(ledger.location(11))
    assert ledger.audit() == 13
    shutil.rmtree(ledger.location(lost))
    with pytest.raises(Fault, match="lost"):
        ledger.audit()


def test_retention_clears_the_empty_folders_of_failed_saves(path):
    ledger_of(path, [4], True)
    for step in (1, 2, 5):
        (path / f"step-{step}").mkdir()
    (path / "step-2" / "notes.txt").write_text("mine")
    (path / "step-3").write_text("mine")
    RunFolder(path).prune(Retention(keep_last=1))
    assert sorted(os.listdir(path)) == ["step-2", "step-3", "step-4", "step-5"]


def test_a_half_deleted_step_is_not_brought_back_by_its_draft(path, monkeypatch):
    ledger_of(path, [1, 2], True)
    [folder] = folders(path / "step-1")
    (path / "step-1" / "metadata.json").unlink()
    (path / "step-1" / ".metadata").rename(folder / "draft-.metadata")  # Killed in its commit.

    def die_half_way(_):
        (folder / "index").unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", die_half_way)
        RunFolder(path).prune(Retention(keep_last=1))
    assert [saved.status for saved in RunFolder(path).scan()] == ["unfinished", "committed"]


@pytest.mark.parametrize("rooted", [True, False])
@pytest.mark.timeout(400)
def test_kills_and_lost_hosts_under_a_local_tier(tmp_path, rooted):
    counts = run_lost_hosts(rooted, 4, 0, tmp_path)
    assert counts["local tier", "host lost"] == counts["local tier", "file damaged"] == 1
