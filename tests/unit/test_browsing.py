"""open_checkpoint, and tensors that are streamed into a save."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import Box, CheckpointLayoutError, StreamedTensor, open_checkpoint
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.testing.samples import same_bits, values
from tests.support.command import assert_holds, sample_tensors, save_sample
from tests.support.helpers import data_files, flip


@pytest.mark.parametrize("strategy", ["torch_dist", "zarr"])
def test_what_an_open_checkpoint_tells(path, strategy):
    checkpoint = open_checkpoint(save_sample(path, strategy=strategy))
    assert (checkpoint.backend, checkpoint.is_foreign, checkpoint.is_file) == (
        strategy,
        False,
        False,
    )
    assert checkpoint.tensors["model.rows"] == ("float32", (301, 250))
    assert checkpoint.read_object("rng/shard_1_2") == {"seed": 1}
    assert checkpoint.read_common() == {"step": 0, "optim": {"lr": 0.5}}
    assert checkpoint.cover_faults() == {}
    stored = {str(f.relative_to(path)): f.stat().st_size for f in path.rglob("*") if f.is_file()}
    assert {file.name: file.size for file in checkpoint.files()} == stored
    with pytest.raises(CheckpointLayoutError, match=r"model\.rows"):
        checkpoint.read_tensor("model.row")


def test_a_file_as_the_location(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "w.safetensors")
    (tmp_path / "other.txt").touch()
    checkpoint = open_checkpoint(tmp_path / "w.safetensors")
    assert (checkpoint.is_file, checkpoint.store.path()) == (True, str(tmp_path))
    assert [file.name for file in checkpoint.files()] == ["w.safetensors"]


def test_threads_read_boxes_at_once(path):
    checkpoint, expected = open_checkpoint(save_sample(path)), sample_tensors()["model.columns"]
    whole = Box.whole(tuple(expected.shape))
    boxes = list(whole.split(9000))
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda box: checkpoint.read_tensor("model.columns", box), boxes)
        assert same_bits(torch.cat([part.view(-1) for part in parts]), expected.view(-1))
    assert max(box.volume for box in boxes) <= 9000


def test_a_failed_read_leaves_it_usable(path):
    flip(data_files(save_sample(path))[0], 1000)
    checkpoint = open_checkpoint(path)
    with pytest.raises(dist_ckpt.CheckpointCorruptError):
        checkpoint.read_tensor("model.rows")
    assert same_bits(checkpoint.read_tensor("model.mask"), sample_tensors()["model.mask"])


def test_a_streamed_tensor_is_asked_for_in_small_parts(path):
    tensor, asked = values("w", (50, 40)), []
    whole = Box.whole((50, 40))

    def fill(part, out):
        asked.append(part)
        out.copy_(tensor[part.slices_in(whole)])

    state = {"w": StreamedTensor("w", tensor.dtype, (50, 40), whole, fill)}
    dist_ckpt.save(state, path, TorchDistSaveShardedStrategy(per_thread_copy_ahead=1000))
    assert asked == list(whole.split(250))
    assert_holds(path, {"w": tensor})
    with pytest.raises(dist_ckpt.CheckpointingException, match="synchronously"):
        dist_ckpt.save(state, path, async_sharded_save=True)
