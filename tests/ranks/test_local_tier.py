"""The local tier. Hosts are folders, and `hosts` names the one that each rank sees."""

import errno
import logging
import shutil
import socket
import struct
from pathlib import Path
from unittest import mock

import pytest
import torch

import dist_ckpt
from dist_ckpt import CheckpointCorruptError, CheckpointingException, CheckpointManager, RunFolder
from dist_ckpt.background.buffers import BufferPool
from dist_ckpt.storage import local
from dist_ckpt.testing.samples import blank, matches, model_state
from tests.support.command import refused, run, run_json
from tests.support.helpers import flip, stored_step, warnings_of, whole


def manager_for(rank, folder, hosts, rooted=True, **options):
    options = {"local_every_steps": 2, "persistent": False, "timeout": 30} | options
    options |= {"every_steps": 6} if rooted else {"run_id": options.get("run_id", "job")}
    root = folder / "root" if rooted else None
    return CheckpointManager(root, local_dir=folder / hosts[rank], **options)


def train(rank, folder, hosts, steps, resume=False, **options):
    with manager_for(rank, folder, hosts, **options) as manager:
        if resume:
            manager.restore(blank(model_state(rank, len(hosts))))
        saved = [n for n in steps if manager.save(n, model_state(rank, len(hosts), n))]
    return saved, list(map(str, manager.failures))


def restore(rank, folder, hosts, step=None, **options):
    """The step, the line that says which tier served, and the warnings."""
    state, lines = blank(model_state(rank, len(hosts))), []
    with (
        manager_for(rank, folder, hosts, **options) as manager,
        mock.patch.object(logging.getLogger("dist_ckpt"), "info", lambda *a: lines.append(a)),
    ):
        step, notes = warnings_of(manager.restore, state, step=step)
    if step is not None:
        assert state["step"] == step
        assert matches(data_of(state), model_state(rank, len(hosts), step))
    return step, "".join(own[2] for own in lines if "is restored from" in own[0]), notes


def data_of(value):
    if isinstance(value, dist_ckpt.ShardedTensor | dist_ckpt.ShardedObject):
        return value.data
    if isinstance(value, dict):
        return {key: data_of(own) for key, own in value.items()}
    return [data_of(own) for own in value] if isinstance(value, list) else value


def local_steps(host):
    return sorted(int(own.name.split(".")[0][5:]) for own in host.glob("run-*/step-*"))


def data_file(host, step, kind):
    return max(host.glob(f"run-*/step-{step}.*/{kind}/*/*.distcp*"), key=lambda f: f.stat().st_size)


@pytest.fixture
def trained(ranks, tmp_path):
    """Steps 8 and 10 on three hosts, and step 6 in the root."""
    results = ranks(3).run(train, tmp_path, "abc", range(1, 12))
    assert results == [([2, 4, 6, 8, 10], [])] * 3
    return tmp_path


def test_each_tier_keeps_its_steps(trained):
    assert [local_steps(trained / host) for host in "abc"] == [[8, 10]] * 3
    assert [saved.step for saved in RunFolder(trained / "root").scan()] == [6]
    assert stored_step(trained / "root/step-6") == 6


@pytest.mark.parametrize("hosts", ["abc", "cab", "ab", "bc", "ca", "bxc", "aacc", "cbax"])
def test_the_newest_step_loads_on_any_hosts_that_have_it_between_them(ranks, trained, hosts):
    step, tier, notes = ranks(len(hosts)).run(restore, trained, hosts)[0]
    assert (step, notes) == (10, []) and "local tier" in tier


@pytest.mark.parametrize("hosts", ["a", "bx", "cx"])
def test_the_root_serves_when_too_many_hosts_are_lost(ranks, trained, hosts):
    step, tier, notes = ranks(len(hosts)).run(restore, trained, hosts)[0]
    assert (step, tier) == (6, "the root")
    assert "step 10 cannot be used" in notes[0]


def test_with_two_hosts_each_reads_only_its_own_disk(ranks, tmp_path):
    ranks(4).run(train, tmp_path, "aabb", [2], persistent=True)
    assert "(0 of" in ranks(4).run(restore, tmp_path, "abab")[0][1]
    assert restore(0, tmp_path, "b")[0] == 2


def test_a_newer_step_of_the_root_and_a_named_step_win(ranks, trained):
    assert ranks(3).run(restore, trained, "abc", 8)[0][0] == 8
    assert ranks(3).run(restore, trained, "abc", 6)[0][:2] == (6, "the root")
    dist_ckpt.save(model_state(0, 1, 12), trained / "root/step-12")
    assert ranks(3).run(restore, trained, "abc")[0][:2] == (12, "the root")


@pytest.mark.parametrize(
    "damaged, expected",
    [
        (["a own", "b own", "c own"], 10),
        (["a copies", "b copies", "c copies"], 10),
        (["a own", "c copies"], 10),
        (["a own", "b copies"], 8),
    ],
    ids=str,
)
def test_a_damaged_file_gives_way_to_its_copy_and_then_to_an_older_step(
    ranks, trained, damaged, expected
):
    for host, kind in map(str.split, damaged):
        flip(data_file(trained / host, 10, kind), 700)
    assert {own[0] for own in ranks(3).run(restore, trained, "abc")} == {expected}


@pytest.mark.parametrize("name", ["*/index", "*/common.pt", "common.pt", ".metadata"])
@pytest.mark.parametrize("harm", [lambda file: flip(file, 90), lambda f: f.write_bytes(b"")])
def test_damaged_metadata_gives_way_to_its_copy(ranks, trained, name, harm):
    harm(next(trained.glob(f"a/run-*/step-10.*/own/{name}")))
    assert ranks(3).run(restore, trained, "abc")[0][0] == 10


def test_another_runs_files_are_never_restored(ranks, trained):
    shutil.move(trained / "root", trained / "first")
    assert ranks(3).run(restore, trained, "abc")[0][0] is None
    shutil.rmtree(trained / "root")
    shutil.copytree(trained / "first", trained / "other/root")
    for host in "abc":
        (trained / "other" / host).symlink_to(trained / host)
    assert ranks(3).run(restore, trained / "other", "abc")[0][:2] == (6, "the root")


def roll_back(rank, folder, hosts, step, **options):
    with manager_for(rank, folder, hosts, **options) as manager:
        manager.rollback(step)


def test_steps_that_were_rolled_back_are_never_restored(ranks, trained):
    run("rollback", trained / "root", 6)
    assert ranks(3).run(restore, trained, "abc")[0][0] == 6
    ranks(3).run(train, trained, "abc", [8], resume=True)
    assert ranks(3).run(restore, trained, "abc")[0][0] == 8
    assert local_steps(trained / "a") == [8]


def test_a_rollback_may_go_to_a_local_step_and_gather_follows_it(ranks, trained):
    ranks(3).run(roll_back, trained, "abc", 8)
    gathered = run_json("gather", trained / "a", trained / "b", trained / "out")
    assert gathered["step"] == 8 and "has a root" in gathered["notes"][0]
    assert ranks(3).run(restore, trained, "abc")[0][0] == 8


@pytest.mark.parametrize("rooted", [True, False])
def test_a_restart_warns_of_the_run_that_was_abandoned(tmp_path, rooted):
    train(0, tmp_path, "a", range(1, 11), rooted=rooted)
    with manager_for(0, tmp_path, "a", rooted=rooted) as manager:
        manager.save(4, model_state(0, 1, 4))
    step, _, [warning] = restore(0, tmp_path, "a", rooted=rooted)
    assert step == 10 and "roll back to step 4" in warning
    roll_back(0, tmp_path, "a", 4, rooted=rooted)
    assert restore(0, tmp_path, "a", rooted=rooted)[::2] == (4, [])


def test_a_local_step_that_has_diverged_ends_the_run(tmp_path):
    state = {"w": whole("w", torch.tensor([float("nan")]))}
    manager = manager_for(0, tmp_path, "a", require_finite=True)
    with pytest.raises(CheckpointingException, match="'w'"), manager:
        manager.save(2, state)
    with manager_for(0, tmp_path, "a", require_finite=True, on_failure="continue") as manager:
        manager.save(2, state)
    assert len(manager.failures) == 1


def test_without_a_root_a_host_that_missed_a_rollback_does_not_undo_it(ranks, tmp_path):
    ranks(2).run(train, tmp_path, "ab", [2, 4], rooted=False)
    with pytest.raises(dist_ckpt.CheckpointNotFoundError, match="step 3"):
        roll_back(0, tmp_path, "a", 3, rooted=False)
    roll_back(0, tmp_path, "a", 2, rooted=False)
    assert ranks(2).run(restore, tmp_path, "ba", rooted=False)[0][0] == 2
    assert restore(0, tmp_path, "b", rooted=False)[0] == 2
    assert restore(0, tmp_path, "b", rooted=False, run_id="other")[0] is None


def test_without_a_root_a_lost_step_is_an_error_and_no_fresh_start(ranks, tmp_path):
    ranks(3).run(train, tmp_path, "abc", [2], rooted=False)
    for host in "abc":
        with pytest.raises(CheckpointCorruptError, match="step 2 cannot be used"):
            restore(0, tmp_path, host, rooted=False)


def with_a_full_disk(rank, folder, hosts, full, kind, **options):
    """Rank `full` can write no data file of that kind for steps 4 and 6."""
    real = local.LocalStore.create

    def create(store, name, size_hint=0):
        path = store.path(name)
        is_hit = (
            f"/{kind}/" in path and ".distcp" in path and ("step-4." in path or "step-6." in path)
        )
        if rank == full and is_hit:
            raise dist_ckpt.CheckpointStorageError(OSError(errno.ENOSPC, "No space left"))
        return real(store, name, size_hint)

    with mock.patch.object(local.LocalStore, "create", create):
        return train(rank, folder, hosts, [2, 4, 6], **options)


@pytest.mark.parametrize("kind", ["own", "copies"])
def test_a_full_disk_costs_only_its_local_saves(ranks, tmp_path, kind):
    for saved, failures in ranks(2).run(with_a_full_disk, tmp_path, "ab", 1, kind):
        assert saved == [2, 4, 6]
        assert ["No space left" in failure for failure in failures] == [True, True]
    assert stored_step(tmp_path / "root/step-6") == 6
    assert local_steps(tmp_path / "a") == [2, 6]
    assert restore(0, tmp_path, "b", 2)[0] == 2


def test_without_a_root_a_failure_follows_on_failure(ranks, tmp_path):
    arguments = (with_a_full_disk, tmp_path, "ab", 0, "own")
    assert "step 4 failed" in ranks(2).fail(CheckpointingException, *arguments, rooted=False)
    results = ranks(2).run(*arguments, rooted=False, on_failure="continue")
    assert [len(failures) for _, failures in results] == [2, 2]
    assert ranks(2).run(restore, tmp_path, "ab", rooted=False)[0][0] == 2


def with_a_silent_peer(rank, folder):
    with manager_for(rank, folder, "ab") as manager:
        manager.save(2, model_state(rank, 2, 2))
        manager.wait()
        if rank:
            manager._local._hosts.close()
        manager.save(6, model_state(rank, 2, 6))
    return list(map(str, manager.failures))


def test_a_peer_that_does_not_answer_costs_only_its_local_save(ranks, tmp_path):
    for [failure] in ranks(2).run(with_a_silent_peer, tmp_path):
        assert "does not answer" in failure
    assert stored_step(tmp_path / "root/step-6") == 6


def test_a_step_that_is_due_in_both_tiers_is_staged_once(tmp_path):
    with mock.patch.object(
        BufferPool, "acquire", autospec=True, side_effect=BufferPool.acquire
    ) as spy:
        train(0, tmp_path, "a", [6], strategy="zarr")
    assert spy.call_count == 1
    assert stored_step(tmp_path / "root/step-6") == 6
    assert "local tier" in restore(0, tmp_path, "a")[1]


def ask_the_peer(rank, folder):
    """What a request brings: with and without the secret, in and outside the run's folder."""

    def ask(secret, name):
        with socket.create_connection(hosts.all[1 - rank].address, 10) as connection:
            try:
                connection.sendall(secret + struct.pack("<QQH", 0, 1, len(name)) + name.encode())
                return connection.recv(1)
            except ConnectionError:
                return b""

    with manager_for(rank, folder, "ab") as manager:
        manager.save(2, model_state(rank, 2, 2))
        manager.wait()
        hosts, other = manager._local._hosts, folder / "ba"[rank]
        [run_folder] = other.glob("run-*")
        name = str(data_file(other, 2, "own").relative_to(run_folder))
        (other / "private").write_text("text")
        (run_folder / "link").symlink_to(other / "private")
        outside = ["../private", str(other / "private"), "link"]
        replies = [ask(hosts._secret, own) for own in (name, *outside)] + [ask(bytes(32), name)]
        torch.distributed.barrier()
    return replies


def test_a_peer_serves_only_this_run_and_only_this_job(ranks, tmp_path):
    assert ranks(2).run(ask_the_peer, tmp_path) == [[b"+", b"-", b"-", b"-", b""]] * 2


def test_gather_makes_an_ordinary_checkpoint(trained):
    a, b, c = (trained / host for host in "abc")
    flip(data_file(b, 10, "own"), 700)
    assert run_json("gather", b, c, trained / "out")["step"] == stored_step(trained / "out") == 10
    found = run_json("gather", a, b, trained / "older")
    assert found["step"] == stored_step(trained / "older") == 8
    assert "Step 10 cannot be used" in found["notes"][0]
    run("gather", *trained.glob("?/run-*"), trained / "named", "--step", 8)
    assert stored_step(trained / "named") == 8
    assert "exists and holds" in refused("gather", a, b, trained / "out")
    assert "they have 8, 10" in refused("gather", a, b, trained / "none", "--step", 3, code=3)
    assert "No step is whole" in run("gather", a, trained / "none", code=None).output
    assert not list((trained / "none").glob("*"))


@pytest.mark.parametrize(
    "root, options, complaint",
    [
        (None, {"local_dir": "d"}, "local_dir and run_id"),
        (None, {"local_dir": "d", "run_id": "../x"}, "run_id must be"),
        (None, {"local_dir": "d", "run_id": "x", "keep_last": 2}, "need a root"),
        ("r", {"local_dir": "d", "run_id": "x"}, "a root keeps its own id"),
        ("r", {"local_every_steps": 2}, "go with local_dir"),
        ("r", {"local_dir": "memory://d"}, "a folder of this host"),
        ("r", {"local_dir": "d", "local_copies": 0}, "local_copies must be"),
    ],
)
def test_options_that_make_no_sense(root, options, complaint):
    with pytest.raises(CheckpointingException, match=complaint):
        CheckpointManager(root, **options)


def test_the_frozen_folders_of_two_hosts(tmp_path):
    """Two ranks saved `state_at(2)`, without a root. Each host holds the whole step."""
    for host in "ab":
        shutil.copytree(Path(__file__).parents[1] / "data/local_tier_1" / host, tmp_path / host)
        state = {"w": whole("w", torch.zeros(128))}
        with manager_for(0, tmp_path, host, rooted=False) as manager:
            assert manager.restore(state) == 2
        assert state["w"].data.eq(2).all() and state["n"] == 2
