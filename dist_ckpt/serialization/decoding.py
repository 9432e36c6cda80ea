"""Unpickling that runs nothing but the allow-list."""

from __future__ import annotations

import _compat_pickle
import enum
import io
import pickle
import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import torch

from ..errors import parsing
from ..memory import allocate
from .allowlist import Storage, StorageType, check_call, resolve
from .archive import PICKLE, Archive
from .placeholder import placeholder_class


def _python3_name(module: str, name: str) -> tuple[str, str]:
    """Protocol 2 spells some globals as Python 2 did."""
    renamed = _compat_pickle.NAME_MAPPING.get((module, name))
    return renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)


_Step = Callable[[Any], None]


def _guarded(check: _Step, *opcodes: bytes) -> dict[int, _Step]:
    def step(opcode: int, unpickler: Any) -> None:
        check(unpickler)
        pickle._Unpickler.dispatch[opcode](unpickler)

    return {opcode[0]: partial(step, opcode[0]) for opcode in opcodes}


class _ValueUnpickler(pickle._Unpickler):  # Only the Python one lets us guard an opcode.
    stack: list[Any]

    def __init__(self, data: bytes, storage_bytes: Callable[[str], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._storage_bytes = storage_bytes
        self.unknown: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        module, name = _python3_name(module, name)
        if (module, name) == ("builtins", "getattr"):
            return self._attribute
        allowed = resolve(module, name)
        if allowed is not None:
            return allowed
        self.unknown.add(f"{module}.{name}")
        return placeholder_class(module, name)

    def _attribute(self, owner: type, name: str) -> Any:
        """Protocol 2 reaches nested classes, and some Pythons enum members, through getattr."""
        if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return owner[name]
        self.unknown.discard(f"{owner.__module__}.{owner.__qualname__}")
        return self.find_class(owner.__module__, f"{owner.__qualname__}.{name}")

    def persistent_load(self, pid: Any) -> Storage:
        _, kind, key, *_ = pid
        dtype = kind.dtype if isinstance(kind, StorageType) else torch.uint8
        return Storage(self._storage_bytes(key), dtype)

    def _check_build(self) -> None:
        if isinstance(self.stack[-2], type | enum.Enum | types.FunctionType | types.MethodType):
            raise ValueError("the pickle tries to modify a class or a function")

    def _check_call(self) -> None:
        check_call(*self.stack[-2:])

    def _check_call_with_keywords(self) -> None:
        function, args, keywords = self.stack[-3:]
        check_call(function, [*args, *keywords.values()])

    def _refuse(self) -> None:
        raise ValueError("the pickle uses an opcode that Python 3 does not write")

    dispatch: ClassVar[dict[int, _Step]] = {
        **pickle._Unpickler.dispatch,
        **_guarded(_check_build, pickle.BUILD),
        **_guarded(_check_call, pickle.REDUCE, pickle.NEWOBJ),
        **_guarded(_check_call_with_keywords, pickle.NEWOBJ_EX),
        **_guarded(_refuse, pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4),
    }


def unpickle(data: bytes, storage_bytes: Callable[[str], torch.Tensor]) -> tuple[Any, set[str]]:
    """The value, and the names of the globals that became placeholders."""
    unpickler = _ValueUnpickler(data, storage_bytes)
    return unpickler.load(), unpickler.unknown


class Decoder:
    """Reads `torch.save` archives, and notes the globals that became placeholders."""

    def __init__(self, *, verify: bool) -> None:
        self.verify = verify
        self.unknown: set[str] = set()

    def decode(self, file: io.BufferedIOBase, what: str) -> Any:
        """The archive's value. `what` names the archive in errors."""
        with parsing(what):
            archive = Archive(file, verify=self.verify)

            @cache
            def storage_bytes(key: str) -> torch.Tensor:
                tensor, memory = allocate(archive.size(f"data/{key}"))
                archive.read_into(f"data/{key}", memory)
                return tensor

            value, unknown = unpickle(archive.read(PICKLE), storage_bytes)
        self.unknown |= unknown
        return value


class _OutlineUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        allowed = resolve(module, name) if module.partition(".")[0] == "torch" else None
        if isinstance(allowed, torch.dtype | StorageType):
            return allowed
        return placeholder_class(module, name)

    def persistent_load(self, pid: Any) -> Any:
        return pid


def unpickle_outline(data: bytes) -> Any:
    """A pickle as a tree of placeholders: all but shapes, dtypes and storage types stay inert."""
    return _OutlineUnpickler(io.BytesIO(data)).load()
