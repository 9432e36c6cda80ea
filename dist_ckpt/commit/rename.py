"""Commits by renaming drafts into place, or by copying them where there is no rename.

The rename of DCP_METADATA is the commit. A save makes that draft, then checks its claim, then
renames, so whoever deletes first the claim and then the draft knows that it cannot commit any more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..errors import CheckpointingException, CheckpointStorageError
from ..storage.store import Bytes, Checksum, FileWriter, Store, read_pieces
from .claims import own_claim
from .record import (
    CLAIM,
    COMMON_PT,
    DCP_METADATA,
    DRAFT,
    INDEX,
    MEGATRON_JSON,
    READY,
    SMALL_COMMON_BYTES,
    UNDO,
    Record,
    common_name,
    encode_marker,
    save_folders,
)
from .transaction import Transaction, holds, in_doubt

# What a top file held before a commit: its bytes, the name of a copy, or nothing.
_Content = bytes | str | None


def write_common(store: Store, fill: Callable[[FileWriter], Checksum], size_hint: int) -> Checksum:
    """Write the common state into a save's folder: its own copy, and the one for Megatron."""
    with store.create(COMMON_PT, size_hint) as file:
        checksum = fill(file)
    if store.has_atomic_put:  # Its commit makes the other copy.
        return checksum
    if checksum.size <= SMALL_COMMON_BYTES or not store.link(COMMON_PT, DRAFT + COMMON_PT):
        with store.create(DRAFT + COMMON_PT, size_hint) as file:
            fill(file)
    return checksum


class RenameTransaction(Transaction):
    def claim(self) -> None:
        store = self._store
        self._begin(store)
        # Leftovers may be what fills the disk, so they go first, if we can tell them for sure.
        if self._readable_record() or not holds(store, DCP_METADATA, COMMON_PT, MEGATRON_JSON):
            folders = save_folders(store)
            with self._garbage.warning_on_failure():
                self._garbage.sweep(folders)
        store.write_bytes(self._own(CLAIM), own_claim())

    def _prepare(self, index: bytes, seal: Callable[[bool], bytes]) -> None:
        own = self._store.child(self.folder)
        metadata = seal(self._readable_record() is None)
        if self._record.common_item:
            own.delete_file(DRAFT + COMMON_PT)
        own.write_bytes(INDEX, index)
        own.write_bytes(DRAFT + MEGATRON_JSON, encode_marker(self._record.format))
        # Not as a draft yet, which counts as a commit where there is no DCP_METADATA.
        own.write_bytes(READY + DCP_METADATA, metadata)

    def _publish(self) -> None:
        store, draft = self._store, self._own(DRAFT + DCP_METADATA)
        self._previous = previous = self._readable_record()
        self._check_destination(store)
        self._check_claim()
        if previous:
            self._in_use.hold(self.folder, previous.folder)
        # Listed now, so that the clean-up spares the saves that begin before it does.
        self._earlier = [folder for folder in save_folders(store) if folder != self.folder]
        self._spares: list[str] = []
        before = self._remember_top_files(previous)
        try:
            store.promote(self._own(READY + DCP_METADATA), draft)
            self._check_claim()
            self._replace_top_files(before)
        except CheckpointingException:
            if not self._may_be_current:  # The draft must not pass for a commit until the clean-up.
                self._garbage.clear(store.delete_file, [draft])
                self._check_claim()  # The better explanation, if another job took our files.
            raise
        self._check_still_current()

    def _replace_top_files(self, before: dict[str, _Content]) -> None:
        self._may_be_current = True
        try:
            # Megatron reads two files in turn. Without the marker it sees none, rather than a mix.
            self._store.delete(MEGATRON_JSON)
            for name in (DCP_METADATA, COMMON_PT, MEGATRON_JSON):
                if name == COMMON_PT and self._record.common_item:
                    self._store.delete_file(name)
                else:
                    self._store.promote(self._own(DRAFT + name), name)
        except CheckpointingException as error:
            self._roll_back(before, error)
            raise

    def _collect(self) -> None:
        with self._garbage.warning_on_failure():
            self._garbage.sweep(list(self._earlier))
            self._garbage.delete_foreign(self._obsolete_files(self._previous))
            for name in (*self._spares, self._own(CLAIM)):
                self._store.delete(name)

    def _remember_top_files(self, previous: Record | None) -> dict[str, _Content]:
        copy = f"{previous.folder}/{COMMON_PT}" if previous and not previous.common_item else None
        # A roll-back follows this order: the old record must not return before its COMMON_PT.
        return {
            COMMON_PT: copy if copy and holds(self._store, copy) else self._remember(COMMON_PT),
            DCP_METADATA: self._remember(DCP_METADATA),
            MEGATRON_JSON: self._remember(MEGATRON_JSON),
        }

    def _remember(self, name: str) -> _Content:
        size = self._store.size(name)
        if size is None:
            return None
        if size <= SMALL_COMMON_BYTES:
            return self._store.read_bytes(name)
        # With a second name the file is not read, and its blocks are freed only by the clean-up.
        spare = self._own(f"{UNDO}replaced-{name}")
        if name == COMMON_PT:
            self._duplicate(name, spare)  # It may not fit in memory.
        elif not self._store.link(name, spare):
            return self._store.read_bytes(name)
        self._spares.append(spare)
        return spare

    def _roll_back(self, before: dict[str, _Content], cause: Exception) -> None:
        if not holds(self._store, self._own(CLAIM)):
            self._check_still_current()  # We may have taken the other job's marker away.
            raise self._displaced() from cause  # The other job may have deleted what was there.
        try:
            self._store.delete(MEGATRON_JSON)
            for name, content in before.items():
                if content is None:
                    self._store.delete(name)
                elif not holds(self._store, name) or self._checksum(content) != self._checksum(
                    name
                ):
                    self._put(name, content)
        except CheckpointingException as error:
            raise CheckpointStorageError(
                f"{cause}. Undoing the commit failed too ({error}). {in_doubt(self._store.path())}"
            ) from cause
        self._may_be_current = False

    def _pieces(self, content: bytes | str) -> Iterable[Bytes]:
        return read_pieces(self._store, content) if isinstance(content, str) else [content]

    def _checksum(self, content: bytes | str) -> Checksum:
        return Checksum.of(self._pieces(content))

    def _duplicate(self, content: bytes | str, name: str) -> None:
        """Make a new file of these bytes, or of those of the named file."""
        store = self._store
        size = store.existing_size(content) if isinstance(content, str) else len(content)
        if isinstance(content, str) and size > SMALL_COMMON_BYTES and store.link(content, name):
            return
        with store.create(name, size) as file:
            for piece in self._pieces(content):
                file.write([piece])

    def _put(self, name: str, content: bytes | str) -> None:
        self._store.delete(self._own(UNDO + name))
        self._duplicate(content, self._own(UNDO + name))
        self._store.promote(self._own(UNDO + name), name)

    def _mend(self, current: Record) -> None:
        if current.common_item:
            self._store.delete_file(COMMON_PT)
        elif (source := common_name(self._store, current)) != COMMON_PT:
            self._put(COMMON_PT, source)
        self._put(MEGATRON_JSON, encode_marker(current.format))
