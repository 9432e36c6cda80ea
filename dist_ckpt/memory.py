"""Tensors as bytes: raw views where the memory allows it, exact copies where it does not."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from .errors import CheckpointingException, abridge
from .geometry import Box, Shape, flat_span, row_major_strides, split_by_volume
from .subclasses import PLAIN_TYPES as PLAIN_TYPES
from .subclasses import dense_copy, plain_view

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SINGLE_PRECISION = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def find_dtype(name: str) -> torch.dtype | None:
    return _DTYPES.get(name)


def dtype_named(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise CheckpointingException(f"This torch has no dtype {name!r}; upgrade torch")
    return _DTYPES[name]


def why_not_dense(tensor: torch.Tensor) -> str | None:
    """What keeps a tensor from being an array of bytes, and the way out."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "it is sparse or nested; use to_dense() or store its parts"
    if tensor.is_quantized:
        return "it is quantized; store int_repr() and the scale"
    if type(tensor) not in PLAIN_TYPES and hasattr(tensor, "device_mesh"):
        return "it is a DTensor, which can stand only in a state dict's dicts and lists"
    return None


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether the tensor's own memory is its values in row-major order on the CPU."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.is_cpu and tensor.is_contiguous()
    return is_plain and not (tensor.is_conj() or tensor.is_neg())


def is_dense(tensor: torch.Tensor) -> bool:
    """As `is_raw` for a plain tensor, on any device."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def axes_in_memory(tensor: torch.Tensor) -> list[int] | None:
    """The order of axes in which the tensor is contiguous, if there is one."""
    order = list(range(tensor.ndim))
    if tensor.is_contiguous():
        return order
    order.sort(key=tensor.stride, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None


def raw_memory(tensor: torch.Tensor) -> memoryview | None:
    if not is_raw(tensor):
        return None
    # Not through numpy(), which would make the storage non-resizable for good and break FSDP.
    array: Any = _byte_array(tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B") if len(array) else memoryview(bytearray())


@cache
def _byte_array(length: int) -> Any:
    return ctypes.c_ubyte * length


def allocate(nbytes: int, *, pinned: bool = False) -> tuple[torch.Tensor, memoryview]:
    """Fresh CPU memory, as a tensor of bytes and as a buffer."""
    tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return tensor, raw_memory(tensor) or memoryview(bytearray())


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """An integer view where there is one: the rarer dtypes have no copy or fill kernels."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_complex() or tensor.is_neg():
        return tensor
    return tensor.view(INTEGERS[tensor.itemsize])


def copy_values(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_` for every dtype, for parameters and for inference tensors."""
    with torch.inference_mode():
        if target.dtype == source.dtype:
            target_bits, source_bits = as_bits(target), as_bits(source)
            if target_bits.dtype == source_bits.dtype:
                target, source = target_bits, source_bits
        target.copy_(source)


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> None:
    """Our threads do not use the caller's streams, so work queued on either must end first."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        which = [] if device.type == "mps" else [device]  # There is only one.
        torch.get_device_module(device).synchronize(*which)


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The nearest dtype that the device has. MPS has no double precision."""
    return _SINGLE_PRECISION.get(dtype, dtype) if device.type == "mps" else dtype


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on that device, or where it is if the device lacks its dtype."""
    return tensor.to(device) if dtype_on(device, tensor.dtype) == tensor.dtype else tensor


class ShardMemory:
    """A local tensor that holds one box of a global tensor. An opaque one can only be read."""

    __slots__ = ("_memory", "box", "tensor")

    def __init__(self, tensor: torch.Tensor, box: Box) -> None:
        if type(tensor) not in PLAIN_TYPES and (view := plain_view(tensor)) is not None:
            tensor = view
        self.tensor = tensor
        self.box = box
        self._memory = raw_memory(tensor)

    def view(self, region: Box) -> torch.Tensor:
        """The region, with all axes of the global tensor."""
        is_plain = type(self.tensor) in PLAIN_TYPES
        whole = self.tensor.detach() if is_plain else dense_copy(self.tensor)
        if whole.shape != self.box.sizes:
            whole = whole.view(self.box.sizes)
        return whole if region == self.box else whole[region.slices_in(self.box)]

    def memory(self, region: Box) -> memoryview | None:
        """The region's bytes in place, if they lie in one piece on the CPU."""
        if self._memory is None or region == self.box:
            return self._memory
        start, length = flat_span(region, self.box)
        if length != region.volume:
            return None
        return self._memory[start * self.tensor.itemsize : (start + length) * self.tensor.itemsize]

    def take_rows(self, region: Box, data: memoryview, outer: Shape) -> bool:
        """Copy a region out of bytes that are laid out as `outer`, if its memory is plain.

        Through numpy, since torch takes several times as long to set up a small copy.
        """
        if self._memory is None:
            return False
        shape, item, source, target, start = _row_copy(
            region, self.box, outer, self.tensor.itemsize
        )
        rows = np.ndarray(shape, item, data, 0, source)
        np.ndarray(shape, item, self._memory, start, target)[...] = rows
        return True

    def staged(self, region: Box, max_bytes: int) -> Iterator[memoryview]:
        """The region's bytes, copied piece by piece through one buffer."""

        values = self.view(region)

        def fill(part: Box, target: torch.Tensor) -> None:
            copy_values(target, values[part.slices_in(region)])

        yield from stage(fill, values.dtype, region, max_bytes)

    def on_cuda(self, region: Box) -> torch.Tensor | None:
        """The region as a view, if that is of a plain CUDA tensor."""
        if not (self.tensor.is_cuda and type(self.tensor) in PLAIN_TYPES):
            return None
        is_whole = region == self.box and self.tensor.shape == region.sizes
        return self.tensor if is_whole else self.view(region)

    def zero(self) -> None:
        with torch.inference_mode():
            as_bits(self.tensor.detach()).zero_()


@lru_cache(maxsize=4096)
def _row_copy(
    region: Box, box: Box, outer: Shape, itemsize: int
) -> tuple[Shape, np.dtype[Any], Shape, Shape, int]:
    """The shape, row type, both strides and start of a copy in which a row is one element."""
    source, target = (
        tuple(stride * itemsize for stride in row_major_strides(shape)[:-1])
        for shape in (outer, box.sizes)
    )
    row = np.dtype((np.void, prod(region.sizes[-1:]) * itemsize))
    return region.sizes[:-1], row, source, target, flat_span(region, box)[0] * itemsize


def stage(
    fill: Callable[[Box, torch.Tensor], object],
    dtype: torch.dtype,
    region: Box,
    max_bytes: int,
) -> Iterator[memoryview]:
    """The bytes of a region, as `fill` puts one part after another into the same buffer."""
    capacity = max(1, min(max_bytes // dtype.itemsize, region.volume))
    buffer, memory = allocate(capacity * dtype.itemsize)
    for part in split_by_volume(region, capacity):
        nbytes = part.volume * dtype.itemsize
        fill(part, buffer[:nbytes].view(dtype).view(part.sizes))
        yield memory[:nbytes]


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """A whole tensor's values in row-major order, without a copy if possible."""
    memory = raw_memory(tensor)
    if memory is None:
        buffer, memory = allocate(tensor.numel() * tensor.itemsize)
        if len(memory):
            copy_values(buffer.view(tensor.dtype).view(tensor.shape), tensor.detach())
    return memory


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return np.array_equal(
        np.frombuffer(tensor_bytes(a), np.uint8), np.frombuffer(tensor_bytes(b), np.uint8)
    )


class Cast(NamedTuple):
    key: str
    source: torch.dtype
    target: torch.dtype


def cast_warnings(casts: Iterable[Cast]) -> list[str]:
    lossy = {
        f"{key!r} ({dtype_name(source)} to {dtype_name(target)})": None
        for key, source, target in casts
        if not cast_is_exact(source, target)
    }
    return [f"Precision is lost in casting {abridge(lossy)}"] if lossy else []


@cache
def cast_is_exact(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `target` can hold every value of `source`."""
    if source in (target, torch.bool):
        return True
    if target is torch.bool or (source.is_complex and not target.is_complex):
        return False
    source, target = source.to_real(), target.to_real()
    if source.is_floating_point:
        if not target.is_floating_point:
            return False
        old, new = torch.finfo(source), torch.finfo(target)
        return new.eps <= old.eps and new.max >= old.max and new.tiny <= old.tiny
    low, high = torch.iinfo(source).min, torch.iinfo(source).max
    if target.is_floating_point:
        return max(high, -low) <= 2 / torch.finfo(target).eps
    return torch.iinfo(target).min <= low and high <= torch.iinfo(target).max


@cache
def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    opaque = ("bits", "float4", "qint", "quint")
    narrow = {f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)}
    names = (dtype_name(source), dtype_name(target))
    return source == target or not any(name.startswith(opaque) or name in narrow for name in names)
