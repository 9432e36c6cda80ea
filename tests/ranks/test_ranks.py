"""Failures, absences and deaths of ranks end alike on all of them."""

import os
import pickle
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointStorageError, CheckpointTimeoutError
from dist_ckpt.distributed.communicator import StoreCommunicator
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.testing.samples import model_state
from tests.support.helpers import folders, loads_as, part, save_step, stored_step, whole
from tests.support.ranks import DIED, Ranks


def boom(*args, **kwargs):
    raise ZeroDivisionError("boom")


class FailingIn(TorchDistSaveShardedStrategy):
    def __init__(self, method):
        super().__init__()
        setattr(self, method, boom)


def fail_somewhere(rank, path, where, culprit):
    def factory(key, **functions):
        good = {
            "build_fn": lambda key, t, *_: whole(key, t, replica_id=rank),
            "merge_fn": lambda t: t,
        }
        return dist_ckpt.ShardedTensorFactory(
            key, torch.ones(2), **good | (functions if rank == culprit else {})
        )

    if where == "merge_fn":
        dist_ckpt.load(
            {"f": factory("wide", merge_fn=boom, build_fn=lambda *_: wide(rank))}
            if rank == culprit
            else {"f": wide(rank)},
            path,
        )
    elif where == "build_fn":
        dist_ckpt.save({"f": factory("f", build_fn=boom)}, path)
    elif where == "hook":
        hook = boom if rank == culprit else dict
        save_step(rank, 3, path, 1, preprocess_common_before_consistancy_check=hook)
    else:
        save_step(rank, 3, path, 1, strategy=FailingIn(where) if rank == culprit else None)


def wide(rank):
    return whole("wide", torch.zeros(300, 200), replica_id=rank)


def save_as(rank, size, path, step, **options):
    save_step(rank, size, path, step, **options)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("where", ["build_fn", "merge_fn", "hook", "write"])
def test_one_ranks_error_is_raised_on_all(ranks, path, where, culprit):
    ranks(3).run(save_as, 3, path, 0)
    message = ranks(3).fail(CheckpointingException, fail_somewhere, path, where, culprit)
    assert f"rank {culprit}" in message
    assert "ZeroDivisionError: boom" in message
    assert stored_step(path) == 0
    assert len(folders(path)) == 1
    ranks(3).run(save_as, 3, path, 2)
    assert stored_step(path) == 2


def test_the_coordinators_error_is_raised_on_all(ranks, path):
    assert "boom" in ranks(3).fail(CheckpointingException, fail_somewhere, path, "build_index", 0)
    assert not dist_ckpt.check_is_distributed_checkpoint(path)


def disagree(rank, path, how):
    if how == "call" and rank == 1:
        dist_ckpt.load({}, path)
    options = {"timeout": "soon"} if how == "timeout" else {"check_replicas": True}
    save_step(rank, 2, path, 0, **(options if rank == 1 else {}))


@pytest.mark.parametrize(
    ("how", "expected"),
    [("call", "same calls"), ("timeout", "timeout must be"), ("option", "same check_replicas")],
)
def test_ranks_that_disagree_are_told(ranks, path, how, expected):
    assert expected in ranks(2).fail(CheckpointingException, disagree, path, how)


def save_without(rank, path, absent, late):
    message = None
    dist.barrier()  # So that no other rank is late.
    if rank == absent and late:
        dist.barrier()
    if rank != absent or late:
        with pytest.raises(CheckpointTimeoutError) as caught:
            save_step(rank, 3, path, 0, timeout=1.5)
        message = str(caught.value)
    if not (rank == absent and late):
        dist.barrier()
    return message


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("absent", "first_call"), [(0, True), (2, True), (0, False), (1, False)])
def test_an_absent_rank_is_named_and_the_next_call_works(path, absent, first_call, late):
    with Ranks(3) as world:
        if not first_call:
            world.run(save_as, 3, path / "first", 0)
        messages = world.run(save_without, path / "failed", absent, late)
        for message in messages[:absent] + messages[absent + 1 :]:
            assert f"while preparing to save: no answer from rank {absent}." in message
        assert not dist_ckpt.check_is_distributed_checkpoint(path / "failed")
        world.run(save_as, 3, path / "next", 1, timeout=20)
    assert stored_step(path / "next") == 1


def skip_one_save(rank, path):
    save_step(rank, 2, path, 0)
    if rank == 0:
        with pytest.raises(CheckpointTimeoutError):
            save_step(rank, 2, path, 1, timeout=0.5)
    dist.barrier()
    if rank == 1:  # It is taken for a latecomer to the save that it skipped.
        with pytest.raises(CheckpointTimeoutError):
            save_step(rank, 2, path, 2)
    save_step(rank, 2, path, 2 + rank)


def test_a_rank_that_fell_one_call_behind_does_not_mix_two_steps(path):
    with Ranks(2) as world:
        assert "different steps" in world.fail(CheckpointingException, skip_one_save, path)
    assert stored_step(path) == 0


def planning_traffic(rank, path, count):
    """The bytes that this rank sends in a repeated save, up to the start of writing."""
    state = {n: part(f"w{n}", (2, 2), 0, rank, 2) for n in range(count)}
    dist_ckpt.save(state, path)
    sent, put = [], StoreCommunicator.put

    def counting_put(self, key, value):
        if not (isinstance(value, tuple) and value[0] == "writing"):
            sent.append(len(pickle.dumps(value)))
        return put(self, key, value)

    with mock.patch.object(StoreCommunicator, "put", counting_put):
        dist_ckpt.save(state, path)
    return sum(sent)


def test_planning_a_repeated_save_costs_the_same_for_any_number_of_tensors(ranks, path):
    few, many = (ranks(2).run(planning_traffic, path, count) for count in (1, 500))
    assert few == many and 0 < max(many) < 2000


class Dying(TorchDistSaveShardedStrategy):
    def write(self, job):
        os.kill(os.getpid(), 9)


def die_while_writing(rank, path, victim):
    save_step(rank, 3, path, 1, strategy=Dying() if rank == victim else None)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_is_noticed_long_before_the_deadline(path, victim):
    dist_ckpt.save(model_state(0, 1), path)
    with Ranks(3) as world:
        world.start(die_while_writing, path, victim)
        replies = [value for _, value in world.collect(deadline=30)]
    assert replies.pop(victim) == DIED
    for error, _ in replies:
        assert isinstance(error, CheckpointingException)
        assert f"rank {victim}" in str(error)
    assert stored_step(path) == 0


def interrupt(*args):
    raise KeyboardInterrupt


def save_interrupted(rank, path):
    hook = interrupt if rank == 1 else None
    with pytest.raises(KeyboardInterrupt if rank == 1 else CheckpointingException) as caught:
        save_step(rank, 2, path, 0, preprocess_common_before_consistancy_check=hook)
    return str(caught.value)


def test_an_interrupt_on_one_rank_frees_the_others(ranks, path):
    ranks(2).run(save_as, 2, path, 0)
    assert "Rank 1 gave up: KeyboardInterrupt" in ranks(2).run(save_interrupted, path)[0]
    ranks(2).run(save_as, 2, path, 1)


def save_in_subgroups(rank, path):
    groups = [dist.new_group([1, 3]), dist.new_group([0, 2])]
    if rank % 2 == 0:
        total = torch.ones(1)
        dist.all_reduce(total, group=groups[1])
        with pytest.raises(CheckpointingException, match="this rank belongs to"):
            dist_ckpt.save({}, path, process_group=groups[0])
        return total.item() == 2
    state = model_state(rank // 2, 2)
    counts = [group._get_sequence_number_for_group() for group in (dist.group.WORLD, groups[0])]
    dist_ckpt.save(state, path, process_group=groups[0], timeout=20)
    loaded = loads_as(state, path, process_group=groups[0], timeout=20)
    assert counts == [
        group._get_sequence_number_for_group() for group in (dist.group.WORLD, groups[0])
    ]
    return loaded


def test_a_subgroup_saves_while_the_others_do_something_else(ranks, path):
    assert all(ranks(4).run(save_in_subgroups, path))
    assert stored_step(path) == 0


def read_alone(rank, path):
    if rank == 1:
        assert dist_ckpt.check_is_distributed_checkpoint(path)
        assert dist_ckpt.load_common_state_dict(path) == {"step": 0}
        dist_ckpt.remove_sharded_tensors(path, "co")
        return set(dist_ckpt.load_plain_tensors(path)), set(dist_ckpt.load_sharded_metadata(path))
    return None


def test_local_functions_need_no_other_rank(ranks, path):
    ranks(2).run(save_as, 2, path, 0)
    tensors = {"rows", "flat", "wide"}
    assert ranks(2).run(read_alone, path)[1] == (tensors, tensors | {"notes/shard_0_1"})


def save_to_own_disk(rank, root):
    (root / f"node{rank}").mkdir(exist_ok=True)
    os.chdir(root / f"node{rank}")
    try:
        save_step(rank, 2, "checkpoint", 0, timeout=4)
    finally:
        os.chdir("/")


def test_a_directory_that_is_not_shared_is_detected(ranks, tmp_path):
    message = ranks(2).fail(CheckpointStorageError, save_to_own_disk, tmp_path)
    assert "rank 1" in message and "shared directory" in message
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def lagging(function, until):
    def call(name, *args, **kwargs):
        if "save-" in str(name) and time.monotonic() < until:
            raise FileNotFoundError(name)
        return function(name, *args, **kwargs)

    return call


def with_late_files(rank, path):
    def lag():
        until = time.monotonic() + 0.5 * rank
        return mock.patch.multiple(os, stat=lagging(os.stat, until), open=lagging(os.open, until))

    with lag():
        save_step(rank, 2, path, 0)
    with lag():
        return loads_as(model_state(rank, 2), path)


def test_files_that_appear_late_on_some_ranks_are_waited_for(ranks, path):
    assert all(ranks(2).run(with_late_files, path))


def test_storage_that_stalls_ends_in_a_timeout_and_never_commits(path, monkeypatch):
    dist_ckpt.save(model_state(0, 1), path)
    released, real, before = threading.Event(), os.writev, set(threading.enumerate())
    monkeypatch.setattr(os, "writev", lambda *args: released.wait() and real(*args))
    with pytest.raises(CheckpointTimeoutError, match="did not answer"):
        save_step(0, 1, path, 1, timeout=0.5)
    released.set()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert stored_step(path) == 0


def keys_after_saves(rank, path):
    counts = []
    for step in range(4):
        save_step(rank, 2, path, step)
        assert loads_as(model_state(rank, 2, step), path)
        dist.barrier()
        counts.append(dist.distributed_c10d._get_process_group_store(dist.group.WORLD).num_keys())
        dist.barrier()
    return counts


def test_calls_leave_nothing_in_the_groups_store(ranks, path):
    assert len(set(ranks(2).run(keys_after_saves, path)[0])) == 1


def save_long_keys(rank, path):
    keys = [f"{rank}.{n}." + "x" * 100_000 for n in range(90)]
    state = {n: whole(key, torch.tensor(n)) for n, key in enumerate(keys)}
    dist_ckpt.save(state, path)
    return loads_as(state, path)


def test_a_layout_larger_than_the_stores_limit(ranks, path):
    assert all(ranks(2).run(save_long_keys, path))


def test_a_group_that_met_through_a_file(path, tmp_path):
    with Ranks(2, f"file://{tmp_path}/meeting") as world:
        world.run(save_as, 2, path, 3)
    assert stored_step(path) == 3
