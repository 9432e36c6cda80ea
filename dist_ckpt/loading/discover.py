"""Finds out what a location holds, and opens it."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..commit.record import (
    COMMON_PT,
    DCP_METADATA,
    DRAFT,
    INDEX,
    MEGATRON_JSON,
    SMALL_COMMON_BYTES,
    Format,
    Record,
    belongs_to,
    common_name,
    current_record,
    is_save_folder,
    megatron_common,
    read_marker,
    read_record,
    top_common,
)
from ..errors import (
    CheckpointCorruptError,
    CheckpointExistsError,
    CheckpointingException,
    CheckpointNotFoundError,
    CheckpointStorageError,
    parsing,
)
from ..planning.layout import OBJECT, Layout
from ..planning.matching import Matcher
from ..plugins.files import FileLoadStrategy
from ..plugins.reading import CheckpointReader, ForeignReader, LoadShardedStrategy
from ..plugins.registry import StrategyAction, get_default_strategy, resolve_strategy
from ..serialization.decoding import Decoder
from ..serialization.limits import MAX_PICKLE_BYTES, limited_size
from ..serialization.records import Records, verified_records
from ..state.leaves import StateDict
from ..state.notes import Notes
from ..storage.guarded_store import GuardedStore
from ..storage.prefetch import prefetch
from ..storage.store import Checksum, MissingFileError, Store, read_pieces
from .common_file import CommonFile, SaveFiles
from .extended import ExtendedReader
from .search import Search

_END_BYTES = 64 << 10


class CheckpointRef(NamedTuple):
    """What one rank found, and all ranks then open."""

    format: Format
    record: Record | None  # None if another library wrote the checkpoint.
    foreign_metadata: Checksum | None = None
    folder: str = ""  # The folder within the location that holds the checkpoint.
    file: str = ""  # The file that is the checkpoint, or its index.
    is_file_itself: bool = False  # The location names `file`, and not its folder.
    verify: bool = True
    common_records: Records | None = None  # Spares each rank its own pass over COMMON_PT.


def locate(store: GuardedStore, *, verify: bool, distributed_only: bool = False) -> CheckpointRef:
    """`distributed_only` passes over the formats that are a file or an index of files."""
    return store.run(partial(_locate_steadily, store, verify, distributed_only))


def _locate_steadily(store: GuardedStore, verify: bool, distributed_only: bool) -> CheckpointRef:
    before = None
    # A commit or a deletion changes the top files one by one, which can look like damage.
    while True:
        try:
            located = _locate(store, verify, distributed_only)
            # A save that is committed between two looks passes for DCP's, without common state.
            if located.record or located.folder or located.file or not _is_ours(store):
                return located
        except CheckpointCorruptError:
            now = [store.size(name) for name in (DCP_METADATA, COMMON_PT, MEGATRON_JSON)]
            if now == before:
                raise
            before = now


def _locate(store: GuardedStore, verify: bool, distributed_only: bool) -> CheckpointRef:
    try:
        if located := _locate_marked(store, verify):
            return located
    except CheckpointCorruptError:
        # A model's folder may have a file of the marker's name for other purposes.
        if store.size(DCP_METADATA) is not None or store.size(COMMON_PT) is not None:
            raise
        if located := _locate_unmarked(store, Search(store), verify, not distributed_only):
            return located
        raise
    search = Search(store)
    if located := _locate_unmarked(store, search, verify, not distributed_only):
        return located
    if distributed_only:
        raise CheckpointNotFoundError(f"There is no distributed checkpoint at {store.path()}")
    raise search.failure()


def check_nothing_is_hidden(store: GuardedStore) -> None:
    """Refuse a save that would be found in place of a checkpoint that it does not replace."""
    names = {name for name in store.list() if not is_save_folder(name)}
    if names & {DCP_METADATA, MEGATRON_JSON}:
        return
    if not names:
        # Credentials may reach no further than the location's own folder.
        file = None
        with suppress(CheckpointStorageError):
            file = store.as_file()
        if file:
            raise CheckpointExistsError(f"{store.path()} is a file; save to a directory")
    if not names or current_record(store):
        return
    located = _locate_unmarked(store, Search(store), False, True)
    if located and located.record is None:
        held = located.folder or located.file or f"a {located.format.backend} checkpoint"
        raise CheckpointExistsError(
            f"{store.path()} holds {held}, which another library wrote, and which a save there "
            "would hide but not replace; move it, or save to another directory"
        )


def _locate_unmarked(
    store: GuardedStore, search: Search, verify: bool, files: bool
) -> CheckpointRef | None:
    target = search.as_file() if files else None
    if target is None and (detected := search.detect(store)):
        return CheckpointRef(Format(detected.backend, detected.version), None, _fingerprint(store))
    target = target or search.inside(files=files)
    if target is None:
        return None
    if target.strategy is None:
        inner = locate(store.child(target.name), verify=verify, distributed_only=True)
        return inner._replace(folder=target.name)
    found = Format(target.strategy.backend, target.strategy.version)
    located = CheckpointRef(found, None, file=target.name, is_file_itself=target.is_itself)
    return located._replace(foreign_metadata=_fingerprint(_resolved(store, located), target.name))


def _resolved(store: GuardedStore, located: CheckpointRef) -> GuardedStore:
    """The folder that holds the checkpoint's files."""
    if not located.is_file_itself:
        return store.child(located.folder) if located.folder else store
    if (file := store.as_file()) is None:
        raise MissingFileError(f"{store.path()} is missing")
    return file[0]


def _locate_marked(store: Store, verify: bool) -> CheckpointRef | None:
    store = prefetch(store, DCP_METADATA, MEGATRON_JSON, *[COMMON_PT] * verify)
    record = current_record(store)
    # While its draft is there, the marker may be a copy that was cut short.
    torn = (
        record
        and _is_torn(store)
        and store.size(f"{record.folder}/{DRAFT}{MEGATRON_JSON}") is not None
    )
    marker = None if torn else read_marker(store)
    if record and marker in (None, record.format):
        # Without the marker a commit was cut short, and only the record and its folder count.
        records = _check_top_files(store, record) if verify and marker else None
        shared = records if record.common.size > SMALL_COMMON_BYTES else None
        return CheckpointRef(record.format, record, verify=verify, common_records=shared)
    return CheckpointRef(marker, None, _fingerprint(store)) if marker else None


def _is_ours(store: Store) -> bool:
    record = read_record(store, DCP_METADATA)
    return record is not None and read_marker(store) in (None, record.format)


def _is_torn(store: Store) -> bool:
    try:
        read_marker(store)
    except CheckpointCorruptError:
        return True
    return False


def _fingerprint(store: Store, file: str = "") -> Checksum | None:
    """Tells one foreign checkpoint from another. A file's header or directory is at its ends."""
    size = store.size(file or DCP_METADATA)
    if size is None:
        return None
    if not file:
        limited_size(store, DCP_METADATA, MAX_PICKLE_BYTES)
        return Checksum.of(read_pieces(store, DCP_METADATA))
    length = min(size, _END_BYTES)
    ends = (store.read_bytes(file, start, length) for start in (0, size - length))
    return Checksum(size, Checksum.of(ends).crc)


def _check_top_files(store: Store, record: Record) -> Records | None:
    """We could do without these bytes, but Megatron and DCP would load whatever they are."""
    if (
        Checksum.of(read_pieces(store, DCP_METADATA, record.dcp_metadata.size))
        != record.dcp_metadata
    ):
        raise CheckpointCorruptError(
            f"{store.path(DCP_METADATA)} fails its checksum; verify=False loads without it"
        )
    name, checksum = megatron_common(record)
    is_there = store.size(name) is not None
    if not (is_there and (records := verified_records(store, name, checksum))):
        if not store.list(record.folder):
            raise CheckpointCorruptError(
                f"{store.path(DCP_METADATA)} belongs to the save {record.folder}, which "
                "is not there"
            )
        raise _damaged_top_common(store, record)
    return None if record.common_item else records


def audit_top_common(store: Store, record: Record) -> None:
    """Opening a checkpoint passes over the large tensors in the copy that Megatron reads."""
    name, checksum = megatron_common(record)
    if store.size(MEGATRON_JSON) is not None and Checksum.of(read_pieces(store, name)) != checksum:
        raise _damaged_top_common(store, record)


def _damaged_top_common(store: Store, record: Record) -> CheckpointCorruptError:
    problem, own = "is missing or is not the file that was saved", f"{record.folder}/{COMMON_PT}"
    name, checksum = megatron_common(record)
    has_spare = store.size(own) and Checksum.of(read_pieces(store, own)) == checksum
    way_out = f"copy {own} over it" if has_spare else "use another checkpoint"
    return CheckpointCorruptError(f"{store.path(name)} {problem}; {way_out}")


def _check_marker(store: Store, found: Format) -> None:
    """It has no checksum. A writer that changed it would have replaced the common state too."""
    record = current_record(store)
    if not record or record.format == found:
        return
    if record.common_item or belongs_to(top_common(store), record):
        raise CheckpointCorruptError(
            f"{store.path(MEGATRON_JSON)} names version {found.version} of {found.backend!r}, but "
            f"version {record.format.version} of {record.format.backend!r} was saved. Delete that "
            "file to load what was saved, or upgrade dist_ckpt if a newer writer has changed it"
        )


def _load_strategy(store: Store, found: Format, given: object) -> LoadShardedStrategy:
    if given is None or given == found.backend:
        try:
            return get_default_strategy(StrategyAction.LOAD_SHARDED, *found)
        except CheckpointingException as error:
            _check_marker(store, found)
            raise CheckpointingException(f"{store.path(MEGATRON_JSON)}: {error}") from error
    strategy: LoadShardedStrategy = resolve_strategy(StrategyAction.LOAD_SHARDED, given)
    if strategy.backend != found.backend or strategy.version < found.version:
        raise CheckpointingException(
            f"{store.path()} holds version {found.version} of {found.backend!r}, but the given "
            f"strategy reads version {strategy.version} of {strategy.backend!r}; pass none, and "
            "upgrade dist_ckpt if the checkpoint is newer"
        )
    return strategy


class Checkpoint:
    """An opened checkpoint. Call the constructor and the methods under `store.run`."""

    def __init__(
        self, store: GuardedStore, located: CheckpointRef, strategy: object = None
    ) -> None:
        self.located = located
        store.guard.explain_damage = partial(_check_still_there, store, located)
        self.store = store.retry_missing(lambda: _resolved(store, located))
        loader = _load_strategy(self.store, located.format, strategy)
        self.reader: CheckpointReader
        self.common_file: CommonFile | None = None  # None if another library wrote it.
        self._extended: CheckpointReader | None = None
        if located.record is None:
            store.retry_missing(self._check_same_foreign_metadata)
            if located.file and isinstance(loader, FileLoadStrategy):
                self.reader = loader.open_file(self.store, located.file)
            else:
                self.reader = loader.open_foreign(self.store)
            self._check_same_foreign_metadata()
            return
        record, folder = located.record, self.store.child(located.record.folder)
        name = f"{record.folder}/{INDEX}"
        files = SaveFiles(self.store, record, name) if self.store.is_remote else self.store
        is_whole = files.existing_size(name) == record.index.size
        index = files.read_bytes(name) if is_whole else b""
        if not is_whole or Checksum.of([index]) != record.index:
            raise CheckpointCorruptError(f"{folder.path(INDEX)} fails its checksum")
        with parsing(folder.path(INDEX)):
            self.reader = loader.open(folder, index)
        self.common_file = CommonFile(
            files,
            common_name(files, record),
            record.common,
            self.reader.tensors,
            located.verify,
            located.common_records,
        )

    @cached_property
    def matcher(self) -> Matcher:
        return _matcher(self.reader)

    @property
    def notes(self) -> Notes:
        return self.common_file.notes if self.common_file else {}

    @property
    def extended(self) -> CheckpointReader:
        """A reader that also has the plain tensors, and the other names of tied tensors."""
        if self._extended is None and self.common_file:
            self._extended = ExtendedReader(self.reader, self.common_file)
        return self._extended or self.reader

    def serving(self, layout: Layout) -> tuple[CheckpointReader, Matcher]:
        """The common state is opened only for a key that the index lacks."""
        tensors = self.reader.tensors
        if not self.common_file or all(s.key in tensors or s.dtype == OBJECT for s in layout):
            return self.reader, self.matcher
        return self.extended, _matcher(self.extended)

    def read_common(self, decoder: Decoder, skipped: Collection[str] = ()) -> StateDict:
        """The places of the plain tensors with the `skipped` keys hold nothing of use."""
        common: Any = None
        if self.common_file:
            common = self.common_file.read_values(decoder, skipped)
        elif isinstance(self.reader, ForeignReader):
            common = self.reader.read_common(decoder)
            if not self.located.file and _is_ours(self.store):  # Its COMMON_PT may be gone.
                raise MissingFileError(f"{self.store.path(DCP_METADATA)} has been replaced")
        if not isinstance(common, dict):
            raise CheckpointCorruptError(f"The common state of {self.store.path()} is no dict")
        return common

    def _check_same_foreign_metadata(self) -> None:
        file = self.located.file
        if _fingerprint(self.store, file) != self.located.foreign_metadata:
            raise MissingFileError(
                f"{self.store.path(file or DCP_METADATA)} is missing or is not the file "
                "that the first "
                "rank saw; all ranks must load one checkpoint, which nothing is overwriting"
            )


def _check_still_there(store: GuardedStore, located: CheckpointRef, error: Exception) -> None:
    """Files that are missing are no damage if their checkpoint has been pruned or replaced."""
    try:
        now = locate(store.another(), verify=False)  # Whose errors are not explained in turn.
        saves = {(own.record and own.record.folder, own.foreign_metadata) for own in (now, located)}
        if len(saves) == 1:
            return
        fate = "replaced by another save"
    except CheckpointNotFoundError:
        fate = "deleted"
    except CheckpointingException:
        return  # `error` stands.
    raise CheckpointNotFoundError(
        f"The checkpoint at {store.path()} is gone: it was {fate} while it was being read, "
        "unless the ranks see different folders there"
    ) from error


def _matcher(reader: CheckpointReader) -> Matcher:
    return Matcher(reader.tensors, reader.chunks, reader.object_keys, reader.unsupported)


def open_checkpoint(
    store: GuardedStore, strategy: object = None, *, verify: bool = True
) -> Checkpoint:
    """Open a checkpoint without regard to other ranks."""
    return store.run(partial(Checkpoint, store, locate(store, verify=verify), strategy))
