"""The checkpoint that a load reads, as the adapters see it before any tensor is filled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, Protocol

import torch

from ..errors import CheckpointLayoutError, parsing
from ..geometry import Box, Shape
from ..memory import dtype_name, dtype_named
from ..planning.layout import TensorInfo
from ..state.kinds import ABSENT, Kind, Path, follow, key_of, kinds_in, mapped
from ..state.leaves import ShardedTensor
from ..state.notes import HOLDERS, PLACES, SHARD_MARK, SUBCLASSES, TIES, Notes
from ..state.values import with_values

# {REFERENCE: key} stands for a tensor whose key does not say where it belongs.
REFERENCE = "dist_ckpt.key"


@dataclass(frozen=True)
class Unread:
    """Stands for a stored tensor, until there is a place to read it into."""

    key: str
    info: TensorInfo


class Need(Enum):
    """How many of its stored tensors a restored object must have a place for."""

    NONE = "A module or an optimizer may be a part of the one that was saved"
    SOME = "An object without any has not made them yet"
    ALL = "Nor has one that holds a fresh optimizer, in a form that cannot be followed"


class Source(Protocol):
    """An opened checkpoint. Its methods may read from storage."""

    tensors: Mapping[str, TensorInfo]  # Those of the index.
    object_keys: Collection[str]
    unsupported: Mapping[str, str]
    is_foreign: bool

    def notes(self) -> Notes: ...

    def placed_tensors(self) -> Mapping[str, tuple[Path, TensorInfo]]:
        """Those whose place in the nesting is known: our plain ones, or another library's."""

    def plain_values(self) -> dict[Any, Any]:
        """The common state, with anything or nothing in the places of `placed_tensors`."""

    def chunks(self, key: str) -> Sequence[Box]: ...

    def strides(self, key: str) -> Sequence[int] | None:
        """Those of one of our plain tensors."""

    def read(self, leaves: Sequence[ShardedTensor]) -> list[torch.Tensor]: ...


@dataclass
class LoadContext:
    """It also collects what the load has to say and to do."""

    source: Source
    rank: int
    size: int
    tolerates_absence: bool
    unexpected: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    objects: dict[Path, Need] = field(default_factory=dict)
    spoken_for: set[str] = field(default_factory=set)  # Keys that are served without a leaf.
    taken: set[str] = field(default_factory=set)  # Keys that the result needs no copy of.
    of_stage: dict[Path, Any] = field(default_factory=dict)  # In place of the first stage's.
    has_subclasses: bool = False
    before_restoring: list[Callable[[], object]] = field(default_factory=list)

    @cached_property
    def notes(self) -> Notes:
        return self.source.notes()

    @cached_property
    def placed(self) -> Mapping[str, tuple[Path, TensorInfo]]:
        return self.source.placed_tensors()

    @cached_property
    def outline(self) -> dict[Any, Any]:
        """The common state of all ranks, with an `Unread` for each of the `placed` tensors."""
        unread = {path: Unread(key, info) for key, (path, info) in self.placed.items()}
        values = self.source.plain_values()
        with parsing("The nesting of the checkpoint's tensors"):
            return dict(with_values(values, unread))

    @cached_property
    def shards_apart(self) -> Mapping[str, str]:
        """For each tensor whose shards are stored each by itself, the key of one of them."""
        marked = (key for key in [*self.source.tensors, *self.ties] if f"{SHARD_MARK}[" in key)
        return {key.rpartition(f"{SHARD_MARK}[")[0]: key for key in marked}

    @property
    def ties(self) -> Mapping[str, str]:
        return self.notes.get(TIES, {})

    @cached_property
    def places(self) -> dict[str, Path]:
        """Of the subclasses that stood among plain values, unless a conversion renamed them."""
        return {key: path for key, path in self.notes.get(PLACES, {}).items() if self.info(key)}

    @cached_property
    def renamed(self) -> dict[Path, str]:
        """The keys of the `placed` tensors whose dotted key another tensor has."""
        return {path: key for key, (path, _) in self.placed.items() if key != key_of(path)}

    @property
    def saved_size(self) -> int | None:
        """The world size, if some entries of the common state belong to certain ranks."""
        return self.notes.get(HOLDERS, {}).get("size")

    def form(self, key: str) -> dict[str, Any] | None:
        """What was noted of a tensor subclass."""
        return self.notes.get(SUBCLASSES, {}).get(key)

    def composite(self, key: str) -> dict[str, Any] | None:
        """The `form` of one that is stored as its inner tensors."""
        form = self.form(key)
        return form if form and "inner" in form else None

    def info(self, key: str) -> TensorInfo | None:
        """Of any tensor that can be asked for. Without a shape if its shards lie apart."""
        tensors = self.source.tensors
        if info := tensors.get(key) or tensors.get(self.ties.get(key, key)):
            return info
        if form := self.form(key):
            return TensorInfo(dtype_name(form["dtype"]), form["shape"])
        if key in self.shards_apart:
            return TensorInfo("", ())
        return self.placed[key][1] if key in self.placed else None

    def find(self, path: Path, key: str) -> str | None:
        """The key of the tensor that was at `path`, or else that has `key`."""
        if key in self.source.tensors or key in self.source.unsupported:
            return key
        value = follow(self.outline, path)
        if isinstance(value, Unread):
            return value.key
        return referred_key(value) or (key if self.info(key) else None)

    def keys_below(self, prefix: str) -> list[str]:
        """Those without a known place, with one key for all inner tensors and shards of one."""
        found: dict[str, None] = {}
        for key in self.source.tensors:
            if key.startswith(prefix) and not self._is_nested(key):
                while self.form(outer := key.rpartition(".")[0]):
                    key = outer
                found[key.rpartition(f"{SHARD_MARK}[")[0] or key] = None
        return list(found)

    def _is_nested(self, key: str) -> bool:
        """A dotted key at the top of another library's file says no more than one of ours."""
        return self.source.is_foreign and key in self.placed and len(self.placed[key][0]) > 1

    def unread(self, key: str) -> Unread:
        if (info := self.info(key)) is None:
            raise CheckpointLayoutError(f"The checkpoint refers to {key!r}, but does not hold it")
        return Unread(key, info)

    def read(self, key: str, dtype: torch.dtype, shape: Shape, box: Box) -> torch.Tensor:
        """A box of a stored tensor, on the CPU. `shape` may pad it."""
        leaf = ShardedTensor(
            key, None, dtype, box.sizes, shape, box.offsets, None, allow_shape_mismatch=True
        )
        return self.source.read([leaf])[0]

    def read_now(self, value: Any) -> Any:
        """`value` with a whole tensor for each `Unread` in it. For small ones."""

        def read(part: Any, _: Path) -> Any:
            if not isinstance(part, Unread):
                return part
            self.spoken_for.add(part.key)
            name, shape = part.info
            return self.read(part.key, dtype_named(name), shape, Box.whole(shape))

        return mapped(value, read)

    def require(self, path: Path, value: Any, *, may_be_none: bool = True) -> bool:
        """Whether the checkpoint has anything for a value. Raises unless it may lack it."""
        if kinds_in(value) - {Kind.PLAIN, Kind.BARE}:
            return True  # Its leaves are looked up by their own keys.
        key = key_of(path)
        found = follow(self.outline, path)
        # A rank that lacked the object may have had None in its place.
        is_there = found is not ABSENT and (found is not None or may_be_none)
        is_there = is_there or self.info(key) is not None
        if not (is_there := is_there or bool(self.keys_below(f"{key}."))):
            self.note_absent(key)
        return is_there

    def note_absent(self, key: str) -> None:
        if not self.tolerates_absence:
            raise CheckpointLayoutError(
                f'The checkpoint holds nothing for {key!r}; strict="log_unexpected" skips it'
            )
        self.unexpected.add(key)


def referred_key(value: object) -> str | None:
    return value[REFERENCE] if type(value) is dict and value.keys() == {REFERENCE} else None
