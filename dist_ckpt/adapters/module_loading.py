"""Calls a module's `load_state_dict` so that it alters no value that is exact already."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..compat import loading_functions
from ..errors import CheckpointLayoutError, abridge
from ..memory import copy_values
from ..subclasses import flatten, has_inner_tensors, memory_of, settings_of
from .placed import local_part

# What these add to loading neither resizes nor adds an entry.
_STOCK = ("torch.nn.modules.", "torch.distributed.")


def load_module(
    module: nn.Module, state: Mapping[str, Any], expected: Collection[str], *, strict: bool = True
) -> None:
    """`expected` has the names in the module's own state dict, which may leave out weights."""
    load = module.load_state_dict
    held = (module.named_parameters(remove_duplicate=False), module.named_buffers())
    has_all = all(name in expected for name, _ in chain(*held))
    arguments = inspect.signature(load).parameters.values()
    can_be_lenient = any(a.name == "strict" or a.kind is a.VAR_KEYWORD for a in arguments)
    if strict and (has_all or not can_be_lenient):
        load(state)
        return
    result = load(state, strict=False)
    missing = [name for name in getattr(result, "missing_keys", ()) if name in expected]
    unexpected = getattr(result, "unexpected_keys", ())
    if strict and (missing or unexpected):
        raise CheckpointLayoutError(
            f"The state does not fit the {type(module).__name__}. Missing keys: "
            f"{abridge(missing) or 'none'}. Unexpected keys: {abridge(unexpected) or 'none'}"
        )


def customizes_loading(module: nn.Module) -> bool:
    functions = loading_functions(module)
    return any(not str(getattr(f, "__module__", "")).startswith(_STOCK) for f in functions)


def exact_copies(is_needed: bool) -> AbstractContextManager[object]:
    """Within it, `copy_` between two tensors of one subclass copies their inner tensors."""
    return _ExactCopies() if is_needed else nullcontext()


class _ExactCopies(TorchFunctionMode):
    """A subclass's own `copy_` may quantize anew, even when it is given itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1:
            layouts = [getattr(tensor, "placements", None) for tensor in args[:2]]
            if layouts[0] == layouts[1] and _copy_exactly(*map(local_part, args[:2])):
                return args[0]
        return func(*args, **kwargs or {})


def _copy_exactly(target: Any, source: Any) -> bool:
    if memory_of(target) == memory_of(source):
        return True
    if type(target) is not type(source) or not has_inner_tensors(target):
        return False
    (targets, context), (sources, other_context) = flatten(target), flatten(source)
    layouts = [{n: (t.shape, t.dtype) for n, t in inner.items()} for inner in (targets, sources)]
    if layouts[0] != layouts[1] or settings_of(context) != settings_of(other_context):
        return False
    for name, part in targets.items():
        if not _copy_exactly(part, sources[name]):
            copy_values(part, sources[name])
    return True
