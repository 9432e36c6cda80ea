"""Locations that are files, or that lie a level above the checkpoint."""

import os
import shutil
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import CheckpointExistsError, CheckpointNotFoundError
from dist_ckpt.distributed import host
from tests.interop.test_foreign_files import named, save_indexed
from tests.interop.test_foreign_fixtures import VARIANTS, checkpoint, expected_tensors
from tests.support.helpers import count_reads, warnings_of, whole
from tests.support.megatron_ranks import exact
from tests.support.s3 import BUCKET, prefix_of

GPT = "mcore_0_16_gpt_model"


def keys_at(location):
    return set(dist_ckpt.load_tensors_metadata(location))


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("folder", ["weights", "model_weights"])
def test_a_nemo_folder_stands_for_its_weights(folder, path):
    shutil.copytree(checkpoint(GPT), path / folder)
    (path / "context").mkdir()
    assert dist_ckpt.check_is_distributed_checkpoint(path)
    assert exact(dist_ckpt.load_plain_tensors(path)) == exact(expected_tensors(GPT))
    assert dist_ckpt.open_checkpoint(path).store.path() == str(path / folder)
    dist_ckpt.remove_sharded_tensors(path, "decoder.")
    kept = {key for key in expected_tensors(GPT) if not key.startswith("decoder.")}
    assert keys_at(path) == keys_at(path / folder) == kept
    assert {entry.name for entry in path.iterdir()} == {folder, "context"}


def test_a_run_folder_is_no_checkpoint_and_those_below_it_are_listed(path):
    for step in (10, 20):
        dist_ckpt.save({"step": step}, path / f"iter_{step:07}")
    (path / "iter_0000030").mkdir()
    (path / "iter_0000030" / "common.pt").touch()  # Unfinished.
    (path / "iter_0000005" / "mp_rank_00").mkdir(parents=True)
    torch.save(named("a"), path / "iter_0000005" / "mp_rank_00" / "model_optim_rng.pt")
    save_indexed(path / "export", [named("a"), named("b")], "safetensors")
    save_file(named("a"), path / "ema.safetensors")
    (path / "latest_checkpointed_iteration.txt").write_text("20")
    assert not dist_ckpt.check_is_distributed_checkpoint(path)
    assert not dist_ckpt.check_is_distributed_checkpoint(path / "iter_0000005")
    with pytest.raises(CheckpointNotFoundError) as caught:
        dist_ckpt.load({}, path)
    listed = str(caught.value).rpartition(": ")[2].split(", ")
    assert listed == [
        *("ema.safetensors", "export", "iter_0000010", "iter_0000020"),
        "iter_0000005/mp_rank_00/model_optim_rng.pt",
    ]
    for name in listed:
        dist_ckpt.load({}, path / name)


def test_the_search_is_bounded(path):
    path.mkdir()
    for number in range(40):
        (path / f"loop{number}").symlink_to(".")
    dist_ckpt.save({}, path / "a")
    with pytest.raises(CheckpointNotFoundError, match=r"below it: a, .*there may be more"):
        dist_ckpt.load({}, path)


def test_a_folder_stands_for_a_file_only_if_that_is_obvious(path):
    path.mkdir()
    torch.save(named("lone"), path / "lone.pt")
    with pytest.raises(CheckpointNotFoundError, match=r"below it: lone\.pt$"):
        keys_at(path)
    (path / "lone.pt").unlink()
    save_file(named("adapter"), path / "adapter.safetensors")
    assert keys_at(path) == {"adapter"}
    save_file(named("other"), path / "other.safetensors")
    with pytest.raises(CheckpointNotFoundError, match=r"adapter\.safetensors, other\.safetensors"):
        keys_at(path)
    torch.save(named("bin"), path / "pytorch_model.bin")
    assert keys_at(path) == {"bin"}
    save_file(named("model"), path / "model.safetensors")
    (path / "metadata.json").write_text('{"license": "MIT"}')
    assert keys_at(path) == {"model"}
    (path / "metadata.json").unlink()
    save_indexed(path, [named("a"), named("b")], "safetensors")
    with pytest.raises(CheckpointNotFoundError, match=r"index\.json, .*model\.safetensors"):
        keys_at(path)


def test_a_part_does_not_pass_for_the_model(path):
    index = save_indexed(path, [named("a"), named("b")], "safetensors")
    index.unlink()
    (path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointNotFoundError, match="model-00001-of-00002"):
        keys_at(path)
    assert keys_at(path / "model-00001-of-00002.safetensors") == {"a"}


def test_two_nemo_folders_are_ambiguous(path):
    for folder in ("weights", "model_weights"):
        dist_ckpt.save({}, path / folder)
    with pytest.raises(CheckpointNotFoundError, match="model_weights, weights"):
        dist_ckpt.load({}, path)


def test_other_files_are_no_checkpoints(path):
    shutil.copytree(checkpoint(GPT), path)
    for name in ("metadata.json", "__0_0.distcp"):
        with pytest.raises(CheckpointNotFoundError, match=r"it is a file.*give its folder"):
            dist_ckpt.load({}, path / name)


def test_files_are_not_distributed_checkpoints(tmp_path, monkeypatch):
    torch.save(named("a"), tmp_path / "model_optim_rng.pt")
    save_file(named("a"), tmp_path / "model.safetensors")
    reads = count_reads(monkeypatch)
    for location in (tmp_path, *tmp_path.iterdir()):
        assert not dist_ckpt.check_is_distributed_checkpoint(location)
    assert not reads


def lay_out(kind, path):
    if kind == "adapter":
        path.mkdir()
        save_file(named("a"), path / "adapter.safetensors")
    elif kind == "file":
        torch.save(named("a"), path)
    elif kind in ("safetensors", "torch"):
        save_indexed(path, [named("a"), named("b")], kind)
    else:
        shutil.copytree(checkpoint(kind), path / "weights" if kind == GPT else path)


KINDS = ["file", "adapter", "safetensors", "torch", GPT, *VARIANTS[:2]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_save_does_not_hide_what_it_cannot_replace(kind, path):
    lay_out(kind, path)
    before = contents(path.parent)
    with pytest.raises(CheckpointExistsError, match="directory"):
        dist_ckpt.save({"step": 1}, path)
    assert contents(path.parent) == before


def test_files_beside_our_checkpoint_stay_and_open_by_name(path):
    path.mkdir()
    torch.save(named("old"), path / "old.pt")
    dist_ckpt.save({"w": whole("w", torch.ones(2))}, path)
    save_file(named("export"), path / "model.safetensors")
    dist_ckpt.save({"v": whole("v", torch.ones(2))}, path)
    assert keys_at(path) == {"v"}
    assert keys_at(path / "model.safetensors") == {"export"}
    assert keys_at(path / "old.pt") == {"old"}
    with pytest.raises(dist_ckpt.CheckpointingException, match="neither ours nor Megatron's"):
        dist_ckpt.remove_sharded_tensors(path / "old.pt", "old")


@pytest.mark.parametrize("kind", [*KINDS, VARIANTS[2]])
def test_urls_resolve_as_paths_do(kind, path):
    lay_out(kind, path)
    remote, url = fsspec.filesystem("memory"), f"memory://{path.parent.name}"
    remote.put(str(path), f"{url}/x", recursive=True)
    try:
        stored = remote.find(url)
        if kind != VARIANTS[2]:
            with pytest.raises(CheckpointExistsError):
                dist_ckpt.save({"step": 1}, f"{url}/x")
        assert remote.find(url) == stored
        loaded = dist_ckpt.load_plain_tensors(f"{url}/x")
    finally:
        remote.rm(url, recursive=True)
    assert exact(loaded) == exact(dist_ckpt.load_plain_tensors(path))


def test_files_and_folders_in_a_bucket_resolve_as_paths_do(s3, tmp_path):
    options = {"storage_options": s3.options}
    for kind in ("file", "safetensors", GPT, VARIANTS[2]):
        path, url = tmp_path / kind, s3.url()
        lay_out(kind, path)
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            key = prefix_of(url).rstrip("/") + str(file).removeprefix(str(path))
            s3.client.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
        if kind != VARIANTS[2]:
            stored = s3.keys(url)
            with pytest.raises(CheckpointExistsError):
                dist_ckpt.save({"step": 1}, url, **options)
            assert s3.keys(url) == stored
        loaded = dist_ckpt.load_plain_tensors(url, **options)
        assert exact(loaded) == exact(dist_ckpt.load_plain_tensors(path))
    with pytest.raises(CheckpointNotFoundError, match=r"below it: checkpoint$"):
        dist_ckpt.load({}, url.removesuffix("/checkpoint"), **options)


def test_a_lone_file_is_read_on_all_of_the_ranks_cores(tmp_path, monkeypatch):
    save_file({"w": (saved := torch.randn(4, 1 << 20))}, file := tmp_path / "model.safetensors")
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    all_four, read = threading.Barrier(4, timeout=20), os.preadv

    def preadv(descriptor, buffers, offset):
        if len(buffers[0]) == 2 << 20:
            all_four.wait()
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    loaded, _ = warnings_of(dist_ckpt.load, {"w": whole("w", torch.zeros(4, 1 << 20))}, file)
    assert torch.equal(loaded["w"], saved)
