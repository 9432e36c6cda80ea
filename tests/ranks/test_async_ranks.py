"""Asynchronous saves on several ranks."""

import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import (
    AsyncCallsQueue,
    AsyncRequest,
    CheckpointingException,
    CheckpointTimeoutError,
    FileSystemAsyncWriter,
)
from dist_ckpt.testing.samples import blank, matches, model_state
from tests.support.async_support import Gate, Scripted, append, buffers, die, fail, lines, until
from tests.support.helpers import folders, save_step, stored_step, whole
from tests.support.ranks import DIED, Ranks

pytestmark = pytest.mark.parametrize("persistent", [False, True], ids=["thread", "process"])


def state_of(step):
    return model_state(dist.get_rank(), dist.get_world_size(), step)


def request_for(path, step, actions=None, **options):
    strategy = Scripted(actions or {})
    return dist_ckpt.save(state_of(step), path, strategy, async_sharded_save=True, **options)


def train_and_save(rank, persistent, root):
    sums, finalized = [], []
    with AsyncCallsQueue(persistent) as queue:
        step = 0
        while step < 20 or queue.get_num_unfinalized_calls():
            total = torch.full((1000,), float(step + rank))
            reduction = dist.all_reduce(total, async_op=True)
            if step < 20:
                request = request_for(root / str(step), step)
                request.add_finalize_fn(dist.barrier)
                queue.schedule_async_request(request)
            finalized.append(queue.maybe_finalize_async_calls())
            reduction.wait()
            sums.append(total.unique().item())
            step += 1
    return sums, finalized


def test_twenty_saves_among_the_trainers_own_collectives(ranks, persistent, tmp_path):
    first, *others = ranks(3).run(train_and_save, persistent, tmp_path)
    sums, finalized = first
    assert others == [first, first]  # So each save was finalized at the same step on all.
    assert sums == [3 * step + 3 for step in range(len(sums))]
    assert [number for numbers in finalized for number in numbers] == list(range(20))
    assert [stored_step(tmp_path / str(step)) for step in range(20)] == list(range(20))


def count_collectives(rank, persistent, path):
    dist.barrier()
    before = dist.group.WORLD._get_sequence_number_for_group()
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        writer.warm_up(state_of(1))
        until(writer.save(state_of(1), path).done)
        writer.save(state_of(2), path)
    ours = dist.group.WORLD._get_sequence_number_for_group() - before
    dist.barrier()
    return ours, dist.group.WORLD._get_sequence_number_for_group() - before


def test_the_training_group_is_never_used(ranks, persistent, path):
    for ours, with_a_barrier in ranks(2).run(count_collectives, persistent, path):
        assert ours == 0 < with_a_barrier
    assert stored_step(path) == 2


def poll_while_one_is_slow(rank, persistent, path, gate, polled):
    with AsyncCallsQueue(persistent) as queue:
        queue.schedule_async_request(request_for(path, 1, {1: gate.wait}))
        gate.await_arrival()
        if rank == 1:
            polled.wait()  # So rank 0's polls cannot have waited for this rank's.
        answers = [queue.maybe_finalize_async_calls() for _ in range(100)]
        visible = dist_ckpt.check_is_distributed_checkpoint(path)
        polled.open()
        dist.barrier()
        gate.open()
    return any(answers), visible


def test_a_poll_waits_for_no_rank_and_the_commit_for_all(ranks, persistent, path, tmp_path):
    gates = Gate(tmp_path), Gate(tmp_path, "polled")
    assert ranks(2).run(poll_while_one_is_slow, persistent, path, *gates) == [(False, False)] * 2
    assert stored_step(path) == 1


def poll_at_own_pace(rank, persistent, path):
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        for step in range(3):
            handle = writer.save(state_of(step), path)
            if rank == step:
                handle.result()
            while not handle.done():
                time.sleep(0.003 * rank)


def test_ranks_may_poll_at_their_own_pace_or_block(ranks, persistent, path):
    ranks(3).run(poll_at_own_pace, persistent, path)
    assert stored_step(path) == 2


def fail_then_save_again(rank, persistent, path, actions, blocking):
    seen = []
    with AsyncCallsQueue(persistent) as queue:
        request = request_for(path, 2, actions)
        request.add_finalize_fn(partial(seen.append, "finalized"))
        queue.schedule_async_request(request)
        with pytest.raises(CheckpointingException) as caught:
            while not queue.maybe_finalize_async_calls(blocking):
                dist.barrier()
        dist.barrier()
        seen.append((dist_ckpt.load_common_state_dict(path)["step"], len(folders(path))))
        queue.schedule_async_request(request_for(path, 3))
    return str(caught.value), seen


@pytest.mark.parametrize(("culprit", "blocking"), [(0, True), (1, False)])
def test_a_failed_write_raises_on_every_rank(ranks, persistent, path, tmp_path, culprit, blocking):
    # The other rank's storage never answers, so only the news of the failure can end its wait.
    gate = Gate(tmp_path)
    fault, cause = (die, "died") if persistent and culprit else (fail, "on fire")
    actions = {culprit: fault, 1 - culprit: gate.wait}
    ranks(2).run(save_step, 2, path, 1)
    started = time.monotonic()
    first, second = ranks(2).run(fail_then_save_again, persistent, path, actions, blocking)
    gate.open()
    assert time.monotonic() - started < 30
    message, seen = first
    assert second == first
    assert f"save to {path}" in message and f"rank {culprit}" in message and cause in message
    assert seen == [(1, 1)]
    assert stored_step(path) == 3


def save_and_wait(rank, persistent, path, actions, **options):
    with AsyncCallsQueue(persistent) as queue:
        queue.schedule_async_request(request_for(path, 2, actions, **options))


def test_stalled_storage_times_out_on_every_rank(ranks, persistent, path, tmp_path):
    gate = Gate(tmp_path)
    ranks(2).fail(
        CheckpointTimeoutError, save_and_wait, persistent, path, {1: gate.wait}, timeout=2
    )
    gate.open()
    assert not dist_ckpt.check_is_distributed_checkpoint(path)


def lose_a_rank(rank, persistent, path, gate):
    with AsyncCallsQueue(persistent) as queue:
        queue.schedule_async_request(request_for(path, 2, {1: gate.wait}))
        if rank == 1:
            gate.await_arrival()
            die()
        until(queue.maybe_finalize_async_calls)


def test_polling_reports_a_rank_that_died(persistent, path, tmp_path):
    dist_ckpt.save(model_state(0, 1, 1), path)
    with Ranks(2) as world:
        world.start(lose_a_rank, persistent, path, Gate(tmp_path))
        (_, (error, _)), (_, fate) = world.collect()
    assert fate == DIED
    assert isinstance(error, CheckpointingException) and "rank 1 died" in str(error)
    assert stored_step(path) == 1


def abort_on_one_rank(rank, persistent, path, gate):
    queue = AsyncCallsQueue(persistent)
    queue.schedule_async_request(request_for(path, 1, {1: gate.wait}))
    try:
        queue.close(abort=rank == 1)
    except CheckpointingException as error:
        return str(error)


def test_an_abort_on_one_rank_is_an_error_on_the_others(ranks, persistent, path, tmp_path):
    gate = Gate(tmp_path)
    message, nothing = ranks(2).run(abort_on_one_rank, persistent, path, gate)
    gate.open()
    assert "Rank 1 gave up" in message and nothing is None
    assert not dist_ckpt.check_is_distributed_checkpoint(path)


def run_own_requests(rank, persistent, file):
    with AsyncCallsQueue(persistent) as queue:
        finalizers = [partial(append, file, f"finalized {rank}")]
        queue.schedule_async_request(AsyncRequest(append if rank else None, (file, 1), finalizers))
        queue.schedule_async_request(AsyncRequest(None, (), [fail] if rank else []))


def test_users_requests_finalize_and_fail_together(ranks, persistent, tmp_path):
    file = tmp_path / "log"
    message = ranks(2).fail(CheckpointingException, run_own_requests, persistent, file)
    assert "rank 1 while running finalizers" in message
    assert lines(file)[0] == "1"
    assert sorted(lines(file)[1:]) == ["finalized 0", "finalized 1"]


def save_twice_then_use(rank, persistent, path):
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        writer.save(state_of(1), path)
        writer.save(state_of(2), path)
        with pytest.raises(CheckpointingException, match="finalize it on all ranks first"):
            dist_ckpt.remove_sharded_tensors(path, "rows")
        assert matches(dist_ckpt.load(blank(state_of(0)), path), state_of(2))
        assert writer.poll() == 0
        writer.save(state_of(3), path)
        dist_ckpt.save(state_of(4), path)


def test_operations_on_one_path_happen_in_order(ranks, persistent, path):
    ranks(2).run(save_twice_then_use, persistent, path)
    assert (stored_step(path), len(folders(path))) == (4, 1)


def stage_replicas(rank, persistent, path):
    state = {n: whole(str(n), torch.ones(1 << 20), replica_id=rank) for n in range(6)}
    AsyncCallsQueue().close()  # So that no idle buffer is left to reuse.
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        return writer.save(state, path).result().nbytes, sum(buffers().values())


def test_a_rank_stages_only_its_share_of_replicated_state(ranks, persistent, path):
    for written, staged in ranks(2).run(stage_replicas, persistent, path):
        assert written == 12 << 20
        assert written <= staged <= 14 << 20


def fail_to_stage(rank, persistent, path):
    def refuse(*_):
        raise OSError("Cannot allocate memory")

    AsyncCallsQueue().close()
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(os, "posix_fallocate", refuse)
            with pytest.raises(CheckpointingException, match=r"rank 1.*lower max_in_flight"):
                writer.save(state_of(1), path)
        writer.save(state_of(2), path, max_in_flight=1)
    return buffers()


def test_a_shortage_of_memory_on_one_rank_raises_on_all(ranks, persistent, path):
    assert ranks(2).run(fail_to_stage, persistent, path) == [{}, {}]
    assert (stored_step(path), len(folders(path))) == (2, 1)
