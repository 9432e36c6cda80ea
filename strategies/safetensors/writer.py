"""Writes a safetensors file. The library of that name writes only tensors that are in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from dist_ckpt.memory import dtype_named
from dist_ckpt.planning.layout import TensorInfo
from dist_ckpt.storage.store import Bytes, FileWriter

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


def write_file(
    file: FileWriter,
    tensors: Mapping[str, TensorInfo],
    pieces: Iterable[Bytes],
    metadata: Mapping[str, str],
) -> None:
    """`pieces` are the tensors' bytes in order. Each need last only until the next is taken."""
    small = bytearray(encode_header(tensors, metadata))
    for piece in pieces:
        if len(small) + len(piece) < _BATCH_BYTES:
            small += piece
        else:
            file.write([memoryview(small), piece])
            small = bytearray()
    file.write([memoryview(small)])


def encode_header(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {METADATA: {"format": "pt", **metadata}}
    end = 0
    for key, (dtype, shape) in tensors.items():
        start, end = end, end + prod(shape) * dtype_named(dtype).itemsize
        stated = (*shape[:-1], shape[-1] * 2) if _CODES[dtype] == PACKED else shape
        entries[key] = {"dtype": _CODES[dtype], "shape": stated, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
