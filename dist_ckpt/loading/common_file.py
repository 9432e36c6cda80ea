"""Reads our common.pt: its values, its notes, and its plain tensors one by one."""

from __future__ import annotations

import io
import struct
import threading
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from zlib_ng.zlib_ng import crc32_combine

from ..commit.record import COMMON_PT, Record, common_name
from ..concurrency import run_parallel
from ..errors import CheckpointCorruptError, parsing
from ..memory import allocate, dtype_name
from ..planning.layout import TensorInfo
from ..plugins.blobs import Blob, BlobReader
from ..plugins.reading import DEFAULT_MEMORY_BUDGET, ReadJob
from ..plugins.tensor_read import TensorRead
from ..plugins.views import View
from ..reporting import log
from ..serialization.archive import HEADER_BYTES, PICKLE, Archive, Member
from ..serialization.decoding import Decoder, unpickle, unpickle_skeleton
from ..serialization.nesting import find_tensors, placeholders_within, storages_within
from ..serialization.references import TensorRef
from ..state.kinds import Path, follow
from ..state.notes import NOTES, Notes
from ..state.values import with_values
from ..storage.prefetch import PrefetchedFiles
from ..storage.store import Checksum, MissingFileError, Store, open_range

_LARGE_BYTES = 1 << 20
_PIECE_BYTES = 4 << 20
# Other containers may do anything with their entries, so they are given real tensors.
_ORDINARY = (dict, OrderedDict, defaultdict, list, tuple)


Value = TypeVar("Value")


def _cache_name(method: str) -> str:
    return f"_cached_{method}"


def _once(method: Callable[[Any], Value]) -> Callable[[Any], Value]:
    """Unlike `cached_property`, it has no lock by which one stalled read could stop all files."""

    @wraps(method)
    def cached(self: Any) -> Value:
        if (name := _cache_name(method.__name__)) not in vars(self):
            setattr(self, name, method(self))
        value: Value = getattr(self, name)
        return value

    return cached


class PlainTensor(NamedTuple):
    path: Path
    reference: TensorRef

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(dtype_name(self.reference.dtype), self.reference.shape)


class CommonFile:
    """Nothing is read until it is needed. Threads may share it."""

    def __init__(
        self, store: Store, name: str, saved: Checksum, other_keys: Collection[str], verify: bool
    ) -> None:
        self._store, self._name, self._saved = store, name, saved
        self._other_keys, self._verify = other_keys, verify
        self._path = store.path(name)
        self._reader = BlobReader(store)
        self._blobs: dict[str, Blob] = {}
        self._lock = threading.RLock()  # The archive has one position.

    @property
    @_once
    def notes(self) -> Notes:
        with self._lock, parsing(self._path):
            if NOTES not in self._archive:
                return {}
            file = io.BytesIO(self._archive.read(NOTES))
            return dict(Decoder(verify=self._verify).decode(file, self._path))

    @property
    @_once
    def tensors(self) -> dict[str, PlainTensor]:
        """By dotted key. If that is taken, by the path as Python would index it."""
        found: dict[str, PlainTensor] = {}
        for key, path, reference in self._skeleton[1]:
            if key in found or key in self._other_keys:
                key = "state" + "".join(f"[{step!r}]" for step in path)
            found[key] = PlainTensor(path, reference)
        return found

    def read_tensors(self, reads: Sequence[TensorRead], job: ReadJob) -> None:
        references = [self.tensors[read.key].reference for read in reads]
        blobs = self._find({reference.storage.key for reference in references})
        wanted = zip(references, reads, strict=True)
        self._reader.read(((blobs[r.storage.key], View.of(r), read) for r, read in wanted), job)

    def read_values(self, decoder: Decoder, skipped: Collection[str] = ()) -> Any:
        """The common state. The tensors with the `skipped` keys are not read, and may be refs."""
        unread: set[str] = set()
        if skipped:
            plain = [self.tensors[key] for key in skipped]
            rest = with_values(self._skeleton[0], {tensor.path: None for tensor in plain})
            needed = storages_within(rest)
            if not needed and not placeholders_within(rest):
                # Unpickling again would give the same. The caller may change it, so it is not kept.
                vars(self).pop(_cache_name("_skeleton"), None)
                return rest
            unread = {tensor.reference.storage.key for tensor in plain} - needed
        job = ReadJob([], [], decoder.verify, DEFAULT_MEMORY_BUDGET)

        @cache
        def storage_bytes(key: str) -> torch.Tensor | None:
            if key in unread:
                return None
            tensor, memory = allocate(self._archive.size(f"data/{key}"))
            if len(memory) < _LARGE_BYTES:
                self._archive.read_into(f"data/{key}", memory)
            else:  # On several threads.
                self._reader.read_whole("the common state", self._find([key])[key], memory, job)
            return tensor

        with self._lock, parsing(self._path):
            value, unknown = unpickle(self._archive.read(PICKLE), storage_bytes)
        decoder.unknown |= unknown
        return value

    @property
    @_once
    def _archive(self) -> Archive:
        if self._verify and not is_as_saved(self._store, self._name, self._saved):
            raise CheckpointCorruptError(f"{self._path} fails its checksum")
        with parsing(self._path):
            return Archive(open_range(self._store, self._name), verify=self._verify)

    @property
    @_once
    def _skeleton(self) -> tuple[Any, list[tuple[str, Path, TensorRef]]]:
        """The containers, and the tensors that have a path through them."""
        with self._lock, parsing(self._path):
            if "data/0" not in self._archive:
                return {}, []
            pickled = self._archive.read(PICKLE)
        try:
            root = unpickle_skeleton(pickled)[0]
            found = list(find_tensors(root, 4 * len(pickled)))
        except Exception as error:
            # Such as a dict that contains itself. Reading the values reports any real damage.
            log.debug("The tensors in %s get no keys: %s", self._path, error)
            return {}, []

        @cache
        def is_ordinary(path: Path) -> bool:
            return type(follow(root, path)) in _ORDINARY and (not path or is_ordinary(path[:-1]))

        return root, [entry for entry in found if is_ordinary(entry[1][:-1])]

    def _find(self, storages: Collection[str]) -> dict[str, Blob]:
        with self._lock, parsing(self._path):
            new = {k: self._archive.member(f"data/{k}") for k in storages if k not in self._blobs}
            offsets = _data_offsets(self._store, self._name, list(new.values()))
            for (key, member), offset in zip(new.items(), offsets, strict=True):
                self._blobs[key] = Blob(self._name, offset, member.size, member.crc)
        return self._blobs


class SaveFiles(PrefetchedFiles):
    """A save's index and common state. It follows the latter if the commit is still moving it."""

    def __init__(self, store: Store, record: Record, index: str) -> None:
        self._record = record
        self._own = self._current = f"{record.folder}/{COMMON_PT}"
        super().__init__(store, (index, self._own))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if name != self._own:
            super().read_into(name, offset, buffers)
            return
        try:
            super().read_into(self._current, offset, buffers)
        except MissingFileError:
            self._current = common_name(self._store, self._record)
            if self._current == self._own:
                raise
            super().read_into(self._current, offset, buffers)


def is_as_saved(store: Store, name: str, saved: Checksum) -> bool:
    """Whether a common.pt has its checksum, provided that its large tensors have their own.

    Those are not read. The checksums that the archive states for them stand in for their bytes,
    and are confirmed with all the rest.
    """
    if store.existing_size(name) != saved.size:
        return False
    try:
        members = _large_members(store, name) if saved.size > _LARGE_BYTES else []
        offsets = _data_offsets(store, name, members)
    except (ValueError, OverflowError, NotImplementedError, struct.error, zipfile.BadZipFile):
        return False

    def parts() -> Iterator[Checksum | range]:
        end = 0
        for offset, member in sorted(zip(offsets, members, strict=True)):
            yield from _pieces(end, offset)
            yield Checksum(member.size, member.crc)
            end = offset + member.size
        yield from _pieces(end, saved.size)

    def checksum(part: Checksum | range) -> Checksum:
        if isinstance(part, Checksum):
            return part
        memory = memoryview(bytearray(len(part)))
        store.read_into(name, part.start, [memory])
        return Checksum.of([memory])

    crc = 0
    for part in run_parallel(checksum, list(parts()), store.concurrency):
        crc = crc32_combine(crc, part.crc, part.size)
    return crc == saved.crc


def _large_members(store: Store, name: str) -> list[Member]:
    archive, members = Archive(open_range(store, name), verify=True), list[Member]()
    while (storage := f"data/{len(members)}") in archive:
        members.append(archive.member(storage))
    return [member for member in members if member.size >= _LARGE_BYTES]


def _pieces(start: int, end: int) -> Iterator[range]:
    return (range(at, min(at + _PIECE_BYTES, end)) for at in range(start, end, _PIECE_BYTES))


def _data_offsets(store: Store, name: str, members: Sequence[Member]) -> list[int]:
    size = store.existing_size(name) if members else 0

    def offset(member: Member) -> int:
        header = memoryview(bytearray(HEADER_BYTES))
        store.read_into(name, member.header_offset, [header])
        return member.data_offset(header, size)

    return run_parallel(offset, members, store.concurrency if store.is_remote else 1)
