"""Whole programs that save asynchronously: how they end, and what they leave behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from dist_ckpt import check_is_distributed_checkpoint
from tests.support.async_support import Gate, is_running, lines, until, workers
from tests.support.helpers import folders, stored_step
from tests.support.ranks import free_port

SCRIPT = Path(__file__).parents[1] / "support" / "async_programs.py"
BOTH_MODES = pytest.mark.parametrize("persistent", [False, True], ids=["thread", "process"])
STATUS = {"return": 0, "exception": 1, "SIGINT": -2, "SIGKILL": -9, "SIGTERM": -15}


def environment(starts):
    return os.environ | {"STARTS": str(starts), "PYTHONPATH": str(SCRIPT.parents[2])}


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    return tmp_path_factory.mktemp("programs") / "starts"


@pytest.fixture(scope="module")
def launcher(starts):
    with subprocess.Popen(
        [sys.executable, SCRIPT], stdin=subprocess.PIPE, text=True, env=environment(starts)
    ) as process:
        yield process


class Program:
    def __init__(self, launcher, folder, scenario, arguments, size):
        self.folder, self.ranks, self.workers = folder, range(size), []
        order = {"folder": str(folder), "scenario": scenario, "arguments": arguments}
        order |= {"size": size, "port": free_port()}
        for rank in self.ranks:
            for name in ("pid", "status"):
                (folder / f"{name}{rank}").unlink(missing_ok=True)
            print(json.dumps(order | {"rank": rank}), file=launcher.stdin, flush=True)
        self.pids = [self._number(f"pid{rank}") for rank in self.ranks]

    def let_end(self):
        gates = [Gate(self.folder, f"end{rank}") for rank in self.ranks]
        for gate, pid in zip(gates, self.pids, strict=True):
            gate.await_arrival(in_vain=lambda: lines(self.folder / "status0"))
            self.workers += workers(pid)
        for gate in gates:
            gate.open()

    def wait(self):
        """Each rank's exit status, once the workers have gone too."""
        statuses = [self.status(rank) for rank in self.ranks]
        until(lambda: not any(map(is_running, self.workers)))
        return statuses

    def status(self, rank):
        return self._number(f"status{rank}")

    def output(self, rank=0):
        return (self.folder / f"output{rank}").read_text()

    def reports(self):
        return [json.loads(line) for line in lines(self.folder / "reports")]

    def stop(self):
        for rank, pid in enumerate(self.pids):
            if not lines(self.folder / f"status{rank}"):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            print(self.output(rank))  # pytest shows it if the test has failed.

    def _number(self, name):
        return int(until(lambda: lines(self.folder / name))[0])


@pytest.fixture
def start(launcher, tmp_path):
    programs = []

    def start(scenario, *arguments, size=1, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        programs.append(Program(launcher, folder, scenario, arguments, size))
        return programs[-1]

    yield start
    for program in programs:
        program.stop()


@BOTH_MODES
@pytest.mark.parametrize("ending", ["return", "exception", "SIGTERM", "SIGINT"])
def test_a_pending_save_is_committed_when_the_program_ends(
    start, path, tmp_path, persistent, ending
):
    program = start("pending", persistent, ending)
    program.let_end()
    if ending != "return":
        until(program.output)  # So the write is still under way when the end comes.
    Gate(tmp_path).open()
    assert program.wait() == [STATUS[ending]]
    assert len(program.workers) == persistent
    assert (stored_step(path), program.reports()) == (1, [{"finalized": True}])
    assert ("ZeroDivisionError: the original" in program.output()) == (ending == "exception")


def test_a_second_sigterm_does_not_wait_for_the_save(start, path):
    program = start("pending", True, "SIGTERM")
    program.let_end()
    until(program.output)
    os.kill(program.pids[0], signal.SIGTERM)
    assert program.wait() == [-signal.SIGTERM]
    assert not check_is_distributed_checkpoint(path)


@BOTH_MODES
@pytest.mark.parametrize("ending", ["return", "exception", "SIGTERM", "SIGKILL"])
def test_an_idle_worker_ends_with_the_program(start, path, persistent, ending):
    program = start("idle", persistent, ending)
    program.let_end()
    assert program.wait() == [STATUS[ending]]
    assert len(program.workers) == persistent
    assert (stored_step(path), program.reports()) == (1, [{"handler": False}])
    assert ending == "exception" or not program.output()


@BOTH_MODES
def test_a_save_that_fails_at_the_end_is_reported_beside_the_original(start, path, persistent):
    program = start("failing", persistent)
    assert program.wait() == [1]
    assert "ZeroDivisionError: the original" in program.output()
    assert f"Could not finish the save to {path}" in program.output()
    assert "on fire" in program.output()
    assert not folders(path) and not program.reports()


def test_a_request_that_was_never_scheduled_is_reported(start, path):
    program = start("unscheduled")
    assert program.wait() == [0]
    assert "never scheduled" in program.output()
    assert not folders(path)


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_sigterm_handler_decides(start, path, when):
    program = start("own_handler", when)
    assert program.wait() == [0]
    assert program.reports() == [{"handled": True}, {"went_on": True}, {"finalized": True}]


@pytest.mark.parametrize("where", ["thread", "atexit", "multiprocessing"])
def test_a_save_from_outside_the_main_script_is_committed(start, path, where):
    if where != "multiprocessing" and sys.version_info >= (3, 12):
        pytest.skip("Python may refuse to start a thread once the main one has ended")
    assert start("elsewhere", where).wait() == [0]
    assert stored_step(path) == 1


@BOTH_MODES
def test_a_forked_child_leaves_its_parents_saves_alone(start, path, tmp_path, persistent):
    program = start("forking", persistent)
    assert program.wait() == [0]
    assert program.reports() == [{"refused": True}, {"child_status": 0}, {"finalized": True}]
    assert (stored_step(path), stored_step(tmp_path / "other")) == (1, 2)


def test_a_busy_worker_ends_when_its_trainer_is_killed(start, path, tmp_path):
    program = start("killed_beside_a_loader")
    program.let_end()
    [worker] = program.workers
    try:
        assert program.wait() == [-signal.SIGKILL]
    finally:
        Gate(tmp_path, "loader").open()
    assert not is_running(worker)
    assert not check_is_distributed_checkpoint(path)


def test_the_worker_runs_the_scripts_code_but_not_the_script(start, path, tmp_path, starts):
    program = start("defined_in_the_script")
    assert program.wait() == [0]
    assert (program.reports(), lines(tmp_path / "log")) == ([{"ran": True}], ["strategy"])
    assert lines(starts) == ["started"]
    assert stored_step(path) == 1


@BOTH_MODES
def test_thirty_saves_use_no_more_than_two(start, persistent):
    program = start("thirty_saves", persistent)
    assert program.wait() == [0]
    before, _, second, *later, closed = program.reports()
    assert (len(later), len(second["buffers"]), len(second["processes"])) == (28, 1, 1 + persistent)
    for usage in later:
        assert usage["mb"] < second["mb"] + 6  # Less than one more copy of the state.
        assert usage | {"mb": 0} == second | {"mb": 0}
    assert closed | {"mb": 0} == before | {"mb": 0}
    assert closed["mb"] < later[-1]["mb"] - 8


def test_small_shared_memory_and_few_descriptors(tmp_path):
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*isolated, mount]).returncode:
        pytest.skip("this user may not make a mount namespace")
    command = [*isolated, f'{mount} && exec "$0" "$1" scarce', sys.executable, SCRIPT]
    subprocess.run(command, cwd=tmp_path, env=environment(tmp_path / "starts"), check=True)
    assert lines(tmp_path / "reports") == ['{"equal": true}'] * 2 + ['{"refused": true}']


@BOTH_MODES
@pytest.mark.parametrize("ending", ["return", "exception", "SIGTERM"])
def test_all_ranks_end_with_a_save_pending(start, path, persistent, ending):
    program = start("all_ranks_end", persistent, ending, size=2)
    if ending != "return":
        program.let_end()
    assert program.wait() == [STATUS[ending]] * 2
    assert (stored_step(path), program.reports()) == (1, [{"finalized": True}] * 2)


@BOTH_MODES
@pytest.mark.parametrize("culprit", [0, 1])
def test_one_rank_raises_while_the_other_is_in_a_collective(start, path, persistent, culprit):
    program = start("one_rank_raises", persistent, culprit, size=2)
    statuses = program.wait()
    assert statuses[culprit] == 1 and statuses[1 - culprit] != 0
    assert "ZeroDivisionError: the original" in program.output(culprit)
    assert f"Could not finish the save to {path}" in program.output(culprit)
    assert (stored_step(path), program.reports()) == (1, [])


def test_a_slow_rank_is_not_taken_for_a_stuck_one_at_the_end(start, path):
    program = start("slow_first_rank", size=2)
    assert program.wait() == [0, 0]
    assert (stored_step(path), program.reports()) == (1, [{"finalized": True}] * 2)


def test_a_silent_rank_does_not_keep_another_from_ending(start, path):
    program = start("frozen_rank", size=2)
    assert program.status(0) == 1
    assert "fell silent" in program.output(0)
    assert not check_is_distributed_checkpoint(path)


def test_async_save_lets_go_of_its_worker_with_the_process_group(start):
    program = start("group_is_destroyed", size=2)
    assert program.wait() == [0, 0]
    assert program.reports() == [{"workers": [1, 0], "buffers": 0}] * 2


@BOTH_MODES
def test_a_killed_run_resumes_and_matches_an_uninterrupted_one(start, path, tmp_path, persistent):
    whole_run = start("train", persistent, size=2, folder=tmp_path / "uninterrupted")
    assert whole_run.wait() == [0, 0]
    assert start("train", persistent, 10, size=2).wait() == [-signal.SIGKILL] * 2
    assert len(folders(path)) == 2  # Step 6's, and step 9's, which one rank never wrote.
    resumed_run = start("train", persistent, size=2)
    assert resumed_run.wait() == [0, 0]

    [expected], [resumed] = whole_run.reports(), resumed_run.reports()
    assert expected["losses"]["12"] < expected["losses"]["1"] / 10
    assert resumed["losses"] == {str(n): expected["losses"][str(n)] for n in range(7, 13)}
    assert resumed["weight"] == expected["weight"]
    assert len(folders(path)) == 1
