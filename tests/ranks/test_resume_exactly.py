"""State of unusual shapes comes back as it was saved, or the resume says what did not."""

import itertools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, CheckpointManager, PerRank
from dist_ckpt.testing.samples import same_bits, values
from tests.ranks.test_adapters import Scaled, mesh_of
from tests.support.helpers import warnings_of


def resume(path, saved, state, **options):
    """The warnings of restoring `saved` into `state`."""
    with CheckpointManager(path, asynchronous=False) as manager:
        manager.save(1, saved)
        return warnings_of(manager.restore, state, **options)[1]


def test_a_counter_gets_the_saved_counts(path):
    seen = Counter(web=7)
    assert not resume(path, {"seen": Counter(web=5, code=1)}, {"seen": seen})
    assert seen == Counter(web=5, code=1)


def test_a_generator_is_restored_in_place(path):
    generator = torch.Generator().manual_seed(2)
    resume(path, {"g": torch.Generator().manual_seed(1)}, {"g": generator})
    assert generator.initial_seed() == 1


def test_plain_values_that_the_checkpoint_lacks_are_named(path):
    saved = {"x": 2, "position": PerRank(55), "stats": {"mean": torch.ones(1)}}
    state = {"x": 1, "position": 0, "stats": {"mean": torch.zeros(1), "var": 0.0}}
    [warning] = resume(path, saved, state)
    assert "lacks state['position'], state['stats']['var']," in warning
    assert (state["x"], state["position"], list(state["stats"])) == (2, 0, ["mean", "var"])
    assert not resume(path, saved, state, strict="log_unexpected")


def test_a_plain_tensor_that_is_a_parameters_memory_keeps_its_own_value(path):
    source, model = nn.Linear(2, 1), nn.Linear(2, 1)
    state = {"model": model, "best": model.state_dict(), "bias": model.bias}
    best = {"weight": torch.full((1, 2), 9.0), "bias": torch.ones(1)}
    resume(path, {"model": source, "best": best, "bias": source.bias}, state)
    assert same_bits(model.weight, source.weight) and state["bias"] is model.bias
    assert all(same_bits(state["best"][name], best[name]) for name in best)


def layers(count):
    return nn.Sequential(*[nn.Linear(2, 2, bias=False) for _ in range(count)])


def test_stored_tensors_of_a_module_that_has_no_place_for_them_are_named(path):
    saved = {"model": layers(3), "ema": layers(3)}
    [warning] = resume(path, saved, {"model": layers(2)})
    assert "tensors model.2.weight are not restored" in warning
    assert not resume(path, saved, {"model": layers(2)}, strict="raise_unexpected")


def test_parameters_of_one_name_are_refused_at_saving(path):
    named = itertools.chain(layers(1).named_parameters(), layers(1).named_parameters())
    with pytest.raises(CheckpointLayoutError, match=r"are named '0\.weight'"):
        dist_ckpt.save({"optimizer": torch.optim.Adam(named)}, path)
    assert not path.exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_nested_optimizer_state_keeps_a_dtype_of_its_own(path, dtype):
    source, model = layers(1).bfloat16(), layers(1).to(dtype)
    saving, loading = torch.optim.SGD(source.parameters()), torch.optim.SGD(model.parameters())
    own = [torch.full((2,), 1.001), torch.tensor([1001])]
    saving.state[source[0].weight] = {"own": own, "past": [source[0].weight.detach()]}
    resume(path, {"m": source, "o": saving}, {"m": model, "o": loading})
    state = loading.state[model[0].weight]
    assert all(map(same_bits, state["own"], own)) and state["past"][0].dtype == dtype


def sharded(key, step=0):
    whole = values(key, (4, 2), step=step)
    return distribute_tensor(whole, mesh_of(2), [Shard(0)], src_data_rank=None)


class Average:
    def __init__(self, **tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


def resume_lazy_object(rank, path, is_made=False, **options):
    average = Average(w=sharded("w", step=1)) if is_made else Average()
    assert not resume(path, {"ema": Average(w=sharded("w"))}, {"ema": average}, **options)
    return [same_bits(own.to_local(), sharded("w").to_local()) for own in average.tensors.values()]


def test_dtensors_that_a_fresh_object_has_not_made_yet_are_named_on_all_ranks(ranks, path):
    message = ranks(2).fail(CheckpointLayoutError, resume_lazy_object, path)
    assert "tensors ema.w cannot be restored" in message and "make them before" in message
    assert ranks(2).run(resume_lazy_object, path, is_made=True) == [[True]] * 2
    assert ranks(2).run(resume_lazy_object, path, strict="raise_unexpected") == [[]] * 2


class Lookahead(torch.optim.SGD):
    def __init__(self, step):
        self.weight = nn.Parameter(sharded("w"))
        self.slow = {"w": sharded("slow", step), "steps": step}
        super().__init__([("w", self.weight)])

    def state_dict(self):
        return super().state_dict() | {"slow": self.slow}

    def load_state_dict(self, state):
        self.slow = state.pop("slow")
        super().load_state_dict(state)


def resume_unusual_optimizer(rank, path):
    saving, loading = Lookahead(step=1), Lookahead(step=2)
    own = {"past": [sharded("a"), sharded("b")], "inner": {"m": sharded("m"), "n": 3}}
    saving.state[saving.weight] = own
    assert not resume(path, {"o": saving}, {"o": loading})
    state = loading.state[loading.weight]
    assert state.keys() == own.keys() and (state["inner"]["n"], loading.slow["steps"]) == (3, 1)
    found = [*state["past"], state["inner"]["m"], loading.slow["w"]]
    expected = [*own["past"], own["inner"]["m"], saving.slow["w"]]
    return [same_bits(a.to_local(), b.to_local()) for a, b in zip(found, expected, strict=True)]


def test_dtensors_anywhere_in_an_optimizers_state_are_restored(ranks, path):
    assert ranks(2).run(resume_unusual_optimizer, path) == [[True] * 4] * 2


def stages(*numbers):
    model = nn.ModuleDict({f"layer{n}": Scaled(2, 2, bias=False) for n in numbers})
    for layer in model.values():
        nn.init.ones_(layer.weight)
    return {"parts": [model], "optimizer": torch.optim.SGD(model.parameters())}


def save_stage(rank, path, options):
    state = stages(number := min(rank, 1))
    layer = state["parts"][0][f"layer{number}"]
    layer.history = [1.0 + number]
    state["optimizer"].state[layer.weight] = {"step": 7 + number, "m": torch.ones(2, 2)}
    request, warned = warnings_of(dist_ckpt.save, state, path, **options)
    if request:
        warnings_of(request.execute_sync)
    return warned


@pytest.mark.parametrize(
    "options", [{}, {"validate_access_integrity": False}, {"async_sharded_save": True}], ids=str
)
def test_plain_state_of_every_pipeline_stage_is_stored(ranks, path, options):
    assert "layer1" not in str(ranks(3).run(save_stage, path, options))
    state = dist_ckpt.load(stages(0, 1), path)
    found = state["parts"][0].values()
    assert [layer.history for layer in found] == [[1.0], [2.0]]
    assert [state["optimizer"].state[layer.weight]["step"] for layer in found] == [7, 8]
