"""Ties, buffers that resize, and modules whose state dict is not just their tensors."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune

import dist_ckpt
from dist_ckpt import CheckpointLayoutError
from tests.ranks.test_adapters import Scaled, mesh_of
from tests.support.helpers import needs_full_fsdp2, warnings_of
from tests.support.subclasses import identical, quantized


class Language(nn.ModuleDict):
    def forward(self):
        """FSDP2 needs one."""


def language(seed, tied, names=("embed", "head")):
    torch.manual_seed(seed)
    model = Language({name: nn.Linear(4, 5, bias=False) for name in names})
    if tied:
        model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("names", [("embed", "head"), ("head",)])
def test_a_tied_checkpoint_fills_each_name(path, names, as_dict):
    saved, fresh = language(0, True), language(1, False, names)
    dist_ckpt.save({"model": saved}, path)
    assert list(dist_ckpt.load_plain_tensors(path)) == ["model.embed.weight"]
    dist_ckpt.load({"model": fresh.state_dict() if as_dict else fresh}, path, strict="raise_all")
    assert all(identical(weight, saved["embed"].weight) for weight in fresh.parameters())


def load_stage_of_tied(rank, path):
    model = language(1, False, [("embed", "head")[rank]])
    optimizer = torch.optim.Adagrad(model.parameters(), lr=9)
    dist_ckpt.load({"model": model, "opt": optimizer}, path, strict="raise_all")
    [weight] = model.parameters()
    return (
        weight.detach(),
        optimizer.state[weight]["sum"][0, 0].item(),
        optimizer.param_groups[0]["lr"],
    )


def test_pipeline_stages_share_a_tied_weight_and_its_state(ranks, path):
    model = language(0, True)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.5, initial_accumulator_value=3)
    dist_ckpt.save({"model": model, "opt": optimizer}, path)
    expected = (model["embed"].weight.detach(), 3.0, 0.5)
    assert identical(ranks(2).run(load_stage_of_tied, path), [expected] * 2)


def test_a_quantized_weight_can_be_tied(path):
    def make(seed):
        return nn.ModuleList([quantized("Int8", seed), quantized("Int8", seed + 1)])

    saved = make(0)
    saved[1][0].weight = saved[0][0].weight
    dist_ckpt.save({"m": saved}, path)
    assert identical(dist_ckpt.load({"m": make(5)}, path)["m"].state_dict(), saved.state_dict())


def save_state_dict(state, path):
    dist_ckpt.save({"model": state["model"].state_dict()}, path)


def save_file(state, path):
    torch.save({"model": state["model"].state_dict()}, path)


@pytest.mark.parametrize("save", [dist_ckpt.save, save_state_dict, save_file])
def test_two_stored_tensors_go_into_a_tie_only_if_they_are_equal(tmp_path, path, save):
    saved, fresh = language(0, False), language(1, True)
    save({"model": saved}, path)
    with pytest.raises(CheckpointLayoutError, match=r"'model\.head\.weight' are one tensor here"):
        dist_ckpt.load({"model": fresh}, path)
    assert identical(fresh.state_dict(), language(1, True).state_dict())
    _, [warning] = warnings_of(dist_ckpt.load, {"model": fresh}, path, strict="log_unexpected")
    assert "model.head.weight" in warning and identical(fresh["head"].weight, saved["embed"].weight)
    untied = dist_ckpt.load({"model": language(1, False)}, path)["model"]
    assert identical(untied.state_dict(), saved.state_dict())
    saved["embed"].weight.data.copy_(saved["head"].weight)
    save({"model": saved}, tmp_path / "equal")
    dist_ckpt.load({"model": fresh}, tmp_path / "equal", strict="raise_all")
    assert identical(fresh.state_dict(), saved.state_dict())


def load_tied_shards(rank, path):
    dist_ckpt.load({"model": fully_shard(language(1, True), mesh=mesh_of(2))}, path)


@needs_full_fsdp2
def test_a_difference_in_one_ranks_shard_stops_all(ranks, path):
    saved = language(0, False)
    saved["head"].weight.data[:4] = saved["embed"].weight[:4]
    dist_ckpt.save({"model": saved}, path)
    assert "Untie them" in ranks(2).fail(CheckpointLayoutError, load_tied_shards, path)


def observed():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(4, 8))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("save", [dist_ckpt.save, save_state_dict, save_file])
@pytest.mark.parametrize("make", [observed, lambda: nn.LazyLinear(3)])
def test_tensors_that_take_the_stored_size(path, make, save):
    saved = make()
    saved(torch.randn(2, 4))
    save({"model": saved}, path)
    fresh = dist_ckpt.load({"model": make()}, path)["model"]
    assert identical(fresh.state_dict(), saved.state_dict())


def test_a_buffer_of_another_size_is_refused_before_anything_changes(path):
    def make(size):
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(size, affine=False))

    dist_ckpt.save({"model": make(3)}, path)
    fresh = make(4)
    before = fresh[0].weight.clone()
    with pytest.raises(CheckpointLayoutError, match=r"'model\.1\.running_mean' .*the stored shape"):
        dist_ckpt.load({"model": fresh}, path)
    assert torch.equal(fresh[0].weight, before)
    dist_ckpt.load({"model": make(3)}, path)


class Remembering(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("fresh", [None, torch.zeros(1), {"amax": torch.zeros(1)}], ids=str)
@pytest.mark.parametrize("extra", [torch.arange(5), {"amax": torch.ones(3), "n": 2}], ids=str)
def test_extra_state_that_another_library_stored_under_keys(tmp_path, path, extra, fresh):
    saved = Remembering(2, 2)
    saved.extra = extra
    dcp.save({"model": saved.state_dict()}, checkpoint_id=path, no_dist=True)
    save_file({"model": saved}, tmp_path / "file.pt")
    for source in (path, tmp_path / "file.pt"):
        model = Remembering(2, 2)
        model.extra = fresh
        assert identical(dist_ckpt.load({"model": model}, source)["model"].extra, extra)


def test_absent_extra_state_is_refused_before_anything_changes(path):
    dist_ckpt.save({"model": nn.Linear(2, 2)}, path)
    fresh = Scaled(2, 2)
    before = fresh.weight.clone()
    with pytest.raises(CheckpointLayoutError, match=r"nothing for 'model\._extra_state'"):
        dist_ckpt.load({"model": fresh}, path)
    assert torch.equal(fresh.weight, before)


class TrainableOnly(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(2).requires_grad_(False), nn.Linear(2, 2))

    def state_dict(self, *args, **kwargs):
        return {k: v for k, v in super().state_dict(*args, **kwargs).items() if k[0] == "1"}


def test_a_state_dict_that_leaves_out_frozen_weights(path):
    saved = TrainableOnly()
    dist_ckpt.save({"model": saved}, path)
    fresh = dist_ckpt.load({"model": TrainableOnly()}, path, strict="raise_all")["model"]
    assert identical(fresh.state_dict(), saved.state_dict())


class Reporting(nn.Linear):
    """Has an entry that it cannot load, as the 4-bit layers of bitsandbytes do."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.offset"] = torch.tensor(self.offset)


def test_an_entry_that_a_module_cannot_take_must_be_as_stored(path):
    saved, fresh = Reporting(2, 2), Reporting(2, 2)
    saved.offset, fresh.offset = 1.0, 2.0
    dist_ckpt.save({"m": saved}, path)
    with pytest.raises(CheckpointLayoutError, match=r"'m\.weight\.offset'.*same weights"):
        dist_ckpt.load({"m": fresh}, path)
    fresh.offset = 1.0
    dist_ckpt.load({"m": fresh}, path, strict="raise_all")
    assert identical(fresh.state_dict(), saved.state_dict())


CHANGES = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "spectral norm": parametrizations.spectral_norm,
    "spectral hook": nn.utils.spectral_norm,
}


@pytest.mark.parametrize("name", CHANGES)
def test_pruned_and_reparametrized_modules(path, name):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(CHANGES[name](nn.Linear(4, 4)))
        return {"model": model, "opt": torch.optim.Adam(model.parameters())}

    def step(state):
        state["opt"].zero_grad()
        state["model"](torch.eye(4)).sin().sum().backward()
        state["opt"].step()
        return state["model"].state_dict()

    step(steady := make(0))
    dist_ckpt.save(steady, path)
    assert identical(step(dist_ckpt.load(make(1), path)), step(steady))


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("angles", self.compute(), persistent=False)
        self.register_buffer("calls", torch.zeros(1), persistent=False)

    def compute(self):
        return 1 / torch.arange(1.0, 9.0)


def on_meta():
    with torch.device("meta"):
        model = Rotary()
    model.to_empty(device="cpu")
    model.angles.data.fill_(0.25)  # What the memory may happen to hold.
    model.calls.zero_()
    return model


@pytest.mark.parametrize("save", [dist_ckpt.save, save_file])
def test_buffers_that_nothing_has_filled_are_named(path, save):
    save({"model": Rotary()}, path)
    _, [warning] = warnings_of(dist_ckpt.load, {"model": on_meta()}, path)
    assert "buffers model.angles, which" in warning and "after to_empty()" in warning
    model = on_meta()
    model.angles.copy_(model.compute())
    dist_ckpt.load({"model": model}, path)
    dist_ckpt.load({"model": Rotary()}, path)


def test_the_saved_run_tells_computed_buffers_from_junk(path):
    saved, assigned, initialized = Rotary(), on_meta(), on_meta()
    assigned.angles = assigned.compute()
    dist_ckpt.save({"model": saved}, path)
    dist_ckpt.load({"model": assigned}, path)
    saved.calls += 1
    dist_ckpt.save({"model": saved}, path)
    dist_ckpt.load({"model": Rotary()}, path)
    initialized.reset_parameters()
    initialized.angles.data.zero_()
    _, [warning] = warnings_of(dist_ckpt.load, {"model": initialized}, path)
    assert "buffers model.angles, which" in warning


def test_a_transposed_tie_is_a_tie(path):
    def make(seed, tied):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(3, 2, bias=False))
        model[1].weight = nn.Parameter(model[0].weight.detach().T) if tied else model[1].weight
        return model

    dist_ckpt.save({"m": make(0, False)}, path)
    with pytest.raises(CheckpointLayoutError, match="are one tensor here"):
        dist_ckpt.load({"m": make(1, True)}, path)
    dist_ckpt.save({"m": make(0, True)}, path)
    loaded = dist_ckpt.load({"m": make(1, True)}, path)["m"]
    assert identical(loaded.state_dict(), make(0, True).state_dict())
