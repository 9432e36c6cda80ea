"""Reads the Zarr v2 checkpoints that Megatron-Core wrote up to 0.15."""

from __future__ import annotations

import io
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dist_ckpt.plugins.toolkit import (
    COMMON_PT,
    MEGATRON_JSON,
    Box,
    CheckpointCorruptError,
    Decoder,
    Extent,
    ForeignReader,
    ObjectRead,
    ReadJob,
    Store,
    TensorInfo,
    encode_as_loaded,
    open_range,
    parsing,
    run_parallel,
    size_of,
)

from .arrays import library
from .index import LARGEST_CHUNK_BYTES
from .megatron_files import ZARRAY, Listing, OldArray
from .reader import ChunkReads, cells, reads_by_chunk


class MegatronZarrReader(ForeignReader):
    def __init__(self, store: Store, thread_count: int) -> None:
        self._store = store
        self._thread_count = thread_count
        self._listing = Listing(store, thread_count)
        self._arrays = self._listing.arrays
        self._grids = {key: array.grid for key, array in self._arrays.items()}
        self._checked_keys: set[str] = set()
        tensors = {key: TensorInfo(a.dtype, a.grid.shape) for key, a in self._arrays.items()}
        super().__init__(tensors, self._listing.objects)

    def array_paths(self) -> dict[str, str]:
        return {key: self._store.path(key) for key in self._arrays}

    def chunks(self, key: str) -> Sequence[Box]:
        array = self._arrays[key]
        # The files must bear out the stated shape before any memory is set aside for it.
        if key not in self._checked_keys and array.grid.size:
            for number in range(array.grid.size):
                if array.chunk_name(number) not in array.chunk_names:
                    path = self._store.path(self._file(key, number))
                    raise CheckpointCorruptError(f"{path} is missing; it holds {key!r}")
            self._check_size(key, 0)
            self._checked_keys.add(key)
        return cells(array.grid)

    def files(self) -> Mapping[str, int]:
        sizes = dict.fromkeys([MEGATRON_JSON, COMMON_PT, *self._listing.objects.values()], 1)
        for key, array in self._arrays.items():
            sizes[f"{key}/{ZARRAY}"] = 1
            # Every chunk of a sound array, and no endless list for an absurd one.
            for number in range(min(array.grid.size, len(array.chunk_names) + 1000)):
                sizes[self._file(key, number)] = array.chunk_bytes if array.is_raw else 1
        return sizes

    def data_files(self) -> Collection[str]:
        return self._listing.own_folders

    def audit(self) -> list[str]:
        chunks = [(key, number) for key in self._arrays for number in range(len(self.chunks(key)))]
        run_parallel(lambda chunk: self._check_size(*chunk), chunks, self._thread_count)
        return [
            "Megatron's zarr format has no checksums for tensors: every chunk is there, but its "
            "values cannot be verified",
            "It has no index either, so a tensor or an object that is gone altogether goes "
            "unnoticed",
        ]

    def read(self, job: ReadJob) -> None:
        wanted = reads_by_chunk(job.tensors, self._grids)
        run_parallel(lambda chunk: self._check_size(*chunk[:2]), wanted, self._thread_count)
        ranges = job._ranges(self._store, self._thread_count)
        for key, number, reads in wanted:
            if self._arrays[key].is_raw:
                extent = Extent(key, self._file(key, number), 0, self._arrays[key].chunk_bytes)
                ranges.add(extent, [s for read in reads for s in read.slabs(0, ranges.slab_bytes)])
            else:
                self._read_encoded((key, number, reads))
        ranges.read()
        run_parallel(
            lambda read: self._read_object(read, job.verify), job.objects, self._thread_count
        )

    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        file = open_range(self._store, COMMON_PT)
        common: dict[Any, Any] = decoder.decode(file, self._store.path(COMMON_PT))
        return common

    def _file(self, key: str, number: int) -> str:
        return f"{key}/{self._arrays[key].chunk_name(number)}"

    def _check_size(self, key: str, number: int) -> None:
        array, name = self._arrays[key], self._file(key, number)
        size = size_of(self._store, name, key)
        if size != array.chunk_bytes if array.is_raw else array.chunk_bytes > LARGEST_CHUNK_BYTES:
            raise CheckpointCorruptError(
                f"{self._store.path(name)} has {size} bytes, but {ZARRAY} gives a chunk of "
                f"{key!r} {array.chunk_bytes}"
            )

    def _read_encoded(self, chunk: ChunkReads) -> None:
        key, number, reads = chunk
        name = self._file(key, number)
        file = self._store.read_bytes(name)
        with parsing(f"{key!r} in {self._store.path(name)}"):
            values = _decode(self._arrays[key], file)
        for read in reads:
            read.fill(values)

    def _read_object(self, wanted: ObjectRead, verify: bool) -> None:
        name = self._listing.objects[wanted.key]
        file, path = io.BytesIO(self._store.read_bytes(name)), self._store.path(name)
        value = Decoder(verify=verify).decode(file, f"The object {wanted.key!r} in {path}")
        # The core takes an object as torch_dist stores it, in a list.
        wanted.fill(b"".join(encode_as_loaded([value]).archive()), path)


def _decode(array: OldArray, file: bytes) -> memoryview:
    """Tensorstore undoes any compressor and order, knows bfloat16, and refuses short data."""
    tensorstore = library("tensorstore")
    fields = {name: array.fields[name] for name in ("chunks", "compressor", "dtype", "order")}
    fields |= {"zarr_format": 2, "shape": array.grid.chunk, "filters": None, "fill_value": None}
    memory = tensorstore.KvStore.open("memory://").result()
    memory[ZARRAY], memory[array.chunk_name(0)] = json.dumps(fields), file
    values = tensorstore.open({"driver": "zarr"}, kvstore=memory).result().read().result()
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
