"""Reads our common.pt: its values, its notes, and its plain tensors one by one."""

from __future__ import annotations

import io
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from zlib_ng.zlib_ng import crc32

from ..commit.record import COMMON_PT, Record, common_name
from ..errors import CheckpointCorruptError, parsing
from ..memory import allocate, dtype_name, raw_memory
from ..planning.layout import TensorInfo
from ..plugins.blobs import Blob, BlobReader
from ..plugins.reading import DEFAULT_MEMORY_BUDGET, ReadJob
from ..plugins.tensor_read import TensorRead
from ..plugins.views import View
from ..reporting import log
from ..serialization.archive import PICKLE
from ..serialization.decoding import Decoder, unpickle, unpickle_skeleton
from ..serialization.nesting import find_tensors, placeholders_within, storages_within
from ..serialization.records import LARGE_BYTES, Records, scan_records, verified_records
from ..serialization.references import TensorRef
from ..state.kinds import Path, follow
from ..state.notes import NOTES, Notes
from ..state.values import with_values
from ..storage.prefetch import PrefetchedFiles
from ..storage.ranged import Extent, Slab
from ..storage.store import Checksum, MissingFileError, Store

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
        self,
        store: Store,
        name: str,
        saved: Checksum,
        other_keys: Collection[str],
        verify: bool,
        records: Records | None,
    ) -> None:
        """`records` are those of the file's other copy, if that has been verified."""
        self._store, self._name, self._saved = store, name, saved
        self._other_keys, self._verify, self._given = other_keys, verify, records
        self._path = store.path(name)
        self._reader = BlobReader(store)

    @property
    @_once
    def notes(self) -> Notes:
        if NOTES not in self._records:
            return {}
        with parsing(self._path):
            file = io.BytesIO(self._read(NOTES))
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
        tensors = self.tensors
        references = [tensors[read.key].reference for read in reads]
        with parsing(self._path):
            blobs = [self._blob(f"data/{reference.storage.key}") for reference in references]
        self._reader.read(zip(blobs, map(View.of, references), reads, strict=True), job)

    def read_in_place(self, targets: Mapping[str, torch.Tensor], job: ReadJob) -> set[str]:
        """Fills the targets whose memory is laid out as their whole record. Returns their keys.

        The targets have the stored shapes and dtypes. For a small tensor, matching it as a shard
        would take several times as long as the read.
        """
        tensors, ranges, filled = self.tensors, self._reader.ranges(job), {}
        with parsing(self._path):
            for key, target in targets.items():
                stored, memory = tensors[key].reference, raw_memory(target)
                file, offset, size, crc, _ = self._blob(f"data/{stored.storage.key}")
                if stored.is_conj or stored.is_neg or stored.strides != target.stride():
                    continue
                if not memory or len(memory) != size or size != stored.storage.nbytes:
                    continue
                ranges.add(Extent(key, file, offset, size, size, (crc,)), [Slab(0, size, memory)])
                filled[key] = target
        ranges.read()
        torch.autograd.graph.increment_version(list(filled.values()))  # It cannot see raw writes.
        return set(filled)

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

        @cache
        def storage_bytes(key: str) -> torch.Tensor | None:
            if key in unread:
                return None
            tensor, memory = allocate(self._blob(f"data/{key}").size)
            self._read_into(f"data/{key}", memory)
            return tensor

        with parsing(self._path):
            value, unknown = unpickle(self._read(PICKLE), storage_bytes)
        decoder.unknown |= unknown
        return value

    def audit(self) -> Records:
        """Verifies all of this copy but its large tensors."""
        records = verified_records(self._store, self._name, self._saved)
        if records is None:
            raise CheckpointCorruptError(f"{self._path} fails its checksum")
        return records

    @property
    @_once
    def _records(self) -> Records:
        if self._verify:
            return self._given or self.audit()
        with parsing(self._path):
            return scan_records(self._store, self._name, self._store.gap_bytes)[0]

    @property
    @_once
    def _skeleton(self) -> tuple[Any, list[tuple[str, Path, TensorRef]]]:
        """The containers, and the tensors that have a path through them."""
        if "data/0" not in self._records:
            return {}, []
        with parsing(self._path):
            pickled = self._read(PICKLE)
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

    def _blob(self, member: str) -> Blob:
        if (record := self._records.get(member)) is None:
            raise ValueError(f"the zip archive has no {member}")
        return Blob(self._name, *record)

    def _read_into(self, member: str, memory: memoryview) -> None:
        blob = self._blob(member)
        if blob.size >= LARGE_BYTES:  # On several threads.
            job = ReadJob([], [], self._verify, DEFAULT_MEMORY_BUDGET)
            self._reader.read_whole("the common state", blob, memory, job)
            return
        self._store.read_into(self._name, blob.offset, [memory])
        if self._verify and crc32(memory) != blob.crc:
            raise ValueError(f"{member} fails its checksum")

    def _read(self, member: str) -> bytes:
        data = bytearray(self._blob(member).size)
        self._read_into(member, memoryview(data))
        return bytes(data)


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
