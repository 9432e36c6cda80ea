"""The one list of globals that a checkpoint's pickles may use. Nothing is ever imported for it."""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import sys
import types
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from ..memory import find_dtype
from ..storage.fields import check_fields
from .placeholder import Placeholder, placeholder_class
from .references import StorageRef, TensorRef


class StorageType(NamedTuple):
    dtype: torch.dtype


class Storage(NamedTuple):
    data: torch.Tensor | StorageRef  # The bytes, or what stands for them.
    dtype: torch.dtype


SUBCLASS_BUILDER = "torch._tensor._rebuild_from_type_v2"
STORAGE_TYPES = {
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QUInt4x2Storage": torch.uint8,
    "QUInt2x4Storage": torch.uint8,
    "QInt32Storage": torch.int32,
}


def _tensor_v3(
    storage: Storage,
    offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    hooks: object,
    dtype: torch.dtype,
    flags: dict[str, bool] | None = None,
) -> torch.Tensor | TensorRef:
    if flags is not None:
        check_fields(flags, {str: bool}, "a tensor's metadata")
    conj, neg = bool(flags and flags.get("conj")), bool(flags and flags.get("neg"))
    if isinstance(storage.data, StorageRef):
        return TensorRef(storage.data, dtype, offset, tuple(size), tuple(stride), conj, neg)
    # The same limits hold for a tensor that is read at once.
    TensorRef(StorageRef("", 0, len(storage.data)), dtype, offset, size, stride, conj, neg)
    if 0 in size:
        tensor = torch.empty(size, dtype=dtype, device="cpu")
    else:
        whole = len(storage.data) - len(storage.data) % dtype.itemsize
        tensor = storage.data[:whole].view(dtype).as_strided(size, stride, offset)
    if conj:
        tensor = tensor.conj()
    if neg:
        tensor = tensor.neg()
    return tensor.detach().requires_grad_(requires_grad)


def _tensor_v1(storage: Storage, offset: int, size: Any, stride: Any) -> torch.Tensor | TensorRef:
    return _tensor_v2(storage, offset, size, stride, False, None)


def _tensor_v2(storage: Storage, *args: Any) -> torch.Tensor | TensorRef:
    offset, size, stride, requires_grad, hooks, *flags = args
    return _tensor_v3(storage, offset, size, stride, requires_grad, hooks, storage.dtype, *flags)


def _with_attributes(value: Any, attributes: Any) -> Any:
    if isinstance(value, torch.Tensor) and isinstance(attributes, dict):
        vars(value).update(attributes)
    return value


def _parameter(data: Any, requires_grad: bool, hooks: object, attributes: Any = None) -> Any:
    if not isinstance(data, torch.Tensor):
        return data
    return _with_attributes(torch.nn.Parameter(data, requires_grad), attributes)


def _tensor_of_type(rebuild: Callable[..., Any], kind: Any, args: Any, attributes: Any) -> Any:
    check_call(rebuild, args)
    value = rebuild(*args)
    if isinstance(value, Placeholder):  # A wrapper, such as a DTensor: its data are its attributes.
        return placeholder_class(*SUBCLASS_BUILDER.rsplit(".", 1))(rebuild, kind, args, attributes)
    if type(value) is torch.Tensor and kind is not torch.Tensor and issubclass(kind, torch.Tensor):
        value = value.as_subclass(kind)
    return _with_attributes(value, attributes)


def _empty_array(kind: Any, shape: object, dtype: object) -> Any:
    return np.empty(0, np.uint8).view(kind) if issubclass(kind, np.ndarray) else kind()


def _numpy_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0] if data else dtype.type()


def _array_from_buffer(data: bytes, dtype: np.dtype[Any], shape: Any, order: Any) -> Any:
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order)


def _latin1(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise ValueError(f"bytes are never pickled as {encoding!r}")
    return text.encode("latin1")


def check_call(function: Any, args: Any) -> None:
    """Some classes may be named, but must not be called as a hostile pickle would call them."""
    # Given a buffer and the object dtype, ndarray would take any bytes for pointers.
    if function is np.ndarray or function is torch.Tensor:
        raise ValueError(f"{function.__name__} may be named, but not called")
    if not isinstance(args, tuple | list):  # Such as a range, which may have no end in sight.
        raise ValueError("the pickle passes arguments that are no tuple")
    if function is bytes or function is bytearray:
        is_unfilled = any(isinstance(arg, int) for arg in args)
    else:
        is_unfilled = range in map(type, args)
    if is_unfilled:
        raise ValueError("the pickle asks for memory that its own bytes do not fill")
    if isinstance(function, type) and function in _VALUE_CLASSES:
        # These would expand a view, a huge exponent or a much repeated container.
        kinds = _VALUE_CLASSES[function]
        if not all(type(arg) in kinds for arg in args) or (
            function is fractions.Fraction and any("e" in str(arg).lower() for arg in args)
        ):
            raise ValueError(f"the pickle calls {function.__name__} as no pickler does")


def check_state(target: Any, state: Any) -> None:
    """numpy trusts its pickles, and would follow pointers that they make up."""
    if isinstance(target, np.ndarray):
        *_, shape, dtype, _, data = state
        if dtype.hasobject and (type(data) is not list or len(data) != prod(shape)):
            raise ValueError("an array of objects does not have the stated number of them")
    elif isinstance(target, np.dtype):
        _, _, subarray, names, fields, itemsize, _, flags, *_ = state
        sound = target if subarray is None else np.dtype(subarray)
        if names is not None:
            formats, offsets = ([fields[name][part] for name in names] for part in (0, 1))
            layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
            sound = np.dtype(layout)  # type: ignore[call-overload]
        if (flags ^ sound.flags) & _POINTER_FLAGS or itemsize not in (-1, sound.itemsize):
            raise ValueError("a numpy dtype contradicts itself")


_POINTER_FLAGS = 0b111  # NPY_ITEM_REFCOUNT, NPY_LIST_PICKLE and NPY_ITEM_IS_POINTER
_CLASSES: tuple[type, ...] = (
    *(bool, int, float, complex, str, bytes, bytearray),
    *(list, tuple, dict, set, frozenset, range, slice),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, argparse.Namespace, types.SimpleNamespace, io.BytesIO),
    *(torch.Size, torch.device, torch.Generator, torch.Tensor, np.dtype, np.ndarray),
)
# What picklers pass to the classes that convert or iterate over their arguments.
_VALUE_CLASSES: dict[type, tuple[type, ...]] = {
    **dict.fromkeys((bool, int, float, str, list, tuple, dict), ()),
    **dict.fromkeys((bytes, bytearray), (bytes, str)),
    **dict.fromkeys((set, frozenset, collections.OrderedDict, torch.Size), (list, tuple)),
    collections.deque: (list, tuple, int, type(None)),
    collections.Counter: (dict,),
    fractions.Fraction: (int, str),
}
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_NUMPY_CORES = ("numpy.core", "numpy._core")

_ALLOWED: dict[str, Any] = {
    **{f"{kind.__module__}.{kind.__name__}": kind for kind in _CLASSES},
    **{f"{m}.{kind.__name__}": kind for m in ("pathlib", "pathlib._local") for kind in _PATHS},
    **{f"numpy.{kind.__name__}": kind for kind in set(np.sctypeDict.values())},
    **{f"{core}.multiarray._reconstruct": _empty_array for core in _NUMPY_CORES},
    **{f"{core}.multiarray.scalar": _numpy_scalar for core in _NUMPY_CORES},
    **{f"{core}.numeric._frombuffer": _array_from_buffer for core in _NUMPY_CORES},
    **{f"torch.{name}": StorageType(dtype) for name, dtype in STORAGE_TYPES.items()},
    "_codecs.encode": _latin1,
    "torch.storage.UntypedStorage": StorageType(torch.uint8),
    "torch._utils._rebuild_tensor": _tensor_v1,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    SUBCLASS_BUILDER: _tensor_of_type,
}


def is_tensor_builder(function: object) -> bool:
    builders = (_tensor_v1, _tensor_v2, _tensor_v3, _parameter, _tensor_of_type)
    return any(function is builder for builder in builders)


def resolve(module: str, name: str) -> Any | None:
    """What a pickle gets for a global; None if it is not allowed."""
    full_name = f"{module}.{name}"
    if full_name in _ALLOWED:
        return _ALLOWED[full_name]
    if module == "torch" and (dtype := find_dtype(name)):
        return dtype
    for entry in torch.serialization.get_safe_globals():
        value, alias = entry if isinstance(entry, tuple) else (entry, None)
        if full_name == (alias or f"{value.__module__}.{value.__qualname__}"):
            return value
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr, which lets lazy modules import things.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, enum.EnumMeta) and len(found) else None
