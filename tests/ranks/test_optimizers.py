"""Optimizers of unusual kinds go on as if they had never stopped, or are refused by key."""

from collections import deque

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, PerRank
from tests.ranks.test_adapters import mesh_of
from tests.ranks.test_rank_state import Both
from tests.support.helpers import needs_full_fsdp2
from tests.support.subclasses import identical


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6))


def train(state, steps=2):
    """All ranks see the same batch, so any world size gives the same weights."""
    for _ in range(steps):
        state["model"].zero_grad()
        state["model"](torch.eye(6)).cos().sum().backward()
        state["opt"].step()
        if "schedule" in state:
            state["schedule"].step()
    return [p.detach().clone() for p in state["model"].parameters()]


class TakingTurns(torch.optim.Optimizer):
    """Each rank keeps momentum for its share of the parameters, as Muon does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for number, p in enumerate(self.param_groups[0]["params"]):
            owner = number % dist.get_world_size()
            if owner == dist.get_rank():
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.data.sub_(momentum.lerp_(p.grad, 0.25), alpha=0.1)
            dist.broadcast(p.data, owner)


def sharing(kind, seed):
    model = network(seed)
    if kind == "zero":
        groups = [{"params": [*model[n].parameters()], "lr": 0.1 / (1 + n)} for n in (0, 2)]
        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.03)
        return {
            "model": model,
            "opt": optimizer,
            "schedule": lr_scheduler.StepLR(optimizer, 1, 0.5),
        }
    optimizer = TakingTurns(model.parameters())
    return {"model": model, "opt": Both(optimizer) if kind == "wrapped turns" else optimizer}


def run_leg(rank, kind, source, target):
    state = sharing(kind, 1 if source else 0)
    if source:
        dist_ckpt.load(state, source, strict="raise_all")
    for _ in range(2):
        weights = train(state)
        dist_ckpt.save(state, target)
    return weights


def run_steadily(rank, kind, steps):
    return train(sharing(kind, 0), steps)


@pytest.mark.parametrize("kind", ["zero", "turns", "wrapped turns"])
def test_state_that_one_rank_owns_survives_any_series_of_world_sizes(ranks, tmp_path, kind):
    source = None
    for leg, size in enumerate([2, 2, 3, 1, 2, 2]):
        found = ranks(size).run(run_leg, kind, source, source := tmp_path / str(leg))
    assert identical(found, ranks(2).run(run_steadily, kind, 24))


def held_after_load(rank, kind, path):
    optimizer = dist_ckpt.load(sharing(kind, 1), path)["opt"]
    return len(getattr(optimizer, "optim", optimizer).state)


@pytest.mark.parametrize("kind", ["zero", "turns"])
def test_no_rank_gets_the_state_of_another(ranks, path, kind):
    ranks(2).run(run_leg, kind, None, path)
    assert sum(ranks(2).run(held_after_load, kind, path)) == 4


def save_wrapped_zero(rank, path):
    state = sharing("zero", 0)
    dist_ckpt.save(state | {"opt": Both(state["opt"])}, path)


def test_a_wrapped_zero_redundancy_optimizer_is_refused(ranks, path):
    message = ranks(2).fail(CheckpointLayoutError, save_wrapped_zero, path)
    assert "'opt' holds a ZeroRedundancyOptimizer" in message and "itself in the state" in message


def resume_local_momentum(rank, path, wrap):
    def make():
        model = network(0)
        return model, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=rank)

    model, optimizer = make()
    dist_ckpt.save({"model": model, "opt": wrap(optimizer) if wrap else optimizer}, path)
    model, fresh = make()
    fresh.state[model[0].bias]["sum"].fill_(9)
    dist_ckpt.load({"model": model, "opt": wrap(fresh)}, path)
    return fresh.state[model[0].bias]["sum"][0].item()


def test_state_that_differs_between_replicas_needs_per_rank(ranks, path):
    message = ranks(2).fail(CheckpointLayoutError, resume_local_momentum, path, None)
    assert "'opt.state.0.weight.sum'" in message and "PerRank" in message
    assert ranks(2).run(resume_local_momentum, path, PerRank) == [0, 1]


def wrapped(seed, is_sharded=False):
    model = network(seed)
    if is_sharded:
        fully_shard(model, mesh=mesh_of(dist.get_world_size()))
    kinds = [[p for p in model.parameters() if p.ndim == n] for n in (2, 1)]
    return {"model": model, "opt": Both(torch.optim.AdamW(kinds[0]), torch.optim.NAdam(kinds[1]))}


def run_wrapped(rank, path, saving):
    state = wrapped(saving, is_sharded=True)
    if saving:
        train(state)
    (dist_ckpt.save if saving else dist_ckpt.load)(state, path)
    return [weight.full_tensor() for weight in train(state)]


@needs_full_fsdp2
def test_a_fresh_wrapper_of_sharded_optimizers(ranks, path):
    steady = ranks(2).run(run_wrapped, path, True)[0]
    assert identical(ranks(2).run(run_wrapped, path, False)[0], steady)
    torch.testing.assert_close(ranks(3).run(run_wrapped, path, False)[0], steady)
    assert identical(train(dist_ckpt.load(wrapped(0), path)), steady)


def test_a_wrappers_state_is_still_a_plain_dict(path):
    state = wrapped(0)
    train(state)
    dist_ckpt.save({"opt": state["opt"]}, path)
    assert identical(dist_ckpt.load({}, path)["opt"], state["opt"].state_dict())
    fresh = dist_ckpt.load({"opt": wrapped(1)["opt"]}, path)
    assert identical(fresh["opt"].state_dict(), state["opt"].state_dict())


class Flat(Both):
    """Keeps its optimizers' state in a form of its own."""

    def state_dict(self):
        return {"state": [optimizer.state_dict()["state"] for optimizer in self.parts]}

    def load_state_dict(self, state):
        for optimizer, own in zip(self.parts, state["state"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": own})


def resume_flat(rank, path, steps):
    steady, fresh = (wrapped(seed, is_sharded=True) for seed in (0, 1))
    for state, count in ((steady, 2), (fresh, steps)):
        state["opt"] = Flat(*state["opt"].parts)
        train(state, count)
    dist_ckpt.save(steady, path)
    dist_ckpt.load(fresh, path)
    assert identical(train(fresh), train(steady))


@needs_full_fsdp2
def test_a_wrapper_that_cannot_be_followed_must_have_made_its_state(ranks, path):
    message = ranks(2).fail(CheckpointLayoutError, resume_flat, path, 0)
    assert "opt.state.0.0.exp_avg" in message and "make them before loading" in message
    ranks(2).run(resume_flat, path, 1)


class Odd(torch.optim.SGD):
    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1, dtype=torch.int64)) + 1
        self.state[99] = {"mode": "warm"}
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("past", deque(maxlen=2)).append(p.grad.double())
            self.state[p] |= {"name": "text", 7: p.grad.half()}
            p.grad = sum(self.state[p]["past"]).float() / self.state["k"]
        super().step()


def test_state_of_no_parameter_and_of_any_type(path):
    steady, fresh = ({"model": m, "opt": Odd(m.parameters())} for m in map(network, (0, 1)))
    train(steady)
    dist_ckpt.save(steady, path)
    state = dist_ckpt.load(fresh, path)["opt"].state
    own = state[fresh["model"][0].bias]
    assert (state[99], own["name"], own[7].dtype) == ({"mode": "warm"}, "text", torch.half)
    assert identical(train(fresh), train(steady))


def grouped(seed, order=1, named=False, schedule=None):
    model = network(seed)
    own = [model[n].named_parameters(str(n)) if named else model[n].parameters() for n in (0, 2)]
    groups = [{"params": list(p), "lr": 0.1 / (1 + n + seed)} for n, p in enumerate(own)]
    optimizer = torch.optim.AdamW(groups[::order])
    state = {"model": model, "opt": optimizer}
    return {"schedule": schedule(optimizer)} | state if schedule else state


def save_with_dcp(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [torch.save, save_with_dcp, dist_ckpt.save])
@pytest.mark.parametrize("named", [False, True])
def test_an_optimizer_that_was_saved_by_number(path, save, named):
    steady = grouped(0, named=named, schedule=lambda o: lr_scheduler.CosineAnnealingLR(o, 9))
    train(steady)
    save({key: value.state_dict() for key, value in steady.items()}, path)
    expected = train(steady)
    for order in (1, -1):
        fresh = grouped(1, order, schedule=lambda o: lr_scheduler.CosineAnnealingLR(o, 9))
        if named or order == 1:
            assert identical(train(dist_ckpt.load(fresh, path)), expected)
            continue
        with pytest.raises(CheckpointLayoutError, match=r"'opt' is stored by number.*same order"):
            dist_ckpt.load(fresh, path)
        assert identical(fresh["model"].state_dict(), network(1).state_dict())
    model = network(1)
    with pytest.raises(CheckpointLayoutError, match=r"groups of \[2, 2\] parameters"):
        dist_ckpt.load({"opt": torch.optim.AdamW(model.parameters())}, path)


def load_file_sharded(rank, path):
    model = fully_shard(network(1), mesh=mesh_of(2))
    state = dist_ckpt.load({"model": model, "opt": torch.optim.AdamW(model.parameters())}, path)
    return [weight.full_tensor() for weight in train(state)]


@needs_full_fsdp2
@pytest.mark.parametrize("save", [torch.save, dist_ckpt.save])
def test_plain_state_dicts_load_into_sharded_objects(ranks, path, save):
    steady = {"model": (model := network(0)), "opt": torch.optim.AdamW(model.parameters())}
    train(steady)
    save({key: value.state_dict() for key, value in steady.items()}, path)
    assert identical(ranks(2).run(load_file_sharded, path)[0], train(steady))


class Halving:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.base_values = [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.count += 1
        for group, rate in zip(self.optimizer.param_groups, self.base_values, strict=True):
            group["lr"] = rate / 2**self.count

    def state_dict(self):
        return {"count": self.count, "base_values": self.base_values}

    def load_state_dict(self, state):
        vars(self).update(state)


def chained(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], 20),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.001, [g["lr"] for g in o.param_groups], 3),
    "sequential": chained,
    "of another library": Halving,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_follows_groups_into_another_order(path, name):
    steady = grouped(0, schedule=SCHEDULES[name])
    train(steady)
    dist_ckpt.save(steady, path)
    fresh = dist_ckpt.load(grouped(1, -1, schedule=SCHEDULES[name]), path)
    assert identical(train(fresh, 4), train(steady, 4))


class Scaling(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.factors = [1.0, 1.0]
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * factor for rate, factor in zip(self.base_lrs, self.factors, strict=True)]


def test_a_schedule_whose_lists_are_unknown_needs_the_same_order(path):
    steady = grouped(0, schedule=Scaling)
    steady["schedule"].factors = [2.0, 3.0]
    dist_ckpt.save(steady, path)
    with pytest.raises(CheckpointLayoutError, match=r"'schedule\.factors'.*in that order"):
        dist_ckpt.load(grouped(1, -1, schedule=Scaling), path)
    assert identical(train(dist_ckpt.load(grouped(1, schedule=Scaling), path)), train(steady))


def test_state_keeps_its_order_in_memory(path):
    steady, fresh = (
        {"model": m, "opt": torch.optim.SGD(m.parameters())} for m in map(network, (0, 1))
    )
    own = {"q": torch.randn(6, 4).T, "factors": [torch.randn(3, 5).T], "one": torch.ones(1)}
    steady["opt"].state[steady["model"][0].weight] = own
    dist_ckpt.save(steady, path)
    state = dist_ckpt.load(fresh, path)["opt"].state[fresh["model"][0].weight]
    strides = [state["q"].stride(), state["factors"][0].stride(), state["one"].stride()]
    assert identical(state, own) and strides == [(1, 4), (1, 5), (1,)]


def test_an_optimizer_of_copies_is_saved_as_its_state_dict(path):
    def make(seed):
        copies = [nn.Parameter(p.detach().clone()) for p in network(seed).parameters()]
        return torch.optim.Adagrad(copies, initial_accumulator_value=seed)

    with pytest.raises(CheckpointLayoutError, match=r"has no name.*save its state_dict"):
        dist_ckpt.save({"opt": make(3)}, path)
    dist_ckpt.save({"opt": make(3).state_dict()}, path)
    assert identical(
        dist_ckpt.load({"opt": make(4)}, path)["opt"].state_dict(), make(3).state_dict()
    )


def test_a_fresh_state_dict_gets_the_tensors_of_a_file(path):
    train(steady := grouped(0))
    torch.save({"opt": steady["opt"].state_dict()}, path)
    loaded = dist_ckpt.load({"opt": grouped(1)["opt"].state_dict()}, path)
    assert identical(loaded["opt"], steady["opt"].state_dict())


def resume_sharded_oddities(rank, path, as_dict):
    steady, fresh = (fully_shard(network(seed), mesh=mesh_of(2)) for seed in (0, 1))
    saved, loaded = (torch.optim.SGD(model.parameters()) for model in (steady, fresh))
    saved.state[steady[0].weight] = {"past": deque([steady[0].weight.detach() + 1], 3)}
    form = torch.optim.SGD.state_dict if as_dict else lambda optimizer: optimizer
    if as_dict:
        saved.state[steady[0].weight]["past"] = steady[0].weight.detach()
    dist_ckpt.save({"model": steady, "opt": form(saved)}, path)
    dist_ckpt.load({"model": fresh, "opt": form(loaded)}, path)
    past = loaded.state[fresh[0].weight]["past"]
    assert past.maxlen == 3 and identical(past[0], steady[0].weight.detach() + 1)


@needs_full_fsdp2
def test_dtensors_in_a_deque_and_for_a_fresh_state_dict(ranks, path):
    ranks(2).run(resume_sharded_oddities, path, False)
    message = ranks(2).fail(CheckpointLayoutError, resume_sharded_oddities, path, True)
    assert "opt.state.0.past cannot be restored" in message
