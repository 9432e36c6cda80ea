"""What the tests of `dist_ckpt.dcp` share. Stock DCP is their control."""

import errno
from collections.abc import Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.tensor import DTensor

import dist_ckpt.dcp as ours
from dist_ckpt.storage.local import LocalStore

stock = SimpleNamespace(
    save=state_dict_saver.save, async_save=state_dict_saver.async_save, load=state_dict_loader.load
)
LIBRARIES = {"stock": stock, "ours": ours}
EVERY_WAY = pytest.mark.parametrize(
    ("writer", "reader"), [("ours", "ours"), ("ours", "stock"), ("stock", "ours")]
)
QUIET_STOCK = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


class Holder:
    """A `Stateful` that hands out what it was last given."""

    def __init__(self, state):
        self.state, self.loads = state, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.loads = state, self.loads + 1


def frozen(value):
    """Equal for two states only if their structure, types and bits are. DTensors are gathered."""
    if isinstance(value, DTensor):
        return frozen(value.full_tensor())
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().reshape(-1).clone().view(torch.uint8)
        return str(value.dtype), tuple(value.shape), data.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, Holder):
        return "Holder", frozen(value.state)
    if isinstance(value, Mapping):
        return {repr(key): frozen(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [frozen(child) for child in value]
    return type(value).__name__, repr(value.getvalue() if hasattr(value, "getvalue") else value)


def is_ours(path):
    """Whether our engine made the latest save there."""
    return (path / ".metadata").read_bytes().endswith(b"DISTCKPT")


@contextmanager
def before_each_data_file(action):
    """Calls `action` with the file's path, on whichever thread of this process writes it."""
    create = LocalStore.create

    def intercepted(store, name, *args, **kwargs):
        if name.endswith(".distcp"):
            action(store.path(name))
        return create(store, name, *args, **kwargs)

    with mock.patch.object(LocalStore, "create", intercepted):
        yield


def no_space(_):
    raise OSError(errno.ENOSPC, "No space left on device")
