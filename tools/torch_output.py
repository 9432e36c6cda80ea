"""Writes one file as `torch.save` would, without having its tensors in memory.

The private torch functions named here are part of that file format.
"""

from __future__ import annotations

import codecs
import io
import pickle
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import IO, Any, cast

import torch

from .contents import ConversionPlan
from .destination import Destination
from .nested import put
from .plain import Simplifier
from .sidecars import SidecarFiles
from .source import Meter, Progress, memory_of
from .staging import Staging
from .wording import some_of

_ALIGNMENT = 64  # For torch.load(mmap=True).
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES, _FIELD_HEAD_BYTES = 30, 20, 4
# Readers other than a recent torch know only these.
_STORAGE_CLASSES = {
    torch.bool: "BoolStorage",
    torch.uint8: "ByteStorage",
    torch.int32: "IntStorage",
    torch.int64: "LongStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.float32: "FloatStorage",
}


@dataclass(eq=False)
class _Pending:
    """A tensor that is still in the source."""

    key: str


@dataclass(eq=False)
class _Storage:
    number: int
    dtype: torch.dtype
    elements: int


def write_torch(
    contents: ConversionPlan, destination: Destination, progress: Progress
) -> list[str]:
    """Returns what was left out, or stored as something else."""
    staging = Staging(destination.store, destination.file)
    destination.check(())
    destination.spare(contents.source, [destination.file])
    state, changed = _nested_state(contents)
    pickler = _Pickler(contents)
    pickler.dump(state)
    total = sum(map(contents.nbytes, contents.keys))
    data = contents.stream(contents.keys, Meter(progress, total))
    members: list[tuple[str, int, Iterable[bytes | memoryview]]] = [
        (name, len(content), [content])
        for name, content in {
            "data.pkl": pickler.file.getvalue(),
            "byteorder": b"little",
            "version": b"3\n",
        }.items()
    ]
    for number, nbytes in enumerate(map(contents.nbytes, contents.keys)):
        members.append((f"data/{number}", nbytes, _take(data, nbytes)))
    for number, tensor in enumerate(pickler.tensors, len(contents.keys)):
        members.append((f"data/{number}", tensor.nbytes, [memory_of(tensor)]))
    with staging.running():
        staging.write(destination.file, _archive(members), total, large=True)
        staging.publish(destination.file, large=True)

    by_type = defaultdict(list)
    for name, kind in changed.items():
        by_type[kind].append(name)
    lost = contents.records_lost() + SidecarFiles(contents.source, None).left_out(travel=False)
    return [
        f"The type {kind}, which torch.load refuses; stored as plain data at {some_of(names, 3)}"
        for kind, names in by_type.items()
    ] + lost


def _nested_state(contents: ConversionPlan) -> tuple[dict[Any, Any], dict[str, str]]:
    simplifier = Simplifier(contents.source.path)
    state = simplifier.simplify(contents.common)
    for name, value in contents.source.read_objects(contents.object_keys).items():
        new_name = contents.object_name(name)
        put(state, {}, (new_name,), simplifier.simplify(value, new_name), new_name)
    for key in contents.keys:
        put(state, contents.stored_common, contents.path(key), _Pending(key), key)
    return state, simplifier.changed


class _Pickler(pickle._Pickler):  # Only the Python one lets us choose how bytes are written.
    def __init__(self, contents: ConversionPlan) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=2)
        self.tensors: list[torch.Tensor] = []  # Those that were within objects and common state.
        self._contents = contents
        self._numbers = {key: number for number, key in enumerate(contents.keys)}

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, _Storage):
            return None
        if name := _STORAGE_CLASSES.get(obj.dtype):
            return "storage", getattr(torch, name), str(obj.number), "cpu", obj.elements
        nbytes = obj.elements * obj.dtype.itemsize
        return "storage", torch.UntypedStorage, str(obj.number), "cpu", nbytes

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _Pending):
            dtype, shape = self._contents.dtypes[obj.key], self._contents.source.shapes[obj.key]
            return _rebuild(self._numbers[obj.key], dtype, shape)
        if isinstance(obj, torch.Tensor):
            self.tensors.append(obj.detach().resolve_conj().resolve_neg().contiguous())
            return _rebuild(len(self._numbers) + len(self.tensors) - 1, obj.dtype, tuple(obj.shape))
        if type(obj) is bytes and not obj:  # torch.load refuses the usual call of bytes().
            return codecs.encode, ("", "latin1")
        return NotImplemented


def _rebuild(
    number: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> tuple[Any, tuple[Any, ...]]:
    strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
    hooks: OrderedDict[str, Any] = OrderedDict()
    args = (_Storage(number, dtype, prod(shape)), 0, shape, strides, False, hooks)
    if dtype in _STORAGE_CLASSES:
        return torch._utils._rebuild_tensor_v2, args
    return torch._utils._rebuild_tensor_v3, (*args, dtype)


def _take(pieces: Iterator[memoryview], nbytes: int) -> Iterator[memoryview]:
    while nbytes:
        piece = next(pieces)
        nbytes -= len(piece)
        yield piece


class _Outlet(io.RawIOBase):
    """Holds what zipfile writes by reference, until it is taken."""

    def __init__(self) -> None:
        self.written = 0
        self._pieces: list[bytes | memoryview] = []

    def write(self, data: Any) -> int:
        self._pieces.append(data)
        self.written += len(data)
        return len(data)

    def take(self) -> list[bytes | memoryview]:
        pieces, self._pieces = self._pieces, []
        return pieces


def _archive(
    members: Iterable[tuple[str, int, Iterable[bytes | memoryview]]],
) -> Iterator[bytes | memoryview]:
    outlet = _Outlet()
    with zipfile.ZipFile(cast(IO[bytes], outlet), "w") as archive:
        for name, nbytes, pieces in members:
            info = zipfile.ZipInfo(f"archive/{name}")
            is_large = nbytes >= zipfile.ZIP64_LIMIT
            header = _LOCAL_HEADER_BYTES + len(info.filename) + _ZIP64_FIELD_BYTES * is_large
            padding = -(outlet.written + header + _FIELD_HEAD_BYTES) % _ALIGNMENT
            info.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            with archive.open(info, "w", force_zip64=is_large) as member:
                for piece in pieces:
                    member.write(piece)
                    yield from outlet.take()
            info.extra = b""  # The directory needs no padding.
    yield from outlet.take()
