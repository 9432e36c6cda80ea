"""Several ranks with tensors on a CUDA device, which they may share."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, ShardedTensor
from dist_ckpt.testing.samples import blank, matches, model_state, same_bits, values
from tests.support.helpers import stored_step
from tests.support.megatron_ranks import MegatronRanks
from tests.support.ranks import Ranks

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def nccl():
    """NCCL refuses a collective between ranks on one device, so there any of ours would fail."""
    with Ranks(2, backend="nccl") as world:
        yield world


def to_device(value):
    if isinstance(value, ShardedTensor):
        value.data = value.data.cuda()
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            to_device(child)
    return value


def save(rank, path, mode, **options):
    state = to_device(model_state(rank, dist.get_world_size(), step=4))
    if mode == "synchronous":
        dist_ckpt.save(state, path, **options)
        return
    with dist_ckpt.FileSystemAsyncWriter(persistent=mode == "process") as writer:
        writer.save(state, path, **options)


def load(rank, path, **options):
    state = model_state(rank, dist.get_world_size(), step=4)
    loaded = dist_ckpt.load(to_device(blank(state)), path, **options)
    return loaded["rows"].is_cuda and matches(loaded, state)


@pytest.mark.parametrize("mode", ["synchronous", "thread", "process"])
@pytest.mark.parametrize("strategy", ["torch_dist", "zarr"])
def test_an_nccl_job_saves_and_another_layout_loads(nccl, ranks, path, mode, strategy):
    nccl.run(save, path, mode, strategy=strategy, check_replicas=True)
    assert stored_step(path) == 4
    assert all(ranks(3).run(load, path))


@pytest.mark.parametrize("options", [{}, {"share_reads": True}, {"ranks_at_once": 1}], ids=str)
def test_an_nccl_job_loads(nccl, path, options):
    dist_ckpt.save(model_state(0, 1, step=4), path)
    assert all(nccl.run(load, path, **options))


def save_module(rank, path, seed_by_rank):
    torch.manual_seed(rank * seed_by_rank)
    model = torch.nn.Linear(300, 300).cuda()
    dist_ckpt.save({"model": model}, path)
    return same_bits(dist_ckpt.load_plain_tensors(path)["model.weight"], model.weight)


def test_replicas_are_compared_on_the_device(nccl, path):
    assert all(nccl.run(save_module, path, False))
    assert "'model.weight'" in nccl.fail(CheckpointLayoutError, save_module, path, True)


def reshard_dtensor(rank, path):
    mesh, whole = init_device_mesh("cuda", (2,)), values("w", (64, 48)).cuda()
    rows, columns = (whole.chunk(2, axis)[rank].contiguous() for axis in (0, 1))
    target = DTensor.from_local(torch.zeros_like(columns), mesh, [Shard(1)], run_check=False)
    dist_ckpt.save({"w": DTensor.from_local(rows, mesh, [Shard(0)], run_check=False)}, path)
    dist_ckpt.load({"w": target}, path)
    return same_bits(target.to_local(), columns)


def test_dtensors(nccl, path):
    assert all(nccl.run(reshard_dtensor, path))


def exchange_with_megatron(rank, folder):
    from megatron.core import dist_checkpointing as megatron

    def state(axis, step):
        data = values("w", (64, 48), step=step).chunk(2, axis)[rank].contiguous().cuda()
        return {"w": megatron.ShardedTensor.from_rank_offsets("w", data, (axis, rank, 2))}

    for number, (writer, reader) in enumerate([(megatron, dist_ckpt), (dist_ckpt, megatron)]):
        path = folder / str(number)
        path.mkdir(exist_ok=True)
        dist.barrier()
        writer.save(state(0, step=1), str(path))
        assert same_bits(reader.load(state(1, step=2), str(path))["w"], state(1, step=1)["w"].data)


def test_megatron_on_a_device_reads_ours_and_we_read_its(tmp_path):
    with MegatronRanks(2, on_cpu=False) as world:
        world.run(exchange_with_megatron, tmp_path)
