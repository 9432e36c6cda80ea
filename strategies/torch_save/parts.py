"""Which boxes of a global tensor a pickled DTensor or `torch.distributed` ShardedTensor holds.

Both are read as inert data, so neither needs a process group or a mesh. The attribute names are
those of torch's pickles.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from dist_ckpt.plugins.toolkit import (
    Box,
    Cut,
    Placeholder,
    Shape,
    TensorInfo,
    TensorRef,
    check_chunk,
    check_fields,
    checked_numbers,
    checked_shape,
    dtype_name,
    local_pieces,
)

from ..foreign.pickled_tensors import attributes, describe_tensor, wrapper_class

PLAIN = "plain tensor"
_MOST_PIECES = 1 << 16


class Part(NamedTuple):
    box: Box
    data: TensorRef


class Held(NamedTuple):
    """What one file holds of a tensor."""

    kind: str
    info: TensorInfo
    parts: tuple[Part, ...]
    ranks: int = 1  # Over how many it is spread.
    coordinate: Shape | None = None  # Of the rank in a DTensor's mesh.


class _UnreadableError(Exception):
    """Says what the tensor is."""


def held_parts(value: Any) -> Held | str:
    """For a tensor of a skeleton. A string says what it is, if it cannot be read."""
    if isinstance(value, TensorRef):
        parts = () if 0 in value.shape else (Part(Box.whole(value.shape), value),)
        return Held(PLAIN, TensorInfo(dtype_name(value.dtype), value.shape), parts)
    module, _, kind = (wrapper_class(value) or "").rpartition(".")
    if not module.startswith("torch.distributed.") or kind not in ("DTensor", "ShardedTensor"):
        return str(describe_tensor(value))
    try:
        _, _, (_, dtype, shape, *_), state = value.args
        info = TensorInfo(dtype_name(dtype), checked_shape(shape))
        held = _of_dtensor(info, state) if kind == "DTensor" else _of_sharded_tensor(info, state)
        for box, data in held.parts:
            check_chunk(kind, box, info.shape)
            if (data.dtype, data.shape) != (dtype, box.sizes):
                raise ValueError("its local tensor does not fit its description")
    except _UnreadableError as error:
        return f"a {kind} {error}"
    except KeyError as error:
        # Releases rename attributes. One that is there with a wrong type is damage.
        return f"a {kind} that is pickled in an unknown form, without {error}"
    return held


def _of_sharded_tensor(info: TensorInfo, state: Any) -> Held:
    parts = []
    check_fields(state[0], [Any], "a ShardedTensor's list of shards")
    for shard in map(_fields, state[0]):
        place = _fields(shard["metadata"])
        box = Box(checked_numbers(place["shard_offsets"]), checked_numbers(place["shard_sizes"]))
        if box.volume:
            parts.append(Part(box, _local(shard["tensor"])))
    [ranks] = checked_numbers([_fields(state[2])["local_world_size"]])
    return Held("ShardedTensor", info, tuple(parts), ranks)


def _of_dtensor(info: TensorInfo, state: Any) -> Held:
    own = _fields(state)
    local, spec = _local(own["_local_tensor"]), _fields(own["_spec"])
    mesh = _fields(spec["mesh"])
    if mesh["_coordinate_on_dim"] is None:  # The rank is not in the mesh.
        return Held("DTensor", info, ())
    coordinate, sizes = checked_numbers(mesh["_coordinate_on_dim"]), _mesh_shape(mesh)
    cuts = _cuts(spec, coordinate, sizes, len(info.shape))
    if 0 in local.shape:
        return Held("DTensor", info, (), prod(sizes), coordinate)
    same_axes = len(local.shape) == len(info.shape)
    pieces = local_pieces(info.shape, cuts, local.shape) if same_axes else None
    if pieces is None:
        raise _UnreadableError(
            f"whose placements do not give its local shape {local.shape} for {info.shape}"
        )
    parts = []
    for box, slices in pieces:
        start = sum(cut.start * stride for cut, stride in zip(slices, local.strides, strict=True))
        parts.append(Part(box, replace(local, offset=local.offset + start, shape=box.sizes)))
    return Held("DTensor", info, tuple(parts), prod(sizes), coordinate)


def _fields(value: Any) -> dict[str, Any]:
    if not (fields := attributes(value)):
        raise ValueError(f"a distributed tensor is described by a {type(value).__name__}")
    check_fields(fields, {str: Any})
    return fields


def _local(value: Any) -> TensorRef:
    if isinstance(value, TensorRef):
        return value
    if not isinstance(value, Placeholder):
        raise ValueError("a distributed tensor's local part is no tensor")
    raise _UnreadableError(f"around {describe_tensor(value) or 'something that is no tensor'}")


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" not in mesh:  # Up to torch 2.9 the mesh is a tensor of ranks.
        return checked_shape(mesh["mesh"].shape)
    layout = _fields(mesh["_layout"])
    axes = [_fields(a)["shape"] for a in layout["axes"]] if "axes" in layout else layout["shape"]
    # A flattened dimension keeps the sizes that it was made from.
    sizes = [axes] if isinstance(axes, int) else axes
    return tuple(prod(checked_shape([s] if isinstance(s, int) else s)) for s in sizes)


def _cuts(spec: dict[str, Any], coordinate: Shape, mesh: Shape, ndim: int) -> tuple[Cut, ...]:
    cuts = []
    for placement, part, parts in zip(spec["placements"], coordinate, mesh, strict=True):
        name = placement.type_name.rpartition(".")[2]
        if name == "Replicate" or parts == 1:
            continue
        if name not in ("Shard", "_StridedShard"):
            raise _UnreadableError(
                f"with the placement {name}; redistribute it to Shard or Replicate before saving"
            )
        settings = _fields(placement)
        axis, stride = settings["dim"], settings.get("split_factor", 1)
        if type(axis) is not int or type(stride) is not int or stride < 0:
            raise ValueError(f"a {name} has no whole numbers for its axis and its split factor")
        cuts.append(Cut(axis % ndim, part, parts, stride))
    if any(list(entry.args[1]) != sorted(entry.args[1]) for entry in spec.get("shard_order") or ()):
        raise _UnreadableError("whose mesh dimensions cut it in an order of their own")
    if not 0 < prod(cut.stride for cut in cuts) <= _MOST_PIECES:
        raise _UnreadableError(f"whose strides cut a shard into more than {_MOST_PIECES} pieces")
    return tuple(cuts)
