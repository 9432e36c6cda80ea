"""The steps of a commit, which the first rank takes, and what all ways to commit share.

A save claims a folder, fills it, prepares, publishes and cleans up. At every moment the location
holds the last published save, whole: nothing before `publish` is visible, and `clean_up` deletes
only what can never be current again, however late it runs. `docs/format.md` lists the steps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from ..errors import (
    CheckpointCorruptError,
    CheckpointExistsError,
    CheckpointingException,
    CheckpointStorageError,
)
from ..runtime import runtime
from ..storage.prefetch import prefetch
from ..storage.store import Checksum, Store
from .garbage import Collector, FoldersInUse, delete_save
from .record import (
    CLAIM,
    DCP_METADATA,
    INTEGRITY,
    MEGATRON_JSON,
    Format,
    Record,
    current_record,
    encode_record,
    read_marker,
    save_folders,
)

# Lists the data files of another library's checkpoint at the location.
ForeignFiles = Callable[[], Sequence[str]]


class Transaction(ABC):
    """One save at one location."""

    def __init__(
        self, store: Store, folder: str, *, overwrite: bool, metrics: Mapping[str, float]
    ) -> None:
        self.folder = folder
        self.warnings: list[str] = []
        self._store = store
        self._overwrite = overwrite
        self._metrics = metrics
        self._in_use = runtime.part(FoldersInUse)
        self._garbage = Collector(store, self._in_use, self.warnings)
        self._has_claimed = self._may_be_current = self._is_published = False
        self._previous: Record | None = None
        self._earlier: Collection[str] = ()  # The other saves' folders.

    @property
    def has_replaced_files(self) -> bool:
        """Whether `clean_up` has another save's data to delete, which may take long."""
        return self._is_published and bool(
            self._earlier or self._previous or self._obsolete_files(None)
        )

    @abstractmethod
    def claim(self) -> None:
        """Fence off other jobs' saves, and delete what unfinished ones have left."""

    def prepare(
        self,
        saved: Format,
        index: bytes,
        common: Checksum,
        dcp_metadata: bytes,
        foreign_files: ForeignFiles,
        *,
        with_manifest: bool = False,
        common_item: Checksum | None = None,
    ) -> None:
        """Write all that `publish` needs, once the data is durable. None of it is visible."""
        checksums = (Checksum.of([index]), common, Checksum.of([dcp_metadata]))

        def seal(is_foreign: bool) -> bytes:
            replaces = tuple(foreign_files()) if is_foreign else ()
            if with_manifest and INTEGRITY not in replaces:
                replaces += (INTEGRITY,)  # This tells the next save that there is one to delete.
            self._record = Record(
                saved, self.folder, *checksums, replaces, self._metrics, common_item
            )
            return dcp_metadata + encode_record(self._record)

        self._prepare(index, seal)

    def publish(self) -> None:
        """Make the prepared save the checkpoint."""
        self._publish()
        self._is_published = True
        # Not in the clean-up, which may come so late that the manifest is a later save's.
        if any(own and INTEGRITY in own.replaces for own in (self._record, self._previous)):
            self._garbage.clear(self._store.delete_file, [INTEGRITY])
        # Being current protects it from here on, and a later save may clean up before this one.
        self.end()

    def clean_up(self) -> None:
        """Delete what a published save has replaced, or what a failed one wrote."""
        if self._is_published:
            self._collect()
        elif self._has_claimed and not self._may_be_current:
            delete_save(self._store, self.folder)

    def end(self) -> None:
        self._in_use.release(self.folder)

    @abstractmethod
    def _prepare(self, index: bytes, seal: Callable[[bool], bytes]) -> None:
        """`seal` gives DCP_METADATA, once it is told whether the location may be foreign."""

    @abstractmethod
    def _publish(self) -> None: ...

    @abstractmethod
    def _collect(self) -> None: ...

    @abstractmethod
    def _mend(self, current: Record) -> None:
        """Make Megatron's files those of another job's save."""

    def _own(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def _begin(self, top: Store) -> None:
        self._check_destination(top)
        self._in_use.hold(self.folder)
        self._has_claimed = True

    def _obsolete_files(self, previous: Record | None) -> list[str]:
        """With those of the previous save, which may have died before it deleted them."""
        replaced = {*self._record.replaces, *(previous.replaces if previous else ())}
        return sorted(replaced - {INTEGRITY})

    def _readable_record(self, store: Store | None = None) -> Record | None:
        try:
            return current_record(store or prefetch(self._store, DCP_METADATA))
        except CheckpointStorageError:
            raise
        except CheckpointingException:
            return None  # Damaged or too new, which is no reason to refuse to replace it.

    def _check_claim(self) -> None:
        if not holds(self._store, self._own(CLAIM)):
            raise self._displaced()

    def _check_destination(self, store: Store) -> None:
        if not self._overwrite and (
            holds(store, DCP_METADATA, MEGATRON_JSON) or self._readable_record(store)
        ):
            raise CheckpointExistsError(
                f"{self._store.path()} already holds a checkpoint; overwrite=True replaces it"
            )
        if not holds(store, DCP_METADATA) and not save_folders(store):
            try:
                read_marker(store)
            except CheckpointCorruptError:
                raise CheckpointExistsError(
                    f"{self._store.path(MEGATRON_JSON)} belongs to no checkpoint, and saving would "
                    "replace it; move it, or save to another directory"
                ) from None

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


def in_doubt(location: str) -> str:
    return (
        f"It is unknown whether the save was committed: {location} holds either the previous "
        "state or the new one, whole"
    )


def holds(store: Store, *names: str) -> bool:
    """Whether any of these files exists."""
    return any(store.size(name) is not None for name in names)
