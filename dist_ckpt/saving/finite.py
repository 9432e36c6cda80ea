"""Looks for NaN and infinity in the bytes that a rank is about to write. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import NotFiniteError, abridge
from ..plugins.writing import TensorChunk
from ..storage.store import Bytes

_AT_ONCE = 1 << 16  # Elements, so that the masked copy stays in the CPU's cache.

# The width of a number in bytes, a mask, and what the mask leaves of one that is not finite.
_HALF, _SINGLE = (2, 0x7C00, 0x7C00), (4, 0x7F80_0000, 0x7F80_0000)
_DOUBLE = (8, 0x7FF0 << 48, 0x7FF0 << 48)
_PATTERNS = {
    "float16": _HALF,
    "float32": _SINGLE,
    "float64": _DOUBLE,
    "complex32": _HALF,
    "complex64": _SINGLE,
    "complex128": _DOUBLE,
    "bfloat16": (2, 0x7F80, 0x7F80),
    "float8_e5m2": (1, 0x7C, 0x7C),
    "float8_e4m3fn": (1, 0x7F, 0x7F),
    "float8_e5m2fnuz": (1, 0xFF, 0x80),
    "float8_e4m3fnuz": (1, 0xFF, 0x80),
    "float8_e8m0fnu": (1, 0xFF, 0xFF),
}


class FiniteCheck(NamedTuple):
    buffers: Collection[str]  # The keys that are exempt.
    plain: Mapping[str, tuple[str, str]]  # Members of the common state: each one's key and dtype.

    def run(
        self, chunks: Sequence[TensorChunk], common: Mapping[str, Any], alive: Callable[[], object]
    ) -> None:
        def is_finite(dtype: str, pieces: Iterable[Bytes]) -> bool:
            alive()
            return dtype not in _PATTERNS or all(_is_finite(own, dtype) for own in pieces)

        keys = [
            chunk.key
            for chunk in chunks
            if chunk.key not in self.buffers and not is_finite(chunk.info.dtype, chunk.pieces())
        ]
        for name, (key, dtype) in self.plain.items():
            data = common[name]
            if not is_finite(dtype, [data] if isinstance(data, memoryview) else data.pieces()):
                keys.append(key)
        if keys:
            raise NotFiniteError(
                f"There is NaN or infinity in {abridge([*map(repr, dict.fromkeys(keys))])}, so "
                "require_finite refuses this step. Earlier steps stay; restore one of them"
            )


def _is_finite(data: Bytes, dtype: str) -> bool:
    width, mask, pattern = _PATTERNS[dtype]
    bits = np.frombuffer(data, f"u{width}")
    parts = (bits[start : start + _AT_ONCE] for start in range(0, len(bits), _AT_ONCE))
    return not any(((part & bits.dtype.type(mask)) == pattern).any() for part in parts)
