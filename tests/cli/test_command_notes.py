"""Conversions carry the notes on ties, tensor subclasses and stages, or say that they do not."""

import pytest
import torch

import dist_ckpt
from dist_ckpt.state.notes import NOTES, STAGES, SUBCLASSES, TIES
from dist_ckpt.tools import convert, diff, reshard
from tests.support.command import save_plain

TENSORS = {
    "model.embed": torch.ones(4, 2),
    "model.w.qdata": torch.ones(4, 2, dtype=torch.int8),
    "model.w.scale": torch.full((4, 1), 0.1),
}
RECORDED = {
    TIES: {"model.head": "model.embed"},
    SUBCLASSES: {"model.w": {"class": "Int8"}},
    STAGES: {("scheduler",): [{"lr": 1.0}, {"lr": 2.0}]},
}


def notes_of(path):
    return dist_ckpt.open_checkpoint(path)._notes


@pytest.fixture
def noted(path):
    return save_plain(path, TENSORS, scheduler={"lr": 1.0}, **{NOTES: RECORDED})


@pytest.mark.parametrize("to", ["torch_dist", "zarr", "reshard"])
def test_checkpoints_keep_the_notes(noted, tmp_path, to):
    out = tmp_path / "out"
    done = reshard(noted, out, shards=2) if to == "reshard" else convert(noted, out, to)
    assert (done.left_out, notes_of(out)) == ([], RECORDED)
    assert diff(noted, out).equal


def test_notes_follow_their_tensors_and_a_subclass_is_not_cast(noted, tmp_path):
    out, rules = tmp_path / "out", {"*.w": "*.weight", "model.e": "net.e", "model.h": "net.h"}
    convert(noted, out, rename=rules, exclude="scheduler", dtype="bf16")
    assert notes_of(out) == {
        TIES: {"net.head": "net.embed"},
        SUBCLASSES: {"model.weight": {"class": "Int8"}},
    }
    assert {key: own.dtype for key, own in dist_ckpt.load_plain_tensors(out).items()} == {
        "net.embed": torch.bfloat16,
        "model.weight.qdata": torch.int8,
        "model.weight.scale": torch.float32,
    }


def test_notes_go_with_the_tensors_that_are_left_out(noted, tmp_path):
    assert convert(noted, tmp_path / "a", exclude=["model.w", "model.head"]).left_out == []
    assert notes_of(tmp_path / "a").keys() == {STAGES}
    subclass, tie = convert(noted, tmp_path / "b", exclude=["*.scale", "*.embed"]).left_out
    assert subclass.endswith(": model.w") and tie.endswith(": model.head")
    assert notes_of(tmp_path / "b").keys() == {STAGES}


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_files_report_subclasses_and_stages(noted, tmp_path, name):
    subclass, stages = convert(noted, tmp_path / name).left_out[-2:]
    assert subclass.endswith(": model.w") and "stages" in stages and "scheduler" in stages
    assert not diff(noted, tmp_path / name, include="scheduler").equal


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_files_say_which_tied_names_they_lack(noted, tmp_path, name):
    done = convert(noted, tmp_path / name, rename={"model.": "net."})
    assert done.notes == ["The output lacks the tied names net.head (= net.embed)"]
    assert convert(noted, tmp_path / "folder").notes == []
