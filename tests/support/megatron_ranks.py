"""Ranks that run the real Megatron-Core on the CPU, and values to compare across libraries."""

import argparse
import contextlib
import io
import os
import warnings
import zlib
from math import prod

import numpy as np
import psutil
import torch

from tests.support.ranks import Ranks


def values(key, shape, dtype=torch.float32, step=0):
    """A global tensor whose bits depend on the key, the step and the position."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{key}@{step}".encode()))
    count, limit = prod(shape) * dtype.itemsize, 2 if dtype is torch.bool else 256
    if not count:
        return torch.empty(shape, dtype=dtype)
    raw = torch.randint(limit, (count,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).reshape(shape)


def blank(shape, dtype=torch.float32):
    """A destination that a load has to overwrite."""
    return values("blank", shape, dtype)


def raw_bytes(tensor):
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def exact(value):
    """Plain data that is equal only for values of the same types, shapes and bits."""
    if isinstance(value, torch.Tensor):
        return "tensor", str(value.dtype), tuple(value.shape), raw_bytes(value)
    if isinstance(value, np.ndarray):
        return "ndarray", str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, argparse.Namespace):
        return "Namespace", exact(vars(value))
    if isinstance(value, io.BytesIO):
        return "BytesIO", value.getvalue()
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(exact, value))
    return type(value).__name__, repr(value)


def _import_megatron(rank, on_cpu):
    if on_cpu:  # Megatron's save makes these two calls even so.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.cuda.synchronize = lambda *args, **kwargs: None
        torch.cuda.current_device = lambda: "cpu"
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category)
    warnings.filterwarnings("ignore", module="megatron")
    import megatron.core  # noqa: F401


class MegatronRanks(Ranks):
    """A world of its own, so that Megatron's imports and shims reach no other test."""

    def __init__(self, size, on_cpu=True, start=None, backend="gloo"):
        """`start` is another function that imports Megatron, with its arguments."""
        super().__init__(size, backend=backend)
        try:
            self.run(*start or (_import_megatron, on_cpu))
        except BaseException:
            self.close()
            raise

    def close(self):
        # Megatron's save starts a manager process for each rank, which outlives a killed rank.
        descendants = []
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendants += psutil.Process(process.pid).children(recursive=True)
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        super().close()
