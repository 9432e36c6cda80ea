"""The first rank's part in a save: it claims the location, and commits once all have written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..errors import CheckpointingException, CheckpointStorageError
from ..planning.layout import TensorInfo
from ..plugins.reading import ForeignReader
from ..plugins.writing import SaveShardedStrategy, SaveSummary
from ..storage.bucket_commit import BucketTransaction
from ..storage.commit import Transaction
from ..storage.record import MARKER, METADATA, Format, current_record
from ..storage.store import Checksum
from ..storage.watch import Watch, run_together
from .opening import Checkpoint, check_nothing_is_hidden, locate
from .reporting import log
from .share import Written


class Publisher:
    def __init__(
        self,
        watch: Watch,
        strategy: SaveShardedStrategy,
        folder: str,
        *,
        overwrite: bool,
        metrics: Mapping[str, float],
    ) -> None:
        self._watch = watch
        self._strategy = strategy
        kind = BucketTransaction if watch.store.has_atomic_put else Transaction
        self._transaction = kind(watch.store, folder, overwrite=overwrite, metrics=metrics)
        self.warnings = self._transaction.warnings

    def begin(self) -> None:
        store, begin = self._watch.store, self._transaction.begin
        if store.is_remote:  # In one round trip; `end` takes the claim back.
            self._watch.run(lambda: run_together(lambda: check_nothing_is_hidden(store), begin))
        else:
            self._watch.run(lambda: check_nothing_is_hidden(store))
            self._watch.run(begin)

    def commit(self, tensors: Mapping[str, TensorInfo], written: Sequence[Written]) -> None:
        strategy, folder = self._strategy, self._transaction.folder
        receipts = [receipt for receipt, _ in written]
        summary = SaveSummary(self._watch.store.within(folder), folder, tensors, receipts)

        def work() -> None:
            self._transaction.commit(
                Format(strategy.backend, strategy.version),
                strategy.build_index(summary),
                next(common for _, common in written if isinstance(common, Checksum)),
                strategy.build_dcp_metadata(summary),
                self._foreign_files,
            )

        self._watch.run(work)

    def end(self) -> None:
        """Delete the save's files unless it was committed."""
        try:
            if not self._watch.abandoned:
                self._watch.run(self._transaction.discard)
        except CheckpointingException as error:
            log.warning("The failed save's files stay until the next save there: %s", error)
        finally:
            self._transaction.end()

    def _foreign_files(self) -> list[str]:
        """The data files of another library's checkpoint that this save is replacing."""
        store = self._watch.store
        has_metadata = store.size(METADATA) is not None  # Megatron's zarr has only the marker.
        try:
            if (not has_metadata and store.size(MARKER) is None) or current_record(store):
                return []
            reader = Checkpoint(self._watch, locate(store, verify=False)).reader
        except CheckpointStorageError:
            raise
        except CheckpointingException as error:
            if has_metadata:
                self.warnings.append(f"The replaced checkpoint's files may be left behind: {error}")
            return []
        return sorted(reader.data_files()) if isinstance(reader, ForeignReader) else []
