"""`reuse_unchanged`: what has not changed is not written again, and each step stands alone."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dist_ckpt
from dist_ckpt import CheckpointManager
from dist_ckpt.testing.samples import same_bits, values
from dist_ckpt.tools import verify
from tests.support.helpers import data_files, flip, part, whole

SHAPE = (256, 512)


def tensors_at(step):
    """Frozen weights, each with a small adapter beside it."""
    found = {}
    for layer in range(8):
        found[f"{layer}.weight"] = values(f"{layer}.weight", SHAPE)
        found[f"{layer}.adapter"] = values(f"{layer}.adapter", (2, 128), step=step)
    return found


def state_of(tensors):
    return {key: whole(key, tensor) for key, tensor in tensors.items()}


def train(root, steps, tensors=tensors_at, **options):
    with CheckpointManager(root, **{"reuse_unchanged": True} | options) as manager:
        for step in steps:
            manager.save(step, state_of(tensors(step)) | {"step": step})


def new_share(step, before):
    known = {file.stat().st_ino for file in data_files(before)}
    sizes = [(file.stat().st_ino in known, file.stat().st_size) for file in data_files(step)]
    return sum(size for is_old, size in sizes if not is_old) / sum(size for _, size in sizes)


def holds(path, expected, **options):
    found = dist_ckpt.load_plain_tensors(path, **options)
    return found.keys() == expected.keys() and all(same_bits(found[k], expected[k]) for k in found)


@pytest.mark.parametrize("options", [{}, {"persistent": False}, {"asynchronous": False}], ids=str)
def test_from_the_second_save_on_only_what_changed_is_written(tmp_path, options):
    train(tmp_path, [1, 2, 3], **options)
    for step in (2, 3):
        assert 0 < new_share(tmp_path / f"step-{step}", tmp_path / "step-1") < 0.01
    for step in (1, 2, 3):
        assert holds(tmp_path / f"step-{step}", tensors_at(step))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_step_stands_alone_and_dcp_reads_it(tmp_path):
    train(tmp_path / "run", range(1, 6), keep_last=1, persistent=False)
    shutil.copytree(tmp_path / "run/step-5", tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert verify(tmp_path / "copy").ok
    found = tensors_at(0)
    found["0.weight"].zero_()
    dcp.load(found, checkpoint_id=tmp_path / "copy", no_dist=True)
    assert all(same_bits(found[key], tensor) for key, tensor in tensors_at(5).items())


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.view(torch.int32)[-1, -1].bitwise_xor_(1),
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: setattr(weight, "data", weight.view(torch.int32).clone()),
        lambda weight: setattr(weight, "data", weight.view(512, 256)),
    ],
    ids=["one bit", "order", "dtype", "shape"],
)
def test_content_decides(tmp_path, change):
    live = tensors_at(1)
    with CheckpointManager(tmp_path, reuse_unchanged=True, asynchronous=False) as manager:
        manager.save(1, state_of(live))
        change(live["3.weight"])
        manager.save(2, state_of(live))
    assert holds(tmp_path / "step-2", live) and holds(tmp_path / "step-1", tensors_at(1))
    assert 0.1 < new_share(tmp_path / "step-2", tmp_path / "step-1") < 0.2


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: flip(file, 100_000),
        lambda file: flip(file, 40),
        lambda file: file.write_bytes(file.read_bytes()[:-1]),
        lambda file: file.unlink(),
    ],
    ids=["data", "frame", "cut", "lost"],
)
def test_damage_is_not_carried_forward(tmp_path, harm):
    with CheckpointManager(tmp_path, reuse_unchanged=True, asynchronous=False) as manager:
        manager.save(1, state_of(tensors_at(1)))
        harm(data_files(tmp_path / "step-1")[0])
        manager.save(2, state_of(tensors_at(2)))
    assert verify(tmp_path / "step-2").ok and holds(tmp_path / "step-2", tensors_at(2))


def test_verify_names_the_steps_that_share_a_bad_file(tmp_path):
    train(tmp_path, range(1, 7), rewrite_every_steps=3, persistent=False)
    assert new_share(tmp_path / "step-4", tmp_path / "step-3") == 1
    flip(max(data_files(tmp_path / "step-2"), key=lambda file: file.stat().st_size), 100_000)
    assert "also a file of step-1, step-3;" in verify(tmp_path / "step-2").problems[-1]
    assert [n for n in range(1, 7) if verify(tmp_path / f"step-{n}").ok] == [4, 5, 6]


def test_a_file_that_is_mostly_outdated_is_not_kept(tmp_path):
    def nearly_all(step):
        return {f"{n}": values(f"{n}", SHAPE, step=step * (n > 0)) for n in range(16)}

    train(tmp_path, [1, 2], nearly_all, asynchronous=False)
    assert new_share(tmp_path / "step-2", tmp_path / "step-1") == 1
    assert holds(tmp_path / "step-2", nearly_all(2))


def train_sharded(rank, root):
    with CheckpointManager(root, reuse_unchanged=True, persistent=False) as manager:
        for step in (1, 2, 2):
            state = {
                "w": part("w", SHAPE, 0, rank, 2),
                "a": part("a", (4, 4), 0, rank, 2, step=step),
            }
            state["copy"] = whole("copy", values("copy", SHAPE), replica_id=rank)
            manager.save(step, state | {"rank": dist_ckpt.PerRank(rank + step)})


def test_several_ranks_and_a_step_that_is_saved_again(ranks, tmp_path):
    ranks(2).run(train_sharded, tmp_path)
    expected = {key: values(key, SHAPE) for key in ("w", "copy")}
    assert holds(tmp_path / "step-2", expected | {"a": values("a", (4, 4), step=2)})
    assert new_share(tmp_path / "step-2", tmp_path / "step-1") < 0.02


def test_a_bucket_copies_by_itself(s3, monkeypatch):
    from dist_ckpt.storage.s3.store import S3Store

    url, sent, create = s3.url(), [], S3Store.create
    monkeypatch.setattr(S3Store, "create", lambda *a: sent.append(a[2]) or create(*a))
    options = {"storage_options": s3.options}
    train(url, [1, 2, 3], keep_last=1, asynchronous=False, **options)
    assert sum(sent) < 1.1 * 8 * 4 * SHAPE[0] * SHAPE[1]
    assert holds(f"{url}/step-3", tensors_at(3), **options)


def test_without_links_it_is_an_ordinary_write(tmp_path, monkeypatch):
    monkeypatch.setattr("dist_ckpt.storage.local.LocalStore.link", lambda *_: False)
    train(tmp_path, [1, 2], asynchronous=False)
    assert new_share(tmp_path / "step-2", tmp_path / "step-1") == 1
    assert holds(tmp_path / "step-2", tensors_at(2))


def test_another_format_is_refused(tmp_path):
    with pytest.raises(dist_ckpt.CheckpointingException, match="needs the strategy"):
        train(tmp_path, [1], strategy="zarr")
