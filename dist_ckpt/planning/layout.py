"""What a rank holds or asks for, without the data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ..geometry import Box, Shape

OBJECT = "object"

_OBJECT_NAME = re.compile(r"(.*)/shard_((?:\d+(?:\.\d+)*)?)_((?:\d+(?:\.\d+)*)?)", re.DOTALL)


class TensorInfo(NamedTuple):
    """A global tensor. `dtype` is the name of a torch dtype, such as "bfloat16"."""

    dtype: str
    shape: Shape


class Copies(IntEnum):
    """What it means when several main replicas hold the same box."""

    DECLARED = 0  # A mistake, since the user has said which are replicas.
    EQUAL = 1  # They are taken for replicas, once a sample of each has been compared.
    FIRST = 2  # They may differ, and the first rank's counts.


class ShardSpec(NamedTuple):
    """One box of a global tensor, or one element of a global array of objects."""

    key: str
    dtype: str  # OBJECT for a ShardedObject
    itemsize: int
    shape: Shape
    box: Box | None  # None for an empty shard, which only declares its key
    is_main: bool
    allow_shape_mismatch: bool = False
    copies: Copies = Copies.DECLARED

    @property
    def object_name(self) -> str:
        offsets = self.box.offsets if self.box else ()
        return object_name(self.key, offsets, self.shape)


Layout = Sequence[ShardSpec]


def object_name(key: str, offsets: Sequence[int], shape: Sequence[int]) -> str:
    return f"{key}/shard_{'.'.join(map(str, offsets))}_{'.'.join(map(str, shape))}"


def parse_object_name(name: str) -> tuple[str, Shape, Shape] | None:
    """The key, offsets and global shape in an object's name; None for any other name."""
    match = _OBJECT_NAME.fullmatch(name)
    if match is None:
        return None
    offsets, shape = (
        tuple(map(int, text.split("."))) if text else () for text in match.groups()[1:]
    )
    return (match[1], offsets, shape) if len(offsets) == len(shape) else None
