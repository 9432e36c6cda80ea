"""State that only some ranks have is stored, and goes back to the ranks that it belongs to."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointLayoutError, CheckpointManager
from dist_ckpt.tools import reshard
from tests.ranks.test_resume_exactly import Average
from tests.support.helpers import part, warnings_of
from tests.support.subclasses import identical


def own_state(rank, step):
    return {
        "loader": Average(**{f"dp_rank_{rank}": {"position": step * (rank + 1)}}),
        "seen": Average(**{f"source {rank}": step} if step else {}),
        f"stage{rank}": {"scale": torch.full((2,), float(step + rank)), "empty": {}},
        "parts": [{"w": part("w", (12,), 0, rank, dist.get_world_size()), f"n{rank}": step}],
    }


def plain_part(state):
    plain = {key: getattr(value, "tensors", value) for key, value in state.items()}
    return plain | {"parts": {key: x for key, x in plain["parts"][0].items() if key != "w"}}


def resume_twice(rank, path, options):
    with CheckpointManager(path, **options) as manager:
        state = own_state(rank, 0)
        for step in (1, 2):
            manager.save(step, state | own_state(rank, step))
            state = own_state(rank, 0)
            manager.restore(state)
            assert identical(plain_part(state), plain_part(own_state(rank, step)))


@pytest.mark.parametrize("options", [{"asynchronous": False}, {"persistent": False}], ids=str)
def test_each_rank_gets_its_own_entries_and_no_others(ranks, path, options):
    ranks(3).run(resume_twice, path, options)
    common = dist_ckpt.load({}, path / "step-2")
    assert common["loader"] == {f"dp_rank_{n}": {"position": 2 * (n + 1)} for n in range(3)}
    assert common["parts"] == [{"n0": 2, "n1": 2, "n2": 2}] and "stage2" in common


def load_own(rank, path, shift=0):
    rank = (rank + shift) % dist.get_world_size()
    return plain_part(dist_ckpt.load(own_state(rank, 0), path))


def test_entries_follow_the_request_to_another_rank_or_world_size(ranks, tmp_path, path):
    ranks(3).run(resume_twice, path, {"asynchronous": False})
    reshard(path / "step-2", tmp_path / "new", shards=2)
    first = ranks(3).run(load_own, tmp_path / "new", 1)[0]
    assert first["loader"]["dp_rank_1"] == {"position": 4} and first["stage1"]["scale"][0] == 3
    second = ranks(2).run(load_own, path / "step-2")[1]
    assert second["loader"] == {"dp_rank_1": {"position": 4}, "dp_rank_2": {"position": 6}}


def first_rank_only(rank, path):
    state = {} if rank else {"args": 5}
    dist_ckpt.save(state, path, validate_access_integrity=False)
    return dist_ckpt.load(state, path)


def test_load_gives_all_ranks_what_the_first_had(ranks, path):
    assert ranks(2).run(first_rank_only, path) == [{"args": 5}] * 2


def save_values(rank, path, by_rank):
    return warnings_of(dist_ckpt.save, by_rank[rank], path)[1]


@pytest.mark.parametrize(
    ("by_rank", "named", "stored"),
    [
        ([{"a": 1}, {"a": 2}, {}], "state['a'] (rank 1)", {"a": 1}),
        ([{}, {"a": 1}, {"a": 2}], "state['a'] (rank 2)", {"a": 1}),
        ([{"a": 1}, {"a": {"b": 2}}, {"a": 1}], "state['a'] (rank 1)", {"a": 1}),
        ([{"a": []}, {"a": [1]}, {"a": []}], "state['a'] (rank 1)", {"a": []}),
        ([{}, {"a": {"b": 1}}, {"a": {"c": 2}}], None, {"a": {"b": 1, "c": 2}}),
        ([{"a": [{}]}, {"a": [{}, {3: 4}]}, {}], None, {"a": [{}, {3: 4}]}),
    ],
)
def test_only_values_that_differ_under_one_key_give_a_warning(ranks, path, by_rank, named, stored):
    warnings = ranks(3).run(save_values, path, by_rank)[0]
    assert [named in warning for warning in warnings] == ([True] if named else [])
    assert dist_ckpt.load_common_state_dict(path) == stored


def save_unstorable(rank, path):
    dist_ckpt.save({"own": {"f": nn.functional.relu}} if rank else {}, path)


def test_what_another_rank_cannot_store_is_refused_by_key(ranks, path):
    message = ranks(2).fail(CheckpointingException, save_unstorable, path)
    assert "state['own']['f']" in message and not path.exists()


class Both:
    def __init__(self, *optimizers):
        self.parts = optimizers

    def step(self):
        for optimizer in self.parts:
            optimizer.step()

    def state_dict(self):
        return {"parts": [optimizer.state_dict() for optimizer in self.parts]}

    def load_state_dict(self, state):
        for optimizer, own in zip(self.parts, state["parts"], strict=True):
            optimizer.load_state_dict(own)


def stages(numbers, rate=1.0, merged=False, wrapped=False):
    """Each has its own rate, and the later ones have two groups."""
    model = nn.ModuleDict({f"layer{n}": nn.Linear(2, 2) for n in numbers})
    groups = []
    for n, layer in zip(numbers, model.values(), strict=True):
        nn.init.constant_(layer.weight, rate), nn.init.zeros_(layer.bias)
        own = [[layer.weight], [layer.bias]] if n else [[layer.weight, layer.bias]]
        groups += [{"params": p, "lr": rate / (1 + n + 4 * at)} for at, p in enumerate(own)]
    optimizer = torch.optim.AdamW(model.parameters() if merged else groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    return {"model": model, "schedule": schedule, "opt": Both(optimizer) if wrapped else optimizer}


def train_stages(state):
    state["model"].zero_grad()
    sum(p.sin().sum() for p in state["model"].parameters()).backward()
    state["opt"].step(), state["schedule"].step()
    return {name: p.detach().clone() for name, p in state["model"].named_parameters()}


def run_stages(rank, path, layout, saving, **options):
    state = stages(layout[rank], 1.0 if saving else 7.0, **options)
    if saving:
        train_stages(state)
    (dist_ckpt.save if saving else dist_ckpt.load)(state, path)
    train_stages(state)
    return train_stages(state)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_stage_keeps_its_groups_rates_and_schedule_wherever_it_goes(ranks, path, wrapped):
    def run(layout, saving):
        found = ranks(len(layout)).run(run_stages, path, layout, saving, wrapped=wrapped)
        return {name: value for own in found for name, value in own.items()}

    steady = run([[0], [1], [1], [2]], True)
    for layout in ([[0], [1], [1], [2]], [[2], [0], [1]], [[2, 0], [1]], [[0, 1, 2]]):
        assert identical(run(layout, False), steady)
    with pytest.raises(CheckpointLayoutError, match=r"different settings.*a group for each"):
        dist_ckpt.load(stages([0, 1, 2], merged=True, wrapped=wrapped), path)


def save_replicas_with_other_rates(rank, path):
    state = stages([min(rank, 1)])
    state["opt"].param_groups[0]["lr"] = rank
    return warnings_of(dist_ckpt.save, state, path)[1]


def test_replicas_of_one_stage_must_still_agree(ranks, path):
    [warning] = ranks(3).run(save_replicas_with_other_rates, path)[0]
    assert "state['opt']['param_groups'][0]['lr'] (rank 2)" in warning


def stages_that_stepped_apart(rank, path):
    state = stages([rank])
    for _ in range(rank + 1):
        train_stages(state)
    dist_ckpt.save(state, path)
    return dist_ckpt.load(stages([rank]), path)["schedule"].last_epoch


def test_schedules_that_differ_are_not_merged(ranks, path):
    assert ranks(2).run(stages_that_stepped_apart, path) == [1, 2]
    state = stages([0, 1])
    with pytest.raises(CheckpointLayoutError, match=r"'schedule\.last_epoch'.*leave the scheduler"):
        dist_ckpt.load(state, path)
    del state["schedule"]
    assert [g["lr"] for g in dist_ckpt.load(state, path)["opt"].param_groups][:2] == [0.5, 0.125]


def only_the_first_rank_keeps_it(rank, path):
    with CheckpointManager(path, asynchronous=False) as manager:
        manager.save(1, {"best": Average()} if rank else {"best": Average(loss=0.5), "epoch": 7})
        manager.restore(state := {"best": Average()})
    return state["best"].tensors, state["epoch"]


def test_what_only_the_first_rank_keeps_goes_to_all(ranks, path):
    assert ranks(2).run(only_the_first_rank_keeps_it, path) == [({"loss": 0.5}, 7)] * 2


class Trainer:
    """Its modules and optimizers are in no state dict themselves."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {key: own.state_dict() for key, own in self.parts.items()}

    def load_state_dict(self, state):
        for key, own in self.parts.items():
            own.load_state_dict(state[key])


class AppState(Trainer):
    """As in DCP's tutorial."""

    def state_dict(self):
        model, optimizer = get_state_dict(self.parts["model"], self.parts["opt"])
        return {"model": model, "opt": optimizer, "schedule": self.parts["schedule"].state_dict()}

    def load_state_dict(self, state):
        stored = {"model_state_dict": state["model"], "optim_state_dict": state["opt"]}
        set_state_dict(self.parts["model"], self.parts["opt"], **stored)
        self.parts["schedule"].load_state_dict(state["schedule"])


def resume_inside(rank, path, kind, options):
    steady, fresh = stages([rank]), stages([rank], 7.0)
    train_stages(steady)
    dist_ckpt.save({"app": kind(steady)}, path, **options)
    dist_ckpt.load({"app": kind(fresh)}, path)
    for _ in range(2):
        assert identical(train_stages(fresh), train_stages(steady))


@pytest.mark.parametrize("options", [{}, {"validate_access_integrity": False}], ids=str)
@pytest.mark.parametrize("kind", [Trainer, AppState])
def test_an_object_around_a_stages_optimizer_is_that_stages(ranks, path, kind, options):
    ranks(3).run(resume_inside, path, kind, options)


def none_elsewhere(rank, path):
    state = {"scaler": Average(scale=2) if rank else None}
    warnings_of(dist_ckpt.save, state, path)
    dist_ckpt.load(state, path)


def test_an_object_is_not_restored_from_another_ranks_none(ranks, path):
    assert "nothing for 'scaler'" in ranks(2).fail(CheckpointLayoutError, none_elsewhere, path)


def save_embeddings(rank, path):
    torch.manual_seed(rank)
    dist_ckpt.save({"model": nn.Embedding(8, 256, padding_idx=0)}, path)


def test_a_row_of_padding_does_not_make_replicas(ranks, path):
    assert "'model.weight'" in ranks(2).fail(CheckpointLayoutError, save_embeddings, path)
