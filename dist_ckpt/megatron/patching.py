"""Checks the installed release of Megatron-Core, and swaps its functions and queues."""

from __future__ import annotations

import importlib
import inspect
import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from .. import __version__
from ..errors import CheckpointingException
from ..reporting import log
from . import functions, queues

OLDEST = (0, 13)

_PACKAGE = "megatron.core.dist_checkpointing"
# From 0.20 on, Megatron has only the second.
_QUEUE_MODULES = (
    f"{_PACKAGE}.strategies.async_utils",
    "nvidia_resiliency_ext.checkpointing.async_ckpt.core",
)


def install() -> None:
    try:
        serialization = importlib.import_module(f"{_PACKAGE}.serialization")
    except ImportError as error:
        raise CheckpointingException(f"Cannot import Megatron-Core: {error}") from error
    their_error = importlib.import_module(f"{_PACKAGE}.core").CheckpointingException
    if issubclass(CheckpointingException, their_error):
        return
    release = importlib.import_module("megatron.core.package_info").__version__
    number = tuple(map(int, re.findall(r"\d+", release)[:2]))
    queue_classes = _queue_classes()
    if problems := _problems(number, serialization, queue_classes):
        raise CheckpointingException(
            f"dist_ckpt {__version__} does not understand megatron-core {release}: "
            f"{'; '.join(problems)}. Upgrade the older of the two, or run without "
            "dist_ckpt.megatron"
        )
    # This reaches errors from every source: functions, queues, requests and finalizers.
    CheckpointingException.__bases__ = (their_error,)
    stock = {name: getattr(serialization, name) for name in functions.ARGUMENTS}
    _rebind({id(own): functions.replacement(name, own, number) for name, own in stock.items()})
    for queue_class in queue_classes:
        queues.extend(queue_class)
    # A warning, since nothing less is shown before a trainer has set up its logging.
    level = logging.WARNING if _is_first_rank() else logging.DEBUG
    log.log(level, "dist_ckpt %s saves and loads for megatron-core %s", __version__, release)


def _queue_classes() -> list[type]:
    classes = []
    for name in _QUEUE_MODULES:
        with suppress(ImportError):  # Then the trainer cannot use it either.
            classes.append(importlib.import_module(name).AsyncCallsQueue)
    return classes


def _problems(
    release: tuple[int, ...], serialization: object, queue_classes: list[type]
) -> list[str]:
    if release < OLDEST:
        return ["the oldest that it serves is {}.{}".format(*OLDEST)]
    problems = []
    for name, known in functions.ARGUMENTS.items():
        if not hasattr(serialization, name):
            problems.append(f"it has no {name}")
        elif unknown := inspect.signature(getattr(serialization, name)).parameters.keys() - known:
            problems.append(f"its {name} takes {', '.join(sorted(unknown))}")
    for queue_class in queue_classes:
        lacking = [name for name in queues.METHODS if not hasattr(queue_class, name)]
        problems += [f"the queue of {queue_class.__module__} has no {name}" for name in lacking]
    return problems


def _rebind(replacements: Mapping[int, Any]) -> None:
    """In every module, by the `id` of the old value, since trainers use `from ... import`."""
    for module in list(sys.modules.values()):
        # Not `vars`, which would make a lazy module import itself.
        names = object.__getattribute__(module, "__dict__") if inspect.ismodule(module) else {}
        for name, value in list(names.items()):
            if id(value) in replacements:
                names[name] = replacements[id(value)]


def _is_first_rank() -> bool:
    if dist.is_initialized():
        return dist.get_rank() == 0
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
