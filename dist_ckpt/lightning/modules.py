"""Makes a module from a checkpoint, without a Trainer."""

from __future__ import annotations

import tempfile
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch

from ..distributed.groups import ALONE
from ..storage.location import Location, StorageOptions
from .checkpoint_io import DistCheckpointIO
from .imports import no_named_imports
from .layout import OPTIMIZERS

Module = TypeVar("Module", bound=pl.LightningModule | pl.LightningDataModule)


def load_from_checkpoint(
    cls: type[Module], path: Location, /, *, storage_options: StorageOptions = None, **kwargs: Any
) -> Module:
    """As `cls.load_from_checkpoint(path, **kwargs)`, which reads only files. It is local."""
    from_file: Any = cls.load_from_checkpoint
    path, restoration = DistCheckpointIO(storage_options=storage_options)._open(path, ALONE)
    module: Module
    if restoration is None:
        with no_named_imports(path):
            module = from_file(path, **kwargs)
        return module
    checkpoint = restoration.fill()
    checkpoint.pop(OPTIMIZERS, None)
    # A file is the only public way to Lightning's rules for calling the constructor.
    with tempfile.TemporaryFile() as file, no_named_imports(path):
        torch.save(checkpoint, file)
        del checkpoint
        file.seek(0)
        # All that is in it has passed our allow-list.
        module = from_file(file, **{"map_location": "cpu"} | kwargs | {"weights_only": False})
    return module
