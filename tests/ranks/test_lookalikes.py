"""Values that could pass for others: keys that collide, and tensors that only look alike."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, ShardedTensor
from tests.ranks.test_adapters import mesh_of
from tests.ranks.test_rank_state import Both
from tests.support.subclasses import Flattening, holding, identical


def buffered(value):
    module = nn.Module()
    module.register_buffer("x", torch.full((3,), value))
    return module


def coded(value):
    return Flattening.of(torch.tensor([value, 1.0]))


def leaf(value):
    return ShardedTensor.from_rank_offsets("a.x", torch.full((3,), value))


@pytest.mark.parametrize(
    ("state", "key"),
    [
        ({1: buffered(1.0), "1": buffered(2.0)}, "1.x"),
        ({"a.b": coded(1.0), "a": {"b": coded(-2.0)}}, "a.b.codes"),
        ({"leaf": leaf(1.0), "a": buffered(2.0)}, "a.x"),
    ],
)
def test_two_tensors_with_one_key_are_refused(path, state, key):
    with pytest.raises(CheckpointLayoutError, match=f"'{key}'.*rename one"):
        dist_ckpt.save(state, path)
    assert not path.exists()


def test_they_are_stored_if_equal_or_renamed(path):
    dist_ckpt.save({1: buffered(1.0), "1": buffered(1.0), "2": buffered(2.0)}, path)
    loaded = dist_ckpt.load({name: buffered(0.0) for name in (1, "1", "2")}, path)
    assert [loaded[name].x[0] for name in (1, "1", "2")] == [1, 1, 2]


@pytest.mark.parametrize("other", [buffered, leaf])
def test_a_plain_tensor_may_have_the_key_of_another(path, other):
    dist_ckpt.save({"a.x": torch.ones(3), "a": other(2.0)}, path)
    loaded = dist_ckpt.load({"a.x": torch.zeros(3), "a": other(0.0)}, path, strict="raise_all")
    assert loaded["a.x"].tolist() == [1] * 3
    assert getattr(loaded["a"], "x", loaded["a"]).tolist() == [2] * 3


def test_padded_ties_are_compared_too(path):
    def tied(*tensors):
        make = ShardedTensor.from_rank_offsets
        return {
            k: make(k, t, allow_shape_mismatch=True) for k, t in zip("ab", tensors, strict=True)
        }

    padded = torch.ones(3)
    dist_ckpt.save(tied(torch.full((2,), 2.0), torch.full((2,), 2.0)), path)
    dist_ckpt.load(tied(padded, padded), path)
    assert padded.tolist() == [2, 2, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("number", [torch.tensor, np.float32, np.float64, np.array, complex])
def test_a_number_of_any_type_in_a_context_comes_back(path, number, dtype):
    saved, fresh = (holding(Flattening(torch.full((2,), n).to(dtype), number(n))) for n in (2, 5))
    dist_ckpt.save({"m": saved}, path)
    dist_ckpt.load({"m": fresh}, path)
    assert (fresh.weight.codes.tolist(), fresh.weight.scale) == ([2, 2], 2)


def test_a_dtype_that_says_how_to_read_the_codes_comes_back(path):
    kinds = torch.float8_e5m2, torch.float8_e4m3fn
    saved, fresh = (Flattening(torch.ones(2, dtype=torch.uint8), kind) for kind in kinds)
    dist_ckpt.save({"w": saved}, path)
    dist_ckpt.load({"w": fresh}, path)
    assert fresh.scale is torch.float8_e5m2


def test_codes_are_not_cast_to_another_encoding(path):
    quantization = pytest.importorskip("torchao.quantization", exc_type=ImportError)

    def layer(seed, dtype):
        torch.manual_seed(seed)
        made = nn.Linear(32, 32).bfloat16()
        quantization.quantize_(made, quantization.Float8WeightOnlyConfig(weight_dtype=dtype))
        return made

    saved, other = layer(0, torch.float8_e5m2), layer(1, torch.float8_e4m3fn)
    dist_ckpt.save({"m": saved}, path)
    with pytest.raises(CheckpointLayoutError, match=r"'m\.weight' has its qdata.*quantize the"):
        dist_ckpt.load({"m": other}, path)
    assert identical(other.state_dict(), layer(1, torch.float8_e4m3fn).state_dict())
    loaded = dist_ckpt.load({"m": layer(1, torch.float8_e5m2)}, path)["m"]
    assert identical(loaded.state_dict(), saved.state_dict())


def optimized(is_wrapped, order=1):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()][::order])
    return {"model": model, "opt": Both(optimizer) if is_wrapped else optimizer}, optimizer


def resume_estimates(rank, path, is_wrapped):
    def estimating(start, order=1):
        state, optimizer = optimized(is_wrapped, order)
        holders = [optimizer.state, *optimizer.param_groups[::order]]
        for number, holder in enumerate(holders if start is not None else ()):
            whole = torch.arange(4.0) + start + number
            holder["estimate"] = distribute_tensor(whole, mesh_of(2), [Shard(0)])
        return state, optimizer

    state, saved = estimating(10)
    dist_ckpt.save(state, path)
    with pytest.raises(CheckpointLayoutError, match=r"estimate.*Let it make them"):
        dist_ckpt.load(estimating(None)[0], path)
    state, fresh = estimating(0, order=-1)
    dist_ckpt.load(state, path, strict="raise_all")
    pairs = zip(
        [saved.state, *saved.param_groups], [fresh.state, *fresh.param_groups[::-1]], strict=True
    )
    return [identical(old["estimate"], new["estimate"]) for old, new in pairs]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_dtensors_in_groups_and_in_state_of_no_parameter(ranks, path, is_wrapped):
    assert ranks(2).run(resume_estimates, path, is_wrapped) == [[True] * 3] * 2


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_state_that_parameters_share_is_shared_again(path, is_wrapped):
    (state, saved), (fresh_state, fresh) = optimized(is_wrapped), optimized(is_wrapped)
    count = torch.ones(1)
    for parameter in state["model"].parameters():
        saved.state[parameter] = {"count": count, "own": torch.ones(1)}
    dist_ckpt.save(state, path)
    dist_ckpt.load(fresh_state, path, strict="raise_all")
    first, second = fresh.state.values()
    first["count"] += 1
    first["own"] += 1
    assert (second["count"].item(), second["own"].item()) == (2, 1)


def test_text_in_a_set_survives_torchs_loading(path):
    (state, saved), (fresh_state, fresh) = optimized(False), optimized(False)
    saved.state[state["model"].bias] = {"phases": {"warm-up"}}
    dist_ckpt.save(state, path)
    dist_ckpt.load(fresh_state, path)
    assert list(fresh.state.values()) == [{"phases": {"warm-up"}}]
