"""What needs no second rank: hyperparameters, links, weights alone, removal and bad input."""

import argparse
import dataclasses
import subprocess
import sys
import threading

import pytest
import torch
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointLayoutError, CheckpointNotFoundError
from dist_ckpt.lightning import (
    DistCheckpointIO,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    load_from_checkpoint,
)
from tests.support.helpers import added_memory_mb, data_files, flip
from tests.support.lightning_support import (
    Model,
    assert_same,
    fit,
    names_in,
    state_of,
    trainer_for,
    weights_of,
)


@dataclasses.dataclass
class Config:
    depth: int


def saved(path, model=None, *callbacks):
    trainer = fit("single", 1, *callbacks, model=model)
    trainer.save_checkpoint(path)
    return trainer


def test_a_link_never_points_to_an_unfinished_save(tmp_path):
    last, seen = tmp_path / "last.ckpt", []
    look = LambdaCallback(
        on_train_epoch_start=lambda *_: seen.append(dist_ckpt.check_is_distributed_checkpoint(last))
    )
    with pytest.warns(UserWarning, match="Saves are synchronous"):
        fit("single", 3, look, ModelCheckpoint(tmp_path, "{epoch}", save_last="link"))

    assert seen == [False, True, True]
    assert names_in(tmp_path) == ["epoch=2.ckpt", "last.ckpt"] and last.is_symlink()
    resumed = fit(
        "single", 4, ModelCheckpoint(tmp_path, save_top_k=0, save_last=True), resume="last"
    )
    assert_same(state_of(resumed), state_of(fit("single", 4)))
    # The link is replaced, and what it pointed to is not written over.
    assert dist_ckpt.load_common_state_dict(last)["global_step"] == 8
    assert dist_ckpt.load_common_state_dict(tmp_path / "epoch=2.ckpt")["global_step"] == 6


def test_training_commits_a_save_without_waiting_for_the_next(tmp_path):
    def step(trainer, *_):
        if trainer.global_step == 1:
            trainer.save_checkpoint(tmp_path / "early")
            assert not dist_ckpt.check_is_distributed_checkpoint(tmp_path / "early")
        trainer.should_stop = dist_ckpt.check_is_distributed_checkpoint(tmp_path / "early")

    assert fit("single", 2000, LambdaCallback(on_train_batch_end=step)).current_epoch < 2000


def test_weights_only(tmp_path):
    trainer = fit("single", 1, ModelCheckpoint(tmp_path, "weights", save_weights_only=True))
    path, model = tmp_path / "weights.ckpt", Model(seed=1)

    trainer_for("single", 1).validate(model, ckpt_path=path, verbose=False)

    assert_same(weights_of(model), weights_of(trainer.model))
    assert all(key.startswith("state_dict.") for key in dist_ckpt.load_tensors_metadata(path))
    with pytest.raises(KeyError, match="contains only the model"):
        fit("single", 2, resume=path)


def test_hyperparameters_come_back(path):
    notes = AttributeDict(args=argparse.Namespace(a=1), config=Config(3), dtype=torch.bfloat16)
    with torch.serialization.safe_globals([Config]):
        saved(path, Model(notes=notes))
        loaded = load_from_checkpoint(Model, path).hparams.notes

    assert type(loaded) is AttributeDict and loaded == notes


@pytest.mark.parametrize(
    ("notes", "way_out"),
    [(Config(3), "add_safe_globals"), (nn.Linear(2, 2), r"ignore=\['notes'\]")],
)
def test_a_hyperparameter_that_would_not_load_is_refused_before_training(tmp_path, notes, way_out):
    trainer = trainer_for("single", 1, ModelCheckpoint(tmp_path))

    with pytest.raises(CheckpointingException, match=rf"\['notes'\].*{way_out}"):
        trainer.fit(Model(notes=notes))

    assert trainer.global_step == 0
    with pytest.raises(CheckpointingException, match=way_out):
        trainer.save_checkpoint(tmp_path / "asked")
    assert names_in(tmp_path) == []


def test_weight_averaging_resumes(tmp_path):
    fit("single", 1, WeightAveraging(), ModelCheckpoint(tmp_path, "first"))
    path = tmp_path / "first.ckpt"

    resumed = fit("single", 2, WeightAveraging(), resume=path)

    assert_same(state_of(resumed), state_of(fit("single", 2, WeightAveraging())))
    assert "current_model_state.up.weight" in dist_ckpt.load_tensors_metadata(path)


def test_compiled_parts_and_ties_may_change(path):
    model = Model()
    model.head.weight = nn.Parameter(torch.randn(11, 64))
    expected = weights_of(saved(path, model).model)
    tied = Model(seed=1)
    tied.up = torch.compile(tied.up, backend="eager")
    tied.test_step = lambda _: None
    tied.strict_loading = False

    with pytest.warns(dist_ckpt.CheckpointWarning, match="tied, but differ"):
        trainer_for("single", 1).test(tied, ckpt_path=path, verbose=False)

    assert_same(tied.up.weight, expected["up.weight"])
    assert_same(tied.embedding.weight, expected["head.weight"])  # The last wins, as in torch.


class Renamed(Model):
    renames_moments = False

    def __init__(self):
        super().__init__(seed=1)
        self.spare = self._parameters.pop("unused")
        self.other = self._modules.pop("down")

    def on_load_checkpoint(self, checkpoint):
        def new(name):
            return name.replace("down", "other").replace("unused", "spare")

        checkpoint["state_dict"] = {new(n): v for n, v in checkpoint["state_dict"].items()}
        for state in checkpoint["optimizer_states"] * self.renames_moments:
            state["state"] = {new(name): own for name, own in state["state"].items()}
            for group in state["param_groups"]:
                group["params"] = [new(name) for name in group["params"]]


def test_renamed_parameters_get_their_state_or_an_error(path):
    expected, model = state_of(saved(path)), Renamed()
    with pytest.raises(CheckpointLayoutError, match=r"other\.weight.*on_load_checkpoint"):
        fit("single", 1, model=model, resume=path)

    model.renames_moments = True
    found = state_of(fit("single", 1, model=model, resume=path))

    assert_same(found["other.weight/exp_avg"], expected["down.weight/exp_avg"])


def test_a_module_that_does_not_match_is_refused(path):
    saved(path)
    model = Model()
    model.extra, model.up = nn.Linear(2, 2), nn.Linear(64, 99)

    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"extra.weight".*mismatch for up'):
        fit("single", 2, model=model, resume=path)


class Large(Model):
    def __init__(self):
        super().__init__()
        self.large = nn.Parameter(torch.ones(16 << 20))

    def loss(self, tokens):
        return super().loss(tokens) + self.large[0]


def test_resuming_allocates_only_the_optimizers_state(path):
    saved(path, Large())
    model, trainer = Large(), trainer_for("single", 1)

    added = added_memory_mb(lambda: trainer.fit(model, ckpt_path=path))

    assert model.large[0] < 1
    assert added < 2 * 64 + 32


def test_damage_and_unfinished_saves_are_reported(tmp_path):
    last = tmp_path / "last.ckpt"
    saved(last)
    file = max(data_files(last), key=lambda file: file.stat().st_size)
    flip(file, file.stat().st_size // 2)
    with pytest.raises(dist_ckpt.CheckpointCorruptError):
        fit("single", 2, resume=last)

    for name in (".metadata", "metadata.json", "common.pt"):
        (last / name).unlink()
    with pytest.raises(CheckpointNotFoundError, match=r'(?s)last\.ckpt.*ckpt_path="last"'):
        fit("single", 2, ModelCheckpoint(tmp_path, save_last=True), resume="last")


def test_removal_takes_only_the_checkpoint(tmp_path, caplog):
    io = DistCheckpointIO()
    for name in ("plain", "shared", "linked"):
        io.save_checkpoint({"state_dict": {"w": torch.ones(2)}}, tmp_path / name)
    (tmp_path / "shared" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("linked")
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / ".metadata").write_text("another library's")
    torch.save({}, tmp_path / "file.ckpt")

    for name in ("plain", "shared", "link", "foreign", "file.ckpt", "absent"):
        io.remove_checkpoint(tmp_path / name)

    assert names_in(tmp_path) == ["foreign", "linked", "shared"]
    assert names_in(tmp_path / "shared") == ["notes.txt"]
    assert names_in(tmp_path / "foreign") == [".metadata"] and "foreign stays" in caplog.text
    assert_same(io.load_checkpoint(tmp_path / "linked")["state_dict"]["w"], torch.ones(2))


def test_export_to_a_file_that_lightning_resumes(tmp_path):
    saved(tmp_path / "ours")
    file = tmp_path / "file.ckpt"

    torch.save(DistCheckpointIO().load_checkpoint(tmp_path / "ours"), file)

    assert_same(state_of(fit("single", 2, resume=file, is_stock=True)), state_of(fit("single", 2)))
    assert_same(weights_of(load_from_checkpoint(Model, file)), weights_of(fit("single", 1).model))


def test_s3(s3):
    url, options = s3.url("last.ckpt"), {"storage_options": s3.options}
    fit("single", 1, **options).save_checkpoint(url)

    resumed = fit("single", 2, resume=url, **options)
    resumed.strategy.remove_checkpoint(url)

    assert_same(state_of(resumed), state_of(fit("single", 2)))
    assert s3.keys(url) == []


def test_settings_that_cannot_hold_are_refused():
    with pytest.raises(CheckpointingException, match="always distributed"):
        ModelParallelStrategy(save_distributed_checkpoint=False)
    with pytest.raises(CheckpointingException, match="needs a DistCheckpointIO"):
        SingleDeviceStrategy(checkpoint_io=TorchCheckpointIO()).remove_checkpoint("any")


def test_without_lightning_there_is_the_install_line():
    program = (
        "import sys; sys.modules['lightning'] = None\n"
        "from dist_ckpt import *; print('imported')\n"
        "import dist_ckpt.lightning"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.stdout == "imported\n"
    assert result.stderr.endswith("pip install 'dist_ckpt[lightning]'\n")


def test_every_look_at_a_path_has_the_plugins_deadline(tmp_path, on_storage_call, caplog):
    io, path, threads = DistCheckpointIO(timeout=2), tmp_path / "a.ckpt", set()
    torch.save({}, path)  # Lightning's own file, which our directory replaces.
    on_storage_call(lambda _: threads.add(threading.current_thread()))
    io.save_checkpoint({"epoch": 3}, path)
    assert io.load_checkpoint(path)["epoch"] == 3
    assert threads and threading.current_thread() not in threads

    is_back = threading.Event()
    on_storage_call(lambda _: is_back.wait(60))
    try:
        with pytest.raises(dist_ckpt.CheckpointTimeoutError, match="for 2 s"):
            io.save_checkpoint({"epoch": 4}, path)
        with pytest.raises(dist_ckpt.CheckpointTimeoutError, match="for 2 s"):
            io.load_checkpoint(path)
        io.remove_checkpoint(path)
    finally:
        is_back.set()
    assert "stays" in caplog.text and io.load_checkpoint(path)["epoch"] == 3
