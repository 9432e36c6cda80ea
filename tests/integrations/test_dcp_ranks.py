"""`dist_ckpt.dcp` on several ranks, with stock DCP on the other side."""

import os
import signal
import threading
import time
from contextlib import ExitStack, nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dist_ckpt
import dist_ckpt.dcp as dcp
from tests.support.async_support import DEADLINE, Gate, buffers, until
from tests.support.dcp_support import (
    EVERY_WAY,
    LIBRARIES,
    QUIET_STOCK,
    Holder,
    before_each_data_file,
    frozen,
    is_ours,
    no_space,
    stock,
)
from tests.support.helpers import folders, needs_full_fsdp2, warnings_of
from tests.support.ranks import DIED, Ranks

pytestmark = [QUIET_STOCK, needs_full_fsdp2]
UNTIL_THE_END = ExitStack()


class App:
    """The `Stateful` of PyTorch's own tutorial."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 2))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 + seed)

    def train(self):
        self.model(torch.linspace(0, 1, 10).reshape(2, 5)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        given = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **given)


def train_and_save(rank, writer, path):
    app = App(0)
    app.train()
    app.train()
    LIBRARIES[writer].save({"app": app}, checkpoint_id=path)
    saved = frozen(app.state_dict())
    app.train()
    return saved, frozen(app.state_dict())


def resume(rank, reader, path):
    LIBRARIES[reader].load({"app": (app := App(1))}, checkpoint_id=path)
    loaded = frozen(app.state_dict())
    app.train()
    return loaded, frozen(app.state_dict())


@EVERY_WAY
def test_fsdp2_resumes_exactly_and_under_another_layout(ranks, path, writer, reader):
    saved = ranks(2).run(train_and_save, writer, path)
    assert is_ours(path) == (writer == "ours")
    assert ranks(2).run(resume, reader, path) == saved
    assert [loaded for loaded, _ in ranks(4).run(resume, reader, path)] == [saved[0][0]] * 4


def own_keys(rank, n):
    """A loader's entry for each rank, a pipeline stage's layer, and a list that they share."""
    return {
        "loader": Holder(
            {f"dp_rank_{rank}": {"at": n * rank + n, "rng": torch.full((2,), n + rank)}}
        ),
        "layers": {
            f"{rank}": {"w": torch.full((3,), n - rank), "list": [torch.tensor(n), n + rank]}
        },
        **({"last": (n, "stage")} if rank else {}),
        "step": n,
    }


def save_own_keys(rank, writer, path):
    metadata = LIBRARIES[writer].save(own_keys(rank, 5), checkpoint_id=path)
    return metadata.planner_data


def loads_keys_of(rank, reader, path, shift):
    whose = (rank + shift) % 2
    LIBRARIES[reader].load(state := own_keys(whose, 0), checkpoint_id=path)
    return frozen(state) == frozen(own_keys(whose, 5))


def test_the_ranks_keys_are_united(ranks, tmp_path):
    keys = {name: ranks(2).run(save_own_keys, name, tmp_path / name) for name in LIBRARIES}
    assert keys["ours"] == keys["stock"] and "loader.dp_rank_1.at" in keys["ours"][0]
    for writer, reader in [("ours", "ours"), ("ours", "stock"), ("stock", "ours")]:
        for shift in (0, 1):
            assert all(ranks(2).run(loads_keys_of, reader, tmp_path / writer, shift))
        assert loads_keys_of(1, reader, tmp_path / writer, 0)


def save_differing(rank, path):
    state = {"seen": rank, "buffer": torch.full((2,), rank)}
    _, warned = warnings_of(dcp.save, state, checkpoint_id=path)
    stock.load(state, checkpoint_id=path)
    return state["seen"], state["buffer"].tolist(), ["['seen']" in text for text in warned]


def test_under_one_key_the_first_ranks_value_counts(ranks, path):
    assert ranks(2).run(save_differing, path) == [(0, [0, 0], [True]), (0, [0, 0], [])]


def grid(n):
    return torch.arange(30.0).reshape(5, 6) + n


def sharded(n, axis=0):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {"w": distribute_tensor(grid(n), mesh, [Shard(axis)], src_data_rank=None), "n": n}


def stored(path):
    """As stock DCP reads it, in one process."""
    stock.load(state := {"w": grid(-1), "n": None}, checkpoint_id=path, no_dist=True)
    assert torch.equal(state["w"], grid(state["n"]))
    return state["n"]


def save_without_collectives(rank, reader, path):
    def state(n):
        return sharded(n) | {
            "at": n * rank,
            "rng": torch.full((2,), n * rank),
            "own": grid(n)[rank:],
        }

    dcp.save(state(3), checkpoint_id=path, use_collectives=False)
    LIBRARIES[reader].load(loaded := state(0), checkpoint_id=path)
    return frozen(loaded) == frozen(state(3))


@pytest.mark.parametrize("reader", LIBRARIES)
def test_ranks_that_saved_without_collectives_get_their_own_values(ranks, path, reader):
    assert all(ranks(2).run(save_without_collectives, reader, path))
    dcp.load(state := {"w": grid(0)}, checkpoint_id=path)
    assert torch.equal(state["w"], grid(3))


def save_and_load_alone(rank, writer, reader, path):
    if rank == 1:
        LIBRARIES[writer].save({"w": grid(1), "n": 1}, checkpoint_id=path, no_dist=True)
    dist.barrier()
    state = sharded(0, axis=1)
    if rank == 0:
        LIBRARIES[reader].load(state, checkpoint_id=path, no_dist=True)
    return state["n"], torch.equal(state["w"].to_local(), grid(1).chunk(2, 1)[rank])


@EVERY_WAY
def test_no_dist_involves_no_other_rank(ranks, path, writer, reader):
    assert ranks(2).run(save_and_load_alone, writer, reader, path) == [(1, True), (0, False)]


def save_in_each_shard_group(rank, path):
    mesh = init_device_mesh("cpu", (2, 2))
    state = {"w": distribute_tensor(grid(3), mesh, [Replicate(), Shard(0)]), "n": 3}
    dcp.save(state, checkpoint_id=path / f"group{rank // 2}", process_group=mesh.get_group(1))
    dcp.save(state, checkpoint_id=path / "all")


def test_with_hsdp_any_shard_group_saves_by_itself(ranks, path):
    ranks(4).run(save_in_each_shard_group, path)
    assert [stored(path / name) for name in ("group0", "group1", "all")] == [3] * 3


def writing_ranks(rank, path, lowest):
    mesh = init_device_mesh("cpu", (2,))
    state = {name: distribute_tensor(torch.ones(999), mesh, [Replicate()]) for name in "abcd"}
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=lowest, enable_plan_caching=True)
    places = dcp.save(state, checkpoint_id=path, planner=planner).storage_data.values()
    return {place.relative_path.split("__")[1][0] for place in places}


def test_the_planner_says_whether_replicas_share_the_writing(ranks, path):
    assert ranks(2).run(writing_ranks, path, False)[0] == {"0", "1"}
    assert ranks(2).run(writing_ranks, path, True)[0] == {"0"}
    assert is_ours(path)


def older_shards(rank, writer, reader, path):
    def make(axis):
        spec = ChunkShardingSpec(axis, ["rank:0/cpu", "rank:1/cpu"])
        return sharded_tensor.zeros(spec, 5, 6)

    (saved := make(0)).local_shards()[0].tensor.copy_(grid(1).chunk(2)[rank])
    lonely = sharded_tensor.zeros(ChunkShardingSpec(0, ["rank:1/cpu"]), 2)
    LIBRARIES[writer].save({"m": [saved], "lonely": lonely}, checkpoint_id=path)
    LIBRARIES[reader].load({"m": [wanted := make(1)], "lonely": lonely}, checkpoint_id=path)
    return torch.equal(wanted.local_shards()[0].tensor, grid(1).chunk(2, 1)[rank])


@EVERY_WAY
def test_torchs_older_sharded_tensor_is_resharded(ranks, path, writer, reader):
    assert all(ranks(2).run(older_shards, writer, reader, path))


def torchao_state(rank, kind, seed):
    from torchao import float8, quantization

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32))
    if kind == "quantized":
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return {"model": model} if rank else {}, model[0].weight.dequantize
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = float8.convert_to_float8_training(model, config=config)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return {"model": model}, lambda: model[0].weight.to_local()._tensor


def torchao_resumes(rank, writer, reader, path, kind):
    (saved, expected), (state, loaded) = (torchao_state(rank, kind, seed) for seed in (0, 1))
    LIBRARIES[writer].save(saved, checkpoint_id=path)
    LIBRARIES[reader].load(state, checkpoint_id=path)
    return torch.equal(loaded(), expected())


@EVERY_WAY
@pytest.mark.parametrize("kind", ["quantized", "float8 training"])
def test_torchaos_tensors_resume_every_way(ranks, path, writer, reader, kind):
    """Only the second rank has the quantized tensor, and yet both go to stock DCP for it."""
    resumed = ranks(2).run(torchao_resumes, writer, reader, path, kind)
    assert resumed == [kind != "quantized", True]
    assert is_ours(path) == (writer == "ours" and kind != "quantized")


def load_into_meta(rank, path):
    dcp.save(sharded(2), checkpoint_id=path)
    state = {"w": torch.empty_like(sharded(0, axis=1)["w"], device="meta"), "n": 0}
    dcp.load(state, checkpoint_id=path)
    return frozen(state) == frozen(sharded(2))


def test_a_meta_dtensor_is_replaced(ranks, path):
    assert all(ranks(2).run(load_into_meta, path))


class Broken(Holder):
    def state_dict(self):
        raise KeyError("no state today")


def with_fault(rank, function, path, extra):
    state = sharded(0) | (extra if rank == 1 else {})
    try:
        getattr(dcp, function)(state, checkpoint_id=path)
    finally:
        assert state["n"] == 0 and torch.equal(state["w"].full_tensor(), grid(0))


def save_sharded(rank, path, n):
    dcp.save(sharded(n), checkpoint_id=path)


@pytest.mark.parametrize(
    ("function", "extra", "message"),
    [
        ("save", {"x": Broken(0)}, "no state today"),
        ("async_save", {"x": Broken(0)}, "no state today"),
        ("load", {"x": Broken(0)}, "no state today"),
        ("load", {"x": 0}, "Missing key in checkpoint: 'x'"),
        ("save", {"x": {"y": 1}, "x.y": 2}, "Two entries"),
    ],
)
def test_one_ranks_fault_raises_on_all_and_changes_nothing(ranks, path, function, extra, message):
    ranks(2).run(save_sharded, path, 1)
    error = ranks(2).fail(dcp.CheckpointException, with_fault, function, path, extra)
    assert message in error and "rank 1" in error and stored(path) == 1


def save_tensor_or_number(rank, path):
    dcp.save({"x": torch.ones(1) if rank else 1}, checkpoint_id=path)


def test_a_key_is_not_a_tensor_on_one_rank_and_a_value_on_another(ranks, path):
    error = ranks(2).fail(dcp.CheckpointException, save_tensor_or_number, path)
    assert "'x' is a tensor on one rank" in error and not folders(path)


def load_stages(rank, path):
    model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(2, 2)})
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0 + rank)
    dist_ckpt.save({"model": model, "optimizer": optimizer}, path)
    dcp.load({"optimizer": {"param_groups": [{"lr": 0.0}]}}, checkpoint_id=path)


def test_a_stage_never_gets_another_stages_settings_from_our_own_save(ranks, path):
    assert "each pipeline stage" in ranks(2).fail(dcp.CheckpointException, load_stages, path)


def wait_for_an_absent_rank(rank, path):
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=3))
    if rank == 0:
        with pytest.raises(dist_ckpt.CheckpointTimeoutError, match=r"after 3 s.*rank 1"):
            dcp.save({}, checkpoint_id=path, process_group=group)


def test_the_deadline_is_the_groups(ranks, path):
    ranks(2).run(wait_for_an_absent_rank, path)


def save_while_training(rank, path, kind):
    """Collectives on the saves' own group go on meanwhile, and no future is asked for anything."""
    state, ended, total = sharded(0), [], torch.zeros(1)
    for n in range(12):
        where = path / ("last" if n % 3 == 2 else str(n))
        future = dcp.async_save(state, checkpoint_id=where, async_checkpointer_type=kind)
        future.add_done_callback(lambda own: ended.append(own.exception()))
        state["w"] += 1
        state["n"] += 1
        dist.all_reduce(part := torch.ones(1))
        total += part
    until(lambda: len(ended) == 12)
    return ended, total.item(), len(buffers())


@pytest.mark.parametrize("kind", AsyncCheckpointerType)
def test_many_saves_end_by_themselves_beside_the_trainers_collectives(path, kind):
    with Ranks(2) as world:
        for ended, total, held in world.run(save_while_training, path, kind):
            assert ended == [None] * 12 and total == 24 and held <= 2
    assert all(stored(path / str(n)) == n for n in range(12) if n % 3 != 2)
    assert stored(path / "last") == 11 and len(folders(path / "last")) == 1


def wait_on_one_rank(rank, path):
    future = dcp.async_save(sharded(1), checkpoint_id=path)
    if rank == 0:
        future.result(DEADLINE)
    dist.barrier()
    future.result(DEADLINE)
    return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_one_rank_may_wait_while_the_other_is_in_a_collective(ranks, path):
    assert all(ranks(2).run(wait_on_one_rank, path)) and stored(path) == 1


def fail_in_the_background(rank, path, culprit):
    dcp.save(sharded(1), checkpoint_id=path / "a")
    may_fail, ended = threading.Event(), threading.Event()

    def fail_in_a(file):
        if "/a/" in file:
            may_fail.wait(DEADLINE)
            no_space(file)

    with before_each_data_file(fail_in_a) if rank == culprit else nullcontext():
        failing = dcp.async_save(sharded(2), checkpoint_id=path / "a")
        following = dcp.async_save(sharded(3), checkpoint_id=path / "b")
        following.add_done_callback(lambda _: ended.set())
        may_fail.set()
        assert ended.wait(DEADLINE) and failing.done()
    following.result()
    failing.result()


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failure_reaches_every_ranks_future_and_spares_the_next_save(ranks, path, culprit):
    error = ranks(2).fail(dcp.CheckpointException, fail_in_the_background, path, culprit)
    assert "No space" in error and f"rank {culprit}" in error
    assert (stored(path / "a"), stored(path / "b"), len(folders(path / "a"))) == (1, 3, 1)


def die_in_the_background(rank, path):
    def die(_):
        os.kill(os.getpid(), signal.SIGKILL)

    with before_each_data_file(die) if rank else nullcontext():
        return str(dcp.async_save(sharded(1), checkpoint_id=path).exception(DEADLINE))


def test_a_ranks_death_is_in_the_others_future(path):
    with Ranks(2) as world:
        world.start(die_in_the_background, path)
        (_, error), (_, fate) = world.collect()
    assert "rank 1 died" in error and fate == DIED and not (path / ".metadata").exists()


def leave_pending(rank, folder, destroy):
    gate = Gate(folder, f"write{rank}")
    UNTIL_THE_END.enter_context(before_each_data_file(lambda _: gate.wait()))
    future = dcp.async_save(sharded(1), checkpoint_id=folder / "checkpoint")
    future.add_done_callback(lambda own: (time.sleep(0.2), (folder / f"called{rank}").touch()))
    if destroy:
        dist.destroy_process_group()


@pytest.mark.parametrize("ending", ["return", "destroy", "SIGTERM"])
def test_a_program_that_ends_first_finishes_its_pending_save(tmp_path, ending):
    with Ranks(2) as world:
        world.run(leave_pending, tmp_path, ending == "destroy")
        for process in world.processes if ending == "SIGTERM" else ():
            process.terminate()
        if ending != "SIGTERM":
            world.let_end()
        time.sleep(0.5)
        assert all(process.is_alive() for process in world.processes)
        for rank in range(2):
            Gate(tmp_path, f"write{rank}").open()
        for process in world.processes:
            process.join(DEADLINE)
            assert process.exitcode == (-signal.SIGTERM if ending == "SIGTERM" else 0)
    assert stored(tmp_path / "checkpoint") == 1
    assert len(list(tmp_path.glob("called*"))) == 2
