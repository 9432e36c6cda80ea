"""Finds out what a location holds, and opens it."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from ..errors import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointNotFoundError,
    parsing,
)
from ..planning.request import Matcher
from ..plugins.reading import CheckpointReader, ForeignReader, LoadShardedStrategy
from ..plugins.registry import (
    StrategyAction,
    all_load_strategies,
    get_default_strategy,
    resolve_strategy,
)
from ..serialization.decoding import Decoder
from ..state.leaves import StateDict
from ..storage.record import (
    COMMON,
    DRAFT,
    INDEX,
    MARKER,
    METADATA,
    Format,
    Record,
    current_record,
    read_marker,
    save_folders,
)
from ..storage.store import Checksum, MissingFileError, Store, open_range, read_pieces
from ..storage.watch import Watch, WatchedStore


class Located(NamedTuple):
    """What one rank found, and all ranks then open."""

    format: Format
    record: Record | None  # None if another library wrote the checkpoint.
    foreign_metadata: Checksum | None = None


def locate(store: Store, *, verify: bool) -> Located:
    record = current_record(store)
    # While its draft is there, the marker may be a copy that was cut short.
    unfinished = record and store.size(f"{record.folder}/{DRAFT}{MARKER}") is not None
    marker = None if unfinished and _is_torn(store) else read_marker(store)
    if record and marker in (None, record.format):
        # Without the marker a commit was cut short, and only the record and its folder count.
        if verify and marker:
            _check_top_files(store, record)
        return Located(record.format, record)
    return Located(marker or _detect(store), None, _metadata_checksum(store))


def _is_torn(store: Store) -> bool:
    try:
        read_marker(store)
    except CheckpointCorruptError:
        return True
    return False


def _metadata_checksum(store: Store) -> Checksum | None:
    return None if store.size(METADATA) is None else Checksum.of(read_pieces(store, METADATA))


def _check_top_files(store: Store, record: Record) -> None:
    """We could do without these bytes, but Megatron and DCP would load whatever they are."""
    if Checksum.of(read_pieces(store, METADATA, record.dcp_metadata.size)) != record.dcp_metadata:
        raise CheckpointCorruptError(
            f"{store.path(METADATA)} fails its checksum; verify=False loads without it"
        )
    if store.size(COMMON) is None or Checksum.of(read_pieces(store, COMMON)) != record.common:
        if not store.list(record.folder):
            raise CheckpointCorruptError(
                f"{store.path(METADATA)} belongs to the save {record.folder}, which is not there"
            )
        raise CheckpointCorruptError(
            f"{store.path(COMMON)} is missing or is not the file that was saved; "
            f"copy {record.folder}/{COMMON} over it"
        )


def _detect(store: Store) -> Format:
    strategies, problems = all_load_strategies()
    for strategy in strategies:
        if strategy.detect(store):
            return Format(strategy.backend, strategy.version)
    if save_folders(store):
        reason = f"a save there never finished, or {METADATA} was left out when it was copied"
    elif store.list():
        reason = f"it has neither {MARKER} nor {METADATA}"
    else:
        reason = "it is not a directory, or an empty one"
    raise CheckpointNotFoundError(
        ". ".join([f"There is no checkpoint at {store.path()}: {reason}", *problems])
    )


def _load_strategy(store: Store, found: Format, given: object) -> LoadShardedStrategy:
    if given is None or given == found.backend:
        try:
            return get_default_strategy(StrategyAction.LOAD_SHARDED, *found)
        except CheckpointingException as error:
            raise CheckpointingException(f"{store.path(MARKER)}: {error}") from error
    strategy: LoadShardedStrategy = resolve_strategy(StrategyAction.LOAD_SHARDED, given)
    if strategy.backend != found.backend or strategy.version < found.version:
        raise CheckpointingException(
            f"{store.path()} holds version {found.version} of {found.backend!r}, but the given "
            f"strategy reads version {strategy.version} of {strategy.backend!r}; pass none, and "
            "upgrade dist_ckpt if the checkpoint is newer"
        )
    return strategy


class Checkpoint:
    """An opened checkpoint. Call the constructor and the methods under `watch.run`."""

    def __init__(self, watch: Watch, located: Located, strategy: object = None) -> None:
        self.located = located
        self.store: WatchedStore = watch.store
        loader = _load_strategy(self.store, located.format, strategy)
        self.reader: CheckpointReader
        if located.record is None:
            watch.retry_missing(self._check_same_foreign_metadata)
            self.reader = loader.open_foreign(self.store)
            self._check_same_foreign_metadata()
            return
        folder = self.store.within(located.record.folder)
        index = folder.read_bytes(INDEX)
        if Checksum.of([index]) != located.record.index:
            raise CheckpointCorruptError(f"{folder.path(INDEX)} fails its checksum")
        with parsing(folder.path(INDEX)):
            self.reader = loader.open(folder, index)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.reader.tensors, self.reader.chunks, self.reader.object_keys)

    def read_common(self, decoder: Decoder) -> StateDict:
        common: Any = None
        if record := self.located.record:
            folder = self.store.within(record.folder)
            if decoder.verify and Checksum.of(read_pieces(folder, COMMON)) != record.common:
                raise CheckpointCorruptError(f"{folder.path(COMMON)} fails its checksum")
            common = decoder.decode(open_range(folder, COMMON), folder.path(COMMON))
        elif isinstance(self.reader, ForeignReader):
            common = self.reader.read_common(decoder)
        if not isinstance(common, dict):
            raise CheckpointCorruptError(f"The common state of {self.store.path()} is no dict")
        return common

    def _check_same_foreign_metadata(self) -> None:
        if _metadata_checksum(self.store) != self.located.foreign_metadata:
            raise MissingFileError(
                f"{self.store.path(METADATA)} is missing or is not the file that the first rank "
                "saw; all ranks must load one checkpoint, which nothing is overwriting"
            )


def open_checkpoint(watch: Watch, strategy: object = None, *, verify: bool = True) -> Checkpoint:
    """Open a checkpoint without regard to other ranks."""
    return watch.run(lambda: Checkpoint(watch, locate(watch.store, verify=verify), strategy))
