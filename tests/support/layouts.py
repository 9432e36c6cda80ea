"""Random ways to shard a tensor over ranks."""

import math

import torch
from hypothesis import strategies as st

from dist_ckpt import Box, ShardedTensor
from dist_ckpt.testing.samples import values

shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


@st.composite
def tilings(draw, box, depth=3):
    """Boxes that tile `box`, some of them empty."""
    if not box.sizes or depth == 0 or draw(st.integers(0, 3)) == 0:
        return [box]
    axis = draw(st.integers(0, len(box.sizes) - 1))
    at = draw(st.integers(0, box.sizes[axis]))
    halves = []
    for start, size in [(0, at), (at, box.sizes[axis] - at)]:
        offsets, sizes = list(box.offsets), list(box.sizes)
        offsets[axis] += start
        sizes[axis] = size
        halves += draw(tilings(Box(tuple(offsets), tuple(sizes)), depth - 1))
    return halves


@st.composite
def layouts(draw, shape, size):
    """For each shard: its box, flat range, prepended axes, whether it is strided, and its ranks."""
    shards = []
    for box in draw(tilings(Box.whole(shape))):
        ranges = [None]
        if draw(st.booleans()):
            cuts = sorted(draw(st.lists(st.integers(0, box.volume), max_size=2)))
            ranges = list(zip([0, *cuts], [*cuts, box.volume], strict=True))
        ones = next((n for n, length in enumerate(box.sizes) if length != 1), len(shape))
        for flat in ranges:
            holders = draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=3))
            shards.append((box, flat, draw(st.integers(0, ones)), draw(st.booleans()), holders))
    return shards


def leaves_of(rank, key, shape, dtype, shards):
    leaves = []
    for box, flat, prepended, strided, holders in shards:
        local = box.sizes[prepended:]
        data = values(key, shape, dtype)[box.slices_in(Box.whole(shape))].reshape(local)
        if flat:
            data = data.reshape(math.prod(local))[flat[0] : flat[1]]
        for replica, holder in enumerate(holders):
            if holder == rank:
                leaves.append(
                    ShardedTensor(
                        key,
                        spread_out(data) if strided else data.contiguous(),
                        dtype,
                        local,
                        shape,
                        box.offsets,
                        None,
                        replica_id=replica,
                        prepend_axis_num=prepended,
                        flattened_range=flat and slice(*flat),
                    )
                )
    return leaves


def spread_out(data):
    """The same values, in every second element of their memory."""
    return torch.stack([data, data], dim=-1)[..., 0]
