"""Unpickling that runs nothing but the allow-list."""

from __future__ import annotations

import _compat_pickle
import argparse
import enum
import gc
import io
import pickle
import types
from collections import deque
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, ClassVar

import torch

from ..errors import parsing
from ..memory import allocate
from .allowlist import Storage, StorageType, check_call, check_state, is_tensor_builder, resolve
from .archive import PICKLE, Archive
from .limits import MAX_NESTING, checked_numbers
from .placeholder import Placeholder, placeholder_class
from .references import StorageRef

_NESTING = (
    *(dict, list, tuple, set, frozenset, deque),
    *(argparse.Namespace, types.SimpleNamespace, Placeholder),
)
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
_SHARED_ELEMENTS = 1 << 24


def _python3_name(module: str, name: str) -> tuple[str, str]:
    """Protocol 2 spells some globals as Python 2 did."""
    renamed = _compat_pickle.NAME_MAPPING.get((module, name))
    return renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)


_Step = Callable[[Any], None]
# A storage's bytes by key; None leaves them unread, and makes its tensors `TensorRef`s.
StorageBytes = Callable[[str], torch.Tensor | None]


def _in_turn(first: _Step, second: _Step) -> _Step:
    def step(unpickler: Any) -> None:
        first(unpickler)
        second(unpickler)

    return step


def _guarded(check: _Step, *opcodes: bytes) -> dict[int, _Step]:
    return {code: _in_turn(check, pickle._Unpickler.dispatch[code]) for [code] in opcodes}


def _followed(check: _Step, *opcodes: bytes) -> dict[int, _Step]:
    return {code: _in_turn(pickle._Unpickler.dispatch[code], check) for [code] in opcodes}


class _ValueUnpickler(pickle._Unpickler):  # Only the Python one lets us guard an opcode.
    stack: list[Any]
    metastack: list[list[Any]]
    read: Callable[[int], bytes]
    _most_levels = MAX_NESTING

    def __init__(
        self, data: bytes, storage_bytes: StorageBytes, inert: Collection[str] = ()
    ) -> None:
        self._file = io.BytesIO(data)
        super().__init__(self._file, encoding="utf-8")
        self._storage_bytes, self._inert = storage_bytes, inert
        self.unknown: set[str] = set()
        self.unread: dict[str, StorageRef] = {}
        self._most_elements = len(data) + _SHARED_ELEMENTS
        # By id, each tuple of tuples with its depth, and its elements counted as a tree.
        self._tuples: dict[int, tuple[int, int, object]] = {}

    def load(self) -> Any:
        """The original's loop, but without the detour that only a pickle with frames needs."""
        self._unframer = vars(pickle)["_Unframer"](self._file.read, self._file.readline)
        self.read, self.readline = self._file.read, self._unframer.readline
        self.stack, self.metastack, self.proto = [], [], 0
        self.append, dispatch = self.stack.append, self.dispatch
        try:
            while opcode := self.read(1):
                dispatch[opcode[0]](self)
        except vars(pickle)["_Stop"] as stop:
            _check_nesting(stop.value, self._most_levels)
            return stop.value
        raise EOFError("the pickle is cut short")

    def _read_by_frames(self) -> None:
        self.read = self._unframer.read

    def find_class(self, module: str, name: str) -> Any:
        module, name = _python3_name(module, name)
        if (module, name) == ("builtins", "getattr"):
            return self._attribute
        if f"{module}.{name}" in self._inert:
            return placeholder_class(module, name)
        allowed = resolve(module, name)
        if allowed is not None:
            return allowed
        self.unknown.add(f"{module}.{name}")
        return placeholder_class(module, name)

    def _attribute(self, owner: Any, name: str) -> Any:
        """Protocol 2 reaches nested classes, and some Pythons enum members, through getattr."""
        if type(name) is not str:
            raise ValueError("the pickle asks for an attribute without a name")
        if not isinstance(owner, type):  # A bound method.
            self.unknown.add("builtins.getattr")
            return placeholder_class("builtins", "getattr")(owner, name)
        if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return owner[name]
        self.unknown.discard(f"{owner.__module__}.{owner.__qualname__}")
        return self.find_class(owner.__module__, f"{owner.__qualname__}.{name}")

    def persistent_load(self, pid: Any) -> Storage:
        if type(pid) is tuple and pid[0] == "module":
            raise ValueError("it holds a pickled module; save the module's state_dict() instead")
        _, kind, key, _, count, *view = pid
        if not isinstance(kind, StorageType) or not isinstance(key, str) or any(view):
            raise ValueError("it names a storage of an unknown kind")
        data = self._storage_bytes(key)
        if data is not None:
            return Storage(data, kind.dtype)
        checked_numbers((count,))
        reference = StorageRef(key, count, count * kind.dtype.itemsize)
        if self.unread.setdefault(key, reference).nbytes != reference.nbytes:
            raise ValueError(f"it gives the storage {key!r} two sizes")
        return Storage(self.unread[key], kind.dtype)

    def _check_build(self) -> None:
        check_state(*self.stack[-2:])
        if isinstance(self.stack[-2], type | enum.Enum | types.FunctionType | types.MethodType):
            raise ValueError("the pickle tries to modify a class or a function")

    def _check_call(self) -> None:
        check_call(*self.stack[-2:])

    def _check_call_with_keywords(self) -> None:
        function, args, keywords = self.stack[-3:]
        check_call(function, args)
        check_call(function, list(keywords.values()))

    def _check_tuple(self) -> None:
        """Hashing a tuple recurses without a limit, and through shared parts again and again."""
        made = self.stack[-1]
        if tuple in map(type, made):
            depth, count = 0, len(made)
            for part in made:
                if type(part) is tuple:
                    known = self._tuples.get(id(part)) or (1, len(part))
                    depth, count = max(depth, 1 + known[0]), count + known[1]
            if depth > MAX_NESTING:
                raise ValueError(_TOO_DEEP)
            if count > self._most_elements:
                raise ValueError("its tuples repeat one another absurdly often")
            self._tuples[id(made)] = (depth, count, made)

    def _load_bytearray(self) -> None:
        """The original allocates the stated length before it reads."""
        length = int.from_bytes(self.read(8), "little")
        self.stack.append(bytearray(self.read(min(length, self._most_elements))))

    def _refuse(self) -> None:
        raise ValueError("the pickle uses an opcode that Python 3 does not write")

    dispatch: ClassVar[dict[int, _Step]] = {
        **pickle._Unpickler.dispatch,
        **_guarded(_read_by_frames, pickle.FRAME),
        **_guarded(_check_build, pickle.BUILD),
        **_guarded(_check_call, pickle.REDUCE, pickle.NEWOBJ),
        **_guarded(_check_call_with_keywords, pickle.NEWOBJ_EX),
        **_guarded(_refuse, pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4),
        **_followed(_check_tuple, pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3),
        pickle.BYTEARRAY8[0]: _load_bytearray,
    }


def _check_nesting(value: Any, most_levels: int) -> None:
    """Whoever prints or copies a value recurses into it."""
    level = [value]
    seen: set[int] = set()
    for _ in range(most_levels + 1):
        fresh = {id(x): x for x in level if isinstance(x, _NESTING) and id(x) not in seen}
        if not fresh:
            return
        seen.update(fresh)
        level = gc.get_referents(*fresh.values())
    raise ValueError(_TOO_DEEP)


def unpickle(
    data: bytes, storage_bytes: StorageBytes, inert: Collection[str] = ()
) -> tuple[Any, set[str]]:
    """The value, and the names of the globals that became placeholders.

    The globals in `inert` become placeholders even if they are allowed, and are not reported.
    """
    unpickler = _ValueUnpickler(data, storage_bytes, inert)
    return unpickler.load(), unpickler.unknown


class _SkeletonUnpickler(_ValueUnpickler):
    _most_levels = MAX_NESTING + 3  # A placeholder has levels that its value, a path say, lacks.

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        # Other classes may want real tensors for their state.
        if isinstance(found, type):
            # torch allows its distributed classes on import, which must not change what is found.
            is_container = issubclass(found, dict | list | tuple)
            harmless = found is torch.Tensor or (
                is_container and not module.startswith("torch.distributed.")
            )
        else:
            harmless = not callable(found) or is_tensor_builder(found) or found == self._attribute
        return found if harmless else placeholder_class(module, name)


def unpickle_skeleton(data: bytes) -> tuple[Any, dict[str, StorageRef]]:
    """A pickle's containers, with a `TensorRef` for each tensor; and all storages that it names."""
    unpickler = _SkeletonUnpickler(data, lambda key: None)
    return unpickler.load(), unpickler.unread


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
