"""Checkpoints that earlier releases wrote still open, whole."""

from pathlib import Path

import pytest
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

import dist_ckpt
from dist_ckpt import CheckpointManager, RunFolder
from dist_ckpt.lightning import DistCheckpointIO, load_from_checkpoint
from dist_ckpt.tools import verify
from tests.ranks.test_adapters import mesh_of
from tests.support import frozen
from tests.support.lightning_support import assert_same, fit

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("name", ["run/step-1", "run/step-2", "nested", "notes", "lightning"])
def test_each_verifies(name):
    assert verify(DATA / f"format_1_{name}", finite=True).ok


def restore_run(rank, step):
    state, expected = frozen.run_state(rank, 0), frozen.run_state(rank, step or 2)
    with CheckpointManager(DATA / "format_1_run") as manager:
        assert manager.restore(state, step=step, strict="raise_all") == (step or 2)
    assert_same(state["model"].state_dict(), expected["model"].state_dict())
    assert_same(state["optimizer"].state_dict(), expected["optimizer"].state_dict())
    assert_same(state["best"], expected["best"])
    assert state["schedule"].state_dict() == expected["schedule"].state_dict()
    return state["position"].value


def test_a_managers_run(ranks):
    assert ranks(2).run(restore_run, None) == [20, 22]
    assert ranks(2).run(restore_run, 1) == [10, 11]
    assert [s.metrics["loss"] for s in RunFolder(DATA / "format_1_run").scan()] == [0.25, 0.5]


def load_nested(rank, size):
    def whole(state):
        state = state | {"optimizer": state["optimizer"].state_dict()["state"]}
        return tree_map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, state)

    request = frozen.nested_state(mesh_of(size), 0)
    loaded = dist_ckpt.load(request, DATA / "format_1_nested", strict="raise_all")
    assert_same(whole(loaded), whole(frozen.nested_state(mesh_of(size), 3)))


@pytest.mark.parametrize("size", [2, 3])
def test_dtensors_nested_in_plain_dicts(ranks, size):
    ranks(size).run(load_nested, size)


def load_noted(rank):
    state, expected = frozen.noted_state(rank, 0), frozen.noted_state(rank, 3)
    loaded = dist_ckpt.load(state, DATA / "format_1_notes", strict="raise_all")
    assert_same(dict(state["model"].named_parameters()), dict(expected["model"].named_parameters()))
    assert_same(loaded["table"], expected["table"])
    coded = state["model"]["head"].coded
    return coded.codes.flatten().tolist(), coded.scale, loaded.get("only_here")


def test_ties_subclasses_and_keys_of_one_rank(ranks):
    first, second = ranks(2).run(load_noted)
    assert first[:2] == second[:2] == (list(range(3, 11)), 1.5)
    assert second[2] == 3


def test_a_lightning_checkpoint():
    path, expected = DATA / "format_1_lightning", frozen.run_state(0, 2)
    trainer = fit("single", 1, model=frozen.Module(), resume=path)
    assert trainer.global_step == 2
    for module in (trainer.lightning_module, load_from_checkpoint(frozen.Module, path)):
        assert_same(module.net.state_dict(), expected["model"].state_dict())
    state = expected["optimizer"].state_dict()["state"]
    assert_same(trainer.optimizers[0].state_dict()["state"], state)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25
    whole = DistCheckpointIO().load_checkpoint(path)
    assert_same(whole["optimizer_states"][0]["state"], state)
    assert_same(whole["average"], {"net.head.bias": frozen.ramp((5,), 7), "count": 3})
