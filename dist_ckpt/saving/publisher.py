"""The first rank's part in a save: it claims the location, and commits once all have written."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial

from ..commit.choice import transaction_type
from ..commit.record import (
    CLAIM,
    COMMON_ITEM_FILE,
    COMMON_PT,
    DCP_METADATA,
    DRAFT,
    INTEGRITY,
    MEGATRON_JSON,
    Format,
    current_record,
)
from ..commit.transaction import in_doubt
from ..errors import (
    CheckpointingException,
    CheckpointStorageError,
    CheckpointTimeoutError,
    public_type,
)
from ..loading.discover import Checkpoint, check_nothing_is_hidden, locate
from ..plugins.reading import ForeignReader
from ..plugins.writing import SaveSummary
from ..reporting import log
from ..serialization.decoding import Decoder
from ..serialization.encoding import encode_as_loaded
from ..serialization.manifest import file_digests, write_manifest
from ..storage.prefetch import overlap_round_trips
from ..storage.store import Checksum, Store, open_range, walk
from .prepare import PreparedSave
from .rank_write import WriteReceipt


class Publisher:
    def __init__(self, save: PreparedSave) -> None:
        store, options = save.store, save.options
        self._store, self._strategy, self._tensors = store, options.strategy, save.rank_plan.tensors
        self._digests: dict[str, str] | None = {} if options.with_manifest else None
        # In a bucket, a late deletion of the top COMMON_PT could take a later save's only copy.
        self._has_item = options.common_as_item and not store.has_atomic_put
        self._transaction = transaction_type(store)(
            store, save.folder, overwrite=options.overwrite, metrics=options.metrics
        )
        # A save may be dropped while it is being committed in the background.
        self._lock = threading.Lock()
        self.warnings = self._transaction.warnings

    @property
    def has_replaced_files(self) -> bool:
        return self._transaction.has_replaced_files

    def claim(self) -> None:
        store = self._store
        # If the check fails beside the claim, `clean_up` takes the claim back.
        steps = partial(check_nothing_is_hidden, store), self._transaction.claim
        self._store.run(partial(overlap_round_trips, store, *steps))

    def prepare(self, written: Sequence[WriteReceipt]) -> None:
        store, strategy, folder = self._store, self._strategy, self._transaction.folder
        receipts = [receipt for receipt, _ in written]
        own_files = store.child(folder)

        def work() -> None:
            item = _write_common_item(own_files) if self._has_item else None
            summary = SaveSummary(
                own_files, folder, self._tensors, receipts, item.size if item else 0
            )
            if self._digests is not None:
                # The top COMMON_PT is listed in place of the folder's, which may be deleted.
                passing = tuple(f"{folder}/{name}" for name in (CLAIM, DRAFT, COMMON_PT))
                data = [own for own in walk(store, folder) if not own.startswith(passing)]
                self._digests = file_digests(store, data)
            self._transaction.prepare(
                Format(strategy.backend, strategy.version),
                strategy.build_index(summary),
                next(common for _, common in written if isinstance(common, Checksum)),
                strategy.build_dcp_metadata(summary),
                self._foreign_files,
                with_manifest=self._digests is not None,
                common_item=item,
            )

        with self._lock:
            self._store.run(work)

    def publish(self) -> None:
        with self._lock:
            try:
                self._store.run(self._transaction.publish)
            except CheckpointTimeoutError as error:  # The call that hangs may be the commit.
                doubt = in_doubt(self._store.path())
                raise CheckpointTimeoutError(f"{error}. {doubt}") from error

    def publish_manifest(self) -> None:
        """After the commit, since it lists the top files too."""
        if (digests := self._digests) is None:
            return
        store = self._store
        top = [DCP_METADATA, MEGATRON_JSON, *([] if self._has_item else [COMMON_PT])]
        try:
            self._store.run(lambda: write_manifest(store, digests | file_digests(store, top)))
        except CheckpointingException as error:
            raise public_type(error)(
                f"The save is committed, but its {INTEGRITY} could not be written: {error}"
            ) from error

    def clean_up(self) -> None:
        """Delete what the save replaced, or its own files if it was not committed."""
        try:
            with self._lock:
                if not self._store.guard.is_abandoned:
                    self._store.run(self._transaction.clean_up)
        except CheckpointingException as error:
            log.warning("Files that are of no use stay until the next save there: %s", error)
        finally:
            self._transaction.end()

    def _foreign_files(self) -> list[str]:
        """The data files of another library's checkpoint that this save is replacing."""
        store = self._store
        has_metadata = store.size(DCP_METADATA) is not None  # Megatron's zarr has only the marker.
        try:
            if (not has_metadata and store.size(MEGATRON_JSON) is None) or current_record(store):
                return []
            reader = Checkpoint(store, locate(store, verify=False)).reader
        except CheckpointStorageError:
            raise
        except CheckpointingException as error:
            if has_metadata:
                self.warnings.append(f"The replaced checkpoint's files may be left behind: {error}")
            return []
        finally:
            store.guard.explain_damage = None  # This save is about to replace it.
        return sorted(reader.data_files()) if isinstance(reader, ForeignReader) else []


def _write_common_item(folder: Store) -> Checksum:
    """From the saved file, since the trainer may have changed the common state by now."""
    common = Decoder(verify=True).decode(open_range(folder, COMMON_PT), folder.path(COMMON_PT))
    archive = b"".join(encode_as_loaded([common]).archive())
    folder.write_bytes(COMMON_ITEM_FILE, archive)
    return Checksum.of([archive])
