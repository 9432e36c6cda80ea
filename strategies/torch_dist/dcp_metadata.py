"""Reads the `.metadata` of Megatron and DCP as inert data, so that neither need be installed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dist_ckpt.plugins.toolkit import (
    MAX_NESTING,
    Box,
    Record,
    Shape,
    TensorInfo,
    check_chunk,
    check_fields,
    checked_name,
    checked_numbers,
    checked_shape,
    dtype_name,
    unpickle_inert,
)

from .flattening import LOGICAL_SHAPE, unflatten

_HIGHEST_RATIO = 1 << 16  # More than zstd reaches on zeros.
_PLACE_FIELDS = {
    "relative_path": str,
    "offset": int,
    "length": int,
    "transform_descriptors": list | tuple | None,
}
_FIELDS = {"state_dict_metadata": {str: Record}, "storage_data": dict, "mcore_data": dict | None}


class FileSpan(NamedTuple):
    file: str
    offset: int
    length: int
    transforms: tuple[str, ...]


class ForeignChunk(NamedTuple):
    """A box of the logical tensor, at element `start` of the item that stores the box `item`."""

    box: Box
    place: FileSpan
    item: Box
    start: int


@dataclass
class DcpMetadata:
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    chunks: dict[str, list[ForeignChunk]] = field(default_factory=dict)
    byte_items: dict[str, FileSpan] = field(default_factory=dict)
    paths: dict[str, tuple[str | int, ...]] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)  # With the least size of each.
    save_id: object = None
    # Items that repeat a lower rank's, each with the place of that one.
    copies: dict[tuple[str, FileSpan], FileSpan] = field(default_factory=dict)
    _firsts: dict[str, dict[Box, ForeignChunk]] = field(default_factory=dict)  # `chunks` by box.

    def merge(self, other: DcpMetadata, *, may_disagree: bool = False) -> DcpMetadata:
        """Add what another rank saved, where this one has nothing."""
        for key, info in other.tensors.items():
            if key in self.byte_items or self.tensors.setdefault(key, info) != info:
                if may_disagree:
                    continue
                raise ValueError(f"it disagrees with a lower rank on the dtype or shape of {key!r}")
            chunks = self.chunks.setdefault(key, [])
            firsts = self._firsts.setdefault(key, {})
            for chunk in chunks[len(firsts) :]:
                firsts[chunk.box] = chunk
            for chunk in other.chunks[key]:
                if (first := firsts.setdefault(chunk.box, chunk)) is chunk:
                    chunks.append(chunk)
                else:
                    self.copies[key, chunk.place] = first.place
        for key, place in other.byte_items.items():
            if key in self.tensors:
                if may_disagree:
                    continue
                raise ValueError(f"{key!r} is a tensor only on other ranks")
            if self.byte_items.setdefault(key, place) != place:
                self.copies[key, place] = self.byte_items[key]
        self.paths |= {key: path for key, path in other.paths.items() if key not in self.paths}
        self.files |= other.files
        return self


def parse_metadata(data: bytes) -> DcpMetadata:
    """Raises ValueError and the like on damage, so use it under `parsing`."""
    metadata = unpickle_inert(data).state
    check_fields(metadata, _FIELDS)
    indexes = [index.state for index in metadata["storage_data"]]
    infos = [info.state for info in metadata["storage_data"].values()]
    check_fields(indexes, [{"fqn": str, "offset": tuple | None}])
    check_fields(infos, [_PLACE_FIELDS])
    check_fields([info.get("transform_descriptors") or () for info in infos], [[str]])
    check_fields(metadata, {str: Any})
    flattened = metadata.get("mcore_data") or {}
    check_fields(flattened, {str: {str: Any}}, "'mcore_data'")
    places: dict[tuple[str, Shape | None], FileSpan] = {}
    outline = DcpMetadata()
    for index, info in zip(indexes, infos, strict=True):
        file, offset, length = info["relative_path"], info["offset"], info["length"]
        if file not in outline.files:
            checked_name(file)
        outline.files[file] = max(outline.files.get(file, 0), offset + length)
        place = FileSpan(file, offset, length, tuple(info.get("transform_descriptors") or ()))
        corner = index.get("offset")
        places[index["fqn"], corner and checked_numbers(corner)] = place

    if about := metadata.get("storage_meta"):
        outline.save_id = about.state.get("save_id")
    if isinstance(metadata.get("planner_data"), dict):
        check_fields(metadata, {"planner_data": {str: [str | int]}})
        outline.paths = {key: _path(path) for key, path in metadata["planner_data"].items()}
    for key, entry in metadata["state_dict_metadata"].items():
        if entry.type_name.endswith(".BytesStorageMetadata"):
            if (key, None) not in places:
                raise ValueError(f"it names no file for {key!r}")
            outline.byte_items[key] = places[key, None]
            continue
        dtype, shape = entry.state["properties"].state[0], checked_shape(entry.state["size"])
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{key!r} has the unknown dtype {dtype.type_name}")
        logical = flattened.get(key, {}).get(LOGICAL_SHAPE)
        outline.tensors[key] = TensorInfo(
            dtype_name(dtype), shape if logical is None else checked_shape(logical)
        )
        chunks = outline.chunks[key] = []
        if type(entry.state["chunks"]) not in (list, tuple):
            raise ValueError(f"the chunks of {key!r} are no list")
        stated = (
            Box(checked_numbers(c.state["offsets"]), checked_numbers(c.state["sizes"]))
            for c in entry.state["chunks"]
        )
        for box in dict.fromkeys(box for box in stated if box.volume):
            check_chunk(key, box, shape)
            if (key, box.offsets) not in places:
                raise ValueError(f"it names no file for chunk {box} of {key!r}")
            place = places[key, box.offsets]
            if box.volume * dtype.itemsize > place.length * _HIGHEST_RATIO:
                raise ValueError(f"chunk {box} of {key!r} cannot fit in {place.length} bytes")
            start = 0
            for part in [box] if logical is None else unflatten(box, shape, tuple(logical)):
                chunks.append(ForeignChunk(part, place, box, start))
                start += part.volume
    return outline


def _path(steps: Any) -> tuple[str | int, ...]:
    if not 0 < len(steps) <= MAX_NESTING:
        raise ValueError(f"a value is not nested between 1 and {MAX_NESTING} deep")
    if type(steps[0]) is not str or any(type(step) is int and step < 0 for step in steps):
        raise ValueError("a value's path holds more than names and list positions")
    return tuple(steps)
