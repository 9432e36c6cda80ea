"""Layouts on their way to the first rank.

In a large job most shards are copies that many ranks describe alike. Pickled apart from the rest,
they give the same bytes on each, which the first rank unpickles only once.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from .layout import Layout


class PackedLayout(NamedTuple):
    copies: bytes
    mains: bytes
    is_main: bytes  # For each position.


def pack_layout(layout: Layout, rank: int) -> PackedLayout | Layout:
    if rank == 0:  # It does not travel.
        return layout
    is_main = bytes([spec.is_main for spec in layout])
    copies = [spec for spec in layout if not spec.is_main]
    mains = [spec for spec in layout if spec.is_main]
    return PackedLayout(pickle.dumps(copies), pickle.dumps(mains), is_main)


def unpack_layouts(sent: Iterable[PackedLayout | Layout]) -> list[Layout]:
    """Ranks that sent the same bytes get the same objects."""
    load = cache(pickle.loads)

    def unpack(packed: PackedLayout) -> Layout:
        parts = iter(load(packed.copies)), iter(load(packed.mains))
        return [next(parts[is_main]) for is_main in packed.is_main]

    return [unpack(own) if isinstance(own, PackedLayout) else own for own in sent]
