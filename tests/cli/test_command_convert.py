"""dist-ckpt convert."""

import argparse
import itertools
import json
import os
import signal
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import dist_ckpt
from dist_ckpt import CheckpointStorageError, tools
from dist_ckpt.testing.samples import matches, values
from tests.support.command import (
    FIXTURES,
    FOREIGN,
    MEGATRON,
    assert_holds,
    assert_same,
    fixture,
    refused,
    run,
    run_json,
    sample_tensors,
    save_plain,
    save_sample,
    snapshot,
)
from tests.support.helpers import count_reads, data_files, flip

TARGETS = ["torch_dist", "zarr", "safetensors", "torch"]


def load_safetensors(folder):
    """With the safetensors library, choosing files as transformers does."""
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return {key: load_file(folder / name)[key] for key, name in index["weight_map"].items()}


def read_back(path, target):
    if target == "safetensors":
        return load_safetensors(path)
    if target == "torch":
        return {k: v for k, v in torch.load(path).items() if isinstance(v, torch.Tensor)}
    return dist_ckpt.load_plain_tensors(path)


@pytest.mark.parametrize("target", TARGETS)
def test_tensors_larger_than_a_piece_make_the_round_trip(path, tmp_path, target):
    save_sample(path)
    before = snapshot(path)
    run("convert", path, tmp_path / "out", "--to", target, "--memory", "1MB")
    assert_same(read_back(tmp_path / "out", target), sample_tensors())
    run("convert", tmp_path / "out", tmp_path / "back", "--memory", "1MB")
    assert_holds(tmp_path / "back", sample_tensors())
    run("diff", path, tmp_path / "back", code=int(target == "safetensors"))
    assert snapshot(path) == before
    assert not list(tmp_path.rglob(".dist-ckpt*"))


@pytest.mark.parametrize("name", FIXTURES)
def test_foreign_checkpoints_convert(name, tmp_path):
    expected = load_file(FOREIGN / name / "expected.safetensors")
    for target in ("zarr" if name.endswith("flat") else "torch_dist", "safetensors", "torch"):
        out = tmp_path / target
        tools.convert(fixture(name), out, target)
        loaded = dist_ckpt.load_plain_tensors(out)
        assert_same({key: loaded[key] for key in expected}, expected)
        assert target == "safetensors" or tools.diff(fixture(name), out).equal
    assert_same(load_safetensors(tmp_path / "safetensors"), expected)
    assert torch.load(tmp_path / "torch")


def test_classes_that_are_not_importable_pass_through(path):
    assert run_json("convert", MEGATRON, path)["left_out"] == []
    assert b"megatron.core.enums\nModelType" in (path / "common.pt").read_bytes()
    key = "decoder.layers.mlp.linear_fc2.weight"
    before, after = (dist_ckpt.open_checkpoint(where) for where in (MEGATRON, path))
    assert sorted(after.chunks(key)) == sorted(before.chunks(key))
    assert set(after.object_keys) == set(before.object_keys)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_output_has_the_nesting_that_dcp_restores(tmp_path):
    source = fixture("dcp_2_13_fsdp2_adam")
    run("convert", source, tmp_path / "ours.pt")
    dcp_to_torch_save(source, tmp_path / "theirs.pt")
    assert matches(torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "theirs.pt"))
    report = run("convert", source, tmp_path / "flat").stderr
    assert "The nesting of 27 tensors" in report
    assert "dcp.load cannot read them" in report
    model = torch.load(tmp_path / "theirs.pt")["model"]
    state = {"model": {key: torch.zeros_like(tensor) for key, tensor in model.items()}}
    dcp.load(state, checkpoint_id=tmp_path / "flat")
    assert_same(state["model"], model)


def test_a_torch_file_keeps_its_structure(tmp_path):
    weight = values("w", (4, 6))
    state = {
        "model": {"a.weight": weight, "tied": weight, "view": weight.T[1:]},
        "optimizer": {"state": {0: {"step": torch.tensor(3.0)}}, "groups": [{"params": [0]}]},
        "mixed": [1, (weight, "x"), {"t": weight}],
        "plain": OrderedDict(empty=b"", raw=b"\xff", dtype=torch.int8, seen={1}, none={}),
        (1, 2): weight,
    }
    torch.save(state | {"plain": state["plain"] | {"empty": b"?"}}, tmp_path / "a.pt")
    save_plain(tmp_path / "plain", {}, plain=state["plain"])
    assert run_json("convert", tmp_path / "a.pt", tmp_path / "b.pt")["left_out"] == []
    assert matches(torch.load(tmp_path / "b.pt", mmap=True), torch.load(tmp_path / "a.pt"))
    run("convert", tmp_path / "plain", tmp_path / "c.pt")
    assert matches(torch.load(tmp_path / "c.pt")["plain"], state["plain"])
    run("convert", tmp_path / "a.pt", tmp_path / "d.pt", "--include", "optimizer.state")
    assert torch.load(tmp_path / "d.pt") == {"optimizer": {"state": {0: {"step": 3.0}}}}


def test_what_torch_load_refuses_becomes_plain_and_is_reported(path, tmp_path):
    loop = {"n": 1}
    loop["self"] = loop
    args = argparse.Namespace(rate=np.float32(0.5), stop=signal.SIGTERM, loop=loop)
    save_plain(path, {}, args=args, keys=np.arange(3, dtype=">u4"))
    report = run("convert", path, tmp_path / "out.pt").stderr
    loaded = torch.load(tmp_path / "out.pt")
    assert loaded["keys"].tolist() == [0, 1, 2]
    assert (loaded["args"]["rate"], loaded["args"]["stop"]) == (0.5, "signal.Signals(15)")
    assert "argparse.Namespace" in report
    assert "numpy.ndarray" in report


def test_safetensors_shards_and_reports_what_it_cannot_hold(path, tmp_path):
    save_sample(path, content_metadata={"licence": "MIT"})
    out = tmp_path / "out"
    done = run_json("convert", path, out, "--to", "safetensors", "--shard-size", "260kB")
    assert done["left_out"] == ["The common state: step, optim", "The objects: rng"]
    assert sorted(os.listdir(out)) == [
        *(f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)),
        "model.safetensors.index.json",
    ]
    assert_same(load_safetensors(out), sample_tensors())
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in sample_tensors().values())
    run("convert", path, tmp_path / "one.safetensors")
    with safe_open(tmp_path / "one.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "licence": "MIT"}


def test_rare_dtypes(path, tmp_path):
    names = ["complex64", "uint16", "float8_e8m0fnu", "float4_e2m1fn_x2", "complex128"]
    tensors = {
        name: values(name, (3, 2), getattr(torch, name)) for name in names if hasattr(torch, name)
    }
    save_plain(path, tensors)
    for target in ("torch", "torch_dist"):
        run("convert", path, tmp_path / target, "--to", target)
        assert_same(read_back(tmp_path / target, target), tensors)
        run("diff", path, tmp_path / target)
    out = tmp_path / "out.safetensors"
    assert "cannot hold 'complex128'" in refused("convert", path, out)
    run("convert", path, out, "--exclude", "complex128")
    del tensors["complex128"]
    assert_same(load_file(out), tensors)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_dtype_casts_floats_alone(path, tmp_path, target, dtype):
    torch.manual_seed(0)
    floats = {"large": torch.randn(300, 300), "small": torch.tensor([1e9, torch.nan, 1.0])}
    others = {"ids": torch.tensor([2**40 + 1]), "mask": torch.tensor([True])}
    save_plain(path, floats | others)
    done = tools.convert(path, tmp_path / "out", target, dtype=dtype, memory="1MB")
    expected = {key: tensor.to(dtype) for key, tensor in floats.items()} | others
    assert_same(read_back(tmp_path / "out", target), expected)
    lost = ["Values beyond the range of float16 were lost in small"] * (dtype is torch.float16)
    assert done.notes[1:] == lost


def test_filters_and_renaming(path, tmp_path):
    save_sample(path)
    options = ["--include", "model", "--include", "rng", "--exclude", "*.f*", "--exclude", "*ng.x"]
    assert "'*ng.x' matches no key" in refused("convert", path, tmp_path / "out", *options)
    renames = ["--rename", "model.r*s=*.R", "--rename", "model.=", "--rename", "rng=random"]
    run("convert", path, tmp_path / "out", *options[:-2], *renames)
    names = {"ow.R": "rows", "columns": "columns", "long": "long", "mask": "mask"}
    assert_holds(
        tmp_path / "out", {new: sample_tensors()[f"model.{old}"] for new, old in names.items()}
    )
    out = dist_ckpt.open_checkpoint(tmp_path / "out")
    assert out.read_object("random/shard_1_2") == {"seed": 1}
    assert out.read_common() == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--to", "onnx"], "must be one of"),
        (["--dtype", "int8"], "floating-point"),
        (["--memory", "lots"], "such as 256MB"),
        (["--memory", "256"], "at least 1.0 MB"),
        (["--include", "model.row"], "the nearest are model.rows"),
        (["--rename", "modle.=x."], "fits no key"),
        (["--rename", "model.rows=model.long"], "gives both"),
        (["--rename", "model.*=x"], "as many *"),
        (["--rename", "model.rows=step", "--to", "torch"], "has the place of"),
    ],
)
def test_bad_requests(path, tmp_path, options, message):
    assert message in refused("convert", save_sample(path), tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", TARGETS)
def test_the_source_is_never_the_destination(path, tmp_path, target):
    before = snapshot(save_sample(path))
    (tmp_path / "link").symlink_to(path)
    for out in (path, path / "a" / "b", tmp_path / "link" / "out"):
        assert "the source" in refused("convert", path, out, "--to", target, "--overwrite")
    assert snapshot(path) == before


def test_a_source_file_within_the_destination_is_spared(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    options = ["--to", "safetensors", "--overwrite"]
    assert "part of the source" in refused(
        "convert", tmp_path / "model.safetensors", tmp_path, *options
    )


@pytest.mark.parametrize("target", TARGETS)
def test_overwriting_takes_a_flag_and_spares_other_files(tmp_path, target):
    old, new = save_sample(tmp_path / "old"), save_sample(tmp_path / "new", 1)
    out = tmp_path / "out"
    run("convert", old, out, "--to", target)
    other = (tmp_path if target == "torch" else out) / "mine.safetensors"
    other.write_text("mine")
    assert "--overwrite" in refused("convert", new, out, "--to", target)
    assert_same(read_back(out, target), sample_tensors())
    run("convert", new, out, "--to", target, "--overwrite")
    assert_same(read_back(out, target), sample_tensors(1))
    assert other.read_text() == "mine"
    unlike = "safetensors" if target in ("torch_dist", "zarr") else "torch_dist"
    refused("convert", old, out, "--to", unlike, "--overwrite")
    assert_same(read_back(out, target), sample_tensors(1))


def die_at(number, work):
    """Whether a child process was ended at its `number`th change to storage."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, 9)
        return bool(code)
    calls = itertools.count(1)

    def dying(real):
        return lambda *args, **kwargs: (
            os._exit(9) if next(calls) == number else real(*args, **kwargs)
        )

    try:
        for name in ("writev", "replace", "unlink"):
            setattr(os, name, dying(getattr(os, name)))
        work()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("before", "after"), [(None, 1), (1, 1), (1, 99), (99, 1)])
def test_a_kill_at_any_moment_leaves_old_or_new_safetensors(tmp_path, before, after):
    states = [{key: values(key, (2,), step=step) for key in "ab"} for step in (0, 1)]
    old, new = (
        save_plain(tmp_path / name, state) for name, state in zip("on", states, strict=True)
    )
    seen = set()
    for moment in itertools.count(1):
        out = tmp_path / str(moment)
        if before:
            tools.convert(old, out, "safetensors", shard_size=before)

        def convert(out=out, overwrite=True):
            tools.convert(new, out, "safetensors", shard_size=after, overwrite=overwrite)

        died = die_at(moment, convert)
        try:
            single = out / "model.safetensors"  # It counts, should an index be there too.
            found = dist_ckpt.load_plain_tensors(single if single.exists() else out)
        except dist_ckpt.CheckpointNotFoundError:
            assert not before
            found = None
        else:
            assert_same(load_safetensors(out), found)
            seen.add([matches(found, state) for state in states].index(True))
        convert(overwrite=found is not None)
        assert_same(load_safetensors(out), states[1])
        assert len(os.listdir(out)) == (3 if after == 1 else 1)
        if not died:
            break
    assert seen == ({0, 1} if before else {1})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fault", ["damage", "full disk", "interrupt"])
def test_a_failure_leaves_the_destination_as_it_was(tmp_path, monkeypatch, target, fault):
    old, new = save_sample(tmp_path / "old"), save_sample(tmp_path / "new", 1)
    tools.convert(old, tmp_path / "there" / "out", target)
    before, real = snapshot(tmp_path / "there"), os.writev

    def writev(descriptor, buffers):
        if sum(map(len, buffers)) > 10_000:
            raise OSError(28, "No space left on device")
        return real(descriptor, buffers)

    def progress(done, total):
        if fault == "interrupt" and done > total / 2:
            raise KeyboardInterrupt

    if fault == "damage":
        flip(data_files(new)[-1], 5000)
    if fault == "full disk":
        monkeypatch.setattr(os, "writev", writev)
    kinds = {"damage": dist_ckpt.CheckpointCorruptError, "full disk": CheckpointStorageError}
    with pytest.raises(kinds.get(fault, KeyboardInterrupt)):
        out = tmp_path / "there" / "out"
        tools.convert(new, out, target, overwrite=True, memory="1MB", progress=progress)
    assert snapshot(tmp_path / "there") == before


@pytest.mark.parametrize("target", ["torch_dist", "safetensors", "torch"])
def test_small_tensors_are_read_together(path, tmp_path, monkeypatch, target):
    tensors = {f"t{n}": values(f"t{n}", (8, 8)) for n in range(500)}
    save_plain(path, tensors)
    reads, steps = count_reads(monkeypatch), []
    tools.convert(path, tmp_path / "out", target, progress=lambda *step: steps.append(step))
    assert len(reads) < 50
    assert steps == sorted(steps)
    assert steps[-1] == (500 * 256, 500 * 256)
    assert_same(read_back(tmp_path / "out", target), tensors)


def test_a_large_foreign_tensor_is_not_read_once_for_each_piece(tmp_path, monkeypatch):
    tensor = values("w", (1000, 1000))
    torch.save({"w": tensor}, tmp_path / "a.pt")
    reads = count_reads(monkeypatch)
    tools.convert(tmp_path / "a.pt", tmp_path / "out", memory="1MB")
    assert sum(reads) < 2.2 * tensor.nbytes


@pytest.mark.parametrize("target", ["torch_dist", "safetensors", "torch"])
def test_buckets(s3, path, tmp_path, target):
    options = [
        f"--storage-option={name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in s3.options.items()
    ]
    first, second = s3.url("first"), s3.url("second")
    save_sample(first, storage_options=s3.options)
    convert = ["--to", target, "--shard-size", "300kB", *options]
    run("convert", save_sample(path, 1), second, *convert)
    assert "--overwrite" in refused("convert", first, second, *convert)
    run("convert", first, second, *convert, "--overwrite")
    assert_holds(second, sample_tensors(), storage_options=s3.options)
    assert run_json("verify", second, *options)["ok"]
    assert run_json("inspect", second, *options)["path"] == second
    keys = s3.keys(second.removesuffix("/second"))
    assert not [key for key in keys if "draft" in key]
    assert target != "safetensors" or len(keys) == 4
    assert "inside the source" in refused("convert", first, f"{first}/in", *convert)


def test_a_transformers_model_makes_the_round_trip(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=50, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "hub")
    (tmp_path / "hub" / "merges.txt").write_text("a b")
    (tmp_path / "hub" / "tf_model.h5").write_text("other weights")
    assert "tf_model.h5" in run("convert", tmp_path / "hub", tmp_path / "dist").stderr
    run("reshard", tmp_path / "dist", tmp_path / "cut", "--shards", 3)
    for name, options in {"same": ["--shard-size", "2kB"], "half": ["--dtype", "bf16"]}.items():
        report = run("convert", tmp_path / "cut", tmp_path / name, "--to", "safetensors", *options)
        assert "left out" not in report.stderr
        assert (tmp_path / name / "merges.txt").read_text() == "a b"
        loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / name)
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        dtype = torch.bfloat16 if name == "half" else torch.float32
        assert_same(loaded.state_dict(), {k: v.to(dtype) for k, v in model.state_dict().items()})
    assert "config.json" in run("convert", tmp_path / "hub", tmp_path / "one.pt").stderr


def test_torch_output_has_the_storage_classes_that_other_readers_know(path, tmp_path):
    tools.convert(save_plain(path, {"w": torch.ones(2)}, ids=np.arange(2)), tmp_path / "out.pt")
    written = (tmp_path / "out.pt").read_bytes()
    assert b"FloatStorage" in written and b"LongStorage" in written
    assert b"UntypedStorage" not in written
