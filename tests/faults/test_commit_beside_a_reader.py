"""A commit between two looks of a reader, which must not cost it the plain values."""

import shutil
from itertools import count

import pytest
import torch

import dist_ckpt
from dist_ckpt import CheckpointNotFoundError
from dist_ckpt.storage.local import LocalStore
from tests.support.command import fixture
from tests.support.helpers import whole

TOP_FILES = (".metadata", "common.pt", "metadata.json")


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
@pytest.mark.parametrize("landed", [1, 2, 3])
def test_a_first_commit_at_any_look_gives_all_or_nothing(tmp_path, monkeypatch, backend, landed):
    dist_ckpt.save({"w": whole("w", torch.ones(3)), "step": 7}, tmp_path / "saved", backend)
    size, outcomes = LocalStore.size, set()

    def commit_then_look(store, name):
        if next(looks) == moment:
            for file in TOP_FILES[:landed]:
                shutil.copy(tmp_path / "saved" / file, path)
        return size(store, name)

    monkeypatch.setattr(LocalStore, "size", commit_then_look)
    for moment in range(25):
        path, looks = tmp_path / str(moment), count()
        shutil.copytree(tmp_path / "saved", path)
        for file in TOP_FILES:
            (path / file).unlink()
        try:
            outcomes.add(dist_ckpt.load({"w": whole("w", torch.zeros(3))}, path).get("step"))
        except CheckpointNotFoundError:
            outcomes.add("not yet")
    assert outcomes == {7, "not yet"}


@pytest.mark.filterwarnings("ignore:The checkpoint names")
def test_another_librarys_checkpoint_that_we_replace_is_not_read_as_empty(path):
    shutil.copytree(fixture("mcore_0_13_torch_dist_flat"), path)
    opened = dist_ckpt.open_checkpoint(path)
    assert opened.read_common()
    dist_ckpt.save({"w": whole("w", torch.ones(3)), "step": 7}, path)
    with pytest.raises(CheckpointNotFoundError, match="replaced by another save"):
        opened.read_common()
