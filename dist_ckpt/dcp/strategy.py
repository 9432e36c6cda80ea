"""torch_dist as stock DCP has it: with the plain values and the nesting beside the tensors."""

from __future__ import annotations

import pickle
from dataclasses import replace
from typing import Any

from dist_ckpt.strategies.torch_dist import dcp_pickle, strategy  # type: ignore[import-not-found]

from ..errors import CheckpointLayoutError
from ..plugins import toolkit
from ..plugins.writing import SaveSummary, WriteJob
from ..serialization.archive import PICKLE
from ..serialization.packing import pack
from .keys import ATOMS, DcpPath, stored_values


class DcpSaveStrategy(strategy.TorchDistSaveShardedStrategy):  # type: ignore[misc]
    """Serves one save. All that it adds is done after the snapshot, so training does not wait."""

    # Unlike the other attributes, a slot is no part of what a cached plan depends on.
    __slots__ = ("paths",)

    def __init__(self, **tuning: Any) -> None:
        super().__init__(**tuning)
        self.paths: dict[str, DcpPath] = {}  # Of this rank's tensors.

    def write(self, job: WriteJob) -> tuple[Any, dict[str, DcpPath]]:
        """A path is sent by the rank that writes the tensor's first element."""
        firsts = (chunk.key for chunk in job.tensors if not any(chunk.box.offsets))
        return super().write(job), {key: self.paths[key] for key in firsts if key in self.paths}

    def build_index(self, summary: SaveSummary) -> bytes:
        return bytes(super().build_index(_without_paths(summary)))

    def build_dcp_metadata(self, summary: SaveSummary) -> bytes:
        known = self.paths | {key: path for _, own in summary.receipts for key, path in own.items()}
        paths = {key: known.get(key, (key,)) for key in summary.tensors}
        values: dict[str, bytes] = {}
        common = _Common(summary)
        for key, path, _, _, value in stored_values(common.values, summary.tensors):
            if key not in summary.tensors:
                paths[key], values[key] = path, common.archive(value)
            elif value is not None:
                raise CheckpointLayoutError(
                    f"{key!r} is a tensor on one rank, and a {type(value).__name__} on another"
                )
        items = strategy.item_table(_without_paths(summary))
        return bytes(dcp_pickle.encode_dcp_metadata(summary.folder, items, values, paths))


def _without_paths(summary: SaveSummary) -> SaveSummary:
    plain = replace(summary, receipts=[files for files, _ in summary.receipts])
    return summary._shared.setdefault(SaveSummary, plain)  # type: ignore[no-any-return]


class DcpLoadStrategy(strategy.TorchDistLoadShardedStrategy):  # type: ignore[misc]
    """After a save with `use_collectives=False`, DCP gives each rank its own values back."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    def open_foreign(self, store: toolkit.Store) -> Any:
        from dist_ckpt.strategies.torch_dist import foreign  # It needs torch.

        return foreign.DcpReader(store, store.concurrency, self.rank)


class _Common:
    """The plain values of all ranks, as they were at the call."""

    def __init__(self, summary: SaveSummary) -> None:
        store, name, decoder = summary.store, toolkit.COMMON_PT, toolkit.Decoder(verify=True)
        self.values = decoder.decode(toolkit.open_range(store, name), store.path(name))
        self._known: dict[bytes, bytes] = {}

    def archive(self, value: Any) -> bytes:
        """A flattened optimizer has each of its few settings once for every parameter."""
        kind = type(value)
        if kind in ATOMS or (kind in (tuple, list) and ATOMS.issuperset(map(type, value))):
            pickled = pickle.dumps(value, protocol=2)
            if pickled not in self._known:
                self._known[pickled] = b"".join(pack({PICKLE: pickled}))
            return self._known[pickled]
        return b"".join(toolkit.encode_as_loaded(value).archive())
