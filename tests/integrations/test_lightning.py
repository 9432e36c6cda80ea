"""A real Trainer on several ranks: saving, keeping, resuming and failing."""

import threading
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import dist_ckpt
from dist_ckpt import CheckpointingException
from dist_ckpt.lightning import DistCheckpointIO, load_from_checkpoint
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.subclasses import memory_of
from tests.support.helpers import needs_full_fsdp2
from tests.support.lightning_support import (
    Model,
    assert_same,
    fit,
    names_in,
    state_of,
    trainer_for,
    weights_of,
    whole,
)

pytestmark = pytest.mark.timeout(240)  # Whichever test comes first has the ranks import Lightning.
ROUNDING = 1e-5


@cache
def uninterrupted(epochs):
    return state_of(fit("single", epochs, is_stock=True))


def train(rank, kind, epochs, folder, resume=None, **options):
    checkpoints = ModelCheckpoint(folder, save_top_k=0, save_last=True)
    # Without a checkpoint of the first kind, Lightning saves the last one only at the end.
    return state_of(fit(kind, epochs, checkpoints, resume=resume, **options))


def keep_the_best(rank, kind, folder, asynchronous):
    checkpoints = ModelCheckpoint(
        folder, "{epoch}-{score:.2f}", monitor="score", save_top_k=2, save_last=True
    )
    history, stats = [], []
    record = LambdaCallback(on_validation_end=lambda t, _: history.append(state_of(t)))
    model = Model(scores=[5, 4, 1, 3, 2])
    options = {"asynchronous": asynchronous, "on_stats": stats.append}
    trainer = fit(kind, 5, record, checkpoints, model=model, **options)
    assert [s.staging_seconds > 0 for s in stats] == [asynchronous] * 10
    written = stats[-1].nbytes
    trainer.test(ckpt_path="best", verbose=False)
    assert_same(weights_of(model), {name: history[2][name] for name in model.state_dict()})
    return written, weights_of(model)


@pytest.mark.parametrize("asynchronous", [True, False])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_top_k_and_last_are_kept_and_the_ranks_share_the_writing(
    ranks, tmp_path, kind, asynchronous
):
    (first, best), (second, _) = ranks(2).run(keep_the_best, kind, tmp_path, asynchronous)

    assert names_in(tmp_path) == ["epoch=2-score=1.00.ckpt", "epoch=4-score=2.00.ckpt", "last.ckpt"]
    assert dist_ckpt.load_common_state_dict(tmp_path / "last.ckpt")["global_step"] == 10
    stored = dist_ckpt.load_plain_tensors(tmp_path / "last.ckpt")
    assert "optimizer_states.0.state.up.weight.exp_avg" in stored
    assert "state_dict.embedding.weight" in stored and "state_dict.head.weight" not in stored
    assert first + second == sum(tensor.nbytes for tensor in stored.values())
    assert min(first, second) > (first + second) / 3
    path = tmp_path / "epoch=2-score=1.00.ckpt"
    module = load_from_checkpoint(Model, path, seed=7)
    assert (module.hparams.scores, module.hparams.seed) == ([5, 4, 1, 3, 2], 7)
    assert_same(weights_of(module), best)
    assert_same(weights_of(dist_ckpt.load({"state_dict": Model(3)}, path)["state_dict"]), best)


@needs_full_fsdp2
def test_a_run_moves_between_world_sizes_and_strategies(ranks, tmp_path):
    stages = [(2, "ddp"), (3, "fsdp"), (2, "tp"), (1, "single"), (2, "fsdp"), (3, "ddp")]
    for epochs, (size, kind) in enumerate(stages, 1):
        arguments = (kind, epochs, tmp_path, "last" if epochs > 1 else None)
        states = ranks(size).run(train, *arguments) if size > 1 else [train(0, *arguments)]
        for state in states:
            assert_same(state, uninterrupted(epochs), ROUNDING)
    assert names_in(tmp_path) == ["last.ckpt"]


def resume_exactly(rank, kind, folder):
    expected = train(rank, kind, 3, folder / "whole")
    train(rank, kind, 1, folder)
    assert_same(train(rank, kind, 3, folder, "last", share_reads=True, ranks_at_once=1), expected)
    model, places = Model(seed=1), []

    def compare(module, loaded, *_):
        places.extend(memory_of(state["up.weight"]) for state in (loaded, module.state_dict()))

    model.register_load_state_dict_pre_hook(compare)
    fit(kind, 3, model=model, resume=folder / "last.ckpt")
    assert places[0] == places[1], "The weights were not read straight into the module"


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_resuming_is_exact_and_in_place(ranks, tmp_path, kind):
    ranks(2).run(resume_exactly, kind, tmp_path)


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ("ddp", "ddp"),
        ("fsdp", "fsdp"),
        pytest.param("ddp", "fsdp", marks=needs_full_fsdp2),
        pytest.param("fsdp to file", "tp", marks=needs_full_fsdp2),
    ],
)
def test_lightnings_own_checkpoints_are_resumed_and_replaced(ranks, tmp_path, saver, loader):
    ranks(2).run(migrate, saver, loader, tmp_path)

    assert names_in(tmp_path) == ["last.ckpt"]
    assert dist_ckpt.load_common_state_dict(tmp_path / "last.ckpt")["global_step"] == 4


class Trainable(Model):
    """Lightning's own loader for sharded models cannot do without a parameter's state."""

    def __init__(self, seed=0):
        super().__init__(seed)
        del self.unused


def migrate(rank, saver, loader, folder):
    train(rank, saver, 1, folder, is_stock=True, model=Trainable())
    assert (folder / "last.ckpt").is_file() == (saver != "fsdp")
    resumed = train(rank, loader, 2, folder, "last", model=Trainable(1))
    assert_same(resumed, state_of(fit(loader, 2, model=Trainable())), ROUNDING)


@contextmanager
def writing(before):
    """`before(path)` runs ahead of each data file's creation."""
    create = LocalStore.create

    def intercepted(store, name, *args):
        if name.endswith(".distcp"):
            before(store.path(name))
        return create(store, name, *args)

    with mock.patch.object(LocalStore, "create", intercepted):
        yield


def fail_late(rank, folder):
    is_removal_asked = threading.Event()

    def fail(path):
        if "epoch=2" in path and rank == 1:
            is_removal_asked.wait(60)
            raise OSError("the disk is full")

    release = LambdaCallback(
        on_train_epoch_start=lambda t, _: t.current_epoch == 3 and is_removal_asked.set()
    )
    with writing(fail):
        fit("ddp", 4, release, ModelCheckpoint(folder, "{epoch}", every_n_epochs=1))


def test_a_checkpoint_is_removed_only_once_its_successor_is_committed(ranks, tmp_path):
    message = ranks(2).fail(CheckpointingException, fail_late, tmp_path)

    assert "epoch=2.ckpt" in message and "the disk is full" in message
    # The save after the failed one may have been made, and then stands beside the good one.
    assert set(names_in(tmp_path)) - {"epoch=3.ckpt"} == {"epoch=1.ckpt"}
    [state, _] = ranks(2).run(train, "ddp", 3, tmp_path / "next", tmp_path / "epoch=1.ckpt")
    assert_same(state, uninterrupted(3), ROUNDING)


def reuse_names(rank, folder, counter):
    may_write, seen = threading.Event(), []

    def look(trainer, _):
        if trainer.current_epoch == 2:
            seen.extend(dist_ckpt.check_is_distributed_checkpoint(p) for p in folder.iterdir())
            dist.barrier()
            may_write.set()

    class Alternating(ModelCheckpoint):
        def format_checkpoint_name(self, metrics, filename=None, ver=None):
            name = "best" if counter else f"slot{int(metrics['epoch']) % 2}"
            return super().format_checkpoint_name(metrics, name, ver)

    options = {"monitor": "score", "save_top_k": 3} if counter else {}
    checkpoints = Alternating(folder, enable_version_counter=counter, **options)
    with writing(lambda _: may_write.wait(60)):
        fit("ddp", 3, LambdaCallback(on_train_epoch_start=look), checkpoints)
    assert seen == [False, False]


@pytest.mark.parametrize(
    ("counter", "steps"),
    [(True, {"best.ckpt": 2, "best-v1.ckpt": 4, "best-v2.ckpt": 6}), (False, {"slot0.ckpt": 6})],
)
def test_a_pending_save_holds_its_name_and_cancels_a_removal(ranks, tmp_path, counter, steps):
    ranks(2).run(reuse_names, tmp_path, counter)

    found = {p.name: dist_ckpt.load_common_state_dict(p)["global_step"] for p in tmp_path.iterdir()}
    assert found == steps


def crash(rank, kind, folder):
    def boom(trainer, _):
        if trainer.current_epoch == 2:
            may_write.set()
            raise ZeroDivisionError("in the user's code")

    may_write = threading.Event()
    checkpoints = ModelCheckpoint(folder, "{epoch}", save_last=True)
    with writing(lambda path: "epoch=1" in path and may_write.wait(60)):
        fit(kind, 5, LambdaCallback(on_train_epoch_start=boom), checkpoints)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_exception_in_fit_commits_what_is_pending(ranks, tmp_path, kind):
    assert ranks(2).fail(ZeroDivisionError, crash, kind, tmp_path) == "in the user's code"

    assert names_in(tmp_path) == ["epoch=1.ckpt", "last.ckpt"]
    assert dist_ckpt.load_common_state_dict(tmp_path / "last.ckpt")["global_step"] == 4


class Saver(Model):
    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["doubled"] = {"up.weight": weights["up.weight"] * 2}
        checkpoint["listed"] = (weights["down.weight"], "text")
        weights["old_name"] = weights.pop("down.bias")


class Loader(Model):
    strict_loading = False

    def on_load_checkpoint(self, checkpoint):
        weights, [optimizer] = checkpoint["state_dict"], checkpoint["optimizer_states"]
        self.got = [checkpoint["doubled"]["up.weight"], *checkpoint["listed"]]
        weights["down.bias"] = weights.pop("old_name")
        del weights["up.bias"], optimizer["state"]["up.bias"]
        optimizer["param_groups"][0]["lr"] = 0.5


def use_hooks(rank, kind, folder):
    saved = train(rank, kind, 1, folder, model=Saver())
    model = Loader(seed=1)
    expected = {name: value for name, value in saved.items() if not name.startswith("up.bias")}
    expected["up.bias"] = whole(model.up.bias)
    expected["rates"][0, 0] = 0.5
    assert_same(state_of(fit(kind, 1, model=model, resume=folder / "last.ckpt")), expected)
    doubled, listed, text = model.got
    assert (isinstance(doubled, DTensor), text) == (kind == "fsdp", "text")
    assert_same([whole(doubled), listed], [saved["up.weight"] * 2, saved["down.weight"]])


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_what_hooks_change_counts(ranks, tmp_path, kind):
    ranks(2).run(use_hooks, kind, tmp_path)


class Zero(Model):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=1e-2)


def resume_zero(rank, folder):
    fit("ddp", 1, ModelCheckpoint(folder, "first"), model=Zero())
    resumed = fit("ddp", 2, model=Zero(1), resume=folder / "first.ckpt")
    assert_same(weights_of(resumed.model), weights_of(fit("ddp", 2, model=Zero()).model))


def test_zero_redundancy_optimizer(ranks, tmp_path):
    ranks(2).run(resume_zero, tmp_path)


def mix_with_stock(rank, folder):
    def plugin_only():
        return {"is_stock": True, "plugins": [DistCheckpointIO(timeout=60)]}

    train(rank, "ddp", 1, folder, **plugin_only())
    assert (folder / "last.ckpt").is_dir()
    train(rank, "ddp", 2, folder, "last")
    return train(rank, "ddp", 3, folder, "last", **plugin_only())


def test_the_plugin_works_under_lightnings_own_strategy(ranks, tmp_path):
    assert_same(ranks(2).run(mix_with_stock, tmp_path)[1], uninterrupted(3), ROUNDING)


def save_on_one_rank(rank, folder):
    def save(trainer, module):
        if rank == 0 and trainer.current_epoch == 1:
            trainer.strategy.checkpoint_io.save_checkpoint({"own": 1}, folder / "own")
            trainer_for("single", 1).test(Model(), ckpt_path=folder / "earlier.ckpt", verbose=False)
        dist.barrier()

    fit("ddp", 1, ModelCheckpoint(folder, "earlier"))
    fit("ddp", 2, LambdaCallback(on_train_epoch_start=save), ModelCheckpoint(folder))


def test_one_rank_can_work_alone_while_a_save_is_pending(ranks, tmp_path):
    ranks(2).run(save_on_one_rank, tmp_path)

    assert DistCheckpointIO().load_checkpoint(tmp_path / "own") == {"own": 1}
