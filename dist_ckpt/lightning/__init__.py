"""Checkpoints for PyTorch Lightning. `docs/lightning.md` is the manual."""

import torch

try:
    from lightning.fabric.utilities import AttributeDict
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dist_ckpt.lightning needs Lightning: pip install 'dist_ckpt[lightning]'",
        name=error.name,
    ) from error

from . import connector
from .checkpoint_io import DistCheckpointIO
from .modules import load_from_checkpoint
from .strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

# A module's `hparams` is one, and it is often passed on to another module or put in a checkpoint.
torch.serialization.add_safe_globals([AttributeDict])
connector.install()

__all__ = [
    "DDPStrategy",
    "DistCheckpointIO",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "load_from_checkpoint",
]
