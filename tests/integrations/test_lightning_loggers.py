"""What loggers get to see and to upload."""

import pickle
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

import dist_ckpt
from dist_ckpt import CheckpointingException
from dist_ckpt.lightning import DistCheckpointIO
from tests.support.lightning_support import Model, assert_same, fit, state_of


def train(folder, logger, **options):
    best = ModelCheckpoint(folder, "{epoch}", monitor="score", save_top_k=2, save_last=True)
    return fit(
        "single", 3, best, model=Model(scores=[2, 1, 3]), settings={"logger": logger}, **options
    )


def step_in(file):
    return torch.load(file, weights_only=True)["global_step"]


class FolderClient:
    """Stands in for MLflow's client, so that Lightning's logger runs without that package."""

    def __init__(self, folder):
        self.folder, self.uploads = folder, []

    def log_artifact(self, run, file, name):
        self.uploads.append((name, step_in(file)))
        shutil.copy(file, self.folder)

    def log_artifacts(self, run, folder, name):
        self.uploads.append([file.read_text() for file in sorted(Path(folder).iterdir())])

    def get_run(self, run):
        return None


class FolderLogger(MLFlowLogger):
    experiment = save_dir = None

    def __init__(self, folder, log_model):
        self.experiment, self._log_model, self._logged_model_time = (
            FolderClient(folder),
            log_model,
            {},
        )
        self._initialized, self._run_id, self._checkpoint_callback = True, "run", None

    def log_metrics(self, *args, **kwargs):
        pass

    log_hyperparams = log_metrics


@pytest.mark.parametrize("plugin_only", [False, True])
@pytest.mark.parametrize("log_model", [True, "all"])
def test_log_model_uploads_what_it_does_under_stock_lightning(tmp_path, log_model, plugin_only):
    stock, ours, stats = FolderLogger(tmp_path, log_model), FolderLogger(tmp_path, log_model), []
    expected = state_of(train(tmp_path / "stock", stock, is_stock=True))
    options = {"is_stock": True, "plugins": [DistCheckpointIO()]} if plugin_only else {}

    trainer = train(tmp_path / "ours", ours, on_stats=stats.append, **options)

    assert ours.experiment.uploads == stock.experiment.uploads != []
    assert all((s.staging_seconds > 0) == (log_model is True) for s in stats)
    resumed = fit("single", 3, resume=tmp_path / "last.ckpt", is_stock=True)
    assert_same(state_of(resumed), expected)
    pickle.loads(pickle.dumps(trainer.logger))  # As ddp_spawn does.


def upload(rank, folder):
    logger = FolderLogger(folder, "all")
    return state_of(
        fit("fsdp", 1, ModelCheckpoint(folder / "run", "best"), settings={"logger": logger})
    )


@pytest.mark.timeout(240)
def test_a_sharded_checkpoint_is_uploaded_whole(ranks, tmp_path):
    expected, _ = ranks(2).run(upload, tmp_path)

    uploaded = Model.load_from_checkpoint(tmp_path / "best.ckpt")
    assert_same(uploaded.up.weight, expected["up.weight"])


class Watcher(CSVLogger):
    def after_save_checkpoint(self, callback):
        assert dist_ckpt.check_is_distributed_checkpoint(callback.best_model_path)


def test_any_logger_that_is_told_of_a_save_finds_it_committed(tmp_path):
    with pytest.warns(UserWarning, match="synchronous, since Watcher"):
        train(tmp_path / "warned", Watcher(tmp_path))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Saves are synchronous")
        train(tmp_path / "advised", Watcher(tmp_path), asynchronous=False)
        train(tmp_path / "plain", CSVLogger(tmp_path))


def test_an_unknown_logger_with_log_model_is_warned_of(tmp_path):
    logger = Watcher(tmp_path)
    logger._log_model = True

    with pytest.warns(UserWarning, match="log_model of Watcher uploads nothing"):
        train(tmp_path / "run", logger)


@pytest.mark.parametrize("log_model", [True, "all"])
def test_mlflow(tmp_path, monkeypatch, log_model):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")

    def uploads(folder, **options):
        logger = MLFlowLogger(tracking_uri=f"file:{folder}/mlruns", log_model=log_model)
        train(folder / "run", logger, **options)
        return {file.name: step_in(file) for file in folder.glob("mlruns/**/*.ckpt")}

    assert uploads(tmp_path / "ours") == uploads(tmp_path / "stock", is_stock=True) != {}


@pytest.mark.timeout(240)
@pytest.mark.parametrize("log_model", [True, "all"])
def test_wandb(tmp_path, monkeypatch, log_model):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))
    wandb = pytest.importorskip("wandb")

    def uploads(folder, **options):
        logger = WandbLogger(save_dir=tmp_path, log_model=log_model)
        run = logger.experiment
        try:
            with mock.patch.object(run, "log_artifact", wraps=run.log_artifact) as spy:
                train(folder, logger, **options)
            return [
                (step_in(a.manifest.entries["model.ckpt"].local_path), a.metadata, aliases)
                for (a,), aliases in spy.call_args_list
            ]
        finally:
            run.finish()
            wandb.teardown()

    immutable = WandbLogger(save_dir=tmp_path, log_model=log_model, add_file_policy="immutable")
    with pytest.raises(CheckpointingException, match="leave that argument out"):
        train(tmp_path / "refused", immutable)
    assert uploads(tmp_path / "ours") == uploads(tmp_path / "stock", is_stock=True) != []
