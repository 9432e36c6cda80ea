"""What a conversion carries over: the chosen values, under their new names and dtypes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from math import prod
from typing import Any

import torch

from dist_ckpt import CheckpointingException
from dist_ckpt.memory import copy_values, dtype_name, find_dtype, tensor_bytes
from dist_ckpt.state.kinds import ABSENT, follow

from .carried_notes import CarriedNotes
from .nested_paths import put, renamed_path, replaced
from .selection import Filter, array_key, new_names
from .sidecars import SidecarFiles, files_beside
from .source import Meter, Piece, Source, is_numeric
from .wording import abridge, counted

_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_ELEMENTS_AT_ONCE = 1 << 18


def float_dtype(given: str | torch.dtype) -> torch.dtype:
    name = str(given).strip().lower().removeprefix("torch.")
    dtype = find_dtype(_ALIASES.get(name, name))
    if dtype is None or not dtype.is_floating_point or not is_numeric(dtype):
        raise CheckpointingException(
            f"--dtype must be a floating-point dtype such as bfloat16 or float32, not {given!r}"
        )
    return dtype


class ConversionPlan:
    """All mappings go by the source's keys."""

    def __init__(
        self,
        source: Source,
        chosen: Filter,
        rename: Mapping[str, str],
        dtype: torch.dtype | None,
        sidecars: SidecarFiles | None = None,
    ) -> None:
        self.source = source
        self.cast_to = dtype
        self._chosen = chosen
        self.keys = [key for key in source.shapes if chosen.accepts(source.name(key))]
        self.sharded_keys = [key for key in self.keys if key not in source.plain]
        unsupported = {key: why for key, why in source.unsupported.items() if chosen.accepts(key)}
        self.notes = CarriedNotes(source, chosen)
        self.object_keys = [key for key in source.object_keys if chosen.accepts(key)]
        self.stored_common = source.read_common()
        self.common = chosen.prune(self.stored_common)
        chosen.require_all_used()
        _refuse(unsupported, source.path)
        source.require_cover(self.keys)
        named = [*self.keys, *map(array_key, self.object_keys), *self.notes.keys]
        self.names = self.notes.following(new_names(dict.fromkeys(named), rename))
        self.dtypes = {key: source.dtypes[key] for key in self.keys}
        for key, stored in self.dtypes.items():
            is_float = stored.is_floating_point and is_numeric(stored)
            if dtype is not None and is_float and key not in self.notes.inner:
                self.dtypes[key] = dtype
        self.sidecars = sidecars or files_beside(source, dtype)
        self.overflowed: dict[str, None] = {}

    def nbytes(self, *keys: str) -> int:
        return sum(prod(self.source.shapes[key]) * self.dtypes[key].itemsize for key in keys)

    def object_name(self, unique_key: str) -> str:
        key = array_key(unique_key)
        return self.names[key] + unique_key[len(key) :]

    def path(self, key: str) -> tuple[Any, ...]:
        """Where a tensor belongs in a nested state. One that is renamed goes to the top."""
        name = self.names[key]
        return self.source.key_paths.get(key, (name,)) if name == key else (name,)

    def common_with_tensors(self) -> dict[Any, Any]:
        """The chosen common state, with its plain tensors in memory and in their places."""
        if not self.source.plain:
            return self.common
        stored = self.source.read_common(whole=True)
        in_place, wanted = {}, {}
        for key, path in self.source.plain.items():
            in_place[path] = ABSENT
            if key in self.dtypes:
                tensor = self._cast_whole(key, follow(stored, path))
                if self.names[key] == key:
                    in_place[path] = tensor
                wanted[key] = (
                    path if self.names[key] == key else renamed_path(path, self.names[key]),
                    tensor,
                )
        common = self._chosen.prune(replaced(stored, in_place))
        for key, (path, tensor) in wanted.items():
            if follow(common, path) is not tensor:  # Renamed, or chosen from within a list.
                put(common, stored, path, tensor, key)
        return common

    def _cast_whole(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == self.dtypes[key]:
            return tensor
        out = torch.empty(tensor.shape, dtype=self.dtypes[key], device="cpu")
        if tensor.numel():
            self.cast(key, tensor.detach(), out)
        if isinstance(tensor, torch.nn.Parameter):
            out = torch.nn.Parameter(out)
        vars(out).update(vars(tensor))
        return out.requires_grad_(tensor.requires_grad)

    def records_lost(self) -> list[str]:
        """For a target that has no place for metrics and notes."""
        metrics = self.source.metrics
        lost = [f"The metrics: {abridge(metrics)}"] if metrics else []
        return lost + self.notes.lost(self.names, carried=False)

    def nesting_lost(self, keys: Iterable[str]) -> list[str]:
        """For a target that knows these tensors by key alone."""
        nested = [key for key in keys if len(self.path(key)) > 1]
        if not nested:
            return []
        return [f"The nesting of {counted(len(nested), 'tensor')}; keys such as {nested[0]} remain"]

    def cast(self, key: str, values: torch.Tensor, out: torch.Tensor) -> None:
        may_overflow = values.dtype != out.dtype and key not in self.overflowed
        if may_overflow and _overflows(values, out.dtype):
            self.overflowed[key] = None
        copy_values(out, values)

    def stream(self, keys: Iterable[str], meter: Meter) -> Iterator[memoryview]:
        """The new bytes of whole tensors, in parts that last until the next is taken."""
        source, scratch = self.source, self.source.new_buffer()
        pieces = (p for key in keys for p in self.split(source.whole(key)))
        for (key, _), values in source.stream(pieces):
            result, dtype = values, self.dtypes[key]
            if values.dtype != dtype:
                result = scratch[: values.numel() * dtype.itemsize].view(dtype).view(values.shape)
                self.cast(key, values, result)
            meter.advance(result.nbytes)
            yield tensor_bytes(result)

    def split(self, piece: Piece) -> Iterator[Piece]:
        return self.source.split(piece, self.dtypes[piece.key].itemsize)

    def cast_notes(self, overflowed: Iterable[str]) -> list[str]:
        if self.cast_to is None:
            return []
        name, keys = dtype_name(self.cast_to), dict.fromkeys(overflowed)
        changed = sum(dtype != self.source.dtypes[key] for key, dtype in self.dtypes.items())
        notes = [f"Cast {counted(changed, 'floating-point tensor')} to {name}"]
        if kept := self.notes.inner.keys() & self.dtypes.keys():
            notes.append(
                f"The inner tensors of subclasses keep their dtypes: {abridge(sorted(kept), 3)}"
            )
        if keys:
            notes.append(f"Values beyond the range of {name} were lost in {abridge(keys)}")
        return notes


def _refuse(unsupported: Mapping[str, str], path: str) -> None:
    if unsupported:
        first = next(iter(unsupported))
        raise CheckpointingException(
            f"{path} holds unsupported values: {abridge(list(map(repr, unsupported)))}. As for "
            f"{first!r}, {unsupported[first]}. `convert --exclude` writes the rest without them"
        )


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> bool:
    if (limit := _limit(values.dtype, dtype)) is None:
        return False
    for part in values.reshape(-1).split(_ELEMENTS_AT_ONCE):
        wide = part.float() if part.itemsize == 1 else part
        low, high = map(float, wide.aminmax())
        within = -limit <= low and high <= limit  # Not so if there is a NaN.
        if not within and bool(((wide.double().abs() > limit) & wide.isfinite()).any()):
            return True
    return False


@cache
def _limit(stored: torch.dtype, target: torch.dtype) -> float | None:
    """None if the ranges are about the same, as those of float32 and bfloat16 are."""
    limit = torch.finfo(target).max
    return limit if limit < torch.finfo(stored).max / 2 else None
