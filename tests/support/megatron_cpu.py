"""Stand-ins for CUDA, Triton and Transformer Engine's Adam, so that Megatron's trainer runs here.

They touch nothing that saves or loads. Call `pretend_cuda` before importing Megatron.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
import typing
import warnings
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.distributed as dist
import typing_extensions
from torch.overrides import TorchFunctionMode


def _on_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        kwargs = {key: _on_cpu(own) for key, own in (kwargs or {}).items() if key != "pin_memory"}
        return function(*map(_on_cpu, args), **kwargs)


class _EmptyTriton(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "triton":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = MagicMock(__version__="3.0.0", __path__=[], __spec__=spec, __name__=spec.name)
        module.CUDAOptions.__dataclass_fields__ = {}
        return module

    def exec_module(self, module):
        pass


class GroupStepAdam(torch.optim.AdamW):
    """It counts steps in the group and not for each parameter, as Transformer Engine's does."""

    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **others):
        super().__init__(params, lr or 0.0, betas, eps, weight_decay)

    def __setstate__(self, state):
        torch.optim.Optimizer.__setstate__(self, state)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if not group["params"]:
                continue
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in (own for own in group["params"] if own.grad is not None):
                state = self.state[parameter]
                mean = state.setdefault("exp_avg", torch.zeros_like(parameter))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(parameter))
                mean.lerp_(parameter.grad, 1 - first)
                square.lerp_(parameter.grad.square(), 1 - second)
                scale = (square / (1 - second**step)).sqrt() + group["eps"]
                parameter -= group["lr"] / (1 - first**step) * mean / scale


def _share_groups():
    """Megatron makes dozens of groups at each start, and each of gloo's keeps threads busy."""
    make, destroy = dist.new_group, dist.destroy_process_group
    shared = functools.cache(lambda world, ranks: make(ranks and list(ranks), backend="gloo"))
    dist.new_group = lambda ranks=None, *args, **kwargs: shared(
        dist.group.WORLD, ranks and tuple(ranks)
    )
    dist.destroy_process_group = lambda group=None: destroy() if group is None else None


def pretend_cuda():
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category)
    warnings.filterwarnings("ignore", module="megatron")
    typing.override = typing_extensions.override  # New in Python 3.12.
    np.product = np.prod  # 0.13 was written for numpy 1.
    torch.compile = lambda function=None, **options: function or (lambda inner: inner)
    if importlib.util.find_spec("triton") is None:
        importlib.import_module("torch._dynamo")  # It must not find the stand-in.
        sys.meta_path.append(_EmptyTriton())
    device = types.SimpleNamespace(major=8, minor=0, total_memory=1 << 30, name="cpu")
    answers = {
        "current_device": "cpu",
        "device_count": 1,
        "get_device_properties": device,
        "get_device_capability": (8, 0),
        "current_stream": MagicMock(),
        "stream": contextlib.nullcontext(),
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.Stream = type("Stream", (MagicMock,), {})
    generator = torch.Generator()
    torch.cuda.manual_seed = generator.manual_seed
    torch.cuda.get_rng_state = lambda *args, **kwargs: generator.get_state()
    torch.cuda.set_rng_state = lambda state, *args, **kwargs: generator.set_state(state)
    _share_groups()
    _CudaIsCpu().__enter__()


def use_cpu_optimizer():
    """After Megatron can be imported."""
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = torch.cuda.set_rng_state
    use_group_step_adam()


def use_group_step_adam():
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    optimizer.Adam = distrib_optimizer.Adam = GroupStepAdam
    optimizer.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_TE_OPTIMIZER = True
