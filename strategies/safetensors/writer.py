"""Writes a safetensors file. The library of that name writes only tensors that are in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from math import inf, prod
from typing import Any

from dist_ckpt.plugins.toolkit import (
    Bytes,
    FileWriter,
    Store,
    TensorInfo,
    dtype_named,
    publish_file,
)

from .header import ABOUT_THE_FILE, DTYPES, METADATA, PACKED

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_BATCH_BYTES = 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")  # A header is UTF-8, which has none.


def can_hold(key: str, info: TensorInfo) -> bool:
    code = _CODES.get(info.dtype)
    is_name = key != METADATA and not _SURROGATE.search(key)
    return is_name and code is not None and (code != PACKED or bool(info.shape))


def can_hold_metadata(name: object, text: object) -> bool:
    is_text = all(type(part) is str and not _SURROGATE.search(part) for part in (name, text))
    return is_text and name not in ABOUT_THE_FILE


def divide(sizes: Mapping[str, int], limit: int, enough: float = inf) -> list[list[str]]:
    """The keys of each file. One ends before it would pass `limit`, or once it has `enough`."""
    groups: list[list[str]] = [[]]
    used = 0
    for key, size in sizes.items():
        if groups[-1] and (used + size > limit or used >= enough):
            groups.append([])
            used = 0
        groups[-1].append(key)
        used += size
    return groups


def publish_tensors(
    store: Store,
    name: str,
    tensors: Mapping[str, TensorInfo],
    pieces: Callable[[list[str]], Iterable[Bytes]],
    metadata: Mapping[str, str],
    owner: str = "",
) -> None:
    """`pieces` gives the bytes of keys in order. Each need last only until the next is taken."""
    # Larger elements go first, so that every tensor is aligned without padding.
    keys = sorted(tensors, key=lambda key: -dtype_named(tensors[key].dtype).itemsize)

    def write(file: FileWriter) -> None:
        small = bytearray(encode_header({key: tensors[key] for key in keys}, metadata))
        for piece in pieces(keys):
            if len(small) + len(piece) < _BATCH_BYTES:
                small += piece
            else:
                file.write([memoryview(small), piece])
                small = bytearray()
        file.write([memoryview(small)])

    publish_file(store, name, write, sum(map(_nbytes, tensors.values())), owner=owner)


def _nbytes(info: TensorInfo) -> int:
    return prod(info.shape) * dtype_named(info.dtype).itemsize


def encode_header(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {METADATA: {"format": "pt", **metadata}}
    end = 0
    for key, (dtype, shape) in tensors.items():
        start, end = end, end + _nbytes(tensors[key])
        stated = (*shape[:-1], shape[-1] * 2) if _CODES[dtype] == PACKED else shape
        entries[key] = {"dtype": _CODES[dtype], "shape": stated, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
