"""torch_dist, with what stock DCP needs beside the tensors: the plain values, and the nesting."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dist_ckpt.strategies.torch_dist import dcp_pickle, strategy  # type: ignore[import-not-found]

from ..errors import CheckpointLayoutError
from ..plugins import toolkit
from ..plugins.writing import SaveSummary, WriteJob
from .keys import DcpPath, stored_values

_ATOMS = {type(None), bool, int, float, str}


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
        receipts = [files for files, _ in summary.receipts]
        return bytes(super().build_index(replace(summary, receipts=receipts)))

    def build_dcp_metadata(self, summary: SaveSummary) -> bytes:
        known = self.paths | {key: path for _, own in summary.receipts for key, path in own.items()}
        paths = {key: known.get(key, (key,)) for key in summary.tensors}
        values: dict[str, bytes] = {}
        archives: dict[bytes, bytes] = {}
        for key, path, _, _, value in stored_values(_read_common(summary), summary.tensors):
            if key not in summary.tensors:
                paths[key], values[key] = path, _archive(value, archives)
            elif value is not None:
                raise CheckpointLayoutError(
                    f"{key!r} is a tensor on one rank, and a {type(value).__name__} on another"
                )
        files = [file for files, _ in summary.receipts for file in files]
        return bytes(
            dcp_pickle.encode_dcp_metadata(summary.folder, summary.tensors, files, values, paths)
        )


def _read_common(summary: SaveSummary) -> Mapping[Any, Any]:
    """The values of all ranks, as they were at the call."""
    store, name = summary.store, toolkit.COMMON_PT
    file = toolkit.open_range(store, name)
    return dict(toolkit.Decoder(verify=True).decode(file, store.path(name)))


def _archive(value: Any, known: dict[bytes, bytes]) -> bytes:
    """A flattened optimizer has each of its few settings once for every parameter."""
    parts = value if type(value) is tuple else (value,)
    identity = pickle.dumps(value) if set(map(type, parts)) <= _ATOMS else b""
    if not identity or identity not in known:
        known[identity] = b"".join(toolkit.encode_as_loaded(value).archive())
    return known[identity]
