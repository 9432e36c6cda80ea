"""Tensor subclasses come back bit for bit and keep their type, or are refused by key."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor as old
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointLayoutError, ShardedTensor
from dist_ckpt.testing.samples import same_bits, values
from dist_ckpt.tools import convert
from tests.ranks.test_adapters import mesh_of
from tests.support.helpers import needs_full_fsdp2, whole
from tests.support.subclasses import (
    Flattening,
    Opaque,
    Sealed,
    Tagged,
    holding,
    identical,
    in_rows,
    quantized,
)

torchao = pytest.importorskip("torchao", exc_type=ImportError)
WEIGHTS = ["Int8", "Float8", "NF4", "trainable"]
ADAMS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_torchao_weights(path, kind, as_dict):
    saved, fresh = quantized(kind, 0), quantized(kind, 1)
    dist_ckpt.save({"model": saved.state_dict() if as_dict else saved}, path)
    dist_ckpt.load({"model": fresh.state_dict() if as_dict else fresh}, path, strict="raise_all")
    assert identical(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("options", [{"async_sharded_save": True}, {"strategy": "zarr"}], ids=str)
def test_they_survive_any_way_of_saving_and_rewriting(tmp_path, path, options):
    saved, fresh = quantized("NF4", 0), quantized("NF4", 1)
    if request := dist_ckpt.save({"a": saved, "b": saved}, path, **options):
        request.execute_sync()
    dist_ckpt.remove_sharded_tensors(path, "b.")
    convert(path, tmp_path / "new", rename={"a.": "c."})
    dist_ckpt.load({"c": fresh}, tmp_path / "new")
    assert identical(fresh.state_dict(), saved.state_dict())
    with pytest.raises(CheckpointLayoutError, match=r"'b\.0\.weight' is not in"):
        dist_ckpt.load({"b": fresh}, path)


def spread(model, layout):
    if layout == "fsdp":
        return fully_shard(model, mesh=mesh_of(dist.get_world_size()))
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model, init_sync=False)
    weight, mesh = model[0].weight.detach(), mesh_of(dist.get_world_size())
    rows = weight.shape[0] // mesh.size()
    local = weight[rows * dist.get_rank() : rows * (dist.get_rank() + 1)]
    return nn.Sequential(holding(in_rows(local, mesh)))


def move_weights(rank, path, kind, layout, saving):
    model = spread(quantized(kind, 0 if saving else 1), layout)
    options = {} if saving else {"strict": "raise_unexpected"}
    (dist_ckpt.save if saving else dist_ckpt.load)({"model": model}, path, **options)
    assert identical(model.state_dict(), spread(quantized(kind, 0), layout).state_dict())


@needs_full_fsdp2
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        # torchao's other weights lack operations that FSDP2 needs.
        *[("NF4", "fsdp"), ("trainable", "fsdp"), ("Int8", "rows"), ("Float8", "rows")],
        *[(kind, "ddp") for kind in WEIGHTS],
    ],
)
def test_torchao_weights_are_resharded(ranks, path, kind, layout):
    ranks(2).run(move_weights, path, kind, layout, True)
    ranks(4).run(move_weights, path, kind, layout, False)
    model = dist_ckpt.load({"model": quantized(kind, 1)}, path, strict=False)["model"]
    assert identical(model[0].weight, quantized(kind, 0)[0].weight)


def low_bit_state(name, layout, seed, rows=256):
    from torchao import optim

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, rows))
    model = spread(model, layout) if layout else model
    return {"model": model, "optimizer": getattr(optim, name)(model.parameters(), lr=0.01)}


def step(state, count=2):
    with torch.compiler.set_stance("force_eager"):
        for _ in range(count):
            state["model"].zero_grad()
            state["model"](values("x", (4, 128)).nan_to_num().clamp(-1, 1)).sin().mean().backward()
            state["optimizer"].step()


def resume_low_bit(rank, path, name, layout, rows=256):
    steady, fresh = (low_bit_state(name, layout, seed, rows) for seed in (0, 1))
    step(steady)
    dist_ckpt.save(steady, path)
    dist_ckpt.load(fresh, path, strict="raise_all")
    for _ in range(2):
        assert all(identical(fresh[k].state_dict(), steady[k].state_dict()) for k in steady)
        step(steady), step(fresh)
    moment = fresh["optimizer"].state_dict()["state"][0]["exp_avg"]
    return type(getattr(moment, "_local_tensor", moment)).__name__


def resave_low_bit(rank, path, target, name, rows=256):
    state = dist_ckpt.load(low_bit_state(name, "fsdp", 1, rows), path)
    dist_ckpt.save(state, target)
    step(state)


@needs_full_fsdp2
@pytest.mark.parametrize("name", ADAMS)
def test_low_bit_adam_goes_on_exactly_and_is_resharded(ranks, tmp_path, path, name):
    kind = resume_low_bit(0, path, name, None)
    assert kind.startswith("OptimState")
    for layout in ("ddp", "fsdp"):
        assert ranks(2).run(resume_low_bit, path, name, layout) == [kind] * 2
    ranks(4).run(resave_low_bit, path, tmp_path / "again", name)
    assert identical(*map(dist_ckpt.load_plain_tensors, (path, tmp_path / "again")))
    alone = dist_ckpt.load(low_bit_state(name, None, 1), path)
    assert type(alone["optimizer"].state_dict()["state"][0]["exp_avg"]).__name__ == kind


@needs_full_fsdp2
def test_shards_that_cut_through_blocks_are_refused(ranks, tmp_path, path):
    ranks(2).run(resume_low_bit, path, "AdamW8bit", "fsdp", 128)
    arguments = (path, tmp_path / "again", "AdamW8bit", 128)
    message = ranks(3).fail(CheckpointLayoutError, resave_low_bit, *arguments)
    assert "'optimizer.state.0.weight.exp_avg'" in message and "cannot be cut" in message
    ranks(2).run(resave_low_bit, *arguments)


@needs_full_fsdp2
def test_state_that_only_some_ranks_quantize(ranks, tmp_path, path):
    kinds = ranks(3).run(resume_low_bit, path, "AdamW8bit", "fsdp", 128)
    assert kinds == ["Tensor", "Tensor", "OptimState8bit"]
    arguments = (path, tmp_path / "again", "AdamW8bit", 128)
    message = ranks(2).fail(CheckpointLayoutError, resave_low_bit, *arguments)
    assert "exp_avg' is stored in shards" in message and "layout that saved it" in message


@pytest.mark.parametrize(
    ("saved", "fresh", "advice"),
    [
        (("NF4", 0), ("plain", 1), "quantize or convert the destination"),
        (("Int8", 0), ("Float8", 1), "quantize or convert the destination"),
        (("NF4", 0), ("NF4", 1, 64, 32), "other blocks"),
        (("NF4", 0), ("NF4", 1, 128), "global shape"),
        (("plain", 0), ("Int8", 1), "load first, and quantize afterwards"),
    ],
)
def test_a_destination_of_another_kind_is_refused_and_left_alone(path, saved, fresh, advice):
    dist_ckpt.save({"model": quantized(*saved)}, path)
    model = quantized(*fresh)
    with pytest.raises(CheckpointLayoutError, match=rf"'model\.0\.weight'.*{advice}"):
        dist_ckpt.load({"model": model}, path)
    assert identical(model.state_dict(), quantized(*fresh).state_dict())
    loaded = dist_ckpt.load({"model": quantized(saved[0], 1)}, path)["model"]
    assert identical(loaded.state_dict(), quantized(*saved).state_dict())


def float8_training(rank, path, saving):
    from torchao import float8

    torch.manual_seed(saving)
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = float8.convert_to_float8_training(nn.Sequential(nn.Linear(16, 32)), config=config)
    fully_shard(model, mesh=mesh_of(dist.get_world_size()))
    (dist_ckpt.save if saving else dist_ckpt.load)({"model": model}, path)
    return model[0].weight._local_tensor._tensor


@needs_full_fsdp2
def test_float8_training_stores_ordinary_weights(ranks, path):
    saved = torch.cat(ranks(2).run(float8_training, path, True))
    assert same_bits(dist_ckpt.load_plain_tensors(path)["model.0.weight"], saved)
    assert same_bits(torch.cat(ranks(4).run(float8_training, path, False)), saved)


@pytest.mark.parametrize("as_module", [False, True])
def test_an_opaque_tensor_gets_its_values_in_one_copy(path, as_module):
    weight, target = torch.randn(1500, 1000), Opaque.of(torch.ones(1500, 1000))
    dist_ckpt.save({"w": whole("m.weight", weight)}, path)
    model, before = holding(target), Opaque.copies
    request = {"m": model} if as_module else {"w": whole("m.weight", model.weight)}
    dist_ckpt.load(request, path, memory_budget=1 << 20)
    assert Opaque.copies == before + 1
    assert same_bits(model.weight.dense(), Opaque.of(weight).dense())
    dist_ckpt.save(request, path)
    assert same_bits(dist_ckpt.load_plain_tensors(path)["m.weight"], model.weight.dense())


def load_opaque(rank, path):
    target = Opaque.of(torch.ones(600, 100))
    dist_ckpt.load({"w": whole("w", target, replica_id=rank)}, path, share_reads=True)
    return target.dense()


def test_an_opaque_tensor_of_several_shards_and_readers(ranks, path):
    weight = torch.randn(600, 100)
    halves = enumerate(weight.chunk(2, 1))
    dist_ckpt.save({n: ShardedTensor.from_rank_offsets("w", x, (1, n, 2)) for n, x in halves}, path)
    assert all(same_bits(x, Opaque.of(weight).dense()) for x in ranks(2).run(load_opaque, path))


def test_a_scale_in_the_context_is_restored_and_nothing_is_quantized_again(path):
    saved = Flattening(torch.tensor([1, -3, 7], dtype=torch.int8), 0.3)
    dist_ckpt.save({"m": holding(saved)}, path)
    weight = dist_ckpt.load({"m": holding(Flattening.of(torch.ones(3)))}, path)["m"].weight
    assert (weight.codes.tolist(), weight.scale) == ([1, -3, 7], 0.3)


def own_subclass_shards(rank, path, saving):
    codes = torch.full((12 // dist.get_world_size(), 2), saving * (rank + 1), dtype=torch.int8)
    local = Flattening(codes, 1.0 + saving * rank)
    model = holding(in_rows(local, mesh_of(dist.get_world_size())))
    (dist_ckpt.save if saving else dist_ckpt.load)({"m": model}, path)
    return model.weight._local_tensor.dense().unique().tolist()


def test_shards_of_an_unknown_class_come_back_under_the_same_layout_only(ranks, path):
    assert ranks(2).run(own_subclass_shards, path, True) == [[1], [4]]
    message = ranks(3).fail(CheckpointLayoutError, own_subclass_shards, path, False)
    assert "'m.weight' is stored in shards" in message
    assert ranks(2).run(own_subclass_shards, path, False) == [[1], [4]]


def with_state(moment=None):
    model = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    if moment is not None:
        optimizer.state[model.weight] = {"past": [moment]}
    return {"model": model, "optimizer": optimizer}


def moment_of(state):
    return state["optimizer"].state[state["model"].weight]["past"][0]


def test_a_fresh_optimizer_gets_only_classes_that_are_allowed(path):
    moment = Flattening.of(torch.randn(1, 3))
    dist_ckpt.save(with_state(moment), path)
    with pytest.raises(CheckpointLayoutError, match=r"weight\.past\.0'.*add_safe_globals"):
        dist_ckpt.load(with_state(), path)
    made = dist_ckpt.load(with_state(Flattening.of(torch.ones(1, 3))), path)
    with torch.serialization.safe_globals([Flattening]):
        allowed = dist_ckpt.load(with_state(), path)
    for state in (made, allowed):
        assert identical(moment_of(state), moment) and moment_of(state).scale == moment.scale


def test_opaque_state_does_not_turn_into_plain_state(path):
    moment = Opaque.of(torch.tensor([[100.0, 3, -8]]))
    dist_ckpt.save(with_state(moment), path)
    with pytest.raises(CheckpointLayoutError, match=r"past\.0' was a Opaque.*take a step"):
        dist_ckpt.load(with_state(), path)
    state = dist_ckpt.load(with_state(Opaque.of(torch.ones(1, 3))), path)
    assert same_bits(moment_of(state).codes, moment.codes)


def test_a_subclass_that_only_adds_methods(path):
    saved, fresh = (holding(values("w", (3, 2), step=n).as_subclass(Tagged)) for n in (0, 1))
    bare = torch.zeros(3, 2).as_subclass(Tagged)
    dist_ckpt.save({"m": saved, "bare": saved.weight.detach()}, path)
    dist_ckpt.load({"m": fresh, "bare": bare}, path)
    assert fresh.weight.tag() == "tagged"
    assert all(
        same_bits(x.as_subclass(torch.Tensor), values("w", (3, 2))) for x in (fresh.weight, bare)
    )
    bare.scale = 2.0
    with pytest.raises(CheckpointingException, match=r"Cannot save state\['bare'\]"):
        dist_ckpt.save({"bare": bare}, path)


def test_values_that_cannot_be_reached_are_refused_while_planning(path):
    model = holding(Sealed(torch.ones(2, dtype=torch.int8), 1.0))
    with pytest.raises(CheckpointLayoutError, match=r"'m\.weight' is a Sealed.*__tensor_flatten__"):
        dist_ckpt.save({"m": model}, path)
    assert not path.exists()

    class Named(Sealed, Flattening):
        pass

    dist_ckpt.save({"m": holding(Named(torch.ones(2, dtype=torch.int8), 3.0))}, path)
    fresh = holding(Named(torch.zeros(2, dtype=torch.int8), 1.0))
    assert dist_ckpt.load({"m": fresh}, path)["m"].weight.dense().tolist() == [3, 3]


class Rows:
    """No tensor, but it tells DCP of its shards."""

    def __init__(self, inner):
        self.inner = inner

    def __create_write_items__(self, key, _):
        return self.inner.__create_write_items__(key, self.inner)

    def __create_chunk_list__(self):
        return self.inner.__create_chunk_list__()

    def __get_tensor_shard__(self, index):
        return self.inner.__get_tensor_shard__(index)


def listed_shards(rank, path, saving):
    size, expected = dist.get_world_size(), values("w", (12, 2))
    rows = 12 // size
    own = expected[rank * rows : (rank + 1) * rows]
    parts = [own.clone() if saving else torch.zeros_like(own) for _ in range(3)]
    placement = old.ShardMetadata([rank * rows, 0], [rows, 2], f"rank:{rank}/cpu")
    wrapper = LocalShardsWrapper(
        [parts[1][:1], parts[1][1:]], [(rank * rows + n, 0) for n in (0, 1)]
    )
    layout = {"shape": expected.shape, "stride": (2, 1)}
    state = {
        "old": old.init_from_local_shards([old.Shard(parts[0], placement)], 12, 2),
        "wrapped": DTensor.from_local(wrapper, mesh_of(size), [Shard(0)], **layout),
        "custom": Rows(DTensor.from_local(parts[2], mesh_of(size), [Shard(0)])),
    }
    before = copy.copy(state)
    if saving:
        dist_ckpt.save(state, path)
    else:
        assert all(x is before[key] for key, x in dist_ckpt.load(state, path).items())
    assert all(same_bits(part, own) for part in parts)


def test_the_older_sharded_tensor_and_whatever_lists_its_shards_for_dcp(ranks, path):
    ranks(2).run(listed_shards, path, True)
    stored = dist_ckpt.load_plain_tensors(path)
    assert identical(stored, dict.fromkeys(("old", "wrapped", "custom"), values("w", (12, 2))))
    ranks(3).run(listed_shards, path, False)


def test_subclasses_among_plain_values_come_back_unasked(path):
    step(state := low_bit_state("AdamW8bit", None, 0))
    saved = {"model": quantized("Int8", 0).state_dict(), "opt": state["optimizer"].state_dict()}
    dist_ckpt.save(saved, path)
    request = {"opt": low_bit_state("AdamW8bit", None, 1)["optimizer"].state_dict()}
    assert identical(dist_ckpt.load(request, path, strict="raise_all"), saved)
    assert identical(dist_ckpt.load_common_state_dict(path), saved)


def test_one_whose_class_is_not_allowed_is_named(path):
    saved = {"t": Flattening.of(torch.randn(3))}
    dist_ckpt.save(saved, path)
    with pytest.warns(dist_ckpt.CheckpointWarning, match="'t' is stored as .*in the request"):
        assert dist_ckpt.load({}, path) == {}
    assert identical(dist_ckpt.load({"t": Flattening.of(torch.ones(3))}, path), saved)
