"""Megatron's `save_checkpoint` and `load_checkpoint`, behind `install()` and as they come."""

import os

import pytest

import dist_ckpt
from tests.support.megatron_trainer import Worlds, resume, train

pytestmark = pytest.mark.timeout(400)

RELEASE = os.environ.get("MEGATRON_TRAINER", "0.19.2")
DP, TP, PP = "", "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
EP = "--expert-model-parallel-size 2"
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
EXPERTS = "--num-experts 2 --moe-router-topk 2 --moe-token-dispatcher-type allgather"
BACKGROUND = "--async-save --use-persistent-ckpt-worker --async-strategy mcore"


@pytest.fixture(scope="module")
def worlds():
    running = Worlds()
    yield running
    running.close()


@pytest.mark.parametrize(
    ("flags", "saved_as", "resumed_as"),
    [
        ("", DP, DP),
        ("--verify-integrity --ckpt-fully-parallel-load --dist-ckpt-strictness log_all", DP, DP),
        ("--no-ckpt-fully-parallel-save --ckpt-assume-constant-structure", PP, PP),
        (RESHARDABLE, DP, TP),
        (RESHARDABLE, TP, PP),
        (f"{RESHARDABLE} --distrib-optim-fully-reshardable-mem-efficient", PP, DP),
        (f"{RESHARDABLE} {EXPERTS}", EP, EP),
    ],
)
def test_either_resumes_from_the_other_as_megatron_does_from_itself(
    worlds, tmp_path, flags, saved_as, resumed_as
):
    stock, ours = worlds(RELEASE, False), worlds(RELEASE, True)
    saved = stock.run(train, tmp_path / "stock", f"{flags} {saved_as}")
    assert ours.run(train, tmp_path / "ours", f"{flags} {saved_as}") == saved
    assert list(tmp_path.glob("ours/iter_0000002/save-*/index"))
    assert not list(tmp_path.glob("stock/*/save-*"))

    control = stock.run(resume, tmp_path / "stock", f"{flags} {resumed_as}")
    assert [state["iteration"] for state, _ in control] == [("int", "2")] * 2
    if saved_as == resumed_as:
        assert control == saved
    for reader, writer in [(ours, "ours"), (ours, "stock"), (stock, "ours")]:
        assert reader.run(resume, tmp_path / writer, f"{flags} {resumed_as}") == control


def test_either_resumes_from_an_optimizer_that_was_gathered_into_objects(worlds, tmp_path):
    stock, ours = worlds(RELEASE, False), worlds(RELEASE, True)
    for name, writer in {"stock": stock, "ours": ours}.items():
        saved = writer.run(train, tmp_path / name, DP, "dp_zero_gather_scatter")
        stored = dist_ckpt.load_sharded_metadata(tmp_path / name / "iter_0000002")
        assert any("param_state/shard" in key for key in stored)
        for reader in (stock, ours):
            assert reader.run(resume, tmp_path / name, DP) == saved


@pytest.mark.parametrize("flags", ["", "--verify-integrity --ckpt-assume-constant-structure"])
def test_both_resume_from_a_save_in_the_background(worlds, tmp_path, flags):
    stock, ours = worlds(RELEASE, False), worlds(RELEASE, True)
    saved = ours.run(train, tmp_path, f"{flags} {BACKGROUND}")
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "2"
    assert dist_ckpt.check_is_distributed_checkpoint(tmp_path / "iter_0000001")
    assert stock.run(resume, tmp_path, flags) == saved
    assert ours.run(resume, tmp_path, flags) == saved
