"""Reads tensors by range from one or several safetensors files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from dist_ckpt.plugins.toolkit import (
    CONTENT_METADATA,
    Blob,
    BlobReader,
    Box,
    CheckpointCorruptError,
    Decoder,
    ForeignReader,
    ReadJob,
    Store,
    TensorInfo,
    View,
    check_chunk,
    checked_shape,
    parsing,
    runtime,
)

from ..foreign.weight_map import FileSet, open_files
from .header import Entry, Header

_NO_CHECKSUMS = "safetensors files have no checksums, so altered values cannot be detected"
_INFERRED = (
    "These shards record no global shapes, so the loss of the last ranks' files cannot be detected"
)


def open_weights(store: Store, name: str, indexed: bool) -> SafetensorsReader:
    found = FileSet(store, name, indexed, partial(Header, store))
    entries = ((key, header.entries[key]) for key, header in found.owners.items())
    return SafetensorsReader(store, found.files.values(), entries, {name: 0}, [_NO_CHECKSUMS])


def open_shards(store: Store, names: Sequence[str]) -> SafetensorsReader:
    headers = open_files(store, names, partial(Header, store)).values()
    for header in headers:
        if not header.has_offsets:
            raise CheckpointCorruptError(f"{store.path(header.name)} has no offsets for its shards")
    entries = (pair for header in headers for pair in header.entries.items())
    return SafetensorsReader(store, headers, entries, {}, [_NO_CHECKSUMS, _INFERRED])


class SafetensorsReader(ForeignReader):
    def __init__(
        self,
        store: Store,
        headers: Collection[Header],
        entries: Iterable[tuple[str, Entry]],
        other_files: Mapping[str, int],
        notes: list[str],
    ) -> None:
        self._blobs = BlobReader(store)
        self._files = {**other_files, **{header.name: header.size for header in headers}}
        self._metadata = {key: text for header in headers for key, text in header.metadata.items()}
        self._notes = notes
        parts: dict[str, list[Entry]] = defaultdict(list)
        with runtime.pausing_collector():
            for key, entry in entries:
                parts[key].append(entry)
            with parsing(store.path()):
                tensors = {key: _whole(key, held) for key, held in parts.items()}
            # Of replicas, one is enough.
            self._chunks: dict[str, dict[Box, Blob]] = {
                key: {entry.box: entry.blob for entry in reversed(held) if entry.blob.size}
                for key, held in parts.items()
            }
            same: dict[tuple[Box, ...], tuple[Box, ...]] = {}  # Spares the matching comparisons.
            self._boxes = {
                key: same.setdefault(boxes := tuple(held), boxes)
                for key, held in self._chunks.items()
            }
        super().__init__(tensors, ())

    def files(self) -> Mapping[str, int]:
        return self._files

    def chunks(self, key: str) -> Sequence[Box]:
        return self._boxes[key]

    def read(self, job: ReadJob) -> None:
        chunks, view = self._chunks, View()
        self._blobs.read(((chunks[read.key][read.chunk], view, read) for read in job.tensors), job)

    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        return {CONTENT_METADATA: dict(self._metadata)} if self._metadata else {}

    def audit(self) -> list[str]:
        return list(self._notes)


def _whole(key: str, parts: Sequence[Entry]) -> TensorInfo:
    """The smallest tensor that holds all parts."""
    if len(parts) == 1 and not any((box := parts[0].box).offsets):
        return TensorInfo(parts[0].dtype, box.sizes)
    if len({(part.dtype, len(part.box.sizes)) for part in parts}) > 1:
        raise ValueError(f"its files disagree on the dtype or the axes of {key!r}")
    # An empty shard's offset may lie beyond the end, so it counts only if all are empty.
    boxes = [part.box for part in parts if part.blob.size] or [part.box for part in parts]
    ends = ([start + size for start, size in zip(*box, strict=True)] for box in boxes)
    shape = checked_shape([max(axis) for axis in zip(*ends, strict=True)])
    for box in boxes:
        check_chunk(key, box, shape)
    return TensorInfo(parts[0].dtype, shape)
