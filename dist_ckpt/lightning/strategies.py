"""Lightning's strategies, changed so that every rank saves and loads its part."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..adapters.parameters import is_zero_redundancy, state_on_this_rank
from ..distributed.groups import ALONE
from ..errors import CheckpointingException
from ..reporting import log
from ..state.kinds import is_dtensor
from ..storage.location import Location, StorageOptions
from .checkpoint_io import DistCheckpointIO
from .layout import OPTIMIZERS, WEIGHTS, check_storable, sharded_state
from .loggers import watches_saves
from .restoring import Restoration, restore_by_number, restore_weights

Value = TypeVar("Value")


class _AllRanksTakePart(Strategy):
    """A checkpoint that is not ours goes to the strategy that this is mixed into."""

    _in_background = False  # Only while training, whose steps finalize the saves.
    _restores = False  # Whether restoring from the checkpoint last loaded is our job.
    _restoration: Restoration | None = None  # Of that checkpoint, unless it is a file.
    _all_stopped: bool | None = None  # What the roll call after an exception found.
    _is_running = False  # Until Lightning has called the callbacks' `on_exception`.

    @property
    def checkpoint_io(self) -> DistCheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = DistCheckpointIO()
        if not isinstance(self._checkpoint_io, DistCheckpointIO):
            raise CheckpointingException(
                f"dist_ckpt's {type(self).__name__} needs a DistCheckpointIO, not a "
                f"{type(self._checkpoint_io).__name__}; remove that plugin"
            )
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        self._is_running, self._all_stopped = True, None

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self._module.trainer
        if trainer.checkpoint_callbacks:  # Better now than after the first epoch.
            for owner in (self._module, getattr(trainer, "datamodule", None)):
                if owner is not None and owner.hparams:
                    hparams = owner.hparams
                    values = dict(hparams) if isinstance(hparams, dict) else hparams
                    check_storable({owner.CHECKPOINT_HYPER_PARAMS_KEY: values})
        reason = _why_synchronous(trainer)
        if reason and self.checkpoint_io.asynchronous:
            rank_zero_warn(f"Saves are synchronous, since {reason}")
        self._in_background = reason is None
        if any(map(_saves_on_exception, trainer.checkpoint_callbacks)):
            self._warn_of_exceptions()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.checkpoint_io._poll()

    def on_train_end(self) -> None:
        self._in_background = False
        self.checkpoint_io.wait()
        super().on_train_end()

    def on_exception(self, exception: BaseException) -> None:
        self._in_background = self._is_running = False
        if isinstance(self._checkpoint_io, DistCheckpointIO):
            self._checkpoint_io._wind_down()
        super().on_exception(exception)

    def teardown(self) -> None:
        self._in_background, self._restoration = False, None
        self.checkpoint_io.teardown()
        super().teardown()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Location, storage_options: StorageOptions = None
    ) -> None:
        group = self._group
        if self._is_cut_off():
            if not (self.is_global_zero and self._first_rank_has_all()):
                log.warning("This rank does not save %s without the others", filepath)
                return
            group = ALONE
        # Lightning has SLURM requeue the job as soon as this save returns.
        is_urgent = os.path.basename(filepath).startswith("hpc_ckpt_")
        self.checkpoint_io._save(
            partial(sharded_state, checkpoint, strategy=self),
            filepath,
            storage_options,
            group,
            in_background=self._in_background and not is_urgent,
        )
        for callback in self._module.trainer.checkpoint_callbacks if self._is_running else ():
            if isinstance(callback, ModelCheckpoint):
                callback._fs.invalidate_cache()  # Or it takes the name in a bucket for free.

    def remove_checkpoint(self, filepath: Location) -> None:
        if not self._is_cut_off():  # Its successor may not have been saved.
            super().remove_checkpoint(filepath)  # type: ignore[arg-type]

    # Lightning surrounds a save with these collectives, which a rank that is cut off must skip.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_cut_off():
            super().barrier(*args, **kwargs)  # type: ignore[safe-super]

    def broadcast(self, obj: Value, src: int = 0) -> Value:
        return obj if self._is_cut_off() else super().broadcast(obj, src)  # type: ignore[safe-super]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_cut_off() else super().reduce_boolean_decision(decision, all)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if self._is_cut_off() and not self._first_rank_has_all():
            return {}
        if is_zero_redundancy(optimizer):  # Each rank saves its share, so nothing is gathered.
            return dict(state_on_this_rank(optimizer))
        # ModelParallelStrategy's version copies everything to the CPU, and may step the optimizer.
        return Strategy.optimizer_state(self, optimizer)

    def load_checkpoint(
        self, checkpoint_path: Location, weights_only: bool | None = None
    ) -> dict[str, Any]:
        io = self.checkpoint_io
        io.wait()
        in_place = not self._has_load_hooks()
        path, restoration = io._open(checkpoint_path, self._group, self._module, in_place=in_place)
        self._restores, self._restoration = restoration is not None, restoration
        return restoration.fill() if restoration else self._load_foreign(path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._restores:
            super().load_model_state_dict(checkpoint, strict)
        else:
            restore_weights(self._module, checkpoint[WEIGHTS], strict=strict)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return self._restores or super().lightning_restore_optimizer

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        restoration, self._restoration = self._restoration, None
        if restoration:
            schedulers = [config.scheduler for config in self.lr_scheduler_configs]
            strict = self._module.strict_loading
            restoration.restore_optimizers(self.optimizers, schedulers, checkpoint, strict=strict)
        elif self._restores:
            for optimizer, state in zip(self.optimizers, checkpoint[OPTIMIZERS], strict=False):
                restore_by_number(optimizer, state, self._module)
        else:
            super().load_optimizer_state_dict(checkpoint)

    @property
    def _group(self) -> dist.ProcessGroup | None:
        return None

    @property
    def _module(self) -> pl.LightningModule:
        if self.lightning_module is None:
            raise CheckpointingException("The strategy has no model yet; call it through a Trainer")
        return self.lightning_module

    def _warn_of_exceptions(self) -> None:
        if isinstance(self.launcher, _MultiProcessingLauncher):
            rank_zero_warn(
                "A checkpoint on exception will not hold this training's state: with spawned or "
                "forked ranks, Lightning saves it from the parent process"
            )
        elif not self._first_rank_has_all():
            rank_zero_warn("A sharded state is saved on an exception only if all ranks raise")

    def _is_cut_off(self) -> bool:
        """Whether this rank is handling an exception that not all ranks have."""
        if not (self._is_running and self._module.trainer.interrupted):
            return False
        if self._all_stopped is None:
            self._in_background = False
            self._all_stopped = self.checkpoint_io._have_all_stopped(self._group)
            self.checkpoint_io._wind_down()  # An earlier save's failure must not stop the last.
        return not self._all_stopped

    def _first_rank_has_all(self) -> bool:
        return self._module.trainer.world_size == 1 or not (
            any(map(is_dtensor, self._module.parameters()))
            or isinstance(self, strategies.ModelParallelStrategy)
            or any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers)
        )

    def _load_foreign(self, path: str, weights_only: bool | None) -> dict[str, Any]:
        return super().load_checkpoint(path, weights_only)

    def _has_load_hooks(self) -> bool:
        """They may drop or keep the loaded tensors, which must then not be the module's own."""
        module = self._module
        owners = [module, *getattr(module.trainer, "callbacks", ())]
        return is_overridden("load_state_dict", module) or any(
            is_overridden("on_load_checkpoint", owner) for owner in owners
        )


def _saves_on_exception(callback: pl.Callback) -> bool:
    return isinstance(callback, OnExceptionCheckpoint) or (
        isinstance(callback, ModelCheckpoint) and callback.save_on_exception
    )


def _why_synchronous(trainer: pl.Trainer) -> str | None:
    if any(getattr(c, "save_last", None) == "link" for c in trainer.checkpoint_callbacks):
        return (
            'save_last="link" would point to one that is not finished. Use save_last=True, or '
            "DistCheckpointIO(asynchronous=False)"
        )
    for logger in trainer.loggers if trainer.checkpoint_callbacks else ():
        if watches_saves(logger, trainer):
            return (
                f"{type(logger).__name__} is told of each as soon as it returns. "
                "DistCheckpointIO(asynchronous=False) silences this warning"
            )
    return None


class DDPStrategy(_AllRanksTakePart, strategies.DDPStrategy):
    """Lightning's, with the same arguments. The ranks share the work of writing."""


class SingleDeviceStrategy(_AllRanksTakePart, strategies.SingleDeviceStrategy):
    """Lightning's, with the same arguments."""

    @property
    def _group(self) -> dist.ProcessGroup | None:
        group: dist.ProcessGroup = ALONE
        return group


class ModelParallelStrategy(_AllRanksTakePart, strategies.ModelParallelStrategy):
    """Lightning's, with the same arguments and `checkpoint_io`. Each rank writes its shards."""

    def __init__(
        self, *args: Any, checkpoint_io: DistCheckpointIO | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._checkpoint_io = checkpoint_io
        if not self._save_distributed_checkpoint:
            raise CheckpointingException(
                "dist_ckpt's checkpoints are always distributed; leave out "
                "save_distributed_checkpoint=False"
            )

    def lightning_module_state_dict(self) -> dict[str, Any]:
        # Lightning's own version copies everything to the CPU.
        return Strategy.lightning_module_state_dict(self)

    def _load_foreign(self, path: str, weights_only: bool | None) -> dict[str, Any]:
        if not os.path.isfile(path):
            return super()._load_foreign(path, weights_only)
        # Lightning's own loader mixes up the parameters of an optimizer with several groups.
        self._restores = True
        checkpoint: dict[str, Any] = torch.load(path, "cpu", mmap=True, weights_only=weights_only)
        return checkpoint
