"""Lets loggers upload checkpoints. Lightning's pass over all that is not a local file."""

from __future__ import annotations

import copy
import os
import tempfile
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..errors import CheckpointingException
from ..storage.location import Storage
from . import files
from .checkpoint_io import DistCheckpointIO

# These have copied a file by the time they return, so a temporary one will do.
_TAKE_COPIES = (MLFlowLogger, WandbLogger)


def prepare_uploads(trainer: pl.Trainer, storage: Storage) -> None:
    for logger in trainer.loggers:
        if not getattr(logger, "_log_model", False):
            continue
        if not isinstance(logger, _TAKE_COPIES):
            rank_zero_warn(
                f"log_model of {type(logger).__name__} uploads nothing if it takes only files, as "
                "Lightning's loggers do: a checkpoint of dist_ckpt is a directory"
            )
        elif getattr(logger, "add_file_policy", None) == "immutable":
            raise CheckpointingException(
                f"{type(logger).__name__} gets each checkpoint as a temporary file, which "
                'add_file_policy="immutable" would read too late; leave that argument out'
            )
        elif not isinstance(logger._scan_and_log_checkpoints, _Uploader):
            logger._scan_and_log_checkpoints = _Uploader(logger, storage)  # type: ignore[method-assign, assignment]


def watches_saves(logger: Logger, trainer: pl.Trainer) -> bool:
    """Whether it may read a checkpoint as soon as the save returns, and not only at the end."""
    hook = type(logger).after_save_checkpoint
    if any(hook is known.after_save_checkpoint for known in _TAKE_COPIES):
        mode = getattr(logger, "_log_model", False)
        keeps_all = any(getattr(c, "save_top_k", 0) == -1 for c in trainer.checkpoint_callbacks)
        return mode == "all" or (mode is True and keeps_all)
    return is_overridden("after_save_checkpoint", logger, Logger)


class _Uploader:
    """In the place of a logger's scan, shows it each new checkpoint as a file of Lightning's."""

    def __init__(self, logger: Any, storage: Storage) -> None:
        self._logger, self._storage = logger, storage
        self._uploaded: dict[str, float] = {}

    def __call__(self, callback: ModelCheckpoint) -> None:
        paths = {callback.last_model_path, callback.best_model_path, *callback.best_k_models} - {""}
        times = {
            path: time
            for path in paths
            if not files.is_unfinished(path, self._storage)
            and (time := files.saved_at(path, self._storage))
        }
        # The logger calls the one that it gets last the latest.
        for path in sorted(times, key=lambda path: (times[path], path == callback.last_model_path)):
            if self._uploaded.get(path) != times[path]:
                self._upload(callback, path)
                self._uploaded[path] = times[path]

    def _upload(self, callback: ModelCheckpoint, path: str) -> None:
        scan = type(self._logger)._scan_and_log_checkpoints
        if not files.is_ours(path, self._storage):
            scan(self._logger, _narrowed(callback, path, path))
            return
        with tempfile.TemporaryDirectory() as folder:
            file = os.path.join(folder, os.path.basename(path))
            torch.save(DistCheckpointIO(**self._storage.keywords).load_checkpoint(path), file)
            scan(self._logger, _narrowed(callback, path, file))


def _narrowed(callback: ModelCheckpoint, path: str, file: str) -> ModelCheckpoint:
    """A copy of the callback that knows only the checkpoint at `path`, and has it at `file`."""
    view = copy.copy(callback)
    view.last_model_path = file if callback.last_model_path == path else ""
    view.best_model_path = file if callback.best_model_path == path else ""
    scores = callback.best_k_models
    view.best_k_models = {file: scores[path]} if path in scores else {}
    return view
