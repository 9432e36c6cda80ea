"""Finds the checkpoint that `ckpt_path="last"` or `"hpc"` stands for."""

from __future__ import annotations

import os
import re

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from ..errors import CheckpointNotFoundError
from ..storage.location import Storage
from . import files

_HPC_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


def newest_hpc(trainer: pl.Trainer, storage: Storage) -> str | None:
    folder = trainer.default_root_dir
    matches = filter(None, map(_HPC_NAME.fullmatch, storage.open(folder).list()))
    for match in sorted(matches, key=lambda match: int(match[1]), reverse=True):
        path = os.path.join(folder, match[0])
        if not files.is_unfinished(path, storage):
            return path
        _warn_of(path)
    return None


def newest_last(trainer: pl.Trainer, storage: Storage, *, was_asked_for: bool) -> str | None:
    paths: set[str] = set()
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, OnExceptionCheckpoint):
            paths.add(callback.ckpt_path)
        elif isinstance(callback, ModelCheckpoint):
            paths |= _last_checkpoints(callback, trainer, storage)
    unfinished = sorted(path for path in paths if files.is_unfinished(path, storage))
    times = {
        path: time
        for path in sorted(paths.difference(unfinished))
        if (time := files.saved_at(path, storage))
    }
    if unfinished and was_asked_for and not times:
        # Checkpoints of other names may lie beside it, so starting afresh could lose a run.
        raise CheckpointNotFoundError(
            f'The save to {", ".join(unfinished)} was never finished, and ckpt_path="last" finds '
            "no other; delete it or name another checkpoint"
        )
    for path in unfinished:
        _warn_of(path)
    if was_asked_for and not times:
        rank_zero_warn('ckpt_path="last" finds no last checkpoint, so none is loaded')
    return max(times, key=times.__getitem__, default=None)


def _last_checkpoints(callback: ModelCheckpoint, trainer: pl.Trainer, storage: Storage) -> set[str]:
    """Lightning's own search drops a URL's scheme, and then looks on the local disk."""
    folder = os.fspath(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))  # type: ignore[attr-defined]
    return {
        os.path.join(folder, name)
        for name in storage.open(folder).list()
        if name.startswith(callback.CHECKPOINT_NAME_LAST) and name.endswith(callback.FILE_EXTENSION)
    }


def _warn_of(path: str) -> None:
    rank_zero_warn(f"Not resuming from {path}, whose save was never finished")
