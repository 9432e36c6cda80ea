"""Writes values as `torch.save` does, but without copying tensors, and only if they load again.

The private torch functions named here are part of that file format.
"""

from __future__ import annotations

import copyreg
import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from .. import compat
from ..errors import CheckpointingException, abridge, describe
from ..geometry import Box, Shape, row_major_strides
from ..memory import (
    PLAIN_TYPES,
    ShardMemory,
    axes_in_memory,
    is_raw,
    raw_memory,
    tensor_bytes,
    why_not_dense,
)
from ..storage.store import Bytes
from .archive import PICKLE
from .decoding import unpickle
from .limits import checked_shape
from .packing import pack
from .placeholder import Placeholder, placeholder_class

_STAGING_BYTES = 8 << 20
_ATOMS = {type(None), bool, int, float, str}
_PRUNED_DEPTH = 8
_NO_HOOKS = None  # What a new tensor has. An empty OrderedDict is slow to pickle.


@dataclass(slots=True)
class TensorBytes:
    """A tensor's values as the member `data/<key>`. Any copy is made only as they are written."""

    key: str
    tensor: torch.Tensor
    nbytes: int
    address: int | None  # None if it is on a device, or is not contiguous.

    def __len__(self) -> int:
        return self.nbytes

    def memory(self) -> Bytes | None:
        return raw_memory(self.tensor) if self.nbytes else b""

    def pieces(self) -> Iterator[memoryview]:
        box = Box((0,) * self.tensor.ndim, tuple(self.tensor.shape))
        return ShardMemory(self.tensor, box).staged(box, _STAGING_BYTES)


MemberData = Bytes | TensorBytes


class Encoded(NamedTuple):
    """A pickled value. `storages` refer to its tensors, and are no copies."""

    pickled: bytes
    storages: list[TensorBytes]

    def staged_tensors(self) -> list[torch.Tensor]:
        return [data.tensor for data in self.storages if data.address is None]

    def members(self, extra_members: Mapping[str, bytes] | None = None) -> dict[str, MemberData]:
        """What its archive holds, in order. The extra ones lead, to be found in a file's head."""
        data = {f"data/{storage.key}": storage for storage in self.storages}
        return {**(extra_members or {}), PICKLE: self.pickled, **data}

    def archive(self, extra_members: Mapping[str, bytes] | None = None) -> list[Bytes]:
        """For small values: staged tensors are copied whole."""
        return pack(self.members(extra_members))


class StoredObject(NamedTuple):
    """An object as a checkpoint holds it, to be copied without a look inside."""

    data: Bytes

    def archive(self) -> list[Bytes]:
        return [self.data]


class _TensorRules:
    """A state may have thousands of small tensors, so each microsecond here adds to the stall."""

    storages: dict[object, TensorBytes]  # By the view of memory that they hold.

    @staticmethod  # It is called 16 times for each tensor.
    def persistent_id(obj: Any) -> Any:
        if type(obj) is not TensorBytes:
            return None
        return ("storage", torch.UntypedStorage, obj.key, "cpu", obj.nbytes)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is not torch.Tensor:
            if isinstance(obj, Placeholder):
                raise TypeError(
                    f"it is a placeholder for {obj.type_name}; import or allow that class before "
                    "loading, or remove the value"
                )
            if not isinstance(obj, torch.Tensor):
                return NotImplemented
        if reason := why_not_dense(obj):
            raise TypeError(reason)
        if kind not in PLAIN_TYPES or obj.is_meta:
            raise TypeError("only plain tensors and parameters with data can be stored")
        if kind is torch.nn.Parameter:
            args: tuple[Any, ...] = (obj.detach(), obj.requires_grad, _NO_HOOKS)
            if vars(obj):
                return compat.rebuild_parameter_with_state, (*args, vars(obj))
            return compat.rebuild_parameter, args
        (shape, strides), dtype = _dense_layout(obj.shape), obj.dtype
        values = obj
        if not obj.is_contiguous() and (order := axes_in_memory(obj)):
            values, strides = obj.detach().permute(order), obj.stride()  # It stays transposed.
        storage = self._storage(values, shape if values is obj else tuple(values.shape), dtype)
        rebuild = compat.rebuild_tensor_v3
        args = (storage, 0, shape, strides, obj.requires_grad, _NO_HOOKS, dtype)
        if vars(obj):
            return compat.rebuild_from_type, (rebuild, torch.Tensor, args, vars(obj))
        return rebuild, args

    def _storage(self, tensor: torch.Tensor, shape: Shape, dtype: torch.dtype) -> TensorBytes:
        """The same for tensors that are the same view of the same memory, as tied weights are."""
        start, in_place = tensor.data_ptr(), is_raw(tensor)
        if in_place and not start and tensor.nbytes:
            raise TypeError("its memory has been freed")
        # Empty tensors, and others without memory of their own, all begin at 0.
        view: tuple[object, ...] = (start or id(tensor), dtype, shape)
        if not in_place:
            view += (tensor.device, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        new = TensorBytes(
            str(len(self.storages)), tensor, tensor.nbytes, start if in_place else None
        )
        return self.storages.setdefault(view, new)


@lru_cache(maxsize=1024)
def _dense_layout(size: torch.Size) -> tuple[Shape, Shape]:
    """The shape and strides. Being the same objects each time, they are pickled once."""
    shape = checked_shape(size)
    return shape, row_major_strides(shape)


class _Pickler(_TensorRules, pickle.Pickler):
    """The fast one."""


class RestoringPickler(_TensorRules, pickle._Pickler):
    """Writes a placeholder as the pickle that it came from, which only the Python pickler can."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Placeholder):
            return super().reducer_override(obj)
        allocate = (vars(copyreg)["__newobj__"], (type(obj), *obj.args))
        make = (type(obj), obj.args) if obj.was_called else allocate
        return (*make, obj.state, iter(obj.items), iter(obj.entries))

    def save_global(self: Any, obj: Any, name: str | None = None) -> None:
        if not (isinstance(obj, type) and issubclass(obj, Placeholder)):
            vars(pickle._Pickler)["save_global"](self, obj, name)
            return
        outer, _, inner = obj.__qualname__.rpartition(".")
        if outer:
            self.save_reduce(getattr, (placeholder_class(obj.__module__, outer), inner))
        else:
            self.write(pickle.GLOBAL + f"{obj.__module__}\n{inner}\n".encode())


def _dump(pickler_class: Any, value: Any) -> Encoded:
    file = io.BytesIO()
    pickler = pickler_class(file, protocol=2)  # The only one that Megatron's loader takes.
    pickler.storages = {}
    pickler.dump(value)
    return Encoded(file.getvalue(), list(pickler.storages.values()))


def encode_as_loaded(value: Any) -> Encoded:
    """For a value that is only being moved between checkpoints: placeholders pass through."""
    return _dump(RestoringPickler, value)


def encode(value: Any, what: str, *, listed: bool = False) -> Encoded:
    """Raises, naming the entry within `what`, if `load` could not restore the value.

    `listed` wraps the value in a list, as Megatron stores objects.
    """
    try:
        return _encode([value] if listed else value)
    except Exception as error:
        path, reason = _find_culprit(value, error, set())
        raise CheckpointingException(f"Cannot save {what}{path}: {reason}") from error


def _encode(value: Any) -> Encoded:
    encoded = _dump(_Pickler, value)
    trial = _dump(_Pickler, _doubtful_part(value, 0, {}))

    def storage_bytes(key: str) -> torch.Tensor:
        memory = tensor_bytes(trial.storages[int(key)].tensor)
        return torch.frombuffer(memory or bytearray(1), dtype=torch.uint8)

    _, unknown = unpickle(trial.pickled, storage_bytes)
    if unknown:
        raise CheckpointingException(
            f"it needs {abridge(sorted(unknown))}, which loading does not allow. Store plain "
            "values instead, or call torch.serialization.add_safe_globals before saving and loading"
        )
    return encoded


def _doubtful_part(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    """What is left of a value without the entries that surely load; None if nothing is.

    The guarded unpickler takes ten times as long over a small tensor as writing it does.
    """
    kind = type(value)
    if kind in _ATOMS:
        return None
    if kind in PLAIN_TYPES:
        return _doubtful_part(vars(value), depth + 1, seen) if vars(value) else None
    if kind not in (dict, OrderedDict, list, tuple) or depth > _PRUNED_DEPTH:
        return value
    if kind is tuple and tuple in map(type, value):
        return value  # Loading limits how often tuples may repeat one another.
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = value  # For a container that holds itself.
    children = value
    if kind is dict or kind is OrderedDict:
        children = [key for key in value if type(key) not in _ATOMS] + list(value.values())
        if kind is OrderedDict:
            children += vars(value).values()
    parts = (_doubtful_part(child, depth + 1, seen) for child in children)
    seen[id(value)] = [part for part in parts if part is not None] or None
    return seen[id(value)]


def _find_culprit(value: Any, error: Exception, seen: set[int]) -> tuple[str, str]:
    seen.add(id(value))
    if not isinstance(error, RecursionError):
        for step, child in _children(value):
            if id(child) not in seen:
                try:
                    _encode(child)
                except Exception as inner:
                    path, reason = _find_culprit(child, inner, seen)
                    return step + path, reason
    return "", describe(error)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"[{key!r}]", key
            yield f"[{key!r}]", child
    elif isinstance(value, list | tuple):
        yield from ((f"[{position}]", child) for position, child in enumerate(value))
    elif not isinstance(value, type | Placeholder):
        yield from ((f".{name}", child) for name, child in getattr(value, "__dict__", {}).items())
