"""Lays out one file as `torch.save` would, without having its tensors in memory."""

from __future__ import annotations

import codecs
import io
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from dist_ckpt.plugins.toolkit import (
    PICKLE,
    STORAGE_TYPES,
    Bytes,
    CheckpointLayoutError,
    Members,
    RestoringPickler,
    Shape,
    Source,
    rebuild_tensor_v2,
    rebuild_tensor_v3,
    row_major_strides,
    unpickle_skeleton,
)

from .saved_file import tensors_by_key

# Readers other than a recent torch know only these, and no untyped storage.
_PORTABLE = {
    STORAGE_TYPES[f"{kind}Storage"]: getattr(torch, f"{kind}Storage")
    for kind in ("Bool", "Byte", "Int", "Long", "Half", "BFloat16", "Float")
}


@dataclass(eq=False)
class Deferred:
    """Stands for a tensor whose bytes are the next pieces of `stream`, which several may share."""

    dtype: torch.dtype
    shape: Shape
    stream: Iterator[Bytes]

    def __len__(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def memory(self) -> None:
        return None

    def pieces(self) -> Iterator[Bytes]:
        left = len(self)
        while left:
            piece = next(self.stream)
            left -= len(piece)
            yield piece


class _StorageId(tuple[Any, ...]):
    """How the pickle refers to a member of the archive."""


def archive_members(state: Any, deferred: Sequence[Deferred]) -> Members:
    """For `write_archive`, which takes the bytes of the `deferred` in `state` in this order."""
    file = io.BytesIO()
    pickler = _PortablePickler(file, deferred)
    pickler.dump(state)
    pickled = file.getvalue()
    try:  # As the reader will.
        tensors_by_key(unpickle_skeleton(pickled)[0], pickled, "the output")
    except ValueError as error:
        raise CheckpointLayoutError(
            f"The output could not be read again: {error}. Use --rename or --exclude, or "
            "another format"
        ) from error
    data: list[Source] = [*deferred, *pickler.storages.values()]
    return {PICKLE: pickled, **{f"data/{n}": own for n, own in enumerate(data)}}


class _PortablePickler(RestoringPickler):
    def __init__(self, file: io.BytesIO, deferred: Sequence[Deferred]) -> None:
        super().__init__(file, protocol=2)
        self.storages = {}
        self._numbers = {tensor: number for number, tensor in enumerate(deferred)}

    @staticmethod
    def persistent_id(obj: Any) -> Any:
        return tuple(obj) if isinstance(obj, _StorageId) else None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is bytes and not obj:  # torch.load refuses the usual call of bytes().
            return codecs.encode, ("", "latin1")
        if not isinstance(obj, Deferred | torch.Tensor):
            return NotImplemented
        shape, dtype = tuple(obj.shape), obj.dtype
        if isinstance(obj, Deferred):
            number = self._numbers[obj]
        else:
            number = len(self._numbers) + int(self._storage(obj.detach(), shape, dtype).key)
        kind = _PORTABLE.get(dtype, torch.UntypedStorage)
        length = prod(shape) * (1 if dtype in _PORTABLE else dtype.itemsize)
        storage = _StorageId(("storage", kind, str(number), "cpu", length))
        hooks: OrderedDict[str, Any] = OrderedDict()
        args = (storage, 0, shape, row_major_strides(shape), False, hooks)
        if dtype in _PORTABLE:
            return rebuild_tensor_v2, args
        return rebuild_tensor_v3, (*args, dtype)
