"""The leaves with which training code describes its shards, named and ordered as Megatron's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from math import prod
from numbers import Integral
from operator import index
from typing import Any

import torch

from ..errors import CheckpointLayoutError
from ..geometry import Box, Shape, replace_item
from ..planning.layout import Copies, object_name, parse_object_name

ReplicaId = int | tuple[int, ...]
StateDict = dict[Any, Any]


def is_main_replica(replica_id: ReplicaId) -> bool:
    """Whether the id is 0, or a tuple of zeros."""
    if type(replica_id) is int or isinstance(replica_id, Integral):
        return bool(replica_id == 0)
    if isinstance(replica_id, Iterable) and not isinstance(replica_id, str):
        return not any(replica_id)
    raise CheckpointLayoutError(f"replica_id must be an int or a tuple of ints, not {replica_id!r}")


@dataclass
class ShardedTensor:
    """A local tensor, and its place in a global one.

    Attributes:
        key: The global tensor's name in the checkpoint.
        data: The local tensor. If None, `load` allocates it on the CPU.
        dtype: The dtype of `data`.
        local_shape: The shard's shape, without prepended axes and before any flattening.
        global_shape: The global tensor's shape, prepended axes included.
        global_offset: Where the shard starts, in elements.
        axis_fragmentations: Into how many equal parts each axis is cut; None for uneven shards.
        replica_id: Tells copies of one shard apart. Exactly one has 0, or a tuple of zeros.
        prepend_axis_num: How many leading axes, such as layer or expert, `data` lacks.
        allow_shape_mismatch: Whether `load` accepts a stored tensor of another global shape.
        flattened_range: If set, `data` is this slice of the flattened shard.
    """

    key: str
    data: torch.Tensor | None = field(repr=False)
    dtype: torch.dtype
    local_shape: tuple[int, ...]
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    axis_fragmentations: tuple[int, ...] | None
    replica_id: ReplicaId = 0
    prepend_axis_num: int = 0
    allow_shape_mismatch: bool = False
    flattened_range: slice | None = None

    def __post_init__(self) -> None:
        self.validate_metadata_integrity()

    def validate_metadata_integrity(self) -> None:
        """Raise if the fields contradict one another."""
        _, cell, _ = locate_shard(self)
        if self.axis_fragmentations is not None:
            for offset, size in zip(*cell, strict=True):
                if size and offset % size:
                    raise CheckpointLayoutError(
                        f"{self.key!r}: global_offset {cell.offsets} is not a multiple of the "
                        f"shard's shape {cell.sizes}; use axis_fragmentations=None if it is uneven"
                    )

    @classmethod
    def from_rank_offsets(
        cls,
        key: str,
        data: torch.Tensor,
        *rank_offsets: tuple[int, int, int],
        replica_id: ReplicaId = 0,
        prepend_axis_num: int = 0,
        flattened_range: None = None,
        **init_kwargs: Any,
    ) -> ShardedTensor:
        """A cell of a regular grid. Each rank offset is (axis, which part, number of parts)."""
        if flattened_range is not None:
            raise CheckpointLayoutError(f"{key!r}: flattened_range needs from_rank_offsets_flat")
        grid = _grid(key, tuple(data.shape), rank_offsets, prepend_axis_num)
        return cls(key, data, data.dtype, *grid, replica_id, prepend_axis_num, **init_kwargs)

    @classmethod
    def from_rank_offsets_flat(
        cls,
        key: str,
        data: torch.Tensor,
        non_flat_local_shape: tuple[int, ...],
        *rank_offsets: tuple[int, int, int],
        flattened_range: slice | None = None,
        replica_id: ReplicaId = 0,
        prepend_axis_num: int = 0,
        **init_kwargs: Any,
    ) -> ShardedTensor:
        """A slice of the flattening of a grid's cell, as a ZeRO optimizer holds it."""
        if flattened_range is None:
            raise CheckpointLayoutError(f"{key!r}: from_rank_offsets_flat needs a flattened_range")
        grid = _grid(key, tuple(non_flat_local_shape), rank_offsets, prepend_axis_num)
        init_kwargs["flattened_range"] = flattened_range
        return cls(key, data, data.dtype, *grid, replica_id, prepend_axis_num, **init_kwargs)

    @property
    def has_regular_grid(self) -> bool:
        return self.axis_fragmentations is not None

    def global_slice(self) -> tuple[int | slice, ...]:
        """The index that selects the shard, before any flattening, from the global tensor."""
        shape, cell, _ = locate_shard(self)
        prepended = self.prepend_axis_num
        return (*cell.offsets[:prepended], *cell.slices_in(Box.whole(shape))[prepended:])

    def local_chunk_offset_in_global(self) -> tuple[int, ...]:
        """The shard's coordinates in the grid of shards."""
        _, cell, _ = locate_shard(self)
        return tuple(offset // max(size, 1) for offset, size in zip(*cell, strict=True))

    def without_data(self) -> ShardedTensor:
        return replace(self, data=None)

    def init_data(
        self, device: str | torch.device, init_fn: Callable[..., torch.Tensor] = torch.empty
    ) -> None:
        """Allocate `data`, unless it is there."""
        if self.data is None:
            self.data = init_fn(data_shape(self), dtype=self.dtype, device=device)

    def narrow(self, dim: int, start: int, length: int) -> list[ShardedTensor]:
        """This rank's shards of the tensor that results when every rank narrows its shard alike.

        `dim` does not count prepended axes. The result is one shard, except that a flattened range
        gives one for each contiguous piece that remains of it, possibly none.
        """
        shape, cell, flat = locate_shard(self)
        local = cell.sizes[self.prepend_axis_num :]
        if not -len(local) <= dim < len(local) or not 0 <= start <= start + length <= local[dim]:
            raise CheckpointLayoutError(
                f"{self.key!r}: narrow({dim}, {start}, {length}) leaves the local shape {local}"
            )
        dim %= len(local)
        axis, old = dim + self.prepend_axis_num, local[dim]
        if not old or shape[axis] % old or cell.offsets[axis] % old:
            raise CheckpointLayoutError(f"{self.key!r}: narrow needs equal shards on axis {dim}")
        narrowed = replace(
            self,
            data=None,
            local_shape=replace_item(local, dim, length),
            global_shape=replace_item(shape, axis, shape[axis] // old * length),
            global_offset=replace_item(cell.offsets, axis, cell.offsets[axis] // old * length),
            flattened_range=None,
        )
        if flat is None:
            data = None if self.data is None else self.data.narrow(dim, start, length)
            return [replace(narrowed, data=data)]
        inner = prod(local[dim + 1 :])
        pieces = []
        for outer in range(prod(local[:dim])):
            kept = (outer * old + start) * inner
            low, high = max(flat.start, kept), min(flat.stop, kept + length * inner)
            if low < high:
                data = (
                    None if self.data is None else self.data[low - flat.start : high - flat.start]
                )
                shift = outer * length * inner - kept
                new_range = slice(low + shift, high + shift)
                pieces.append(replace(narrowed, data=data, flattened_range=new_range))
        return pieces


class InferredShard(ShardedTensor):
    """A shard that we have described for the user, without being told which ranks are replicas."""

    copies: Copies

    @classmethod
    def of(
        cls,
        key: str,
        data: torch.Tensor,
        shape: Shape,
        offsets: Shape,
        replica_id: ReplicaId,
        copies: Copies,
    ) -> InferredShard:
        leaf = cls(key, data, data.dtype, tuple(data.shape), shape, offsets, None, replica_id)
        leaf.copies = copies
        return leaf

    def __post_init__(self) -> None:
        """It is checked when it is used, which is at once."""


class StreamedTensor(ShardedTensor):
    """A shard that is made while a synchronous save writes it, so it never has to fit in memory.

    `fill(part, out)` puts a part of `box` into the CPU tensor `out`. A writer thread asks for the
    parts of a shard in order, and several threads may be at work on other shards.
    """

    def __init__(
        self,
        key: str,
        dtype: torch.dtype,
        global_shape: tuple[int, ...],
        box: Box,
        fill: Callable[[Box, torch.Tensor], object],
    ) -> None:
        super().__init__(key, None, dtype, box.sizes, global_shape, box.offsets, None)
        self.fill = fill

    def without_data(self) -> ShardedTensor:
        return ShardedTensor(**{field.name: getattr(self, field.name) for field in fields(self)})


@dataclass
class ShardedObject:
    """One element of a global array of Python objects. Such an array cannot be resharded."""

    key: str
    data: Any
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    replica_id: ReplicaId = 0

    def __post_init__(self) -> None:
        self.validate_metadata_integrity()

    def validate_metadata_integrity(self) -> None:
        """Raise if the fields contradict one another."""
        locate_object(self)

    def without_data(self) -> ShardedObject:
        return replace(self, data=None)

    @property
    def unique_key(self) -> str:
        """The element's name in the checkpoint."""
        return object_name(self.key, self.global_offset, self.global_shape)

    @classmethod
    def empty_from_unique_key(cls, unique_key: str, replica_id: ReplicaId = 0) -> ShardedObject:
        parsed = parse_object_name(unique_key)
        if parsed is None:
            raise CheckpointLayoutError(f"{unique_key!r} is not <key>/shard_<offset>_<shape>")
        key, offset, shape = parsed
        return cls(key, None, shape, offset, replica_id)


@dataclass
class ShardedTensorFactory:
    """A tensor that is stored as several shards, such as fused gate and up weights.

    `build_fn(key, data, replica_id, flattened_range)` returns leaves, nested in dicts and lists.
    `merge_fn` gets that structure with loaded tensors in it, and returns the fused tensor.
    """

    key: str
    data: torch.Tensor | None = field(repr=False)
    build_fn: Callable[[str, Any, ReplicaId, slice | None], Any]
    merge_fn: Callable[[Any], torch.Tensor]
    replica_id: ReplicaId = 0
    flattened_range: slice | None = None

    def build(self) -> Any:
        return self.build_fn(self.key, self.data, self.replica_id, self.flattened_range)

    def validate_metadata_integrity(self) -> None:
        """Raise unless both functions can be called."""
        if not (callable(self.build_fn) and callable(self.merge_fn)):
            raise CheckpointLayoutError(f"{self.key!r}: build_fn and merge_fn must be functions")

    def without_data(self) -> ShardedTensorFactory:
        return replace(self, data=None)


class LocalNonpersistentObject:
    """A value that is not saved. `load` returns the one it is given."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def unwrap(self) -> Any:
        return self.obj


# These are functions, not methods, so that they serve Megatron's own leaves too.


def locate_shard(leaf: ShardedTensor) -> tuple[Shape, Box, range | None]:
    """A leaf's global shape, its cell of the global tensor, and its range of that cell."""
    try:
        if not isinstance(leaf.key, str) or not isinstance(leaf.dtype, torch.dtype):
            raise TypeError("key must be a str, and dtype a torch.dtype")
        shape, cell, local = _place(
            tuple(leaf.local_shape),
            tuple(leaf.global_shape),
            tuple(leaf.global_offset),
            leaf.prepend_axis_num,
        )
        flat = None if leaf.flattened_range is None else _flat_range(leaf.flattened_range, cell)
        data = leaf.data
        if data is not None:
            expected = local if flat is None else (len(flat),)
            if not isinstance(data, torch.Tensor):
                raise TypeError(f"data is a {type(data).__name__}, not a tensor")
            if data.dtype is not leaf.dtype:
                raise ValueError(f"data is {data.dtype}, but dtype is {leaf.dtype}")
            if data.shape != expected:
                raise ValueError(f"data has shape {tuple(data.shape)}, not {expected}")
    except (TypeError, ValueError) as error:
        raise CheckpointLayoutError(f"ShardedTensor {leaf.key!r} is invalid: {error}") from error
    return shape, cell, flat


def locate_object(leaf: ShardedObject) -> tuple[Shape, Box]:
    try:
        if not isinstance(leaf.key, str):
            raise TypeError("key must be a str")
        shape = tuple(leaf.global_shape)
        shape, cell, _ = _place((), shape, tuple(leaf.global_offset), len(shape))
    except (TypeError, ValueError) as error:
        raise CheckpointLayoutError(f"ShardedObject {leaf.key!r} is invalid: {error}") from error
    return shape, cell


def data_shape(leaf: ShardedTensor) -> Shape:
    _, cell, flat = locate_shard(leaf)
    return cell.sizes[leaf.prepend_axis_num :] if flat is None else (len(flat),)


@lru_cache(maxsize=4096)
def _place(local: Shape, shape: Shape, offset: Shape, prepended: int) -> tuple[Shape, Box, Shape]:
    local, shape, offset = (tuple(map(index, values)) for values in (local, shape, offset))
    if prepended < 0 or not len(shape) == len(offset) == len(local) + prepended:
        raise ValueError(
            f"global_shape {shape} and global_offset {offset} must each have "
            f"{len(local) + prepended} entries"
        )
    if min((*local, *shape), default=0) < 0:
        raise ValueError(f"local_shape {local} and global_shape {shape} must not be negative")
    return shape, Box(offset, (1,) * prepended + local), local


def _flat_range(flattened: slice, cell: Box) -> range:
    if isinstance(flattened, slice) and flattened.step in (None, 1):
        stop = cell.volume if flattened.stop is None else flattened.stop
        flat = range(flattened.start or 0, stop)
        if flat.start == flat.stop or 0 <= flat.start < flat.stop <= cell.volume:
            return flat
    raise ValueError(f"flattened_range {flattened} is no slice of {cell.volume} elements")


def _grid(
    key: str, local: Shape, rank_offsets: Sequence[tuple[int, int, int]], prepended: int
) -> tuple[Shape, Shape, Shape, Shape]:
    """local_shape, global_shape, global_offset and axis_fragmentations."""
    sizes = (1,) * prepended + local
    shape, offset, parts = list(sizes), [0] * len(sizes), [1] * len(sizes)
    for axis, part, count in rank_offsets:
        if not (0 <= axis < len(sizes) and 0 <= part < count) or parts[axis] > 1:
            raise CheckpointLayoutError(
                f"{key!r}: invalid rank offset {(axis, part, count)}. It must be (axis, which "
                f"part, number of parts), at most once for each of the {len(sizes)} axes"
            )
        shape[axis], offset[axis], parts[axis] = sizes[axis] * count, sizes[axis] * part, count
    return local, tuple(shape), tuple(offset), tuple(parts)
