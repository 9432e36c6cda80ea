"""Where a tensor subclass keeps its values.

It either has ordinary storage, or names inner tensors through `__tensor_flatten__`, or is opaque:
its values then come and go through `copy_` alone, since a slice of it may be a temporary.
"""

from __future__ import annotations

import enum
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .compat import DISABLED_TORCH_FUNCTION
from .errors import CheckpointLayoutError, describe

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# float8 training works this out from the weight after each step, and does without it if it is None.
DERIVED = "_precomputed_scale"

_HOOKS = ("__torch_dispatch__", "__torch_function__")
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)
_NUMBERS = (numbers.Number, *_ARRAYS)


def plain_view(tensor: torch.Tensor) -> torch.Tensor | None:
    """A plain tensor in whose memory the values lie, if there is one."""
    kind = type(tensor)
    if kind in PLAIN_TYPES:
        return tensor
    if hasattr(kind, "trigger_wait"):  # The result of a collective that may still be running.
        return plain_view(tensor.trigger_wait())  # type: ignore[attr-defined]
    own = (vars(base) for base in kind.__mro__ if base not in PLAIN_TYPES)
    hooks = (members[hook] for members in own for hook in _HOOKS if hook in members)
    if all(hook is DISABLED_TORCH_FUNCTION for hook in hooks):
        return tensor.detach().as_subclass(torch.Tensor)
    if not has_inner_tensors(tensor):
        return None
    inner, context = flatten(tensor)
    if [(part.shape, part.dtype) for part in inner.values()] != [(tensor.shape, tensor.dtype)]:
        return None
    values = (value for _, value in _settings(context) if type(value) is not bool)
    may_scale = any(isinstance(value, _NUMBERS) for value in values)
    return None if may_scale else plain_view(*inner.values())


def has_inner_tensors(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__")


def is_composite(tensor: torch.Tensor) -> bool:
    """Whether its inner tensors encode its values, as a quantized tensor's do."""
    return has_inner_tensors(tensor) and plain_view(tensor) is None


def flatten(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The inner tensors by name, and the context that the class needs beside them."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names if name != DERIVED}, context


def settings_of(context: Any) -> dict[str, Any]:
    """A context as numbers and text, without what may change freely, such as the device."""
    settings = {}
    for name, value in _settings(context):
        if isinstance(value, _ARRAYS):
            value = repr(value.tolist())
        is_plain = value is None or type(value) in (bool, int, float, str)
        settings[name] = value if is_plain else repr(value)
    return settings


def _settings(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    children: Any = ()
    # A dtype of one byte says how the values are encoded, and a wider one what they are cast to.
    is_cast = isinstance(value, torch.dtype) and value.itemsize > 1
    if is_cast or isinstance(value, torch.device) or name.endswith("requires_grad"):
        return
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif isinstance(value, enum.Enum):
        yield name, value.name
    elif value is None or isinstance(value, (str, bytes, torch.dtype, *_NUMBERS)):
        yield name, value
    else:
        yield name, getattr(value, "__qualname__", type(value).__qualname__)
        is_data = not callable(value) and name.count(".") < 8  # The limit ends a cycle.
        children = getattr(value, "__dict__", {}).items() if is_data else ()
    for step, child in children:
        yield from _settings(child, f"{name}.{step}".lstrip("."))


def memory_of(tensor: Any) -> tuple[object, ...]:
    """Equal for two views of the same elements."""
    if type(tensor) in PLAIN_TYPES:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if is_dense and tensor.data_ptr():
            return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    elif not isinstance(tensor, torch.Tensor):
        pass
    elif has_inner_tensors(tensor):
        inner = flatten(tensor)[0].values()
        return tuple(memory_of(part) for part in inner if isinstance(part, torch.Tensor))
    elif (view := plain_view(tensor)) is not None and view.numel():
        return memory_of(view)
    return (id(tensor),)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """An opaque tensor's values, on the CPU."""
    with torch.no_grad():
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        values.copy_(tensor)
    return values


def check_reachable(key: str, tensor: torch.Tensor) -> None:
    """Raise unless an opaque tensor gives its values. It may also answer, and write nothing."""
    try:
        with torch.no_grad():
            starts = (torch.full(tensor.shape, n, device="cpu").to(tensor.dtype) for n in (0, 1))
            copies = []
            for values in starts:
                values.copy_(tensor)
                copies.append(values.view(-1).view(torch.uint8))
        if not torch.equal(*copies):
            raise ValueError("copy_ does not give them")
    except Exception as error:
        raise unreachable(key, tensor, error) from error


def unreachable(key: str, tensor: torch.Tensor, cause: Exception) -> CheckpointLayoutError:
    return CheckpointLayoutError(
        f"{key!r} is a {type(tensor).__name__} whose values cannot be reached ({describe(cause)}). "
        "Give the class __tensor_flatten__ and __tensor_unflatten__, or store plain tensors"
    )
