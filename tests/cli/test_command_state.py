"""The command on plain tensors, metrics, and values that it cannot read."""

import json
import shutil
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dist_ckpt
from dist_ckpt.testing.samples import values
from dist_ckpt.tools import convert, diff, inspect, reshard, verify
from tests.interop.test_foreign_ranks import VERL, write_training
from tests.support.command import assert_holds, assert_same, refused, run, run_json
from tests.support.helpers import whole

PLAIN = {"model.0.weight": torch.arange(3e5).view(600, 500), "model.0.bias": values("b", (600,))}
PLAIN |= {"history.1": values("h", (3,)), "count": torch.tensor(7)}
SHARDED = {"embedding": values("e", (4, 6))}


def save_mixed(path, **options):
    model = OrderedDict((key.removeprefix("model."), PLAIN[key]) for key in PLAIN if "model" in key)
    state = {"model": model, "history": ("tag", PLAIN["history.1"]), "count": PLAIN["count"]}
    dist_ckpt.save(state | {"e": whole("embedding", SHARDED["embedding"])}, path, **options)
    return path


@pytest.fixture
def mixed(path):
    return save_mixed(path)


def test_inspect_lists_plain_tensors_and_keeps_them_in_the_common_state(mixed):
    found = inspect(mixed)
    assert found.tensors.keys() == {*PLAIN, *SHARDED}
    assert torch.equal(found.common["model"]["0.weight"], PLAIN["model.0.weight"])
    assert run_json("inspect", mixed)["common"] == {
        "model": {"0.weight": "tensor float32 [600, 500]", "0.bias": "tensor float32 [600]"},
        "history": ["tag", "tensor float32 [3]"],
        "count": "tensor int64 [] = 7",
    }
    text = run("inspect", mixed).stdout
    assert text.count("[600, 500]") == 1 and "count = tensor int64 [] = 7" in text


def test_the_inspect_command_reads_no_large_tensor_but_verify_does(mixed):
    data = PLAIN["model.0.weight"].numpy().tobytes()[5000:5100]
    for file in mixed.rglob("common.pt"):
        file.write_bytes(file.read_bytes().replace(data, bytes(100)))
    run("inspect", mixed)
    assert any("'model.0.weight'" in problem for problem in verify(mixed).problems)


def test_verify_and_diff_look_into_plain_tensors(mixed, tmp_path):
    other = tmp_path / "other"
    dist_ckpt.save({"model": {"0.bias": torch.full((600,), torch.nan)}}, other)
    assert verify(other).ok
    assert verify(other, finite=True).problems == ["'model.0.bias' holds 600 NaN or Inf values"]
    keys = diff(mixed, other, include="model").keys
    assert {key: entry.status for key, entry in keys.items()} == {
        "model.0.weight": "only in A",
        "model.0.bias": "different",
    }


def test_files_get_the_plain_tensors(mixed, tmp_path):
    convert(mixed, tmp_path / "out.safetensors", memory="1MB")
    assert_same(load_file(tmp_path / "out.safetensors"), PLAIN | SHARDED)
    convert(mixed, tmp_path / "out.pt", memory="1MB")
    state = torch.load(tmp_path / "out.pt")
    assert list(state["model"]) == ["0.weight", "0.bias"] and state["history"][0] == "tag"
    assert diff(mixed, tmp_path / "out.pt").equal


@pytest.mark.parametrize("to", ["torch_dist", "zarr", "reshard"])
def test_checkpoints_keep_plain_tensors_in_place_and_keep_the_metrics(path, tmp_path, to):
    source, out = save_mixed(path, metrics={"loss": 1.5}), tmp_path / "run" / "step-1"
    done = reshard(source, out, shards=2) if to == "reshard" else convert(source, out, to)
    assert done.left_out == []
    assert_holds(out, SHARDED)
    common = dist_ckpt.load_common_state_dict(out)
    assert (type(common["model"]), type(common["history"])) == (OrderedDict, tuple)
    assert list(common) == ["model", "history", "count"] and diff(source, out).equal
    assert [step.metrics for step in dist_ckpt.RunFolder(out.parent).scan()] == [{"loss": 1.5}]
    assert "The metrics: loss" in convert(source, tmp_path / "out.pt").left_out


def test_options_apply_to_plain_tensors(mixed, tmp_path):
    out = tmp_path / "out"
    chosen = ["model", "history.1", "count"]
    convert(mixed, out, include=chosen, exclude="*.bias", rename={"model.": "net."}, dtype="bf16")
    common = dist_ckpt.load_common_state_dict(out)
    assert common.keys() == {"net", "history", "count"} and common["count"].dtype == torch.int64
    assert_same(common["net"], {"0.weight": PLAIN["model.0.weight"].bfloat16()})
    assert torch.equal(common["history"][1], PLAIN["history.1"].bfloat16())
    model = nn.Sequential(nn.Linear(500, 600, bias=False, dtype=torch.bfloat16))
    dist_ckpt.load({"net": model}, out)
    assert torch.equal(model[0].weight, common["net"]["0.weight"])


def test_tensors_whose_dotted_names_collide_all_travel(path, tmp_path):
    dist_ckpt.save({"a.b": torch.zeros(2), "a": {"b": torch.ones(2)}, "c": 1}, path)
    convert(path, tmp_path / "out", exclude="c")
    # We could not read such a torch.save file again.
    assert "both have the key 'a.b'" in refused("convert", path, tmp_path / "out.pt")
    state = dist_ckpt.load({}, tmp_path / "out")
    assert (state["a.b"].tolist(), state["a"]["b"].tolist()) == ([0, 0], [1, 1])
    assert convert(path, tmp_path / "out.safetensors").tensors == 2


def test_convert_writes_no_empty_model(mixed, tmp_path):
    out = tmp_path / "out.safetensors"
    assert "the filters leave no tensor" in refused("convert", mixed, out, "--exclude", "*")
    dist_ckpt.save({"step": 3}, tmp_path / "bare")
    assert "--to torch keeps" in refused("convert", tmp_path / "bare", out)
    assert not out.exists()
    run("convert", tmp_path / "bare", tmp_path / "kept", "--to", "torch")
    assert torch.load(tmp_path / "kept") == {"step": 3}


def test_an_unsupported_value_is_neither_fine_nor_damaged(tmp_path):
    file, out = tmp_path / "model.pt", tmp_path / "out"
    torch.save({"model": {"w": torch.ones(2), "table": torch.eye(2).to_sparse()}}, file)
    for command, verdict in (("inspect", "complete"), ("verify", "ok")):
        found = run_json(command, file, code=2)
        assert (found[verdict], found["problems"]) == (False, [])
        assert list(found["unsupported"]) == ["model.table"]
        assert "unsupported: 'model.table': it is a sparse" in run(command, file, code=2).stdout
    assert "is unsupported" in refused("inspect", file, "model.table")
    statuses = {key: entry.status for key, entry in diff(file, file).keys.items()}
    assert statuses == {"model.w": "equal", "model.table": "unsupported"}
    assert "UNSUPPORTED: 1 equal, 1 unsupported" in run("diff", file, file, code=2).stdout
    run("diff", file, file, "--exclude", "model.table")
    for command in (["convert"], ["reshard", "--shards", 2]):
        assert "'model.table'" in refused(*command, file, out)
    assert not out.exists()
    run("convert", file, out, "--exclude", "model.table")
    assert_holds(out, {"model.w": torch.ones(2)})
    assert dist_ckpt.load_common_state_dict(out) == {}


def test_a_run_of_verl_becomes_a_hugging_face_model(ranks, tmp_path):
    actor = tmp_path / "run" / "global_step_20" / "actor"
    (actor / "huggingface").mkdir(parents=True)
    (actor / "huggingface" / "config.json").write_text('{"dtype": "float32"}')
    (actor / "fsdp_config.json").write_text('{"FSDP_version": 2, "world_size": 4}')
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("20")
    expected = ranks(4).run(write_training, actor, "verl")[0]
    assert verify(tmp_path / "run", finite=True).ok
    out = tmp_path / "model"
    run("convert", tmp_path / "run", out, "--to=safetensors", "--exclude=optimizer", "--dtype=bf16")
    assert_holds(out, {name: weight.bfloat16() for name, (weight, _) in expected.items()})
    assert json.loads((out / "config.json").read_text()) == {"dtype": "bfloat16"}
    for target in ("all", "all.pt"):
        convert(actor, tmp_path / target)
        assert diff(actor, tmp_path / target).equal

    one = VERL.format("model", 4, 1)
    assert "DTensor" in refused("convert", actor / one, tmp_path / "one.safetensors")
    shutil.move(actor / one, tmp_path)
    assert f"{one} is missing" in run("verify", actor, code=1).stdout


@pytest.mark.parametrize("target", ["out.pt", "zarr"])
def test_an_optimizer_comes_back_from_a_conversion(tmp_path, target):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    saved, loaded = build(), build()
    saved["model"](torch.randn(3, 4)).square().sum().backward()
    saved["optimizer"].step()
    dist_ckpt.save({"run": saved}, tmp_path / "source")
    convert(tmp_path / "source", tmp_path / target, "torch" if target == "out.pt" else target)
    dist_ckpt.load({"run": loaded}, tmp_path / target, strict="raise_all")
    for name, part in {"model": lambda own: own, "optimizer": lambda own: own["state"]}.items():
        expected, found = (part(own[name].state_dict()) for own in (saved, loaded))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
