"""The commit rule: write under a unique name, publish atomically, then delete what was replaced.

Only the first rank runs this. `docs/format.md` gives the order of steps and why it is safe.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from ..errors import (
    CheckpointCorruptError,
    CheckpointExistsError,
    CheckpointingException,
    CheckpointStorageError,
)
from ..storage.prefetch import prefetch
from ..storage.store import Bytes, Checksum, FileWriter, Store, read_pieces
from .record import (
    CLAIM,
    COMMON_PT,
    DCP_METADATA,
    DRAFT,
    INDEX,
    MEGATRON_JSON,
    SMALL_COMMON_BYTES,
    UNDO,
    Format,
    Record,
    common_name,
    current_record,
    encode_marker,
    encode_record,
    is_save_folder,
    read_marker,
    save_folders,
)

# What a top file held before a commit: its bytes, the name of a copy, or nothing.
_Content = bytes | str | None
_READY = f"ready-{DCP_METADATA}"
_REPLACED_COMMON = f"{UNDO}replaced-{COMMON_PT}"

# This process's unfinished saves, which its other saves must not clear away as leftovers.
_unfinished: set[str] = set()
_unfinished_lock = threading.Lock()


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


def is_link(store: Store, name: str) -> bool:
    return not store.is_remote and os.path.islink(store.path(name))


def delete_saves(store: Store, name: str) -> None:
    """Delete our checkpoint in the folder `name`, and the folder unless other files are in it."""
    if is_link(store, name):  # What it leads to belongs to another run.
        store.delete_file(name)
        return
    inside = store.list(name)
    # The commit record goes before the data, so that what a crash leaves counts as unfinished.
    for file in (MEGATRON_JSON, DCP_METADATA, COMMON_PT):
        if file in inside:
            store.delete_file(f"{name}/{file}")
    for folder in filter(is_save_folder, inside):
        if not store.has_atomic_put:  # Without DCP_METADATA, a draft of it stands for a commit.
            store.delete_file(f"{name}/{folder}/{DRAFT}{DCP_METADATA}")
        store.delete(f"{name}/{folder}")
    if not store.list(name):
        store.delete(name)


class Transaction:
    """One save at one location, from its claim to its commit."""

    def __init__(
        self, store: Store, folder: str, *, overwrite: bool, metrics: Mapping[str, float]
    ) -> None:
        self.folder = folder
        self.warnings: list[str] = []
        self._store = store
        self._overwrite = overwrite
        self._metrics = metrics
        self._may_be_current = False
        self._clean_up: Callable[[], object] = self._discard

    def claim(self) -> None:
        self._check_destination(self._store)
        self._register()
        # Leftovers may be what fills the disk, so they go first, if we can tell them for sure.
        if self._readable_record() or not self._holds(DCP_METADATA, COMMON_PT, MEGATRON_JSON):
            self._sweep(save_folders(self._store))
        self._store.write_bytes(self._own(CLAIM), b"")

    def prepare(
        self,
        saved: Format,
        index: bytes,
        common: Checksum,
        dcp_metadata: bytes,
        foreign_files: Callable[[], Sequence[str]],
    ) -> None:
        """Write all that `publish` needs, once the data is durable. None of it is visible."""
        store = self._store
        checksums = (Checksum.of([index]), common, Checksum.of([dcp_metadata]))
        replaces = () if self._readable_record() else tuple(foreign_files())
        self._record = Record(saved, self.folder, *checksums, replaces, self._metrics)
        store.write_bytes(self._own(INDEX), index)
        store.write_bytes(self._own(DRAFT + MEGATRON_JSON), encode_marker(saved))
        # Not as a draft yet, which counts as a commit where there is no DCP_METADATA.
        store.write_bytes(self._own(_READY), dcp_metadata + encode_record(self._record))

    def publish(self) -> None:
        """Make the prepared save the checkpoint. If this raises, what was there stays."""
        store, record = self._store, self._record
        previous = self._readable_record()
        self._check_destination(store)
        if store.size(self._own(CLAIM)) is None:
            raise self._displaced()
        store.promote(self._own(_READY), self._own(DRAFT + DCP_METADATA))
        before = self._remember_top_files(previous)
        # Only now that the draft exists: see _sweep.
        if store.size(self._own(CLAIM)) is None:
            raise self._displaced()
        self._may_be_current = True
        try:
            # Megatron reads two files in turn. Without the marker it sees none, rather than a mix.
            store.delete(MEGATRON_JSON)
            for name in (DCP_METADATA, COMMON_PT, MEGATRON_JSON):
                store.promote(self._own(DRAFT + name), name)
        except CheckpointingException as error:
            self._roll_back(before, error)
            raise
        self._check_still_current()
        obsolete = [*record.replaces, *(previous.replaces if previous else ())]
        if before[COMMON_PT] == (spare := self._own(_REPLACED_COMMON)):
            obsolete.append(spare)
        # Not those of saves that begin before it is called.
        self._clean_up = partial(self._sweep, save_folders(store), obsolete)

    def clean_up(self) -> None:
        """Delete what a published save has replaced, or what a failed one wrote."""
        self._clean_up()

    def _discard(self) -> None:
        """Delete what a failed save wrote, unless the location may point to it."""
        if not self._may_be_current and self.folder in _unfinished:
            self._store.delete(self._own(DRAFT + DCP_METADATA))
            self._store.delete(self.folder)

    def end(self) -> None:
        with _unfinished_lock:
            _unfinished.discard(self.folder)

    def _own(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def _register(self) -> None:
        with _unfinished_lock:
            _unfinished.add(self.folder)

    def _finished(self, folders: Sequence[str]) -> list[str]:
        with _unfinished_lock:
            return [folder for folder in folders if folder not in _unfinished]

    def _holds(self, *names: str, store: Store | None = None) -> bool:
        return any((store or self._store).size(name) is not None for name in names)

    def _readable_record(self, store: Store | None = None) -> Record | None:
        try:
            return current_record(store or prefetch(self._store, DCP_METADATA))
        except CheckpointStorageError:
            raise
        except CheckpointingException:
            return None  # Damaged or too new, which is no reason to refuse to replace it.

    def _check_destination(self, store: Store) -> None:
        if not self._overwrite and (
            self._holds(DCP_METADATA, MEGATRON_JSON, store=store) or self._readable_record(store)
        ):
            raise CheckpointExistsError(
                f"{self._store.path()} already holds a checkpoint; overwrite=True replaces it"
            )
        if not self._holds(DCP_METADATA, store=store) and not save_folders(store):
            try:
                read_marker(store)
            except CheckpointCorruptError:
                raise CheckpointExistsError(
                    f"{self._store.path(MEGATRON_JSON)} belongs to no checkpoint, and saving would "
                    "replace it; move it, or save to another directory"
                ) from None

    def _remember_top_files(self, previous: Record | None) -> dict[str, _Content]:
        # A roll-back follows this order: the old record must not return before its COMMON_PT.
        before = {COMMON_PT: self._remember_common(previous)}
        for name in (DCP_METADATA, MEGATRON_JSON):
            before[name] = self._store.read_bytes(name) if self._holds(name) else None
        return before

    def _remember_common(self, previous: Record | None) -> _Content:
        if previous and self._holds(f"{previous.folder}/{COMMON_PT}"):
            return f"{previous.folder}/{COMMON_PT}"
        size = self._store.size(COMMON_PT)
        if size is None:
            return None
        if size <= SMALL_COMMON_BYTES:
            return self._store.read_bytes(COMMON_PT)
        # The only copy: another library wrote it, or the checkpoint came from S3.
        self._duplicate(COMMON_PT, self._own(_REPLACED_COMMON))
        return self._own(_REPLACED_COMMON)

    def _roll_back(self, before: dict[str, _Content], cause: Exception) -> None:
        if not self._holds(self._own(CLAIM)):
            self._check_still_current()  # We may have taken the other job's marker away.
            raise self._displaced() from cause  # The other job may have deleted what was there.
        try:
            self._store.delete(MEGATRON_JSON)
            for name, content in before.items():
                if content is None:
                    self._store.delete(name)
                elif not self._holds(name) or self._checksum(content) != self._checksum(name):
                    self._put(name, content)
        except CheckpointingException as error:
            raise CheckpointStorageError(
                f"{cause}. Undoing the commit failed too ({error}), so {self._store.path()} "
                "holds either the previous state or the new one, whole"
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
        """Make Megatron's files those of another job's save."""
        if (source := common_name(self._store, current)) != COMMON_PT:
            self._put(COMMON_PT, source)
        self._put(MEGATRON_JSON, encode_marker(current.format))

    def _check_still_current(self) -> None:
        """If another job committed meanwhile, our files may have landed on top of its files."""
        mended = self.folder
        try:
            while (current := self._readable_record()) and current.folder != mended:
                mended = current.folder
                self._mend(current)
        except CheckpointStorageError as error:
            if mended != self.folder:
                raise
            self.warnings.append(f"The save is committed, but cannot be read back: {error}")
        if mended != self.folder:
            raise self._displaced()

    def _displaced(self) -> CheckpointStorageError:
        return CheckpointStorageError(
            f"Another job is saving to {self._store.path()}, or something else deleted "
            f"{self.folder} there, so this save does not count; give each job its own directory"
        )

    def _sweep(self, folders: Sequence[str], obsolete: Sequence[str] = ()) -> None:
        """Delete these saves, but for the current one and our unfinished ones.

        One of them may be another job's, about to commit. A commit writes its draft, checks its
        claim, then renames the draft. So once the claim and then the draft are gone, that save is
        either current already or never will be.
        """
        store = self._store
        try:
            others = self._finished(folders)
            first_look = current_record(store) if others else None
            keep = {first_look.folder} if first_look else set()
            for folder in others:
                store.delete(f"{folder}/{CLAIM}")
                if folder not in keep:
                    store.delete(f"{folder}/{DRAFT}{DCP_METADATA}")
            if others and (second_look := current_record(store)):
                keep.add(second_look.folder)
            for name in (*others, *obsolete):
                if name not in keep:
                    store.delete(name)
            if self._may_be_current:
                store.delete(self._own(CLAIM))
        except CheckpointingException as error:
            self._note_leftovers(error)

    def _note_leftovers(self, error: Exception) -> None:
        self.warnings.append(f"Files of an earlier save were left behind: {error}")
