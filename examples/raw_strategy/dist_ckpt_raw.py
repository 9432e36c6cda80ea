"""A whole strategy: each chunk is a file of raw bytes, and the index is JSON."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from typing import Any

from dist_ckpt import (
    Box,
    CheckpointCorruptError,
    CheckpointReader,
    LoadShardedStrategy,
    ReadJob,
    SaveShardedStrategy,
    SaveSummary,
    Store,
    StrategyAction,
    TensorChunk,
    TensorInfo,
    WriteJob,
    register_default_strategy,
)

Entry = dict[str, Any]


class RawSaveStrategy(SaveShardedStrategy):
    def write(self, job: WriteJob) -> list[Entry]:
        entries = []
        for number, chunk in enumerate([*job.tensors, *job.objects]):
            # Keys can hold any character, so they stay out of file names.
            name, crc = f"{job.rank}-{number}.bin", 0
            with job.store.create(name) as file:
                for piece in chunk.pieces():
                    file.write([piece])
                    crc = zlib.crc32(piece, crc)
            box = chunk.box if isinstance(chunk, TensorChunk) else None
            entries.append({"key": chunk.key, "box": box, "file": name, "crc": crc})
        return entries

    def build_index(self, summary: SaveSummary) -> bytes:
        entries = [entry for receipt in summary.receipts for entry in receipt]
        return json.dumps({"tensors": summary.tensors, "entries": entries}).encode()


class RawReader(CheckpointReader):
    def __init__(self, store: Store, index: Entry) -> None:
        self._store = store
        self._objects = {entry["key"]: entry for entry in index["entries"] if not entry["box"]}
        self._chunks: dict[str, list[Entry]] = defaultdict(list)
        for entry in index["entries"]:
            if entry["box"]:
                self._chunks[entry["key"]].append(entry)
        tensors = {
            key: TensorInfo(dtype, tuple(shape)) for key, (dtype, shape) in index["tensors"].items()
        }
        super().__init__(tensors, self._objects.keys())

    def chunks(self, key: str) -> list[Box]:
        return [Box(*map(tuple, entry["box"])) for entry in self._chunks[key]]

    def read(self, job: ReadJob) -> None:
        for read in job.tensors:
            read.fill(self._fetch(self._chunks[read.key][read.chunk_index], job.verify))
        for wanted in job.objects:
            wanted.fill(self._fetch(self._objects[wanted.key], job.verify))

    def _fetch(self, entry: Entry, verify: bool) -> bytes:
        try:
            data = self._store.read_bytes(entry["file"])
        except CheckpointCorruptError as error:
            raise CheckpointCorruptError(f"{error}; it holds {entry['key']!r}") from error
        if verify and zlib.crc32(data) != entry["crc"]:
            path = self._store.path(entry["file"])
            raise CheckpointCorruptError(f"{entry['key']!r} in {path} fails its checksum")
        return data


class RawLoadStrategy(LoadShardedStrategy):
    def open(self, store: Store, index: bytes) -> RawReader:
        return RawReader(store, json.loads(index))


def register() -> None:
    register_default_strategy(StrategyAction.SAVE_SHARDED, "raw", 1, RawSaveStrategy("raw", 1))
    register_default_strategy(StrategyAction.LOAD_SHARDED, "raw", 1, RawLoadStrategy("raw", 1))
