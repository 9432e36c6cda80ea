"""Finds the Zarr v2 arrays and the objects in a checkpoint of Megatron-Core, which has no index."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dist_ckpt.plugins.toolkit import (
    COMMON_PT,
    MEGATRON_JSON,
    CheckpointCorruptError,
    CheckpointingException,
    Store,
    check_fields,
    object_name,
    parse_object_name,
    parsing,
    run_parallel,
    save_folders,
)

from .grid import Grid
from .index import checked_grid

ZARRAY = ".zarray"

_LOCKS = ".sync"
_CHUNK_NAME = re.compile(r"\d+(\.\d+)*", re.ASCII)
_OBJECT_FILE = re.compile(r"shard_((?:\d+\.)*\d+)?_((?:\d+\.)*\d+)?\.pt", re.ASCII)
_NUMPY_TYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)")
_DEEPEST = 32
_LONGEST_DOCUMENT = 1 << 20
_FIELDS = {
    "zarr_format": int,
    "dtype": str,
    "order": str,
    "compressor": dict | None,
    "filters": list | None,
    "dimension_separator": str | None,
}


class OldArray(NamedTuple):
    dtype: str  # As torch names it.
    itemsize: int
    grid: Grid
    fields: dict[str, Any]  # Its `.zarray`.
    chunk_names: set[str]  # Those that are there.

    @property
    def chunk_bytes(self) -> int:
        return prod(self.grid.chunk) * self.itemsize

    @property
    def is_raw(self) -> bool:
        """Whether a chunk is its little-endian values in row-major order, as Megatron's are."""
        fields = self.fields
        return (fields["compressor"], fields["order"]) == (None, "C") and fields["dtype"][0] != ">"

    def chunk_name(self, number: int) -> str:
        return ".".join(map(str, self.grid.position(number))) or "0"


class Listing:
    """What a walk through the checkpoint's folders finds.

    Attributes:
        arrays: By key, which is also the array's folder.
        objects: The file of each object, by `unique_key`.
        own_folders: The top-level folders that hold nothing but the checkpoint's files.
    """

    def __init__(self, store: Store, thread_count: int) -> None:
        self._store = store
        self._arrays: dict[str, OldArray] = {}
        self._objects: dict[str, str] = {}
        tops = sorted(set(store.list()) - {COMMON_PT, MEGATRON_JSON, *save_folders(store)})
        are_own = run_parallel(self._visit, tops, thread_count)
        self.own_folders = [top for top, is_own in zip(tops, are_own, strict=True) if is_own]
        self.arrays = dict(sorted(self._arrays.items()))
        self.objects = dict(sorted(self._objects.items()))

    def _visit(self, folder: str) -> bool:
        """Whether it is a folder with nothing but the checkpoint's files."""
        store = self._store
        if folder.count("/") > _DEEPEST:
            raise CheckpointCorruptError(f"{store.path(folder)} is nested absurdly deep")
        names = set(store.list(folder))
        if MEGATRON_JSON in names:  # Another checkpoint.
            return False
        chunks = set(filter(_CHUNK_NAME.fullmatch, names))
        objects = set(filter(_OBJECT_FILE.fullmatch, names))
        size = store.size(f"{folder}/{ZARRAY}") if ZARRAY in names else None
        is_locks = folder.endswith(_LOCKS) and not size
        if size is not None and not is_locks:
            array = self._arrays[folder] = _read_array(store, folder, size, chunks)
            # Only a name outside the grid can be the folder of a longer key, such as "a/7".
            outside = {name for name in chunks if not _is_in_grid(name, array.grid)}
            for name in sorted(outside):
                if store.size(f"{folder}/{name}") is not None:
                    raise CheckpointCorruptError(
                        f"{store.path(f'{folder}/{name}')} lies outside the shape that {ZARRAY} "
                        f"gives {folder!r}"
                    )
            chunks = chunks - outside
        else:
            chunks = {name for name in chunks if store.size(f"{folder}/{name}") is not None}
            if not is_locks and any(not name.strip("0.") for name in chunks):
                raise CheckpointCorruptError(
                    f"{store.path(f'{folder}/{ZARRAY}')} is missing; it describes {folder!r}. "
                    "To load the rest, move that folder away"
                )
            chunks = chunks if is_locks else set()
        self._objects.update(_name_objects(folder, objects))
        others = sorted(names - chunks - objects - {ZARRAY})
        return all([bool(names), *(self._visit(f"{folder}/{name}") for name in others)])


def _read_array(store: Store, key: str, size: int, chunk_names: set[str]) -> OldArray:
    name = f"{key}/{ZARRAY}"
    with parsing(store.path(name)):
        fields = json.loads(store.read_bytes(name, 0, min(size, _LONGEST_DOCUMENT)))
        check_fields(fields, _FIELDS)
        compressors = [] if fields["compressor"] is None else [fields["compressor"]]
        check_fields(compressors + (fields.get("filters") or []), [{"id": str}], "a codec")
        grid, stored = checked_grid(fields["shape"], fields["chunks"]), fields["dtype"]
        understood = {
            "zarr_format": fields["zarr_format"] == 2,
            "dtype": stored == "bfloat16" or _NUMPY_TYPE.fullmatch(stored),
            "order": fields["order"] in ("C", "F"),
            "filters": not fields.get("filters"),
            "dimension_separator": fields.get("dimension_separator") in (None, "."),
        }
    for field, is_understood in understood.items():
        if not is_understood:
            raise CheckpointingException(
                f"{store.path(name)} has {field} {fields[field]!r}, which Megatron does not write "
                "and dist_ckpt does not read"
            )
    if stored == "bfloat16":
        return OldArray(stored, 2, grid, fields, chunk_names)
    return OldArray(np.dtype(stored).name, np.dtype(stored).itemsize, grid, fields, chunk_names)


def _is_in_grid(name: str, grid: Grid) -> bool:
    position, counts = name.split("."), grid.counts or (1,)
    return len(position) == len(counts) and all(map(int.__lt__, map(int, position), counts))


def _name_objects(key: str, files: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The `unique_key` and the path of each object file in a folder."""
    cut_short = defaultdict(list)
    for file in files:
        name = f"{key}/{file.removesuffix('.pt')}"
        if parse_object_name(name):
            yield name, f"{key}/{file}"
        # Before 0.8, ".pt" took the place of the global shape's last length.
        elif parsed := parse_object_name(f"{name}.0"):
            cut_short[parsed[2][:-1]].append((parsed[1], file))
    for shape, found in cut_short.items():
        last = 1 + max(offsets[-1] for offsets, _ in found)
        for offsets, file in found:
            yield object_name(key, offsets, (*shape, last)), f"{key}/{file}"
