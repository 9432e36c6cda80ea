"""The commit rule for a store that has no rename, but replaces a whole file atomically.

Two orders of steps keep one job from deleting a save that another job commits:

- A commit writes its index, then checks its claim. A new save deletes the other claims, then looks
  for their indexes. A folder without one can never be committed, and goes at once.
- A commit notes the version of DCP_METADATA, checks its claim, then replaces that version only. So
  once the new save is committed, no folder whose claim it deleted can be, and they all go.

A third lets the top COMMON_PT be a save's only copy of its common state:

- Whoever writes that file notes its version, then makes the save current or sees that it is, then
  replaces that version only. So once it is the current save's, no earlier save's can land on it.

Steps that do not depend on each other share a round trip.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ..concurrency import run_parallel, run_together
from ..errors import CheckpointingException, CheckpointStorageError
from ..storage.prefetch import PrefetchedFiles
from ..storage.store import Checksum, MissingFileError, Store
from .conditions import honours_conditions, version_of
from .record import (
    CLAIM,
    COMMON_PT,
    DCP_METADATA,
    INDEX,
    MEGATRON_JSON,
    SMALL_COMMON_BYTES,
    Format,
    Record,
    belongs_to,
    encode_marker,
    encode_record,
    save_folders,
    top_common,
)
from .rename import Transaction

# Each refusal means that another job has written the file, and a job does so once for each commit.
_ATTEMPTS = 8


class BucketTransaction(Transaction):
    def claim(self) -> None:
        top = PrefetchedFiles(self._store, (DCP_METADATA, MEGATRON_JSON), listing=True)
        self._check_destination(top)
        self._register()
        self._earlier = self._finished(save_folders(top))
        current = self._readable_record(top)
        is_known = current is not None or not {DCP_METADATA, MEGATRON_JSON, COMMON_PT} & {
            *top.list()
        }
        others = [name for name in self._earlier if not current or name != current.folder]
        withdraw = partial(self._withdraw, may_delete=is_known)
        run_together(
            partial(self._store.put, self._own(CLAIM), b""),
            partial(run_parallel, withdraw, others, self._store.concurrency),
        )

    def prepare(
        self,
        saved: Format,
        index: bytes,
        common: Checksum,
        dcp_metadata: bytes,
        foreign_files: Callable[[], Sequence[str]],
    ) -> None:
        store = self._store
        top, _ = run_together(
            partial(PrefetchedFiles, store, (DCP_METADATA, MEGATRON_JSON)),
            partial(store.write_bytes, self._own(INDEX), index),
        )
        is_empty = not self._holds(DCP_METADATA, MEGATRON_JSON, store=top)
        replaces = () if is_empty or self._readable_record(top) else tuple(foreign_files())
        checksums = (Checksum.of([index]), common, Checksum.of([dcp_metadata]))
        self._record = Record(saved, self.folder, *checksums, replaces, self._metrics)
        self._metadata = dcp_metadata + encode_record(self._record)

    def publish(self) -> None:
        store, record = self._store, self._record
        small = [self._own(COMMON_PT)] if record.common.size <= SMALL_COMMON_BYTES else []
        top, old_common = run_together(
            partial(PrefetchedFiles, store, (DCP_METADATA, MEGATRON_JSON, *small)),
            partial(top_common, store),
        )
        is_empty = not self._holds(DCP_METADATA, MEGATRON_JSON, store=top)
        if not is_empty:
            self._check_destination(top)
        previous = None if is_empty else self._readable_record(top)
        if store.size(self._own(CLAIM)) is None:
            raise self._displaced()
        self._publish(self._metadata, top)
        is_served = self._serve_megatron(record, previous, version_of(old_common), top)
        self._clean_up = partial(self._sweep_bucket, previous, is_served)

    def _sweep_bucket(self, previous: Record | None, is_served: bool) -> None:
        store, record = self._store, self._record
        folders = {*self._earlier, *([previous.folder] if previous else ())}
        foreign = {*record.replaces, *(previous.replaces if previous else ())}  # Files or folders.
        may_drop, *_ = run_together(
            partial(self._may_drop_common, record),
            partial(self._clear, store.delete, sorted(folders | foreign)),
            partial(self._clear, store.delete_file, [self._own(CLAIM)]),
        )
        if is_served and may_drop:
            self._clear(store.delete_file, [self._own(COMMON_PT)])

    def _withdraw(self, folder: str, may_delete: bool) -> None:
        """Take another save's claim away, and its files too if it has not begun to commit."""
        try:
            self._store.delete_file(f"{folder}/{CLAIM}")
        except CheckpointStorageError as error:
            self._earlier.remove(folder)  # It could still commit, so its files must stay.
            self._note_leftovers(error)
            return
        if may_delete and not self._holds(f"{folder}/{INDEX}"):
            self._clear(self._store.delete, [folder])

    def _publish(self, metadata: bytes, before: PrefetchedFiles) -> None:
        store, version = self._store, before.version(DCP_METADATA)
        marker = None
        if self._holds(MEGATRON_JSON, store=before):
            marker = before.read_bytes(MEGATRON_JSON)
        failure: CheckpointStorageError | None = None
        try:
            # Megatron reads two files in turn. Without the marker it sees none, rather than a mix.
            if marker is not None:
                store.delete_file(MEGATRON_JSON)
            self._may_be_current = True
            if store.put(DCP_METADATA, metadata, version):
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
                store.put(DCP_METADATA, metadata)
                return
            elif marker is not None:
                store.put(MEGATRON_JSON, marker)
        except CheckpointStorageError as error:
            raise CheckpointStorageError(
                f"{failure or error}. {store.path()} holds either the previous state or the new "
                "one, whole"
            ) from error
        if failure and now.version(DCP_METADATA) == version:
            raise failure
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
                self._clear(
                    self._store.abort_writes, [COMMON_PT]
                )  # It may have died while copying.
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

    def _may_drop_common(self, record: Record) -> bool:
        """Whether the folder's copy is worth deleting, and the top file would then be safe."""
        if record.common.size <= SMALL_COMMON_BYTES:
            return False
        try:
            return honours_conditions(self._store, self.folder)
        except CheckpointingException as error:
            self.warnings.append(f"{self._store.path(COMMON_PT)} may stay stored twice: {error}")
            return False

    def _clear(self, delete: Callable[[str], None], names: Sequence[str]) -> None:
        try:
            run_parallel(delete, names, self._store.concurrency)
        except CheckpointingException as error:
            self._note_leftovers(error)
