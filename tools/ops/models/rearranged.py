"""A source whose tensors are made of the rows of another one's, so that any output can write it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch

from dist_ckpt import Box, CheckpointLayoutError
from dist_ckpt.geometry import BoxIndex, find_cover_fault
from dist_ckpt.state.notes import Notes

from ..source import Piece, Source
from .weights import Place


class Move(NamedTuple):
    """One weight, from its place in the stored checkpoint to one in the new."""

    stored: Place
    new: Place
    rows: int


class Rearranged(Source):
    """Its files are those of `stored`. Of the stored values it has only what `moves` name."""

    def __init__(
        self,
        stored: Source,
        moves: Iterable[Move],
        common: Mapping[str, Any] | None = None,
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        self.checkpoint, self.store, self.path = stored.checkpoint, stored.store, stored.path
        self.piece_bytes = stored.piece_bytes
        self._stored, self._common, self._objects = stored, dict(common or {}), objects or {}
        self.object_keys = self._objects.keys()
        self.unsupported, self.plain, self.key_paths, self.metrics = {}, {}, {}, {}
        self.shapes = {}
        self.stacked_axes: dict[str, int] = {}
        # For each new tensor its runs of rows, and where each of them is stored.
        self._runs: dict[str, list[Box]] = defaultdict(list)
        self._origins: dict[str, list[Piece]] = defaultdict(list)
        for old, new, rows in moves:
            if self.shapes.setdefault(new.key, new.shape) != new.shape:
                raise CheckpointLayoutError(f"The rules give {new.key} two different shapes")
            self.stacked_axes[new.key] = len(new.stacked)
            length = min(old.run, new.run)
            for row in range(0, rows, length):
                self._runs[new.key].append(new.box(row, length))
                self._origins[new.key].append(Piece(old.key, old.box(row, length)))
        self._indexes = {key: BoxIndex(runs) for key, runs in self._runs.items()}
        self.dtypes = {
            key: reduce(torch.promote_types, {stored.dtypes[own.key] for own in origins})
            for key, origins in self._origins.items()
        }

    def require_cover(self, keys: Iterable[str]) -> None:
        origins: dict[str, None] = {}
        for key in keys:
            origins |= dict.fromkeys(own.key for own in self._origins[key])
            if fault := find_cover_fault(self.whole(key).box, self._runs[key]):
                how = "twice" if fault.holders else "with nothing"
                raise CheckpointLayoutError(f"The rules fill {fault.region} of {key} {how}")
        self._stored.require_cover(origins)

    def read_into(self, wanted: Iterable[tuple[Piece, torch.Tensor]]) -> None:
        self._stored.read_into(part for piece, out in wanted for part in self._parts(piece, out))

    def read_common(self, *, whole: bool = False) -> dict[Any, Any]:
        return self._common

    def read_notes(self) -> Notes:
        return {}

    def read_objects(self, unique_keys: Iterable[str]) -> dict[str, Any]:
        return {key: self._objects[key] for key in unique_keys}

    def _parts(self, piece: Piece, out: torch.Tensor) -> Iterator[tuple[Piece, torch.Tensor]]:
        """The stored pieces that make up a new one, each with its part of `out`."""
        key = piece.key
        for number, shared in self._indexes[key].meeting(piece.box):
            run, (origin, stored) = self._runs[key][number], self._origins[key][number]
            # The two have the same last axes. Those before them are stacked, and of length 1.
            axes = min(len(run.sizes), len(stored.sizes))
            extra = len(stored.sizes) - axes
            within = [a - b for a, b in zip(shared.offsets, run.offsets, strict=True)][-axes:]
            offsets = (a + b for a, b in zip(stored.offsets, [0] * extra + within, strict=True))
            box = Box(tuple(offsets), (1,) * extra + shared.sizes[-axes:])
            yield Piece(origin, box), out[shared.slices_in(piece.box)].view(box.sizes)
