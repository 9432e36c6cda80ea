"""Our part in a Trainer's start, for which Lightning has no hook.

It resolves `ckpt_path` before it calls the strategy, and never shows the Trainer to a plugin. So
we wrap that step of its connector. A Trainer without a `DistCheckpointIO` passes straight through.
"""

from __future__ import annotations

from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from .checkpoint_io import DistCheckpointIO
from .choosing import newest_hpc, newest_last
from .loggers import prepare_uploads
from .strategies import _AllRanksTakePart

_stock: dict[str, Any] = dict(vars(_CheckpointConnector))


def install() -> None:
    connector: Any = _CheckpointConnector
    connector._select_ckpt_path = _select_ckpt_path
    connector._parse_ckpt_path = _parse_ckpt_path
    connector._hpc_resume_path = property(_hpc_resume_path)


def _select_ckpt_path(self: _CheckpointConnector, *args: Any, **kwargs: Any) -> Any:
    if (io := _io_of(self.trainer)) and self.trainer.state.fn == TrainerFn.FITTING:
        prepare_uploads(self.trainer, io._storage)
    return _stock["_select_ckpt_path"](self, *args, **kwargs)


def _parse_ckpt_path(
    self: _CheckpointConnector, state_fn: TrainerFn, ckpt_path: Any, *args: Any, **kwargs: Any
) -> Any:
    io = _io_of(self.trainer)
    if io and (ckpt_path == "last" or (ckpt_path is None and _implies_last(self))):
        return newest_last(self.trainer, io._storage, was_asked_for=ckpt_path == "last")
    return _stock["_parse_ckpt_path"](self, state_fn, ckpt_path, *args, **kwargs)


def _hpc_resume_path(self: _CheckpointConnector) -> Any:
    if io := _io_of(self.trainer):
        return newest_hpc(self.trainer, io._storage)
    return _stock["_hpc_resume_path"].fget(self)


def _implies_last(connector: _CheckpointConnector) -> bool:
    trainer = connector.trainer
    return (
        trainer.state.fn == TrainerFn.FITTING
        and any(isinstance(c, OnExceptionCheckpoint) for c in trainer.checkpoint_callbacks)
        and not (SLURMEnvironment.detect() and connector._hpc_resume_path)
    )


def _io_of(trainer: pl.Trainer) -> DistCheckpointIO | None:
    strategy = trainer.strategy
    if isinstance(strategy, _AllRanksTakePart):
        return strategy.checkpoint_io
    io = strategy._checkpoint_io  # The property would give the strategy a default one.
    return io if isinstance(io, DistCheckpointIO) else None
