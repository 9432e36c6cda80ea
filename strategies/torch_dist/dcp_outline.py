"""Reads the `.metadata` of Megatron and DCP as inert data, so that neither need be installed."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch

from dist_ckpt.geometry import Box, Shape, flat_range_boxes, within_bounds
from dist_ckpt.memory import dtype_name
from dist_ckpt.planning.layout import TensorInfo
from dist_ckpt.serialization.decoding import unpickle_outline
from dist_ckpt.storage.store import checked_name


class Place(NamedTuple):
    file: str
    offset: int
    length: int
    transforms: tuple[str, ...]


class ForeignChunk(NamedTuple):
    """A box of the logical tensor, at element `start` of an item of shape `item_shape`."""

    box: Box
    place: Place
    item_shape: Shape
    start: int


@dataclass
class Outline:
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    chunks: dict[str, list[ForeignChunk]] = field(default_factory=dict)
    byte_items: dict[str, Place] = field(default_factory=dict)
    paths: dict[str, tuple[str | int, ...]] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)
    save_id: object = None


def parse_outline(data: bytes) -> Outline:
    """Raises ValueError and the like on damage, so use it under `parsing`."""
    metadata = unpickle_outline(data).state
    places: dict[tuple[str, Shape | None], Place] = {}
    for index, info in metadata["storage_data"].items():
        offset, length = _shape((info.state["offset"], info.state["length"]))
        transforms = tuple(info.state.get("transform_descriptors") or ())
        place = Place(checked_name(info.state["relative_path"]), offset, length, transforms)
        places[index.state["fqn"], index.state.get("offset")] = place

    outline = Outline(files={place.file for place in places.values()})
    if about := metadata.get("storage_meta"):
        outline.save_id = about.state.get("save_id")
    if isinstance(metadata.get("planner_data"), dict):
        outline.paths = {key: tuple(path) for key, path in metadata["planner_data"].items()}
    for key, entry in metadata["state_dict_metadata"].items():
        if not isinstance(key, str):
            raise ValueError(f"the key {key!r} is no string")
        if entry.type_name.endswith(".BytesStorageMetadata"):
            outline.byte_items[key] = places[key, None]
            continue
        dtype, shape = entry.state["properties"].state[0], _shape(entry.state["size"])
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{key!r} has the unknown dtype {dtype.type_name}")
        flattened = (metadata.get("mcore_data") or {}).get(key, {})
        logical = flattened.get("nd_reformulated_orig_global_shape")
        outline.tensors[key] = TensorInfo(
            dtype_name(dtype), shape if logical is None else _shape(logical)
        )
        chunks = outline.chunks[key] = []
        stated = (
            Box(_shape(c.state["offsets"]), _shape(c.state["sizes"])) for c in entry.state["chunks"]
        )
        for box in dict.fromkeys(box for box in stated if box.volume):
            if not within_bounds(box, shape):
                raise ValueError(f"chunk {box} of {key!r} does not lie in its shape {shape}")
            if (key, box.offsets) not in places:
                raise ValueError(f"it names no file for chunk {box} of {key!r}")
            start = 0
            for part in [box] if logical is None else _unflatten(box, shape, _shape(logical)):
                chunks.append(ForeignChunk(part, places[key, box.offsets], box.sizes, start))
                start += part.volume
    return outline


def _shape(values: Any) -> Shape:
    if not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise ValueError(f"{values!r} are not sizes")
    return tuple(values)


def _unflatten(box: Box, stored: Shape, logical: Shape) -> list[Box]:
    """Megatron 0.8 to 0.15 store a flattened range as (cell of the grid..., range in the cell)."""
    cell_sizes = tuple(length // parts for length, parts in zip(logical, stored[:-1], strict=True))
    if (
        prod(logical) != prod(stored)
        or prod(cell_sizes) != stored[-1]
        or box.volume != box.sizes[-1]
    ):
        raise ValueError(f"shape {stored} is no flattening of {logical}")
    origin = tuple(cell * size for cell, size in zip(box.offsets[:-1], cell_sizes, strict=True))
    start = box.offsets[-1]
    return flat_range_boxes(Box(origin, cell_sizes), start, start + box.volume)
