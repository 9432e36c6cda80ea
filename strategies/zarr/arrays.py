"""One stored array: its files, its `zarr.json`, and its codecs, which are the libraries' own."""

from __future__ import annotations

import hashlib
import importlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dist_ckpt.plugins.toolkit import Bytes, CheckpointingException

from .grid import Grid

GROUP = "arrays"
DOCUMENT = "zarr.json"
CRC32C_BYTES = 4

# Written while the checksums' passes have it in the CPU's cache.
_PIECE_BYTES = 1 << 20
_STANDARD_TYPES = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}
# Extensions of Zarr v3 that tensorstore knows under torch's names, and zarr-python not at all.
_EXTENSION_TYPES = {
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}
# Zarr reserves names that begin with "__", and tensorstore those that end with ".__lock".
_PLAIN_NAME = re.compile(r"(?!__|.*\.__)\w[\w.-]{0,199}(?<!\.)", re.ASCII)


class Array(NamedTuple):
    key: str
    name: str  # Within GROUP.
    dtype: str
    itemsize: int
    grid: Grid
    zstd_level: int | None

    @property
    def folder(self) -> str:
        return f"{GROUP}/{self.name}"

    @property
    def document_file(self) -> str:
        return f"{self.folder}/{DOCUMENT}"

    @property
    def chunk_bytes(self) -> int:
        return prod(self.grid.chunk) * self.itemsize

    def chunk_file(self, number: int) -> str:
        return ".".join([f"{self.folder}/c", *map(str, self.grid.position(number))])

    def document(self) -> bytes:
        fields = _array_fields(self.dtype, self.itemsize, self.grid, self.zstd_level)
        attributes = {"key": self.key, "torch_dtype": self.dtype}
        return json.dumps(fields | {"attributes": attributes}).encode()

    def encode(self, values: np.ndarray) -> Iterator[Bytes]:
        """The file of a chunk in pieces that stay valid, given its values with their padding."""
        numcodecs = library("numcodecs")
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if self.zstd_level is not None:
            data = np.frombuffer(numcodecs.Zstd(self.zstd_level).encode(data), np.uint8)
        # The codec's own `encode` would copy the whole chunk to append these four bytes.
        crc = 0
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            crc = numcodecs.CRC32C.checksum(piece, crc)
            yield piece.data
        yield crc.to_bytes(CRC32C_BYTES, "little")

    def decompress(self, file: memoryview) -> memoryview:
        values = np.zeros(self.chunk_bytes, np.uint8)
        library("numcodecs").Zstd().decode(file[:-CRC32C_BYTES], values)
        return values.data


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise CheckpointingException(
            f'The zarr strategy needs {name} for this ({error}): pip install "dist_ckpt[zarr]"'
        ) from error


def array_names(keys: Collection[str]) -> dict[str, str]:
    """For each key, a name that every file system, URL and Zarr library takes as it is."""
    # Some file systems ignore case.
    spellings = Counter([DOCUMENT, *(key.lower() for key in keys)])

    def name(key: str) -> str:
        if _PLAIN_NAME.fullmatch(key) and spellings[key.lower()] == 1:
            return key
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9]+', '_', key)[:100]}~{digest[:16]}"

    return {key: name(key) for key in keys}


def group_document() -> bytes:
    return json.dumps(library("zarr").create_group({}, zarr_format=3).metadata.to_dict()).encode()


@lru_cache(maxsize=1024)
def _array_fields(dtype: str, itemsize: int, grid: Grid, zstd_level: int | None) -> dict[str, Any]:
    zarr = library("zarr")
    compression = [] if zstd_level is None else [zarr.codecs.ZstdCodec(level=zstd_level)]
    array = zarr.create_array(
        {},
        shape=grid.shape,
        chunks=grid.chunk,
        dtype=dtype if dtype in _STANDARD_TYPES else f"uint{8 * itemsize}",
        serializer=zarr.codecs.BytesCodec(endian="little"),
        compressors=[*compression, zarr.codecs.Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        zarr_format=3,
    )
    fields: dict[str, Any] = array.metadata.to_dict()
    if dtype in _EXTENSION_TYPES:
        fields |= {"data_type": dtype, "fill_value": "0x" + "00" * itemsize}
    return fields
