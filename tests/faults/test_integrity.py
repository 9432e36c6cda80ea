"""Damage is an error that names the file; a copy is as good as the original."""

import json
import os
import shutil
import struct
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import CheckpointCorruptError, CheckpointNotFoundError
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.testing.samples import model_state, slab, values
from tests.support.helpers import (
    count_reads,
    data_files,
    flip,
    folders,
    loads_as,
    save_step,
    stored_step,
    warnings_of,
    whole,
)

FILES = [".metadata", "common.pt", "*/index", "*/common.pt", "*/__0_0.distcp", "*/__0_1.distcp"]


@pytest.mark.parametrize("pattern", FILES)
@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "swap", "pipe"])
def test_damage_to_any_file_is_an_error_that_names_it(path, tmp_path, pattern, damage):
    save_step(0, 1, path, 0)
    [file] = path.glob(pattern)
    if damage == "flip":
        flip(file, file.stat().st_size // 2)
    elif damage == "truncate":
        os.truncate(file, file.stat().st_size // 2)
    elif damage == "swap":
        save_step(0, 1, tmp_path / "other", 1)
        shutil.copy(next((tmp_path / "other").glob(pattern)), file)
    else:
        file.unlink()
        if damage == "pipe":
            os.mkfifo(file)
    swapped_record = (pattern, damage) == (".metadata", "swap")
    with pytest.raises(
        CheckpointCorruptError, match=r"\.metadata" if swapped_record else str(file)
    ) as caught:
        stored_step(path)
    if file.suffix == ".distcp":
        assert any(f"'{key}'" in str(caught.value) for key in ("rows", "wide", "count"))
    warnings_of(save_step, 0, 1, path, 2)
    assert stored_step(path) == 2


@settings(max_examples=150)
@given(st.data())
def test_no_flipped_bit_gives_a_wrong_value(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "flipped"
    if not path.exists():
        save_step(0, 1, path, 7)
    [file] = path.glob(data.draw(st.sampled_from([*FILES, "metadata.json"])))
    size = file.stat().st_size
    position = data.draw(st.integers(0, size - 1) | st.integers(max(0, size - 300), size - 1))
    flip(file, position)
    try:
        assert stored_step(path) == 7
        assert file.name in (".metadata", "metadata.json")  # Bytes that carry no meaning.
    except dist_ckpt.CheckpointingException as error:
        assert file.name in str(error)
    finally:
        flip(file, position)


def load_rank(rank, path):
    return loads_as(model_state(rank, 2), path)


def test_damage_that_one_rank_meets_is_raised_on_all(ranks, path):
    save_step(0, 1, path, 0)
    flip(data_files(path)[0], 7000)
    assert "'rows'" in ranks(2).fail(CheckpointCorruptError, load_rank, path)


def test_a_partial_read_verifies_its_own_blocks(path):
    tensor = values("w", (1000, 1000))
    dist_ckpt.save({"w": whole("w", tensor)}, path)
    flip(data_files(path)[0], 2_000_000)
    assert loads_as({"w": slab("w", tensor, 0, 600, 700)}, path, validate_access_integrity=False)
    hit = {"w": slab("w", tensor, 0, 499, 501)}
    with pytest.raises(CheckpointCorruptError, match="'w' in "):
        loads_as(hit, path, validate_access_integrity=False)
    assert not loads_as(hit, path, validate_access_integrity=False, verify=False)


def test_a_checkpoint_loads_when_copied_moved_linked_or_read_only(path, tmp_path):
    save_step(0, 1, path, 5)
    shutil.copytree(path, tmp_path / "copy")
    shutil.copytree(tmp_path / "copy", tmp_path / "links", copy_function=os.symlink)
    moved = path.rename(tmp_path / "moved [1] é")
    entries = [moved, *moved.rglob("*")]
    for entry in entries:
        entry.chmod(0o555)
    before = [entry.stat().st_mtime_ns for entry in entries]
    for location in (tmp_path / "copy", tmp_path / "links", moved, f"file://{moved}"):
        assert stored_step(location) == 5
    assert [entry.stat().st_mtime_ns for entry in entries] == before


def rewrite_record(path, **changes):
    data = (path / ".metadata").read_bytes()
    (length,) = struct.unpack("<I", data[-16:-12])
    text = json.dumps(json.loads(data[-16 - length : -16]) | changes).encode()
    footer = struct.pack("<II8s", len(text), zlib.crc32(text), b"DISTCKPT")
    (path / ".metadata").write_bytes(data[: -16 - length] + text + footer)


@pytest.mark.parametrize("where", ["record", "strategy", "marker"])
def test_a_newer_format_says_to_upgrade(path, where):
    save_step(0, 1, path, 0)
    if where != "marker":
        rewrite_record(path, **{"format" if where == "record" else "version": 2})
    if where != "record":
        marker = json.loads((path / "metadata.json").read_text()) | {"sharded_backend_version": 2}
        (path / "metadata.json").write_text(json.dumps(marker))
    with pytest.raises(dist_ckpt.CheckpointingException, match="upgrade dist_ckpt"):
        stored_step(path)
    assert dist_ckpt.check_is_distributed_checkpoint(path)


@pytest.mark.parametrize(
    "changes", [{"folder": "../other"}, {"replaces": ["../victim"]}, {"replaces": ["/x"]}]
)
def test_names_in_a_record_cannot_lead_outside(path, changes):
    (path.parent / "victim").write_text("mine")
    save_step(0, 1, path, 0)
    rewrite_record(path, **changes)
    with pytest.raises(CheckpointCorruptError):
        stored_step(path)
    warnings_of(save_step, 0, 1, path, 1)
    assert (path.parent / "victim").exists()


def test_what_is_no_checkpoint(path):
    for prepare, expected in [
        (lambda: None, "not a directory"),
        (lambda: (path / "save-0123456789ab-0123456789ab").mkdir(parents=True), "never finished"),
    ]:
        prepare()
        assert not dist_ckpt.check_is_distributed_checkpoint(path)
        with pytest.raises(CheckpointNotFoundError, match=expected):
            dist_ckpt.load({}, path)


@pytest.mark.parametrize(("interleaved", "most_requests"), [(False, 20), (True, 120)])
def test_reading_only_the_weights_reads_little_more(path, monkeypatch, interleaved, most_requests):
    keys = [f"{kind}.{n}" for n in range(100) for kind in ("weight", "m", "v")]
    state = {
        key: whole(key, values(key, (100, 100))) for key in (keys if interleaved else sorted(keys))
    }
    dist_ckpt.save(state, path)
    reads = count_reads(monkeypatch)
    assert loads_as({key: leaf for key, leaf in state.items() if "weight" in key}, path)
    assert 4_000_000 < sum(reads) < 4_200_000
    assert len(reads) <= most_requests


def test_tensors_never_pass_through_torch_save_or_load(path, monkeypatch):
    monkeypatch.delattr(torch, "save")
    monkeypatch.delattr(torch, "load")
    save_step(0, 1, path, 1)
    assert stored_step(path) == 1


def test_thread_count_and_separation_hint_decide_the_files(path):
    state = {key: whole(key, values(key, (50,))) for key in ["opt.a", "opt.b", "c", "d", "e"]}
    dist_ckpt.save(
        state,
        path,
        TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=3, separation_hint="opt"),
    )
    names = [file.name for file in data_files(path)]
    assert names == [*(f"__0_{n}.distcp" for n in range(3)), "opt__0_0.distcp", "opt__0_1.distcp"]
    assert loads_as(state, path)
    assert len(folders(path)) == 1


def test_the_frozen_checkpoint_of_format_1_opens_whole():
    frozen = Path(__file__).parents[1] / "data" / "format_1"
    loaded = dist_ckpt.load(dist_ckpt.load_sharded_metadata(frozen), frozen, strict="raise_all")
    assert loaded.pop("matrix").tolist() == torch.arange(24.0).view(4, 6).tolist()
    assert torch.equal(loaded.pop("blocks"), torch.arange(70_000).remainder(251).to(torch.uint8))
    assert (half := loaded.pop("half")).dtype == torch.bfloat16 and half.tolist() == [0.5, -2, 3]
    assert loaded.pop("scalar").item() == 7
    assert loaded.pop("empty").shape == (0, 3)
    assert loaded.pop("betas").tolist() == [0.5, 0.75]
    assert loaded == {
        "rng/shard_0_2": {"seed": 0},
        "rng/shard_1_2": {"seed": 1},
        "step": 10,
        "content_metadata": {"version": 1},
    }


@pytest.mark.parametrize(
    "change", [("torch_dist", "tobch_dist"), ('d_backend_version": 1', 'd_backend_version": 3')]
)
def test_a_flipped_bit_in_the_formats_name_is_damage(path, change):
    state = {"w": whole("w", torch.zeros(3))}
    with dist_ckpt.CheckpointManager(path, asynchronous=False) as manager:
        for step in (1, 2):
            state["w"].data.fill_(step)
            manager.save(step, state)
    marker = path / "step-2/metadata.json"
    marker.write_text(marker.read_text().replace(*change))
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match="Delete that file"):
        dist_ckpt.load(state, marker.parent)
    with dist_ckpt.CheckpointManager(path) as manager:
        assert warnings_of(manager.restore, state)[0] == 1
    marker.unlink()
    assert dist_ckpt.load(state, marker.parent)["w"].tolist() == [2] * 3
