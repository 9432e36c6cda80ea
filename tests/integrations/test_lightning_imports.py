"""A checkpoint's hyperparameters may name modules, and loading must not import them."""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.core import saving
from torch import nn

from dist_ckpt import CheckpointingException
from dist_ckpt.lightning import DistCheckpointIO, load_from_checkpoint
from tests.support.lightning_support import Model, assert_same, fit, weights_of

CLI = "lightning.pytorch.cli.instantiate_module"
SOURCE = """
import torch
class Part(torch.nn.Tanh): pass
def build(cls, arguments): return cls(**arguments)
"""


@pytest.fixture(autouse=True)
def named(tmp_path, monkeypatch):
    """The module `named` can be imported, and has not been."""
    (tmp_path / "named.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    yield
    sys.modules.pop("named", None)
    assert not [f for f in sys.meta_path if f not in finders and "dist_ckpt" in repr(f)]


@pytest.fixture(params=["directory", "file"])
def store(request, path):
    def store(**hyperparameters):
        checkpoint = {
            "state_dict": Model().state_dict(),
            "hyper_parameters": hyperparameters,
            "pytorch-lightning_version": pl.__version__,
        }
        write = torch.save if request.param == "file" else DistCheckpointIO().save_checkpoint
        write(checkpoint, path)
        return path

    return store


def test_an_instantiator_is_not_imported(store, monkeypatch):
    path = store(_instantiator="named.build")
    with suppress(ValueError, CheckpointingException):  # Lightning may refuse it before we do.
        load_from_checkpoint(Model, path)
    monkeypatch.setattr(saving, "_ALLOWED_INSTANTIATORS", {"named.build"}, raising=False)
    with pytest.raises(CheckpointingException, match="add `import named`"):
        load_from_checkpoint(Model, path)
    assert "named" not in sys.modules

    importlib.import_module("named")

    assert_same(weights_of(load_from_checkpoint(Model, path)), weights_of(Model()))


def test_without_the_instantiator_the_values_stay_plain(store):
    notes = {"class_path": "named.Part"}
    path = store(_instantiator=CLI, notes=notes)

    assert load_from_checkpoint(Model, path, _instantiator=None).hparams.notes == notes


def test_a_constructor_imports_what_it_likes(store):
    class Importer(Model):
        def __init__(self, notes):
            super().__init__()
            self.part = importlib.import_module(notes).Part()

    assert isinstance(load_from_checkpoint(Importer, store(notes="named")).part, nn.Tanh)


def test_a_resumed_trainer_imports_nothing(path):
    model = Model(notes={"class_path": "named.Part"})
    model.hparams.update(_instantiator="named.build", _class_path="named.Part")
    fit("single", 1, model=model).save_checkpoint(path)

    assert fit("single", 2, resume=path).global_step == 4
    assert "named" not in sys.modules


class Configured(Model):
    def __init__(
        self,
        part: nn.Module | None = None,
        hook: Callable | str | None = None,
        package: ModuleType | None = None,
    ):
        package = None  # noqa: F841  Lightning could not copy it among the hyperparameters.
        super().__init__()
        self.part = part

    def validation_step(self, tokens):
        pass


@pytest.mark.parametrize(
    "values",
    [
        {"part": {"class_path": "named.Part"}},
        {"part": "named.Part"},
        {"part": '{"class_path": "\\x6eamed.Part"}'},
        {"hook": "named.build"},
        {"package": "named"},
    ],
    ids=str,
)
def test_a_class_path_of_lightning_cli_is_not_imported(store, values):
    pytest.importorskip("jsonargparse")
    path = store(_instantiator=CLI, **values)
    with pytest.raises(CheckpointingException, match="add `import named`"):
        load_from_checkpoint(Configured, path)
    assert "named" not in sys.modules

    importlib.import_module("named")

    assert_same(weights_of(load_from_checkpoint(Configured, path)), weights_of(Model()))


@pytest.mark.parametrize("subclass_mode", [False, True])
def test_a_run_of_lightning_cli_loads(tmp_path, monkeypatch, subclass_mode):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["train"])
    model = {"part": "torch.nn.ReLU", "hook": "absent.csv"}
    if subclass_mode:
        model = {"class_path": f"{__name__}.Configured", "init_args": model}
    strategy = {"class_path": "dist_ckpt.lightning.SingleDeviceStrategy"}
    trainer = {"strategy": strategy, "accelerator": "cpu", "use_distributed_sampler": False}
    trainer |= {"max_epochs": 1, "default_root_dir": str(tmp_path), "logger": False}
    cli = LightningCLI(
        Configured,
        subclass_mode_model=subclass_mode,
        args={"fit": {"model": model, "trainer": trainer}},
        seed_everything_default=False,
    )

    loaded = load_from_checkpoint(Configured, cli.trainer.checkpoint_callback.best_model_path)

    assert isinstance(loaded.part, nn.ReLU)
    assert_same(weights_of(loaded), weights_of(cli.model))
