"""How large and how deep metadata may be. `docs/reading.md` states these limits."""

from __future__ import annotations

import json
from math import prod
from typing import Any

from ..errors import CheckpointCorruptError
from ..geometry import Box, Shape, within_bounds
from ..storage.store import Store

MAX_PICKLE_BYTES = 2 << 30
MAX_JSON_BYTES = 100_000_000  # The limit of the safetensors library.
MAX_INFLATED_BYTES = 1 << 30
MAX_NESTING = 200
MAX_KEY_LENGTH = 4096
MAX_LIST_GAPS = 1 << 20
MAX_AXES = 64
MAX_CUT_AXES = 12  # The check of a tensor's cover visits each corner of a chunk.
MAX_ELEMENTS = 1 << 48


def limited_size(store: Store, name: str, limit: int) -> int:
    size = store.existing_size(name)
    if size > limit:
        raise CheckpointCorruptError(
            f"{store.path(name)} has {size} bytes, and the limit for such a file is {limit}"
        )
    return size


def read_limited(store: Store, name: str, limit: int) -> bytes:
    return store.read_bytes(name, 0, limited_size(store, name, limit))


def parse_json(text: bytes | str) -> dict[str, Any]:
    """A JSON object. Raises ValueError on damage, so use it under `parsing`."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("its JSON repeats a name")
    return value


def checked_numbers(values: Any) -> Shape:
    """Offsets, strides or lengths."""
    if not isinstance(values, tuple | list) or len(values) > MAX_AXES:
        raise ValueError(f"a shape is not a list of at most {MAX_AXES} numbers")
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 62:
            raise ValueError("a size or an offset is not a whole number from 0 to 2**62")
    return tuple(values)


def checked_shape(values: Any) -> Shape:
    shape = checked_numbers(values)
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"the shape {shape} is beyond the limit of {MAX_ELEMENTS} elements")
    return shape


def check_chunk(key: str, box: Box, shape: Shape) -> None:
    if not within_bounds(box, shape):
        raise ValueError(f"chunk {box} of {key!r} does not lie in its shape {shape}")
    if len(shape) > MAX_CUT_AXES and sum(map(int.__ne__, box.sizes, shape)) > MAX_CUT_AXES:
        raise ValueError(f"{key!r} is cut along more than {MAX_CUT_AXES} axes")
