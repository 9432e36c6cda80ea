"""The header of a safetensors file. The library of that name reads only local, whole files."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from dist_ckpt.plugins.toolkit import (
    MAX_JSON_BYTES,
    Blob,
    Box,
    CheckpointCorruptError,
    CheckpointingException,
    Store,
    check_fields,
    checked_numbers,
    checked_shape,
    dtype_named,
    parse_json,
    parsing,
    runtime,
)

METADATA = "__metadata__"
PACKED = "F4"  # safetensors counts its values, and torch the pairs.
DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    PACKED: "float4_e2m1fn_x2",
}
_SHARDING = "DCP_SHARDING_INFO"
ABOUT_THE_FILE = {"format", "DCP_VERSION", _SHARDING}


class Entry(NamedTuple):
    dtype: str
    box: Box  # Its offsets are zero unless DCP wrote it.
    blob: Blob


class Header:
    """Of the safetensors data that runs from `start` to the end of a file."""

    def __init__(self, store: Store, name: str, start: int = 0) -> None:
        self.name = name
        self.size = store.existing_size(name)
        self.entries: dict[str, Entry] = {}
        self._path = store.path(name)
        with parsing(self._path):
            prefix = store.read_bytes(name, start, 8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise ValueError("it is a Git LFS pointer; run git lfs pull")
            if length > MAX_JSON_BYTES:
                raise ValueError(f"its header claims {length} bytes, over {MAX_JSON_BYTES}")
            text = store.read_bytes(name, start + 8, length)
        with parsing(self._path), runtime.pausing_collector():
            fields = parse_json(text)
            check_fields(fields, {METADATA: dict | None})
            about = fields.pop(METADATA, None) or {}
            check_fields(about, {str: str}, METADATA)
            check_fields(fields, {str: {"dtype": str, "shape": [int], "data_offsets": (int, int)}})
            self.metadata = {k: v for k, v in about.items() if k not in ABOUT_THE_FILE}
            sharding = parse_json(about[_SHARDING]) if _SHARDING in about else None
            check_fields(sharding or {}, {str: {"saved_offsets": list}})
            self.has_offsets = sharding is not None
            end = start + 8 + length
            for key, entry in fields.items():
                offsets = None if sharding is None else sharding[key]["saved_offsets"]
                self.entries[key] = self._entry(key, entry, offsets, end)
            for blob in sorted(entry.blob for entry in self.entries.values()):
                if blob.offset != end:
                    raise ValueError("its tensors overlap, or leave a gap")
                end += blob.size
        if end != self.size:
            raise CheckpointCorruptError(
                f"{self._path} has {self.size} bytes, but its header describes {end}"
                + ("; it is truncated" if end > self.size else "")
            )

    def keys(self) -> Collection[str]:
        return self.entries

    def _entry(self, key: str, fields: Any, offsets: Any, data_start: int) -> Entry:
        if (stated := fields["dtype"]) not in DTYPES:
            raise CheckpointingException(
                f"{key!r} in {self._path} has the dtype {stated!r:.40}, which torch lacks"
            )
        box, nbytes = _form(stated, *fields["shape"])
        if nbytes is None:
            raise ValueError(f"the last axis of {key!r} does not hold whole bytes")
        begin, end = fields["data_offsets"]
        if end - begin != nbytes:
            raise ValueError(f"the bytes of {key!r} do not fit its shape {box.sizes}")
        if offsets is not None:
            box = Box(checked_numbers(offsets), box.sizes)
            if len(box.offsets) != len(box.sizes):
                raise ValueError(f"the offsets of {key!r} do not fit its shape {box.sizes}")
        return Entry(DTYPES[stated], box, Blob(self.name, data_start + begin, nbytes))


@lru_cache(maxsize=4096)
def _form(stated: str, *sizes: int) -> tuple[Box, int | None]:
    """The box of such a tensor and its bytes, which most tensors share with many others."""
    shape = checked_shape(sizes)
    if stated == PACKED:
        if not shape or shape[-1] % 2:
            return Box.whole(shape), None
        shape = (*shape[:-1], shape[-1] // 2)
    return Box.whole(shape), prod(shape) * dtype_named(DTYPES[stated]).itemsize
