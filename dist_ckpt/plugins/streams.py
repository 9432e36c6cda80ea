"""Compressed bytes, which can only be read forwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from zlib_ng import zlib_ng

from ..errors import CheckpointingException
from ..storage.store import FileRange, Store

ZSTD, DEFLATE = "stream.zstd/1", "deflate"

PIECE_BYTES = 512 << 10


class Layer(NamedTuple):
    """A compressed range of a file, or of what the layer before it decompresses to."""

    method: str
    offset: int
    length: int


class Readable(Protocol):
    def read(self, size: int, /) -> bytes:
        """Up to `size` bytes; none only at the end."""


def open_stream(store: Store, file: str, layers: Sequence[Layer]) -> Readable:
    stream: Readable = FileRange(store, file, layers[0].offset, layers[0].length)
    for depth, (method, offset, _) in enumerate(layers):
        if depth:
            skip(stream, offset)
        stream = _Inflater(stream) if method == DEFLATE else _zstd(stream, store.path(file))
    return stream


def read_some(stream: Readable, limit: int) -> bytes:
    piece = stream.read(min(limit, PIECE_BYTES))
    if not piece:
        raise ValueError("the compressed data ends early")
    return piece


def skip(stream: Readable, count: int) -> None:
    while count:
        count -= len(read_some(stream, count))


def _zstd(source: Readable, path: str) -> Readable:
    try:
        import zstandard
    except ImportError:
        raise CheckpointingException(
            f"{path} is compressed with zstd; run: pip install 'dist_ckpt[zstd]'"
        ) from None
    decompressor = zstandard.ZstdDecompressor()
    return decompressor.stream_reader(source, PIECE_BYTES, read_across_frames=True)  # type: ignore[arg-type]


class _Inflater:
    def __init__(self, source: Readable) -> None:
        self._source = source
        self._state = zlib_ng.decompressobj(wbits=-15)

    def read(self, size: int, /) -> bytes:
        while not self._state.eof:
            pending = self._state.unconsumed_tail or self._source.read(PIECE_BYTES)
            if (piece := self._state.decompress(pending, size)) or not pending:
                return piece
        return b""
