"""Reads a folder with one `torch.save` file for each rank as one checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dist_ckpt.plugins.toolkit import (
    BlobReader,
    Box,
    CheckpointCorruptError,
    CheckpointingException,
    Decoder,
    Path,
    Store,
    abridge,
    find_cover_fault,
    fingerprints_by_key,
    parsing,
)

from ..foreign.weight_map import open_files
from .parts import Held
from .rank_files import EXTRA_STATE, RankSet
from .reader import Chunk, TorchSaveReader, Whole
from .saved_file import SavedFile

# Each replica has statistics of its own, and as under DDP the first one's count.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_OWN_FILE = "open a rank's file by its name to read that rank's"


class RankFilesReader(TorchSaveReader):
    def __init__(self, store: Store, sets: Sequence[RankSet]) -> None:
        self._store, self._sets, self._blobs = store, sets, BlobReader(store)
        self._opened: dict[str, SavedFile] = {}
        self._spares: list[
            tuple[str, Chunk, Chunk]
        ] = []  # Copies not read, each with the one read.
        found: dict[str, Whole | str] = {}
        paths: dict[str, Path] = {}
        for files in sets:
            self._open(files)
            holders = defaultdict(list)
            for file in self._files_of(files):
                for key in file.held:
                    holders[key].append(file)
            for own_key, held_by in holders.items():
                prefix = (files.section,) if files.section else ()
                key = ".".join((*prefix, own_key))
                if key in found:
                    raise CheckpointingException(
                        f"The model in {store.path()} has the key {key!r}, which is also that of a "
                        f"tensor in {held_by[0].name}; move those files to another folder"
                    )
                found[key] = self._join(key, [(f, f.held[own_key]) for f in held_by], files)
                paths[key] = (*prefix, *held_by[0].paths[own_key])
        missing = [name for files in sets for name in files.missing]
        super().__init__(self._blobs, list(self._opened.values()), missing, found, paths)

    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        common: dict[Any, Any] = {}
        for files in self._sets:
            opened = self._files_of(files)
            if files.section == EXTRA_STATE:  # Each rank's own, such as its random state.
                values = [file.read_common(decoder, self._blobs) for file in opened]
                part = dict(zip(files.names, values, strict=True))
            else:
                part = self._merged(opened, decoder)
            if part:
                common = _union(common, {files.section: part} if files.section else part)
        return common

    def audit(self) -> list[str]:
        differing: dict[str, None] = {}
        checked = set()
        for key, spare, used in self._spares:
            if (spare.file, spare.data.storage) not in checked:
                checked.add((spare.file, spare.data.storage))
                self._check(key, spare)
            if key in self.tensors and not self._are_equal(key, spare, used):
                differing[repr(key)] = None
        for files in self._sets:
            if files.section != EXTRA_STATE:
                differing |= dict.fromkeys(self._differing_values(files))
        notes = super().audit()
        if differing:
            notes.append(f"Ranks saved different {abridge(differing)}; the lowest rank's is read")
        return notes

    def _open(self, files: RankSet) -> None:
        store, keyed = self._store, files.section != EXTRA_STATE
        names = list(files.names.values())
        self._opened |= open_files(store, names, lambda name: SavedFile(store, name, keyed=keyed))
        if files.missing and keyed:
            # Only a tensor that is spread over all ranks tells what the others' files held.
            held = (entry for file in self._files_of(files) for entry in file.held.values())
            ranks = max((entry.ranks for entry in held if isinstance(entry, Held)), default=0)
            if ranks < len(names) + len(files.missing):
                raise CheckpointCorruptError(
                    f"{store.path()} lacks {abridge(files.missing, 3)}: the save never finished, "
                    "or files were left out when it was copied"
                )

    def _files_of(self, files: RankSet) -> list[SavedFile]:
        return [self._opened[name] for name in files.names.values()]

    def _join(
        self, key: str, copies: Sequence[tuple[SavedFile, Held | str]], files: RankSet
    ) -> Whole | str:
        holders: list[tuple[SavedFile, Held]] = []
        for file, held in copies:
            if isinstance(held, str):
                return held
            holders.append((file, held))
        first_file, (kind, info, *_) = holders[0]
        chunks: dict[Box, Chunk] = {}
        places: dict[Box, set[object]] = defaultdict(set)
        for file, held in holders:
            if (held.kind, held.info) != (kind, info):
                return (
                    f"a {kind} of {info.dtype} {info.shape} in {first_file.name}, but a "
                    f"{held.kind} of {held.info.dtype} {held.info.shape} in {file.name}; "
                    + _OWN_FILE
                )
            for part in held.parts:
                chunk = Chunk(*part, file)
                if (used := chunks.setdefault(part.box, chunk)) is not chunk:
                    self._spares.append((key, chunk, used))
                    # Only a mesh says that two ranks hold the same. Without one they may be the
                    # flat shards of FSDP1, other experts, or other stages of a pipeline.
                    is_replica = held.coordinate not in places[part.box] or key.endswith(
                        _STATISTICS
                    )
                    if not is_replica and not self._are_equal(key, chunk, used):
                        return (
                            f"a {kind} with other values in {file.name} than in {used.file.name}, "
                            f"and nothing says how they make one tensor; {_OWN_FILE}"
                        )
                places[part.box].add(held.coordinate)
        whole = Box.whole(info.shape)
        if whole.volume and (fault := find_cover_fault(whole, list(chunks))):
            if fault.holders:
                return (
                    f"a {kind} whose parts overlap in {fault.region}, as when the files come from "
                    "several saves; give each save a folder of its own"
                )
            return (
                f"a {kind} of shape {info.shape} whose part {fault.region} is in another rank's "
                f"file; restore {abridge(files.missing, 3) or 'the files of the last ranks'}"
            )
        return Whole(info, list(chunks.values()))

    def _are_equal(self, key: str, *chunks: Chunk) -> bool:
        return len({file.signature(key, data, self._blobs) for _, data, file in chunks}) == 1

    def _check(self, key: str, chunk: Chunk) -> None:
        file, storage = chunk.file, chunk.data.storage
        stated = file.container.stated_crc(storage.key)
        if stated and stated != file.crc(key, storage.key, 0, storage.nbytes, self._blobs):
            raise CheckpointCorruptError(f"{key!r} in {file.container.path} fails its checksum")

    def _merged(self, opened: Sequence[SavedFile], decoder: Decoder) -> dict[Any, Any]:
        """The lowest rank's value at each place. Most ranks add none, and are not read."""
        merged: dict[Any, Any] = {}
        known: set[Path] = set()
        for file in opened:
            if not known.issuperset(places := list(_places(file.rest, (), set()))):
                known.update(places)
                with parsing(file.container.path):
                    merged = _union(merged, file.read_common(decoder, self._blobs))
        return merged

    def _differing_values(self, files: RankSet) -> Iterator[str]:
        known: dict[str, bytes] = {}
        for file in self._files_of(files):
            common = file.read_common(Decoder(verify=True), self._blobs)
            for name, mark in fingerprints_by_key(common, files.section).items():
                if known.setdefault(name, mark) != mark:
                    yield name


def _places(state: dict[Any, Any], path: Path, seen: set[int]) -> Iterator[Path]:
    seen.add(id(state))
    for key, value in state.items():
        yield (*path, key)
        if isinstance(value, dict) and id(value) not in seen:
            yield from _places(value, (*path, key), seen)


def _union(first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
    """`first`, to which the entries that it lacks are added."""
    pairs, seen = [(first, second)], set[int]()
    for target, source in pairs:
        seen.add(id(source))
        for key, value in list(source.items()):
            own = target.setdefault(key, value)
            if own is not value and isinstance(own, dict) and isinstance(value, dict):
                pairs += [] if id(value) in seen else [(own, value)]
    return first
