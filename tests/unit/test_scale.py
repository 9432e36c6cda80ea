"""The index of a large save, and work that must not grow faster than the shards do."""

import cProfile
import json
import pstats
from pathlib import Path

import pytest
import torch

import dist_ckpt
from dist_ckpt import Box, CheckpointManager, ShardedObject, ShardedTensor
from dist_ckpt.planning.layout import ShardSpec
from dist_ckpt.planning.plan import PlanOptions, plan_save
from dist_ckpt.planning.table import ShardTable, pack_layout
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy, index
from dist_ckpt.testing.samples import same_bits, slabs, values
from dist_ckpt.tools import reshard, verify
from tests.support.helpers import count_reads, flip, whole

FROZEN = Path(__file__).parents[1] / "data" / "index_2"


def calls_of(work):
    """Unlike a time, the same on every machine. Python before 3.12 counts only this thread."""
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def test_planning_fsdp_takes_no_python_step_for_each_shard():
    def calls(ranks, tensors):
        specs = [
            [
                ShardSpec(f"{n}", "int8", 1, (ranks,), Box((rank,), (1,)), True)
                for n in range(tensors)
            ]
            for rank in range(ranks)
        ]
        sent, options = list(map(pack_layout, specs)), PlanOptions(True, True, False)
        annotate = TorchDistSaveShardedStrategy().plan
        return calls_of(lambda: plan_save(ShardTable(sent), options, annotate))

    assert calls(256, 400) < 256 * 400 / 4


def test_many_shards_of_one_key_meet_few_others(path, tmp_path, monkeypatch):
    count, intersect, met = 2000, Box.intersect, []
    leaf = ShardedTensor.from_rank_offsets
    state = {"w": [leaf("w", torch.full((2, 4), n), (0, n, count)) for n in range(count)]}
    dist_ckpt.save(state, path)
    monkeypatch.setattr(Box, "intersect", lambda *boxes: met.append(1) or intersect(*boxes))
    assert dist_ckpt.load(state, path)["w"][-1].eq(count - 1).all()
    assert verify(path).ok
    reshard(path, tmp_path / "out", shards=count // 2)
    assert len(met) < 100 * count


@pytest.fixture
def paged(path, monkeypatch):
    monkeypatch.setattr(index, "INLINE_PAGE_BYTES", 0)
    state = {f"{n}": whole(f"{n}", values(f"{n}", (4,))) for n in range(800)}
    dist_ckpt.save(state, path, TorchDistSaveShardedStrategy(thread_count=8))
    [pages] = path.glob("save-*/pages")
    return pages


def test_a_rank_reads_only_the_pages_of_its_files(path, paged, monkeypatch):
    checkpoint = dist_ckpt.open_checkpoint(path)
    reads = count_reads(monkeypatch)
    assert same_bits(checkpoint.read_tensor("5"), values("5", (4,)))
    assert sum(reads) < paged.stat().st_size / 4


@pytest.mark.parametrize(
    "harm", [lambda file: flip(file, 5), lambda file: file.write_bytes(b"x"), Path.unlink]
)
def test_damaged_pages_are_found(path, paged, harm):
    assert verify(path).ok
    harm(paged)
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match="pages"):
        dist_ckpt.load_plain_tensors(path)
    assert not verify(path).ok


def frozen_tensors(step):
    return {"frozen": values("frozen", (40, 30)), "adapter": values("adapter", (2, 3), step=step)}


def write_frozen(root):
    """How FROZEN was made. Step 2 has an outdated item in a reused file, and pages apart."""
    strategy = TorchDistSaveShardedStrategy(thread_count=1)
    manager = CheckpointManager(root, reuse_unchanged=True, asynchronous=False, strategy=strategy)
    for step, index.INLINE_PAGE_BYTES in ((1, 1 << 20), (2, 0)):
        state = {key: slabs(key, own, 0, [1]) for key, own in frozen_tensors(step).items()}
        manager.save(step, state | {"o": ShardedObject("o", [step], (1,), (0,)), "step": step})


@pytest.mark.parametrize("step", [1, 2])
def test_the_frozen_samples_of_index_version_2(step):
    path = FROZEN / f"step-{step}"
    data = next(path.glob("save-*/index")).read_bytes()
    contents = json.loads(data[16 : 16 + int.from_bytes(data[:8], "little")])
    assert (contents["version"], contents["inline"]) == (2, step == 1)
    found = dist_ckpt.load_plain_tensors(path)
    assert all(same_bits(found[key], own) for key, own in frozen_tensors(step).items())
    loaded = dist_ckpt.load({"o": ShardedObject("o", None, (1,), (0,))}, path)
    assert loaded == {"o": [step], "step": step}
    assert verify(path).ok
