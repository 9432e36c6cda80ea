"""Reads the tensors of `torch.save` files by range."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dist_ckpt.plugins.toolkit import (
    BlobReader,
    Box,
    Decoder,
    ForeignReader,
    Path,
    ReadJob,
    Store,
    TensorInfo,
    TensorRef,
    View,
    find_cover_fault,
)

from ..foreign.weight_map import FileSet
from .parts import PLAIN, Held
from .saved_file import SavedFile


class Chunk(NamedTuple):
    box: Box
    data: TensorRef
    file: SavedFile


class Whole(NamedTuple):
    """A tensor whose chunks hold each element once."""

    info: TensorInfo
    chunks: Sequence[Chunk]


class TorchSaveReader(ForeignReader):
    """`found` has each tensor, or what it is if it cannot be read."""

    def __init__(
        self,
        blobs: BlobReader,
        files: Collection[SavedFile],
        other_names: Collection[str],
        found: Mapping[str, Whole | str],
        paths: Mapping[str, Path],
    ) -> None:
        self._blobs, self._files, self._other_names = blobs, files, other_names
        self._whole = {key: entry for key, entry in found.items() if isinstance(entry, Whole)}
        self._boxes = {key: [c.box for c in entry.chunks] for key, entry in self._whole.items()}
        super().__init__({key: entry.info for key, entry in self._whole.items()}, ())
        self.key_paths = {key: paths[key] for key in self._whole}
        self.unsupported = {
            k: f"it is {what}" for k, what in found.items() if isinstance(what, str)
        }

    def files(self) -> Mapping[str, int]:
        sizes = {file.name: file.container.size for file in self._files}
        return dict.fromkeys(self._other_names, 0) | sizes

    def chunks(self, key: str) -> Sequence[Box]:
        return self._boxes[key]

    def read(self, job: ReadJob) -> None:
        chunks = [self._whole[read.key].chunks[read.chunk_index] for read in job.tensors]
        storages: dict[SavedFile, set[str]] = defaultdict(set)
        for _, data, file in chunks:
            storages[file].add(data.storage.key)
        for file, keys in storages.items():
            file.container.find(keys, self._blobs.ranges(job))
        wanted = (
            (file.container.blobs[data.storage.key], View.of(data), read)
            for (_, data, file), read in zip(chunks, job.tensors, strict=True)
        )
        self._blobs.read(wanted, job)

    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        parts = [file.read_common(decoder, self._blobs) for file in self._files]
        return parts[0] if len(parts) == 1 else {k: v for part in parts for k, v in part.items()}

    def audit(self) -> list[str]:
        return [
            f"{file.name} was saved without checksums, so altered values cannot be detected"
            for file in self._files
            if not file.container.has_checksums
        ]


def open_saved(store: Store, name: str, indexed: bool) -> TorchSaveReader:
    """One file, or those of an index."""
    opened = FileSet(store, name, indexed, partial(SavedFile, store))
    found = {key: _alone(file, file.held[key]) for key, file in opened.owners.items()}
    paths = {key: file.paths[key] for key, file in opened.owners.items()}
    return TorchSaveReader(BlobReader(store), list(opened.files.values()), [name], found, paths)


def _alone(file: SavedFile, held: Held | str) -> Whole | str:
    if isinstance(held, str):
        return held
    whole = Box.whole(held.info.shape)
    if held.kind != PLAIN and whole.volume and find_cover_fault(whole, [p.box for p in held.parts]):
        return (
            f"a {held.kind} of shape {held.info.shape}, of which {file.name} holds only one rank's "
            "part; give the folder with all ranks' files, under the names of verl or accelerate, "
            "or as rank0.pt, rank1.pt and so on"
        )
    return Whole(held.info, [Chunk(*part, file) for part in held.parts])
