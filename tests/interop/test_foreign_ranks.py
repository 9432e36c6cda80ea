"""DTensors in torch.save files, and the folders with one such file for each rank."""

import copy
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import dist_ckpt
from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointNotFoundError,
    ShardedTensor,
)
from dist_ckpt.testing.samples import values
from tests.support.command import assert_holds, assert_same
from tests.support.helpers import whole

VERL = "{}_world_size_{}_rank_{}.pt"
SHAPES = {"rows": (10, 3), "few": (3, 2), "grid": (7, 5), "strided": (8, 3), "copies": (2, 5)}
WHOLE = {key: values(key, shape) for key, shape in SHAPES.items()}
WHOLE |= {key: values(key, (7, 5)) for key in ("hsdp", "twice", "sub", "flat", "old", "turned")}
WHOLE |= {"scalar": values("s", ()), "empty": values("e", (0, 3)), "plain": values("p", (4,))}
WHOLE |= {"runs": values("r", (16, 2)), "outside": values("o", (5, 2))}


def write_placements(rank, folder):
    from torch.distributed._shard import sharded_tensor as old
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layouts = {
        "rows": (line, Shard(0)),
        "few": (line, Shard(0)),
        "copies": (line, Replicate()),
        "scalar": (line, Replicate()),
        "turned": (DeviceMesh("cpu", [[3, 1], [2, 0]]), Shard(1), Shard(0)),
        "grid": (square, Shard(0), Shard(1)),
        "hsdp": (square, Replicate(), Shard(0)),
        "twice": (square, Shard(0), Shard(0)),
        "sub": (square["tp"], Shard(1)),
        "flat": (square._flatten(), Shard(0)),
    }
    state = {}
    for key, (mesh, *placements) in layouts.items():
        local = WHOLE[key]
        for placement, part, parts in zip(
            placements, mesh.get_coordinate(), mesh.shape, strict=True
        ):
            if placement.is_shard():
                size = -(-local.shape[placement.dim] // parts)
                local = local.transpose(0, placement.dim)[part * size : (part + 1) * size]
                local = local.transpose(0, placement.dim)
        shape, stride = WHOLE[key].shape, WHOLE[key].stride()
        state[key] = DTensor.from_local(local.clone(), mesh, placements, shape=shape, stride=stride)
    dp, tp = square.get_coordinate()
    local = WHOLE["strided"].chunk(2)[tp].chunk(2)[dp].clone()
    state["strided"] = DTensor.from_local(
        local, square, [_StridedShard(0, split_factor=2), Shard(0)]
    )
    local = torch.cat([half.chunk(4)[rank] for half in WHOLE["runs"].chunk(2)])
    state["runs"] = DTensor.from_local(local, line, [_StridedShard(0, split_factor=2)])
    state["outside"] = distribute_tensor(WHOLE["outside"], DeviceMesh("cpu", [1, 2]), [Shard(0)])
    state |= {"rows": nn.Parameter(state["rows"]), "plain": WHOLE["plain"], "empty": WHOLE["empty"]}
    local = WHOLE["old"].chunk(4)[rank].clone()
    place = old.ShardMetadata([2 * rank, 0], list(local.shape), f"rank:{rank}/cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        state["step"] = 3
        state["old"] = old.init_from_local_shards([old.Shard(local, place)], 7, 5)
        torch.save(state, folder / VERL.format("model", 4, rank))


@pytest.fixture(scope="module")
def written(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("placements")
    ranks(4).run(write_placements, folder)
    return folder


@pytest.fixture
def folder(written, path):
    return shutil.copytree(written, path)


def test_every_placement_is_joined_and_loads_into_any_layout(written):
    assert_holds(written, WHOLE)
    assert dist_ckpt.load_common_state_dict(written) == {"step": 3}
    assert dist_ckpt.open_checkpoint(written).audit() == []
    leaf = ShardedTensor.from_rank_offsets("runs", torch.zeros(16, 1), (1, 1, 2))
    loaded = dist_ckpt.load({"w": leaf}, written, validate_access_integrity=False)
    assert torch.equal(loaded["w"], WHOLE["runs"][:, 1:])
    assert not dist_ckpt.check_is_distributed_checkpoint(written)


IMPORTS = """
import sys, warnings, dist_ckpt
warnings.simplefilter("error", dist_ckpt.CheckpointWarning)
def look():
    opened = dist_ckpt.open_checkpoint(sys.argv[1])
    sums = {key: opened.read_tensor(key).numpy().tobytes() for key in opened.tensors}
    return sums, opened.read_common(), dict(opened.unsupported)
before = look()
assert "torch.distributed.tensor" not in sys.modules and "torchao" not in sys.modules
import torch.distributed.tensor, torchao.quantization
from torch.distributed.device_mesh import DeviceMesh
DeviceMesh.__setstate__ = None
assert look() == before
print(len(before[0]), before[1], list(before[2]))
"""


def int8_linear():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Linear(8, 4)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def write_with_values(rank, folder, weight):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    rows = distribute_tensor(WHOLE["rows"], init_device_mesh("cpu", (2,)), [Shard(0)])
    torch.save({"w": rows, "int8": weight, "step": 3}, folder / f"rank{rank}.pt")


def test_what_torch_and_torchao_allow_on_import_changes_nothing(ranks, tmp_path):
    weight = int8_linear().state_dict()["weight"]
    torch.save(weight, tmp_path / "weight")
    ranks(2).run(write_with_values, tmp_path, weight)
    done = subprocess.run([sys.executable, "-c", IMPORTS, tmp_path], capture_output=True, text=True)
    assert done.stdout == "1 {'step': 3} ['int8']\n", done.stderr
    assert list(dist_ckpt.open_checkpoint(tmp_path / "weight").unsupported) == ["value"]


def test_one_ranks_file_gives_only_what_it_holds_whole(written):
    file = written / VERL.format("model", 4, 1)
    opened = dist_ckpt.open_checkpoint(file)
    held = {key: WHOLE[key] for key in ("copies", "scalar", "empty", "plain")}
    assert_same({key: opened.read_tensor(key) for key in opened.tensors}, held)
    assert opened.unsupported.keys() == WHOLE.keys() - held.keys()
    with pytest.raises(CheckpointingException, match=r"'rows'.*DTensor.*give the folder") as raised:
        dist_ckpt.load_plain_tensors(file)
    assert not isinstance(raised.value, CheckpointCorruptError)
    with pytest.raises(CheckpointingException, match=r"'rows' is unsupported"):
        dist_ckpt.load({"rows": whole("rows", torch.zeros(3, 3))}, file, strict="ignore_all")


@pytest.mark.parametrize(
    "name", ["rank{}.pt", "state-rank_0{}.pth", "pytorch_model_fsdp_rank{}.bin"]
)
def test_other_names_with_a_rank_are_joined_too(folder, name):
    for rank in range(4):
        (folder / VERL.format("model", 4, rank)).rename(folder / name.format(rank))
        torch.save({"seed": torch.tensor(rank)}, folder / f"rng_rank{rank}.pt")
    assert_holds(folder, WHOLE)
    (folder / name.format(3)).rename(folder / "aside")
    assert "last ranks" in dist_ckpt.open_checkpoint(folder).unsupported["rows"]
    (folder / "aside").rename(folder / name.format(3))
    assert_holds(folder, WHOLE)


def test_files_of_plain_values_with_a_rank_in_their_names_are_no_checkpoint(tmp_path):
    for rank in range(2):
        torch.save({"seed": torch.tensor(rank)}, tmp_path / f"rng_rank{rank}.pt")
    with pytest.raises(CheckpointNotFoundError, match=r"rng_rank1\.pt"):
        dist_ckpt.open_checkpoint(tmp_path)
    dist_ckpt.save({"step": 1}, tmp_path)


def test_a_missing_file_costs_the_tensors_that_no_other_rank_has(folder, written):
    name = VERL.format("model", 4, 2)
    (folder / name).unlink()
    opened = dist_ckpt.open_checkpoint(folder)
    assert f"restore {name}" in opened.unsupported["rows"]
    assert [file.name for file in opened.files() if file.size is None] == [name]
    assert {"hsdp", "sub", "copies", "plain"} <= opened.tensors.keys()
    assert_same(
        {k: opened.read_tensor(k) for k in opened.tensors}, {k: WHOLE[k] for k in opened.tensors}
    )
    shutil.copy(written / name, folder)
    assert_holds(folder, WHOLE)


def test_the_files_of_two_saves_are_not_mixed(folder, tmp_path):
    stale = folder / VERL.format("model", 1, 0)
    torch.save({"w": torch.ones(1)}, stale)
    with pytest.raises(CheckpointNotFoundError, match="a folder of its own"):
        dist_ckpt.open_checkpoint(folder)
    (tmp_path / "old").mkdir()
    shutil.move(stale, tmp_path / "old")
    assert_holds(folder, WHOLE)
    assert_holds(tmp_path / "old", {"w": torch.ones(1)})
    with pytest.raises(CheckpointNotFoundError, match="checkpoint, old"):
        dist_ckpt.open_checkpoint(tmp_path)


def write_rows(rank, folder, size, is_old=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (size,))
    rows = distribute_tensor(WHOLE["rows"], mesh, [Shard(0)])
    if is_old:  # All that is read of a mesh that torch 2.7 pickled.
        rows._spec = copy.copy(rows._spec)
        rows._spec.mesh = SimpleNamespace(mesh=mesh.mesh, _coordinate_on_dim=[rank])
    torch.save({"rows": rows}, folder / f"pytorch_model_fsdp_rank{rank}.bin")


def test_files_that_a_larger_job_left_behind_are_noticed(ranks, tmp_path):
    ranks(4).run(write_rows, tmp_path, 4)
    ranks(2).run(write_rows, tmp_path, 2, is_old=True)
    assert "a folder of its own" in dist_ckpt.open_checkpoint(tmp_path).unsupported["rows"]
    for file in tmp_path.glob("*rank[23].bin"):
        file.unlink()
    assert_holds(tmp_path, {"rows": WHOLE["rows"]})


def test_a_model_whose_key_is_also_the_optimizers_opens_without_those_files(tmp_path):
    torch.save({"optimizer.w": torch.ones(1)}, tmp_path / VERL.format("model", 1, 0))
    torch.save({"w": torch.zeros(1)}, other := tmp_path / VERL.format("optim", 1, 0))
    with pytest.raises(CheckpointingException, match="move those files"):
        dist_ckpt.open_checkpoint(tmp_path)
    other.unlink()
    assert_holds(tmp_path, {"optimizer.w": torch.ones(1)})


def test_damage_to_a_copy_that_is_not_read_is_found_by_the_audit(folder):
    file = folder / VERL.format("model", 4, 3)
    data = WHOLE["plain"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(data, bytes(len(data))))
    assert_holds(folder, WHOLE)
    with pytest.raises(CheckpointCorruptError, match=rf"'plain' in .*{file.name}"):
        dist_ckpt.open_checkpoint(folder).audit()


@pytest.mark.parametrize("is_zip", [True, False])
def test_plain_tensors_count_only_if_all_ranks_agree(tmp_path, is_zip):
    for rank in range(2):
        state = {
            "same": torch.arange(-rank, 4.0)[rank:],
            "flat": torch.full((4,), rank),
            "uneven": torch.ones(4 - rank),
            "norm.running_mean": torch.full((2,), rank),
            "loader": {"epoch": rank, f"only_{rank}": rank},
        }
        file = tmp_path / VERL.format("model", 2, rank)
        torch.save(state, file, _use_new_zipfile_serialization=is_zip)
    opened = dist_ckpt.open_checkpoint(tmp_path)
    assert opened.tensors.keys() == {"same", "norm.running_mean"}
    assert opened.read_tensor("norm.running_mean").tolist() == [0, 0]
    assert opened.read_common() == {"loader": {"epoch": 0, "only_0": 0, "only_1": 1}}
    assert all(word in opened.audit()[-1] for word in ("running_mean", "epoch"))
    assert all("open a rank's file" in opened.unsupported[key] for key in ("flat", "uneven"))
    assert dist_ckpt.load_plain_tensors(file)["flat"].tolist() == [1] * 4
    file.unlink()
    with pytest.raises(CheckpointCorruptError, match=f"lacks {file.name}"):
        dist_ckpt.open_checkpoint(tmp_path)


def write_partial(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate

    total = DTensor.from_local(torch.ones(3), init_device_mesh("cpu", (2,)), [Partial()])
    state = {"partial": total, "summed": total.redistribute(placements=[Replicate()])}
    torch.save(state, folder / VERL.format("model", 2, rank))


def test_a_partial_dtensor_is_unsupported_until_it_is_redistributed(ranks, tmp_path):
    ranks(2).run(write_partial, tmp_path)
    opened = dist_ckpt.open_checkpoint(tmp_path)
    assert "Partial; redistribute" in opened.unsupported["partial"]
    assert opened.read_tensor("summed").tolist() == [2, 2, 2]


def make_training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
    return model, torch.optim.AdamW(model.parameters(), lr=0.5)


def write_training(rank, folder, writer):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model, _ = make_training()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if writer == "accelerate":
        parallelize_module(model[0], mesh["tp"], ColwiseParallel())
    fully_shard(model, mesh=mesh["dp"] if writer == "accelerate" else mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25, foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    if writer == "verl":
        extra = {"lr_scheduler": {"last_epoch": 1}, "rng": {"cpu": torch.tensor([rank])}}
        parts = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": extra}
        for name, part in parts.items():
            torch.save(part, folder / VERL.format(name, 4, rank))
    else:
        torch.save(model.state_dict(), folder / f"pytorch_model_fsdp_0_rank{rank}.bin")
        state = get_optimizer_state_dict(model, optimizer)
        torch.save(state, folder / f"optimizer_0_rank{rank}.bin")
    return {
        name: (own.full_tensor().detach(), optimizer.state[own]["exp_avg"].full_tensor())
        for name, own in model.named_parameters()
    }


@pytest.mark.parametrize("writer", ["verl", "accelerate"])
def test_a_trainers_folder_fills_a_model_and_its_optimizer(ranks, tmp_path, writer):
    expected = ranks(4).run(write_training, tmp_path, writer)[0]
    model, optimizer = make_training()
    if writer == "verl":  # Its state is by number, as the state dict of a live optimizer is.
        sum(map(torch.sum, model.parameters())).backward()
        optimizer.step()
        loaded = dist_ckpt.load({"model": model, "optimizer": optimizer.state_dict()}, tmp_path)
        optimizer.load_state_dict(loaded["optimizer"])
    else:
        dist_ckpt.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert optimizer.param_groups[0]["lr"] == 0.25
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, expected[name][0])
        assert torch.equal(optimizer.state[parameter]["exp_avg"], expected[name][1])
        assert optimizer.state[parameter]["step"] == 1
    if writer == "verl":
        assert [loaded["extra_state"][rank]["rng"]["cpu"] for rank in range(4)] == [0, 1, 2, 3]
    with pytest.raises(dist_ckpt.CheckpointExistsError):
        dist_ckpt.save({"step": 1}, tmp_path)


def odd_tensors():
    dense = torch.eye(3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            "to_dense": dense.to_sparse(),
            "dequantize": torch.quantize_per_tensor(dense, 1.0, 0, torch.qint8),
            "unbind": torch.nested.nested_tensor([dense, dense[:2]], layout=torch.jagged),
            "state_dict": nn.Linear(3, 3),
        }


def test_odd_tensors_are_unsupported_and_their_advice_works(path):
    odd = odd_tensors()
    settings = {"loss": nn.CrossEntropyLoss(torch.ones(3))}
    torch.save(
        odd | {"w": torch.ones(2), "meta": torch.ones(2, device="meta"), "set": settings}, path
    )
    opened = dist_ckpt.open_checkpoint(path)
    assert list(opened.tensors) == ["w"] and opened.unsupported.keys() == {*odd, "meta"}
    assert all(f"save its {method}()" in opened.unsupported[method] for method in odd)
    torch.save({method: getattr(value, method)() for method, value in odd.items()}, path)
    assert len(dist_ckpt.load_plain_tensors(path)) == 6


def test_a_subclass_is_unsupported_in_an_index_and_in_dcp(tmp_path):
    model = int8_linear()
    torch.save(model.state_dict(), tmp_path / "part.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text('{"weight_map": {"weight": "part.bin", "bias": "part.bin"}}')
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
    for location in (index, tmp_path / "dcp"):
        opened = dist_ckpt.open_checkpoint(location)
        assert "torchao" in opened.unsupported["weight"]
        assert torch.equal(opened.read_tensor("bias"), model.bias)
        opened.audit()
        with pytest.raises(CheckpointingException, match="'weight' is unsupported"):
            dist_ckpt.load({"weight": whole("weight", torch.zeros(4, 8))}, location)
    torch.save({"weight": model.weight.dequantize()}, tmp_path / "plain.pt")
    assert dist_ckpt.load_plain_tensors(tmp_path / "plain.pt")["weight"].shape == (4, 8)
