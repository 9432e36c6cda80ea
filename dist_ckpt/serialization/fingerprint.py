"""Digests that are equal in all processes for equal values, unlike those of pickles."""

from __future__ import annotations

import argparse
import enum
import hashlib
import io
import re
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..memory import tensor_bytes, why_not_dense
from ..storage.store import Bytes, Checksum

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def digest(pieces: Iterable[Bytes]) -> bytes:
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()[:16]


def fingerprint(value: Any) -> bytes:
    return digest([_canonical(value, frozenset()).encode(errors="backslashreplace")])


def fingerprints_by_key(value: Any, path: str = "") -> dict[str, bytes]:
    """A fingerprint for each entry, down through dicts, namespaces and lists of dicts."""
    if isinstance(value, dict) or (isinstance(value, list) and not value):
        # An empty container counts as nothing: on other ranks it may hold shards.
        value = dict(value)
        entries = [(f"{path}[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, _NAMESPACES) and vars(value):
        entries = [(f"{path}.{name}", child) for name, child in vars(value).items()]
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        entries = [(f"{path}[{position}]", child) for position, child in enumerate(value)]
    else:
        return {path: fingerprint(value)}
    found: dict[str, bytes] = {}
    for key, child in entries:
        # The limit ends the descent into a value that contains itself.
        deep = len(key) > 400 or child is value
        found |= {key: fingerprint(child)} if deep else fingerprints_by_key(child, key)
    return found


def _canonical(value: Any, parents: frozenset[int]) -> str:
    kind = type(value)
    if kind in _ATOMS or (kind in (list, tuple) and set(map(type, value)) <= _ATOMS):
        return repr(value)
    if id(value) in parents:
        return "..."
    inner = parents | {id(value)}
    parts: Iterable[object]
    if isinstance(value, torch.Tensor):
        readable = not (why_not_dense(value) or value.is_meta)
        parts = (value.dtype, value.shape, readable and Checksum.of([tensor_bytes(value)]))
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        parts = (value.dtype, value.shape, Checksum.of([value.tobytes()]))
    elif isinstance(value, np.ndarray):
        parts = [_canonical(value.tolist(), inner)]
    elif isinstance(value, io.BytesIO):
        parts = Checksum.of([value.getvalue()])
    elif isinstance(value, torch.Generator):
        parts = [_canonical(value.get_state(), inner)]
    elif isinstance(value, dict):
        parts = sorted(_canonical(item, inner) for item in value.items())
    elif isinstance(value, set | frozenset):
        parts = sorted(_canonical(item, inner) for item in value)
    elif isinstance(value, list | tuple | deque):
        parts = [_canonical(item, inner) for item in value]
    elif hasattr(value, "__dict__") and not isinstance(value, type | enum.Enum) and vars(value):
        parts = [_canonical(vars(value), inner)]
    else:
        parts = [re.sub(r" at 0x[0-9a-f]+", "", repr(value))]  # Addresses differ by process.
    return f"{kind.__qualname__}({', '.join(map(str, parts))})"
