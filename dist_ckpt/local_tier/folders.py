"""A run's folder on one host, and the checkpoint that the folders of all hosts make together.

A local save is an ordinary checkpoint whose files lie on the hosts that wrote them, under OWN.
Once it is committed, other hosts fetch those files, and keep them under COPIES with a checksum in
their names. Each save has a folder name of its own, so files of two saves never mix.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ..commit.files import DRAFT_PREFIX
from ..errors import CheckpointCorruptError, CheckpointingException, CheckpointStorageError
from ..reporting import log
from ..storage.store import Checksum, FileWriter, MissingFileError, Store, read_pieces, walk

OWN, COPIES = "own", "copies"

_SAVE = re.compile(r"step-(\d+)\.(\d+)\.(save-[0-9a-f-]+)")
_COPY = re.compile(r"(.*)\.crc-([0-9a-f]{8})", re.DOTALL)


class LocalSave(NamedTuple):
    """Later ones sort last."""

    step: int
    generation: int  # How many rollbacks came before it.
    folder: str

    @property
    def name(self) -> str:
        return f"step-{self.step}.{self.generation}.{self.folder}"

    def is_rolled_back(self, rollbacks: Sequence[int]) -> bool:
        return any(self.step > step for step in rollbacks[self.generation :])


def local_saves(run: Store) -> list[LocalSave]:
    names = filter(None, map(_SAVE.fullmatch, run.list()))
    return sorted(LocalSave(int(name[1]), int(name[2]), name[3]) for name in names)


def copy_name(name: str, crc: int) -> str:
    return f"{COPIES}/{name}.crc-{crc:08x}"


class HeldFile(NamedTuple):
    name: str  # In the checkpoint.
    place: str  # In the run's folder.
    size: int
    is_verified: bool = False


def held_files(run: Store, save: LocalSave, *, verify: bool = False) -> list[HeldFile]:
    """With `verify`, the copies are read, and those that fail their checksums are left out."""
    folder, held = run.child(save.name), []
    for place in walk(folder, ""):
        kind, _, name = place.partition("/")
        copy = _COPY.fullmatch(name) if kind == COPIES else None
        if (kind != OWN and not copy) or DRAFT_PREFIX in name:
            continue
        size = folder.size(place) or 0
        if copy and verify and not _has_crc(folder, place, int(copy[2], 16)):
            log.warning("The copy %s is damaged", folder.path(place))
            continue
        is_verified = verify and copy is not None
        held.append(HeldFile(copy[1] if copy else name, f"{save.name}/{place}", size, is_verified))
    return held


def _has_crc(store: Store, name: str, crc: int) -> bool:
    try:
        return Checksum.of(read_pieces(store, name)).crc == crc
    except (CheckpointCorruptError, CheckpointStorageError):
        return False


class Source(Protocol):
    """A run's folder, on this host or on another."""

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None: ...


class UnionStore(Store):
    """The files of one save, wherever they are. It only reads.

    A verified copy comes first, since a file's own host cannot tell whether it is damaged.
    Otherwise the order of `hosts` counts.
    """

    request_bytes = 4 << 20

    def __init__(
        self, title: str, hosts: Sequence[tuple[Source, Sequence[HeldFile]]], threads: int
    ) -> None:
        self._title, self.concurrency = title, threads
        self._sources: dict[str, list[tuple[Source, HeldFile]]] = defaultdict(list)
        for store, files in hosts:
            for file in files:
                self._sources[file.name].append((store, file))
        for sources in self._sources.values():
            sources.sort(key=lambda source: not source[1].is_verified)
        self.used: dict[str, Source] = {}  # By file, who has served it last.

    @property
    def sizes(self) -> Mapping[str, int]:
        return {name: sources[0][1].size for name, sources in self._sources.items()}

    def path(self, name: str = "") -> str:
        return f"{self._title}/{name}" if name else self._title

    def size(self, name: str) -> int | None:
        return self._sources[name][0][1].size if name in self._sources else None

    def list(self, folder: str = "") -> list[str]:
        start = f"{folder}/" if folder else ""
        below = (name[len(start) :] for name in self._sources if name.startswith(start))
        return sorted({name.partition("/")[0] for name in below})

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        failure: CheckpointingException = MissingFileError(f"{self.path(name)} is on no host")
        for source in (sources := self._sources.get(name, [])):
            try:
                source[0].read_into(source[1].place, offset, buffers)
            except (CheckpointCorruptError, CheckpointStorageError) as error:
                # To whoever loads, a file that no host can give is lost, whatever the reason.
                failure = CheckpointCorruptError(f"No host can give {self.path(name)}: {error}")
                continue
            if source is not sources[0]:
                self._sources[name] = sorted(sources, key=lambda own: own is not source)
            self.used[name] = source[0]
            return
        raise failure

    def create(self, name: str, size_hint: int = 0) -> AbstractContextManager[FileWriter]:
        raise CheckpointStorageError(f"{self._title} can only be read")

    def delete(self, name: str) -> None:
        raise CheckpointStorageError(f"{self._title} can only be read")
