"""Checkpoints that several releases of Megatron-Core and DCP wrote load exactly, without them."""

import argparse
import contextlib
import enum
import hashlib
import io
import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dist_ckpt
from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointWarning,
    Placeholder,
    ShardedObject,
    ShardedTensor,
)
from tests.support.megatron_ranks import blank, exact, raw_bytes

DATA = Path(__file__).parents[1] / "data" / "foreign"
FLATTENED = [f"mcore_0_{minor}_torch_dist_flat" for minor in (9, 13, 15)]
WITH_ENUMS = [*FLATTENED, "mcore_0_16_torch_dist_tp2pp2", "mcore_0_21_torch_dist_tp2pp2"]
MEGATRON = [*WITH_ENUMS, "mcore_0_16_gpt_model"]
DCP = "dcp_2_13_fsdp2_adam"
VARIANTS = [f"dcp_2_13_{variant}" for variant in ("hf_sharded", "per_rank_metadata", "zstd")]


@pytest.fixture(autouse=True)
def _without_megatron(monkeypatch):
    for name in {"megatron", *(name for name in sys.modules if name.startswith("megatron."))}:
        monkeypatch.setitem(sys.modules, name, None)  # Makes its import fail.


def checkpoint(name):
    return DATA / name / "checkpoint"


def expected(name):
    return json.loads((DATA / name / "expected.json").read_text(encoding="utf-8"))


def expected_tensors(name):
    return load_file(DATA / name / "expected.safetensors")


def placeholders(name):
    if name in WITH_ENUMS:
        return pytest.warns(CheckpointWarning, match=r"megatron\.core\.enums\.ModelType")
    return contextlib.nullcontext()


def described(value):
    """A value in the notation of `expected.json`."""

    def typed(kind, **fields):
        return {"$type": kind, **fields}

    def digest(data):
        return hashlib.sha256(data).hexdigest()

    if isinstance(value, Placeholder):
        return typed("enum", **{"class": value.type_name}, value=value.args[0])
    if isinstance(value, enum.Enum):
        name = f"{type(value).__module__}.{type(value).__name__}"
        return typed("enum", **{"class": name}, value=value.value)
    if isinstance(value, torch.Tensor | np.ndarray):
        is_tensor = isinstance(value, torch.Tensor)
        data = raw_bytes(value) if is_tensor else value.tobytes()
        return typed(
            "tensor" if is_tensor else "ndarray",
            dtype=str(value.dtype).removeprefix("torch."),
            shape=list(value.shape),
            **({"sha256": digest(data)} if len(data) > 64 else {"value": value.tolist()}),
        )
    if isinstance(value, tuple) and len(value) > 64:
        return typed("tuple", len=len(value), sha256=digest(json.dumps(list(value)).encode()))
    if isinstance(value, tuple):
        return typed("tuple", value=described(list(value)))
    if isinstance(value, io.BytesIO):
        return typed("BytesIO", len=len(value.getvalue()), sha256=digest(value.getvalue()))
    if isinstance(value, bytes):
        return typed("bytes", len=len(value), value=value.hex())
    if isinstance(value, argparse.Namespace):
        return typed("argparse.Namespace", value=described(vars(value)))
    if isinstance(value, torch.dtype):
        return typed("torch.dtype", value=str(value).removeprefix("torch."))
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return [described(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", [*MEGATRON, DCP, *VARIANTS])
def test_tensors_come_back_whole_in_their_logical_shapes(name):
    assert dist_ckpt.check_is_distributed_checkpoint(checkpoint(name))
    assert exact(dist_ckpt.load_plain_tensors(checkpoint(name))) == exact(expected_tensors(name))


@pytest.mark.parametrize("name", MEGATRON)
def test_common_state_and_content_metadata_come_back(name):
    with placeholders(name):
        common = dist_ckpt.load_common_state_dict(checkpoint(name))
    assert exact(described(common)) == exact(expected(name)["common"])
    with placeholders(name):
        content = dist_ckpt.load_content_metadata(checkpoint(name))
    assert content == expected(name).get("content_metadata")


@pytest.mark.parametrize("name", MEGATRON)
def test_objects_come_back_and_nothing_else_is_stored(name):
    objects = expected(name)["objects"]
    request = {
        unique: ShardedObject(o["key"], "old", tuple(o["global_shape"]), tuple(o["global_offset"]))
        for unique, o in objects.items()
    }
    assert dist_ckpt.load_sharded_metadata(checkpoint(name)).keys() == {
        *objects,
        *expected(name)["tensors"],
    }
    with placeholders(name):
        loaded = dist_ckpt.load({"objects": request}, checkpoint(name))["objects"]
    assert exact(described(loaded)) == exact({unique: o["data"] for unique, o in objects.items()})


def test_only_enums_that_are_not_imported_become_placeholders():
    with pytest.warns(CheckpointWarning, match="AttnBackend") as caught:
        args = dist_ckpt.load({}, checkpoint("mcore_0_16_torch_dist_tp2pp2"))["args"]
    assert len(caught) == 1
    assert isinstance(args.model_type, Placeholder)
    assert args.exit_signal is signal.SIGTERM


def test_dcps_plain_values_come_back_nested():
    common = dist_ckpt.load_common_state_dict(checkpoint(DCP))
    items = {key: item["data"] for key, item in expected(DCP)["objects"].items()}
    prefix = "optim.param_groups.0."
    group = {key.removeprefix(prefix): data for key, data in items.items() if prefix in key}
    trainer = {key: items[f"trainer.{key}"] for key in ("best", "losses", "name", "step")}
    trainer["by_id"] = {"3": items["trainer.by_id.3"]}
    trainer["history"] = [None, {"tag": items["trainer.history.1.tag"]}]  # A tensor was first.
    assert exact(described(common)) == exact(
        {"optim": {"param_groups": [group]}, "trainer": trainer}
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_the_plain_values_of_dcps_variants_come_back(name):
    items = {key: item["data"] for key, item in expected(name)["objects"].items()}
    assert exact(dist_ckpt.load_common_state_dict(checkpoint(name))) == exact(items)
    assert dist_ckpt.load_sharded_metadata(checkpoint(name)).keys() == {*expected(name)["tensors"]}


def test_only_plain_dcp_knows_where_its_tensors_were():
    paths = dist_ckpt.open_checkpoint(checkpoint(DCP)).key_paths
    assert paths.keys() == expected(DCP)["tensors"].keys()
    assert all(".".join(map(str, path)) == key for key, path in paths.items())
    assert {path[:3] for path in paths.values() if path[0] == "trainer"} >= {
        ("trainer", "history", 0)
    }
    assert not dist_ckpt.open_checkpoint(checkpoint(FLATTENED[0])).key_paths


@pytest.mark.parametrize("name", [*MEGATRON, DCP, *VARIANTS])
def test_the_listed_files_are_the_checkpoint(name):
    listed = dist_ckpt.open_checkpoint(checkpoint(name)).files()
    there = {file.name: file.stat().st_size for file in checkpoint(name).iterdir()}
    assert {file.name: file.size for file in listed} == there
    assert all(f.needed == f.size for f in listed if f.name.endswith((".distcp", ".safetensors")))


def test_an_audit_compares_every_file_with_the_integrity_manifest(path):
    shutil.copytree(checkpoint("mcore_0_21_torch_dist_tp2pp2"), path)
    assert dist_ckpt.open_checkpoint(path).audit() == []
    with (path / "__2_0.distcp").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(CheckpointCorruptError, match=r"integrity\.json does not match __2_0"):
        dist_ckpt.open_checkpoint(path).audit()
    (path / "integrity.json").unlink()
    [note] = dist_ckpt.open_checkpoint(path).audit()
    assert "integrity.json" in note


def load_thirds(rank):
    for name in [*MEGATRON, DCP, *VARIANTS]:
        request, wanted = {}, {}
        for key, whole in expected_tensors(name).items():
            if whole.dim():
                start, stop = (whole.shape[-1] * part // 3 for part in (rank, rank + 1))
                part = wanted[key] = whole[..., start:stop]
                offsets = (*[0] * (whole.dim() - 1), start)
                data = blank(part.shape, part.dtype)
                request[key] = ShardedTensor(
                    key, data, part.dtype, part.shape, whole.shape, offsets, None
                )
        with placeholders(name):
            loaded = dist_ckpt.load({"parts": request}, checkpoint(name))["parts"]
        assert wanted and exact(loaded) == exact(wanted), name


def test_all_of_them_load_into_uneven_shards_of_the_last_axis(ranks):
    ranks(3).run(load_thirds)


def load_flattened(rank, name):
    """Saved under TP2 x DP2. Here each rank takes a third of every quarter of the last axis."""
    request, wanted = {}, {}
    for key, whole in expected_tensors(name).items():
        if not expected(name)["tensors"][key].get("saved_flattened"):
            continue
        for part, cell in enumerate(whole.chunk(4, -1)):
            span = slice(cell.numel() * rank // 3, cell.numel() * (rank + 1) // 3)
            wanted[key, part] = cell.flatten()[span]
            request[key, part] = ShardedTensor.from_rank_offsets_flat(
                key,
                blank(wanted[key, part].shape),
                cell.shape,
                (whole.dim() - 1, part, 4),
                flattened_range=span,
            )
    with placeholders(name):
        loaded = dist_ckpt.load({"state": request}, checkpoint(name))["state"]
    assert exact(loaded) == exact(wanted)
    return len(loaded)


@pytest.mark.parametrize("name", FLATTENED)
def test_flattened_optimizer_state_loads_into_other_ranges_of_other_shards(ranks, name):
    assert ranks(3).run(load_flattened, name) == [6 * 4] * 3


def test_overwriting_a_checkpoint_with_an_integrity_manifest_leaves_none_of_it(path):
    shutil.copytree(checkpoint("mcore_0_21_torch_dist_tp2pp2"), path)
    dist_ckpt.save({"step": 1}, path)
    files = {entry.name for entry in path.iterdir() if entry.is_file()}
    assert files == {".metadata", "common.pt", "metadata.json"}
    assert dist_ckpt.load({}, path) == {"step": 1}


@pytest.mark.parametrize("name", ["mcore_0_13_torch_dist_flat", "mcore_0_21_torch_dist_tp2pp2"])
def test_removing_keys_keeps_the_rest_and_the_enums_that_are_not_imported(name, path):
    shutil.copytree(checkpoint(name), path)
    dist_ckpt.remove_sharded_tensors(path, "decoder.")
    kept = {k: v for k, v in expected_tensors(name).items() if not k.startswith("decoder.")}
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(kept)
    with placeholders(name):
        common = dist_ckpt.load_common_state_dict(path)
    assert exact(described(common)) == exact(expected(name)["common"])
