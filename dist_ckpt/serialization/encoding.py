"""Writes values as `torch.save` does, but without copying tensors, and only if they load again.

The private torch functions named here are part of that file format.
"""

from __future__ import annotations

import copyreg
import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointingException, abridge, describe
from ..geometry import row_major_strides
from ..memory import PLAIN_TYPES, tensor_bytes, why_not_dense
from ..storage.store import Bytes
from .archive import PICKLE, pack
from .decoding import unpickle
from .placeholder import Placeholder, placeholder_class


class Encoded(NamedTuple):
    """A pickled value. `storages` may be the memory of its tensors, not copies."""

    pickled: bytes
    storages: list[memoryview]

    def archive(self, extra_members: Mapping[str, bytes] | None = None) -> list[Bytes]:
        data = {f"data/{key}": memory for key, memory in enumerate(self.storages)}
        return pack({PICKLE: self.pickled, **data, **(extra_members or {})})


class _StorageKey(int):
    """A position in `Encoded.storages`."""


class _TensorRules:
    storages: list[memoryview]

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is not _StorageKey:
            return None
        return ("storage", torch.UntypedStorage, str(int(obj)), "cpu", len(self.storages[obj]))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Placeholder):
            raise TypeError(
                f"it is a placeholder for {obj.type_name}; import or allow that class before "
                "loading, or remove the value"
            )
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        if reason := why_not_dense(obj):
            raise TypeError(reason)
        if type(obj) not in PLAIN_TYPES or obj.is_meta:
            raise TypeError("only plain tensors and parameters with data can be stored")
        if isinstance(obj, torch.nn.Parameter):
            args: tuple[Any, ...] = (obj.detach(), obj.requires_grad, OrderedDict())
            if vars(obj):
                return torch._utils._rebuild_parameter_with_state, (*args, vars(obj))
            return torch._utils._rebuild_parameter, args
        self.storages.append(tensor_bytes(obj))
        shape = tuple(obj.shape)
        storage = (_StorageKey(len(self.storages) - 1), 0, shape, row_major_strides(shape))
        rebuild = torch._utils._rebuild_tensor_v3
        args = (*storage, obj.requires_grad, OrderedDict(), obj.dtype)
        if vars(obj):
            return torch._tensor._rebuild_from_type_v2, (rebuild, torch.Tensor, args, vars(obj))
        return rebuild, args


class _Pickler(_TensorRules, pickle.Pickler):
    """The fast one."""


class _RestoringPickler(_TensorRules, pickle._Pickler):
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
    pickler.storages = []
    pickler.dump(value)
    return Encoded(file.getvalue(), pickler.storages)


def encode_as_loaded(value: Any) -> Encoded:
    """For a value that is only being moved between checkpoints: placeholders pass through."""
    return _dump(_RestoringPickler, value)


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

    def storage_bytes(key: str) -> torch.Tensor:
        memory = encoded.storages[int(key)] or bytearray(1)
        return torch.frombuffer(memory, dtype=torch.uint8)

    _, unknown = unpickle(encoded.pickled, storage_bytes)
    if unknown:
        raise CheckpointingException(
            f"it needs {abridge(sorted(unknown))}, which loading does not allow. Store plain "
            "values instead, or call torch.serialization.add_safe_globals before saving and loading"
        )
    return encoded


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
