"""Commits by a conditional put, for a store that has no rename but replaces a file atomically.

Two orders of steps keep one job from deleting a save that another job commits:

- A save writes its index, then checks its claim. A new save deletes the other claims, then looks
  for their indexes. A folder without one can never be committed, and goes at once.
- A commit notes the version of DCP_METADATA, checks its claim, then replaces that version only. So
  once the new save is committed, no folder whose claim it deleted can be, and they all go.

A third lets the top COMMON_PT be a save's only copy of its common state:

- Whoever writes that file notes its version, then makes the save current or sees that it is, then
  replaces that version only. So once it is the current save's, no earlier save's can land on it.

Steps that do not depend on each other share a round trip.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import compress

from ..concurrency import run_parallel, run_together
from ..errors import CheckpointingException, CheckpointStorageError
from ..runtime import log
from ..storage.prefetch import PrefetchedFiles
from ..storage.store import MissingFileError, Store, version_of
from .claims import own_claim
from .conditions import honours_conditions
from .record import (
    CLAIM,
    COMMON_PT,
    DCP_METADATA,
    INDEX,
    MEGATRON_JSON,
    READY,
    SMALL_COMMON_BYTES,
    Record,
    belongs_to,
    encode_marker,
    save_folders,
    top_common,
)
from .transaction import Transaction, holds, in_doubt

# Each refusal means that another job has written the file, and a job does so once for each commit.
_ATTEMPTS = 8
# A larger DCP_METADATA is uploaded beforehand, and the commit copies it within the server.
_SMALL_METADATA_BYTES = 8 << 20


class ConditionalTransaction(Transaction):
    def claim(self) -> None:
        store = self._store
        top = PrefetchedFiles(store, (DCP_METADATA, MEGATRON_JSON), listing=True)
        self._begin(top)
        earlier = self._in_use.unused(save_folders(top))
        current = self._readable_record(top)
        is_empty = {DCP_METADATA, MEGATRON_JSON, COMMON_PT}.isdisjoint(top.list())

        def is_fenced(folder: str) -> bool:
            if current and folder == current.folder:
                return True
            return self._garbage.withdraw(folder, may_delete=is_empty or current is not None)

        _, fenced = run_together(
            partial(store.put, self._own(CLAIM), own_claim()),
            partial(run_parallel, is_fenced, earlier, store.concurrency),
        )
        self._earlier = set(compress(earlier, fenced))

    def _prepare(self, index: bytes, seal: Callable[[bool], bytes]) -> None:
        store = self._store
        top, _ = run_together(
            partial(PrefetchedFiles, store, (DCP_METADATA, MEGATRON_JSON)),
            partial(store.write_bytes, self._own(INDEX), index),
        )
        is_marked = holds(top, DCP_METADATA, MEGATRON_JSON)
        self._metadata = seal(is_marked and self._readable_record(top) is None)
        has_large_common = self._record.common.size > SMALL_COMMON_BYTES
        has_large_metadata = len(self._metadata) > _SMALL_METADATA_BYTES
        # Tried now: once it is published, a later save may delete the folder under the trials.
        is_safe = (has_large_common or has_large_metadata) and self._honours_conditions()
        self._may_drop_common = is_safe and has_large_common
        self._is_uploaded = is_safe and has_large_metadata
        if self._is_uploaded:
            store.write_bytes(self._own(READY + DCP_METADATA), self._metadata)

    def _publish(self) -> None:
        store, record = self._store, self._record
        small = [self._own(COMMON_PT)] if record.common.size <= SMALL_COMMON_BYTES else []
        top, old_common = run_together(
            partial(PrefetchedFiles, store, (DCP_METADATA, MEGATRON_JSON, *small)),
            partial(top_common, store),
        )
        if holds(top, DCP_METADATA, MEGATRON_JSON):
            self._check_destination(top)
            self._previous = self._readable_record(top)
        self._check_claim()
        self._commit(top)
        self._is_served = self._serve_megatron(record, self._previous, version_of(old_common), top)

    def _collect(self) -> None:
        store, garbage, previous = self._store, self._garbage, self._previous
        folders = {*self._earlier, *([previous.folder] if previous else ())}
        own = [CLAIM]
        if self._is_uploaded:
            own.append(READY + DCP_METADATA)
        if self._is_served and self._may_drop_common:
            own.append(COMMON_PT)
        with garbage.warning_on_failure():
            run_together(
                partial(garbage.clear, store.delete, sorted(folders)),
                partial(garbage.clear, store.child(self.folder).delete_file, own),
                partial(garbage.delete_foreign, self._obsolete_files(previous)),
            )

    def _write_metadata(self, version: str | None) -> bool:
        if not self._is_uploaded:
            return self._store.put(DCP_METADATA, self._metadata, version)
        # An earlier save may have died while copying.
        self._garbage.clear(self._store.abort_writes, [DCP_METADATA])
        try:
            return self._store.copy(self._own(READY + DCP_METADATA), DCP_METADATA, version)
        except MissingFileError as error:
            raise self._displaced() from error

    def _commit(self, before: PrefetchedFiles) -> None:
        store, version = self._store, before.version(DCP_METADATA)
        marker = None
        if holds(before, MEGATRON_JSON):
            marker = before.read_bytes(MEGATRON_JSON)
        failure: CheckpointStorageError | None = None
        try:
            # Megatron reads two files in turn. Without the marker it sees none, rather than a mix.
            if marker is not None:
                store.delete_file(MEGATRON_JSON)
            self._may_be_current = True
            if self._write_metadata(version):
                return
        except CheckpointStorageError as error:
            failure = error  # The request may yet arrive, so the save's files stay.
        try:
            now = PrefetchedFiles(store, [DCP_METADATA])
            if self._is_ours(now):  # Only the reply was lost.
                return
            if now.version(DCP_METADATA) != version:
                self._may_be_current = False
            elif failure is None:  # This server refuses conditions that hold.
                store.put(DCP_METADATA, self._metadata)
                return
            elif marker is not None:
                store.put(MEGATRON_JSON, marker)
        except CheckpointStorageError as error:
            raise CheckpointStorageError(f"{failure or error}. {in_doubt(store.path())}") from error
        if failure and now.version(DCP_METADATA) == version:
            raise CheckpointStorageError(f"{failure}. {in_doubt(store.path())}") from failure
        try:
            self._check_still_current()  # We may have taken the other job's marker away.
        finally:
            self._check_destination(now)
        raise self._displaced()

    def _is_ours(self, top: PrefetchedFiles) -> bool:
        record = self._readable_record(top)
        return record is not None and record.folder == self.folder

    def _serve_megatron(
        self, record: Record, previous: Record | None, version: str | None, files: Store
    ) -> bool:
        """Whether the top COMMON_PT became this save's. `version` is from before the commit."""
        is_served = False
        try:
            if previous and previous.common.size > SMALL_COMMON_BYTES:
                # It may have died while copying.
                self._garbage.clear(self._store.abort_writes, [COMMON_PT])
            if self._write_common(record, version, files) or self._retry_common(record, version):
                self._store.put(MEGATRON_JSON, encode_marker(record.format))
                is_served = True
        except CheckpointingException as error:
            self.warnings.append(
                f"The save is committed, but Megatron will not find it until it is saved again: "
                f"{error}"
            )
        self._check_still_current()
        return is_served

    def _mend(self, current: Record) -> None:
        if self._retry_common(current, None):
            self._store.put(MEGATRON_JSON, encode_marker(current.format))

    def _write_common(self, record: Record, version: str | None, files: Store) -> bool:
        source = f"{record.folder}/{COMMON_PT}"
        try:
            if record.common.size <= SMALL_COMMON_BYTES:
                return self._store.put(COMMON_PT, files.read_bytes(source), version)
            return self._store.copy(source, COMMON_PT, version)
        except MissingFileError:
            return False  # The top file is this save's by now, or a later save has replaced it.

    def _retry_common(self, record: Record, refused: str | None) -> bool:
        """Make the top COMMON_PT the record's. False if that save is no longer the current one."""
        for _ in range(_ATTEMPTS):
            top = top_common(self._store)
            if belongs_to(top, record):
                return True
            current = self._readable_record()
            if current is None or current.folder != record.folder:
                return False
            # If the server refuses conditions that hold, no save drops its own copy there.
            version = None if version_of(top) == refused else version_of(top)
            if self._write_common(record, version, self._store):
                return True
            refused = version
        raise CheckpointStorageError(
            f"Cannot write {self._store.path(COMMON_PT)}: other jobs keep replacing it, or "
            f"{record.folder}/{COMMON_PT} is missing"
        )

    def _honours_conditions(self) -> bool:
        try:
            return honours_conditions(self._store, self.folder)
        except CheckpointingException as error:
            if self._record.common.size > SMALL_COMMON_BYTES:
                path = self._store.path(COMMON_PT)
                self.warnings.append(f"{path} may stay stored twice: {error}")
            else:
                log.warning("The commit will upload %s: %s", DCP_METADATA, error)
            return False
