"""DTensors, modules, optimizers and other stateful objects go into a state dict as they are."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, PerRank, RandomState
from dist_ckpt.testing.samples import same_bits, values
from tests.support.helpers import needs_full_fsdp2, warnings_of

FIXTURES = Path(__file__).parents[1] / "data" / "foreign"
MESHES = {}


def mesh_of(*shape):
    if shape not in MESHES:
        MESHES[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
    return MESHES[shape]


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(11, 6)
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Parameter(torch.randn(2, 3))
        self.register_buffer("seen", torch.tensor(seed))

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embedding(tokens)).relu()))


def build(kind, seed):
    model, size = Model(seed), dist.get_world_size() if dist.is_initialized() else 1
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if kind == "ddp":
        model.up = checkpoint_wrapper(model.up)
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif kind == "fsdp":
        fully_shard(model.up, mesh=mesh_of(size))
        fully_shard(model, mesh=mesh_of(size))
    elif kind == "hsdp":
        fully_shard(model, mesh=mesh_of(2, 2))
    elif kind == "tp":
        parallelize_module(model, mesh_of(size), plan)
    elif kind == "fsdp over tp":
        parallelize_module(model, mesh_of(2, 2)["tp"], plan)
        fully_shard(model, mesh=mesh_of(2, 2)["dp"])
    named = list(model.named_parameters())
    groups = [
        {"params": [p for name, p in named if "bias" in name], "weight_decay": 0.0},
        {"params": [p for name, p in named if "bias" not in name]},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.1, foreach=False)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(state):
    state["model"](torch.arange(11)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["schedule"].step()


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gathered(state):
    """All tensors, whole, under the keys that the checkpoint should have."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        name = name.removeprefix("module.").replace("._checkpoint_wrapped_module", "")
        found[f"model.{name}"] = full(parameter)
        for kind, value in state["optimizer"].state.get(parameter, {}).items():
            found[f"optimizer.state.{name}.{kind}"] = full(value)
    return found | {"model.seen": full(next(state["model"].buffers()))}


def same_tensors(actual, expected):
    return actual.keys() == expected.keys() and all(
        same_bits(actual[k], expected[k]) for k in actual
    )


def train_and_save(rank, kind, path):
    state = build(kind, seed=1)
    train(state)
    dist_ckpt.save(state, path)
    saved = gathered(state)
    train(state)
    return saved, gathered(state)


def load_and_train(rank, kind, path):
    state = build(kind, seed=2)
    loaded = dist_ckpt.load(state, path, strict="raise_all")
    assert all(loaded[name] is state[name] for name in state)
    assert [group["lr"] for group in state["optimizer"].param_groups] == [0.05, 0.05]
    assert state["schedule"].last_epoch == 1
    restored = gathered(state)
    train(state)
    return restored, gathered(state)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param(("fsdp", 2), ("fsdp", 3), marks=needs_full_fsdp2),
        pytest.param(("ddp", 2), ("fsdp over tp", 4), marks=needs_full_fsdp2),
        pytest.param(("fsdp over tp", 4), ("ddp", 3), marks=needs_full_fsdp2),
        pytest.param(("hsdp", 4), ("tp", 2), marks=needs_full_fsdp2),
        (("tp", 2), ("plain", 1)),
        pytest.param(("plain", 1), ("hsdp", 4), marks=needs_full_fsdp2),
    ],
    ids=str,
)
def test_any_parallelism_resumes_under_any_other(ranks, path, source, target):
    saved, continued = ranks(source[1]).run(train_and_save, source[0], path)[0]
    assert same_tensors(dist_ckpt.load_plain_tensors(path), saved)
    assert "model.head.weight" not in saved and "optimizer.state.unused.step" not in saved
    for restored, resumed in ranks(target[1]).run(load_and_train, target[0], path):
        assert same_tensors(restored, saved)
        torch.testing.assert_close(resumed, continued, atol=1e-5, rtol=1e-4)


def round_trip_placements(rank, path):
    mesh = mesh_of(2, 2)
    choices = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]
    layouts = [(first, second) for first in choices for second in choices]
    shapes = [(1, 3), (5, 2), (8, 8), (13, 1), (0, 4)]
    wholes = {
        f"{shape} {n}": values(str(n), shape, torch.int32)
        for shape in shapes
        for n in range(len(layouts))
    }

    def state(shift, make):
        return {
            key: distribute_tensor(make(whole), mesh, layouts[(n + shift) % 16], src_data_rank=None)
            for n, (key, whole) in enumerate(wholes.items())
        }

    dist_ckpt.save(state(0, torch.clone), path, check_replicas=True)
    assert same_tensors(dist_ckpt.load_plain_tensors(path), wholes)
    loaded, expected = state(7, torch.zeros_like), state(7, torch.clone)
    dist_ckpt.load(loaded, path)
    assert all(same_bits(loaded[key].to_local(), expected[key].to_local()) for key in wholes)


@needs_full_fsdp2
def test_every_pair_of_placements_with_uneven_sizes(ranks, path):
    ranks(4).run(round_trip_placements, path)


def save_uneven_fsdp_over_tp(rank, path):
    model, mesh = nn.Module(), mesh_of(2, 2)
    wholes = {f"w{rows}": values("w", (rows, 2)) for rows in range(1, 12)}
    for name, whole in wholes.items():
        shard = distribute_tensor(whole, mesh["tp"], [Shard(0)], src_data_rank=None)
        model.register_parameter(name, nn.Parameter(shard))
    fully_shard(model, mesh=mesh["dp"])
    dist_ckpt.save(dict(model.named_parameters()), path)
    assert same_tensors(dist_ckpt.load_plain_tensors(path), wholes)


@needs_full_fsdp2
def test_fsdp_over_tensor_parallelism_with_uneven_sizes(ranks, path):
    ranks(4).run(save_uneven_fsdp_over_tp, path)


def save_on_part_of_the_world(rank, path):
    mesh = DeviceMesh("cpu", [1, 2])
    dist_ckpt.save({"w": distribute_tensor(values("w", (5, 2)), mesh, [Shard(0)])}, path)


def test_a_mesh_that_some_ranks_are_outside_of(ranks, path):
    ranks(3).run(save_on_part_of_the_world, path)
    assert same_bits(dist_ckpt.load_plain_tensors(path)["w"], values("w", (5, 2)))


def save_odd_dtensor(rank, path, fault):
    local = torch.ones(1 + 2 * rank if fault == "sizes" else 2)
    placement = Partial() if fault == "partial" else Shard(0)
    shape = (2,) if fault == "partial" else (4,)
    tensor = DTensor.from_local(local, mesh_of(2), [placement], shape=shape, stride=(1,))
    dist_ckpt.save({"a": {"b": tensor.to("meta") if fault == "meta" else tensor}}, path)


@pytest.mark.parametrize(
    ("fault", "words"), [("partial", "Partial"), ("sizes", "local shape"), ("meta", "to_empty")]
)
def test_what_cannot_be_stored_is_refused_by_name(ranks, path, fault, words):
    message = ranks(2).fail(CheckpointLayoutError, save_odd_dtensor, path, fault)
    assert "'a.b'" in message and words in message and not path.exists()


def save_replicated(rank, path, seed_by_rank):
    torch.manual_seed(rank * seed_by_rank)
    model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300))
    model[1].running_mean += rank
    stats = []
    dist_ckpt.save({"model": model}, path, on_stats=stats.append)
    return stats[0].nbytes


def test_replicated_parameters_are_written_once_by_all_and_buffers_are_rank_0s(ranks, path):
    written = ranks(2).run(save_replicated, path, False)
    assert sum(written) == 4 * (300 * 300 + 5 * 300) + 8 and min(written) > 0.4 * sum(written)
    assert not dist_ckpt.load_plain_tensors(path)["model.1.running_mean"].any()


def test_parameters_that_differ_are_not_taken_for_replicas(ranks, path):
    message = ranks(2).fail(CheckpointLayoutError, save_replicated, path, True)
    assert "'model.0.weight'" in message and "distinct keys" in message


def pipeline_stage(rank, path, saving):
    torch.manual_seed(rank + 5 * saving)
    model = nn.ModuleDict({f"layer{rank // 2}": nn.Linear(2, 2)})
    nn.init.constant_(model[f"layer{rank // 2}"].weight, saving * (1 + rank // 2))
    nn.init.zeros_(model[f"layer{rank // 2}"].bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5 + saving / 4)
    state = {"model": model, "optimizer": optimizer}
    if saving:
        (rank // 2 * sum(p.sum() for p in model.parameters())).backward()
        optimizer.step()
        return warnings_of(dist_ckpt.save, state, path)[1]
    dist_ckpt.load(state, path)
    weight = next(model.parameters())
    buffer = optimizer.state[weight]["momentum_buffer"]
    return weight[0, 0].item(), buffer[0, 0].item(), optimizer.param_groups[0]["momentum"]


def test_pipeline_stages_hold_different_keys(ranks, path):
    assert ranks(4).run(pipeline_stage, path, True) == [[]] * 4
    assert ranks(4).run(pipeline_stage, path, False) == [(1, 0, 0.75)] * 2 + [(2, 1, 0.75)] * 2


def test_wrappers_do_not_reach_the_keys(path):
    inner = nn.ModuleDict({"module": checkpoint_wrapper(nn.Linear(2, 2))})
    model = torch.compile(nn.DataParallel(nn.Sequential(nn.DataParallel(inner))), backend="eager")
    optimizer = torch.optim.Adagrad(model.parameters())
    dist_ckpt.save({"m": model, "o": optimizer}, path)
    assert {"m.0.module.weight", "o.state.0.module.bias.sum"} < set(
        dist_ckpt.load_tensors_metadata(path)
    )
    plain = nn.Sequential(nn.ModuleDict({"module": nn.Linear(2, 2)}))
    dist_ckpt.load({"m": plain}, path)
    assert same_bits(plain[0]["module"].weight, inner["module"].weight)


OPTIMIZERS = ["Adam", "Adafactor", "NAdam", "ASGD", "RMSprop", "Rprop", "LBFGS", "SparseAdam"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fresh_optimizer_of_any_kind_goes_on_exactly(path, name):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(5, 3, sparse=name == "SparseAdam")
        return {"model": model, "optimizer": getattr(torch.optim, name)(model.parameters(), 0.01)}

    def step(state):
        def loss():
            state["optimizer"].zero_grad()
            value = state["model"](torch.arange(4)).sin().sum()
            value.backward()
            return value

        state["optimizer"].step(loss)

    first, second = make(0), make(1)
    step(first)
    dist_ckpt.save(first, path)
    dist_ckpt.load(second, path)
    step(first), step(second)
    assert same_bits(second["model"].weight, first["model"].weight)


def test_optimizer_state_keeps_a_dtype_of_its_own_and_otherwise_follows_the_parameter(path):
    def make(dtype):
        model = nn.Linear(3, 3, bias=False, dtype=dtype)
        return model, torch.optim.SGD(model.parameters())

    model, optimizer = make(torch.bfloat16)
    own = {"master": torch.rand(3, 3), "codes": values("c", (9,), torch.int32)}
    optimizer.state[model.weight] = own | {"momentum_buffer": model.weight.detach() + 1, "n": 4}
    dist_ckpt.save({"model": model, "optimizer": optimizer}, path)
    for dtype in (torch.bfloat16, torch.float64):
        model, optimizer = make(dtype)
        dist_ckpt.load({"model": model, "optimizer": optimizer}, path)
        state = optimizer.state[model.weight]
        assert all(same_bits(state[kind], own[kind]) for kind in own)
        assert state["momentum_buffer"].dtype == dtype and state["n"] == 4


def test_one_optimizer_over_two_modules_and_one_without_a_module(path):
    def make(seed):
        torch.manual_seed(seed)
        a, b, extra = nn.Linear(2, 2), nn.Linear(2, 2), nn.Parameter(torch.ones(2))
        both = torch.optim.Adagrad(
            [*a.parameters(), *b.parameters()], initial_accumulator_value=seed
        )
        return {"nets": [a, b], "both": both, "named": torch.optim.Adagrad([("extra", extra)])}

    dist_ckpt.save(make(3), path)
    keys = set(dist_ckpt.load_tensors_metadata(path))
    assert {"both.state.nets.1.weight.sum", "named.state.extra.sum"} < keys
    state = dist_ckpt.load(make(4), path)
    assert all((own["sum"] == 3).all() for own in state["both"].state.values())
    with pytest.raises(CheckpointLayoutError, match="Put its module in the same state dict"):
        dist_ckpt.save({"optimizer": state["both"]}, path)


def test_what_the_checkpoint_lacks_is_never_skipped_silently(path):
    state = build("plain", 1)
    train(state)
    dist_ckpt.save({"model": state["model"]}, path)
    for name in ("optimizer", "schedule"):
        request = {"model": state["model"], name: state[name]}
        with pytest.raises(CheckpointLayoutError, match=f"holds nothing for '{name}'"):
            dist_ckpt.load(request, path)
        assert dist_ckpt.load(request, path, strict="return_unexpected")[2] == {name}
    with pytest.raises(CheckpointLayoutError, match=r"'ema\.up\.weight' is not in"):
        dist_ckpt.load({"ema": state["model"]}, path)


def test_state_under_other_names_is_not_taken_for_a_fresh_optimizer(path):
    state = build("plain", 1)
    train(state)
    dist_ckpt.save(state, path)
    other = build("plain", 2)
    renamed = {"model": nn.Sequential(other["model"]), "optimizer": other["optimizer"]}
    with pytest.raises(CheckpointLayoutError, match="names none of its parameters"):
        dist_ckpt.load(renamed, path)
    assert same_tensors(gathered(dist_ckpt.load(other, path)), gathered(state))


def test_groups_are_matched_by_name_and_not_by_order(path):
    state = build("plain", 1)
    dist_ckpt.save(state, path)
    model = Model()
    groups = [{"params": [model.up.weight]}, {"params": [model.up.bias]}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.7)
    dist_ckpt.load({"model": model, "optimizer": optimizer}, path)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0.0]
    with pytest.raises(CheckpointLayoutError, match="different settings"):
        dist_ckpt.load({"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, path)


class Scaled(nn.Linear):
    history = ()

    def get_extra_state(self):
        return torch.tensor(self.history)

    def set_extra_state(self, state):
        self.history = state.tolist()


def test_extra_state_may_change_its_size(path):
    model = Scaled(2, 2)
    model.history = [1.0, 2.0]
    dist_ckpt.save({"model": model}, path)
    assert dist_ckpt.load({"model": Scaled(2, 2)}, path)["model"].history == [1.0, 2.0]


@pytest.mark.parametrize("saved_as_dict", [True, False])
@pytest.mark.parametrize("loaded_as_dict", [True, False])
def test_a_module_and_its_state_dict_are_interchangeable(path, saved_as_dict, loaded_as_dict):
    source, target = Model(1), Model(2)
    dist_ckpt.save({"model": source.state_dict() if saved_as_dict else source}, path)
    dist_ckpt.load({"model": target.state_dict() if loaded_as_dict else target}, path)
    assert same_tensors(target.state_dict(), source.state_dict())


def test_one_plain_tensor_in_two_places_of_a_request_does_not_mix_values(path):
    dist_ckpt.save({"a": torch.ones(2), "b": torch.zeros(2)}, path)
    shared = torch.empty(2)
    loaded = dist_ckpt.load({"a": shared, "b": shared}, path)
    assert (loaded["a"].tolist(), loaded["b"].tolist()) == ([1, 1], [0, 0])


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def per_rank(rank, path, saving, on_resize="error"):
    generator = torch.Generator().manual_seed(rank * saving)
    values = {"position": 10 + rank if saving else None, "rng": RandomState(), "own": generator}
    state = {key: PerRank(value, on_resize=on_resize) for key, value in values.items()}
    if saving:
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    _, warned = warnings_of(dist_ckpt.save if saving else dist_ckpt.load, state, path)
    return state["position"].value, draw(), torch.rand((), generator=generator).item(), warned


def last_of(states):
    return states[-1]


def test_per_rank_state_and_its_rule_for_another_world_size(ranks, path):
    saved = ranks(2).run(per_rank, path, True)
    assert saved[0] != saved[1] and ranks(2).run(per_rank, path, False) == saved
    message = ranks(3).fail(CheckpointLayoutError, per_rank, path, False)
    assert "of 2 ranks, and 3 are loading" in message and "on_resize" in message
    for position, _, _, warned in ranks(3).run(per_rank, path, False, "keep"):
        assert position is None and len(warned) == 3
    assert ranks(3).run(per_rank, path, False, last_of) == [saved[1]] * 3


def save_as_torchtitan(rank, path, flatten):
    state = build("fsdp", seed=1)
    state["model"].unused.grad = torch.ones_like(state["model"].unused)
    train(state)
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = dcp_state.get_state_dict(state["model"], state["optimizer"], options=options)
    rest = {"optimizer": optimizer, "schedule": state["schedule"]}
    dcp.save(rest | (model if flatten else {"model": model}), checkpoint_id=path / "step-7")
    return gathered(state)


def restore_run(rank, path):
    state = build("fsdp", seed=2)
    with dist_ckpt.CheckpointManager(path) as manager:
        assert manager.restore(state) == 7
    settings = [(g["lr"], g["weight_decay"], g["betas"]) for g in state["optimizer"].param_groups]
    assert settings == [(0.05, 0.0, (0.9, 0.999)), (0.05, 0.01, (0.9, 0.999))]
    assert state["schedule"].last_epoch == 1
    return gathered(state)


@pytest.mark.parametrize("flatten", [True, False])
def test_a_torchtitan_style_dcp_checkpoint_restores(ranks, path, flatten):
    saved = ranks(2).run(save_as_torchtitan, path, flatten)[0]
    assert same_tensors(ranks(3).run(restore_run, path)[2], saved)


def test_the_fsdp2_fixture_restores_into_a_plain_model():
    fixture = FIXTURES / "dcp_2_13_fsdp2_adam"
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 2))
    model.register_buffer("seen", torch.tensor(-1))
    optimizer = torch.optim.Adam(model.parameters(), lr=9.0)
    dist_ckpt.load({"model": model, "optim": optimizer}, fixture / "checkpoint")
    expected = load_file(fixture / "expected.safetensors")
    for name, parameter in model.named_parameters():
        assert same_bits(parameter, expected[f"model.{name}"])
        for kind in ("exp_avg", "exp_avg_sq", "step"):
            assert same_bits(
                optimizer.state[parameter][kind], expected[f"optim.state.{name}.{kind}"]
            )
    stored = json.loads((fixture / "expected.json").read_text())["objects"]
    assert optimizer.param_groups[0]["lr"] == stored["optim.param_groups.0.lr"]["data"]


def test_pretrained_weights_load_into_the_model_key(tmp_path):
    source, target = Model(1), Model(2)
    weights = copy.deepcopy(source.state_dict())
    del weights["embedding.weight"]  # Either of two tied names may be the one that was kept.
    save_file(weights, tmp_path / "model.safetensors")
    dist_ckpt.load({"model": target}, tmp_path)
    assert same_tensors(target.state_dict(), source.state_dict())
