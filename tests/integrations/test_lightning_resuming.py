"""Which checkpoint a restarted job finds, and the one that an exception leaves."""

import shutil
import warnings

import fsspec
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from s3fs import S3FileSystem
from torch.distributed.optim import ZeroRedundancyOptimizer

import dist_ckpt
from dist_ckpt import CheckpointNotFoundError
from dist_ckpt.commit.record import new_folder_name
from dist_ckpt.lightning import DistCheckpointIO
from tests.support.lightning_support import Model, assert_same, fit, names_in, state_of
from tests.support.ranks import Ranks

pytestmark = pytest.mark.timeout(240)  # The ranks may have to import Lightning.


def begin_save(path):
    """What a job that is killed while it writes leaves."""
    folder = path / new_folder_name()
    folder.mkdir(parents=True)
    (folder / "__0_0.distcp").write_bytes(b"half")


def last_in(folder):
    return ModelCheckpoint(folder, save_last=True)


def step_of(path, **options):
    return dist_ckpt.load_common_state_dict(path, **options)["global_step"]


@pytest.fixture
def requeued(tmp_path, monkeypatch):
    """The arguments of a job under SLURM."""
    monkeypatch.setenv("SLURM_NTASKS", "1")
    return {"settings": {"default_root_dir": tmp_path}, "plugins": [LightningEnvironment()]}


@pytest.mark.parametrize("plugin_only", [False, True])
@pytest.mark.parametrize("resume", [None, "hpc"])
def test_a_requeued_job_resumes_the_newest_finished_save(tmp_path, requeued, resume, plugin_only):
    expected = state_of(fit("single", 3, is_stock=True, **requeued))
    for epochs, trainer in [(n, fit("single", n, **requeued)) for n in (1, 2)]:
        trainer.save_checkpoint(tmp_path / f"hpc_ckpt_{8 + epochs}.ckpt")
    begin_save(tmp_path / "hpc_ckpt_11.ckpt")
    (tmp_path / "hpc_ckpt_12.ckpt").mkdir()
    requeued["plugins"] += [DistCheckpointIO()] * plugin_only

    with pytest.warns(UserWarning, match="hpc_ckpt_11.ckpt, whose save was never finished"):
        resumed = fit("single", 3, model=Model(1), resume=resume, is_stock=plugin_only, **requeued)

    assert resumed.ckpt_path == str(tmp_path / "hpc_ckpt_10.ckpt")
    assert_same(state_of(resumed), expected)


def test_a_job_killed_in_its_first_requeue_starts_afresh(tmp_path, requeued):
    begin_save(tmp_path / "hpc_ckpt_1.ckpt")

    with pytest.warns(UserWarning, match="never finished"):
        assert fit("single", 1, **requeued).ckpt_path is None
        with pytest.raises(ValueError, match="no HPC checkpoint was found"):
            fit("single", 1, resume="hpc", **requeued)


def test_a_damaged_checkpoint_is_not_passed_over(tmp_path, requeued):
    trainer = fit("single", 1, **requeued)
    for number in (1, 2):
        trainer.save_checkpoint(tmp_path / f"hpc_ckpt_{number}.ckpt")
    (tmp_path / "hpc_ckpt_2.ckpt" / ".metadata").write_bytes(b"rot")

    with pytest.raises(dist_ckpt.CheckpointingException, match="hpc_ckpt_2"):
        fit("single", 2, **requeued)


@pytest.mark.parametrize("is_stock", [False, True])
def test_last_is_the_newest_finished_save(tmp_path, is_stock):
    fit("single", 1, last_in(tmp_path))
    fit("single", 2, last_in(tmp_path), is_stock=is_stock)
    begin_save(tmp_path / "last.ckpt")  # It makes the older directory look new.
    begin_save(tmp_path / "last-v2.ckpt")

    with pytest.warns(UserWarning, match="last-v2.ckpt, whose save was never finished"):
        resumed = fit("single", 3, last_in(tmp_path), resume="last")

    assert resumed.ckpt_path == str(tmp_path / "last-v1.ckpt")
    assert_same(state_of(resumed), state_of(fit("single", 3, is_stock=True)))


def test_an_unfinished_last_with_no_other_is_an_error(tmp_path):
    fit("single", 1, ModelCheckpoint(tmp_path, "best"))
    begin_save(tmp_path / "last.ckpt")
    with pytest.raises(CheckpointNotFoundError, match="delete it or name another checkpoint"):
        fit("single", 2, last_in(tmp_path), resume="last")

    assert fit("single", 1, last_in(tmp_path), resume=tmp_path / "best.ckpt").global_step == 2
    for other in tmp_path.glob("last*"):
        shutil.rmtree(other)
    with pytest.warns(UserWarning, match="finds no last checkpoint"):
        assert fit("single", 1, last_in(tmp_path), resume="last").ckpt_path is None


def test_a_link_to_nothing_does_not_restart_the_run(tmp_path):
    (tmp_path / "last.ckpt").symlink_to("step=2.ckpt")

    with pytest.raises(CheckpointNotFoundError, match="never finished"):
        fit("single", 1, last_in(tmp_path), resume="last")


@pytest.fixture
def bucket(s3, monkeypatch):
    """A folder that Lightning's own file system reaches too."""
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    yield s3.url("run")
    S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("is_stock", [False, True])
def test_last_on_s3(s3, bucket, is_stock):
    fit("single", 1, last_in(bucket), is_stock=is_stock)
    fsspec.filesystem("s3").pipe(f"{bucket}/last-v1.ckpt/{new_folder_name()}/claim", b"x")

    resumed = fit("single", 2, ModelCheckpoint(bucket, save_top_k=0), resume="last")

    assert resumed.ckpt_path == f"{bucket}/last.ckpt"
    assert_same(state_of(resumed), state_of(fit("single", 2, is_stock=True)))


def test_a_run_on_s3_goes_on_and_keeps_its_names_apart(s3, bucket):
    for epochs in (1, 2, 4):
        best = ModelCheckpoint(bucket, "best", monitor="score", save_top_k=-1, save_last=True)
        trainer = fit("single", epochs, best, model=Model(epochs - 1), resume="last")

    assert_same(state_of(trainer), state_of(fit("single", 4, is_stock=True)))
    steps = {
        name: step_of(f"{bucket}/{name}") for name in {k.split("/")[0] for k in s3.keys(bucket)}
    }
    assert steps == {
        "best.ckpt": 2,
        "best-v1.ckpt": 4,
        "best-v2.ckpt": 6,
        "best-v3.ckpt": 8,
        "last.ckpt": 8,
    }


def raising(when=True):
    def boom(trainer, *_):
        if when and trainer.global_step == 2:
            raise ZeroDivisionError("in the user's code")

    return LambdaCallback(on_before_backward=boom)


def crash_and_resume(rank, kind, folder, **options):
    with pytest.raises(ZeroDivisionError):
        fit(kind, 3, raising(), OnExceptionCheckpoint(folder), **options)
    return state_of(fit(kind, 3, OnExceptionCheckpoint(folder), model=Model(1), **options))


def test_an_exception_checkpoint_on_s3_is_resumed_and_removed(s3, bucket, tmp_path):
    found = crash_and_resume(0, "single", bucket)

    assert_same(found, crash_and_resume(0, "single", tmp_path, is_stock=True))
    assert s3.keys(bucket) == []


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_exception_on_all_ranks_is_saved_and_resumed(ranks, tmp_path, kind):
    expected = crash_and_resume(0, "single", tmp_path, is_stock=True)

    for found in ranks(2).run(crash_and_resume, kind, tmp_path):
        assert_same(found, expected, 1e-5)
    assert names_in(tmp_path) == []


class Zero(Model):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW)


def crash_alone(rank, kind, culprit, folder):
    """The other rank is in a collective, until the culprit's process ends."""
    callbacks = [
        raising(rank == culprit),
        OnExceptionCheckpoint(folder),
        ModelCheckpoint(folder, "{step}", save_last=True, save_on_exception=True, every_n_epochs=9),
    ]
    model = Zero() if kind == "zero" else Model()
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught, pytest.raises(Exception) as raised:
        fit(kind.replace("zero", "ddp"), 3, *callbacks, model=model, timeout=4)
    return raised.type, any("only if all ranks raise" in str(w.message) for w in caught)


@pytest.mark.parametrize(("kind", "culprit"), [("ddp", 0), ("ddp", 1), ("fsdp", 0), ("zero", 0)])
def test_an_exception_on_one_rank_does_not_hang(tmp_path, kind, culprit):
    with Ranks(2) as world:
        world.start(crash_alone, kind, culprit, tmp_path)
        assert world.has_replied(culprit, 50)  # Before the collectives' own timeout.
        world.processes[culprit].kill()
        replies = world.collect(30)

    assert replies[culprit] == (True, (ZeroDivisionError, kind != "ddp"))
    saved = ["last.ckpt", "on_exception.ckpt", "step=2.ckpt"] if kind == "ddp" else []
    assert {name: step_of(tmp_path / name) for name in names_in(tmp_path)} == dict.fromkeys(
        saved, 2
    )
    if saved:
        resumed = fit("single", 1, resume=tmp_path / "on_exception.ckpt")
        assert_same(resumed.model.up.weight, fit("single", 1).model.up.weight, 1e-5)
