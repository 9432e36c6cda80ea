"""fsspec's file systems as their makers built them: HDFS, the Hugging Face Hub, and chains."""

import io
import shutil
from types import SimpleNamespace

import fsspec
import pytest
import torch
from fsspec.implementations import arrow
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import CheckpointManager, CheckpointNotFoundError, CheckpointStorageError
from tests.support.hub import Hub
from tests.support.ranks import free_port
from tests.support.s3_states import save_at, step_at

WEIGHTS = {"first": torch.arange(6.0), "second": torch.arange(3e6)}


def train(root, options=None, **arguments):
    with CheckpointManager(
        root, keep_last=2, persistent=False, storage_options=options, **arguments
    ) as manager:
        for step in (1, 2, 3):
            manager.save(step, {"weight": torch.full((3,), step)}, force=True)


def restored(root, options=None):
    state = {"weight": torch.zeros(3, dtype=torch.int64)}
    with CheckpointManager(root, storage_options=options) as manager:
        step = manager.restore(state)
    assert state["weight"].tolist() == [step] * 3
    return step


def has_weights(url, options=None):
    loaded = dist_ckpt.load_plain_tensors(url, storage_options=options)
    return len(loaded) == len(WEIGHTS) and all(loaded[k].equal(v) for k, v in WEIGHTS.items())


class Stream(io.FileIO):
    """What pyarrow's `open_input_stream` gives."""

    def seek(self, *where):
        raise OSError("only valid on seekable files")

    tell = seek


class Hdfs(arrow.ArrowFSWrapper):
    """fsspec's own way to open pyarrow's files, over a disk."""

    def __init__(self, **options):
        files = SimpleNamespace(
            type_name="arrow",
            open_input_file=io.FileIO,
            open_input_stream=lambda path, compression: Stream(path),
        )
        super().__init__(files, **options)
        self.ls, self.info = LocalFileSystem().ls, LocalFileSystem().info


def test_hdfs_files_are_opened_seekable(path, monkeypatch):
    monkeypatch.setattr(arrow, "get_package_version_without_import", lambda name: "20.0")
    fsspec.register_implementation("arrow", Hdfs, clobber=True)
    save_at(0, 1, path, None, 4)
    assert step_at(f"arrow://{path}", None) == 4


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    with Hub(tmp_path) as server:
        yield server


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("root", ["team/model", "team/model@v1", "datasets/team/model@refs/pr/1"])
def test_reading_from_the_hub(hub, root, is_mirror):
    train(hub.folder / "run")
    hub.is_mirror = is_mirror
    assert has_weights(f"hf://{root}", hub.options)
    assert has_weights(f"hf://{root}/model.safetensors", hub.options)
    assert restored(f"hf://{root}/run", hub.options) == 3


def test_the_hub_sends_only_what_is_wanted(hub):
    state = {"first": torch.zeros(6)}
    dist_ckpt.load(state, "hf://team/model", storage_options=hub.options)
    assert torch.equal(state["first"], WEIGHTS["first"]) and sum(hub.spans) < 1 << 20


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status):
    hub.failures = iter([status] * 2)
    assert has_weights("hf://team/model", hub.options)


def test_what_the_hub_lacks(hub):
    with pytest.raises(CheckpointNotFoundError, match="hf://team/model/absent"):
        has_weights("hf://team/model/absent", hub.options)
    with pytest.raises(CheckpointStorageError, match=r"repository not found.*authenticated"):
        has_weights("hf://team/private", hub.options)
    nowhere = hub.options | {"endpoint": f"http://127.0.0.1:{free_port()}"}
    with pytest.raises(CheckpointStorageError, match="tried 3 times"):
        has_weights("hf://team/model", nowhere)


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_run_behind_a_cache(s3, cache):
    url, options = f"{cache}::{s3.url()}", {"s3": s3.options}
    train(url, options)
    assert restored(url, options) == 3
    assert dist_ckpt.open_store(url, options).list() == ["step-2", "step-3"]


@pytest.mark.parametrize(
    "form", ["zip://run::{}", "zip://run/::file://{}", "simplecache::zip://run::file://{}"]
)
def test_a_run_in_an_archive(tmp_path, form):
    train(tmp_path / "run")
    url = form.format(shutil.make_archive(tmp_path / "all", "zip", tmp_path, "run"))
    assert restored(url) == 3
    with pytest.raises(CheckpointNotFoundError, match="zip://run/step-7::"):
        CheckpointManager(url).restore({}, step=7)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_the_top_of_an_archive(tmp_path, kind):
    train(tmp_path / "run")
    save_file(WEIGHTS, tmp_path / "run" / "weights.safetensors")
    archive = shutil.make_archive(tmp_path / "all", kind, tmp_path / "run")
    top = "./" if kind == "tar" else ""  # As make_archive begins the names.
    assert restored(f"{kind}://{top}::{archive}") == 3
    assert has_weights(f"{kind}://{top}weights.safetensors::{archive}")
