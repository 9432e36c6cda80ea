"""The choice of a grid and of each chunk's writer, for far more ranks than a test can start."""

import math
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_ckpt import Box, TensorInfo
from dist_ckpt.geometry import flat_range_boxes, flat_span, narrow
from dist_ckpt.strategies.zarr import ZarrSaveShardedStrategy
from tests.support.layouts import tilings

MIB = 1 << 20


def planned(shape, shares, **options):
    """The grid of one fp32 tensor, and the chunks that are put together from fragments."""
    keyed = [[("w", box) for box in share] for share in shares]
    notes = ZarrSaveShardedStrategy(**options).plan({"w": TensorInfo("float32", shape)}, keyed)
    [(array, _)] = [document for note in notes for document in note.documents]
    return array.grid, [join for note in notes for join in note.joins]


def cut_at(shape, axis, cuts):
    bounds = pairwise([0, *cuts, shape[axis]])
    return [[narrow(Box.whole(shape), axis, start, stop - start)] for start, stop in bounds]


def flat_ranges(cell, count):
    bounds = pairwise(cell.volume * part // count for part in range(count + 1))
    return [flat_range_boxes(cell, start, stop) for start, stop in bounds]


@settings(max_examples=100)
@given(st.data(), st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(64, 20_000))
def test_every_chunk_has_one_writer_and_every_band_is_bounded(data, shape, chunk_bytes):
    shape = tuple(shape)
    boxes = [box for box in data.draw(tilings(Box.whole(shape))) if box.volume]
    shares = [share for box in boxes for share in flat_ranges(box, data.draw(st.integers(1, 3)))]
    grid, joins = planned(shape, shares, chunk_bytes=chunk_bytes)
    assert math.prod(grid.chunk) * 4 <= chunk_bytes
    writers = Counter(join.number for join in joins)
    for box in (box for share in shares for box in share):
        writers.update(number for number, part in grid.meeting(box) if part == grid.cell(number))
        position = 0
        for band in grid.bands(box):
            assert flat_span(band, box) == (position, band.volume)
            assert band.volume * 4 <= chunk_bytes
            position += band.volume
        assert position == box.volume
    assert writers == Counter(range(grid.size))
    for join in joins:
        assert sum(part.region.volume for part in join.fragments) == grid.cell(join.number).volume


@pytest.mark.parametrize(
    ("shape", "shares"),
    [
        ((50304, 768), cut_at((50304, 768), 0, [25152])),
        ((8192, 28672), cut_at((8192, 28672), 1, range(3584, 28672, 3584))),
        ((32, 4096, 4096), cut_at((32, 4096, 4096), 0, range(1, 32))),
        ((4096, 6144), cut_at((4096, 6144), 1, [4096, 5120])),
        ((1000, 1024), cut_at((1000, 1024), 0, [334, 668])),
    ],
)
def test_regular_shards_need_no_fragments(shape, shares):
    grid, joins = planned(shape, shares)
    assert not joins
    assert math.prod(grid.chunk) * 4 >= MIB


def tensor_parallel_flat_ranges():
    cells = [box for [box] in cut_at((8192, 16384), 1, [4096, 8192, 12288])]
    return [share for cell in cells for share in flat_ranges(cell, 3)]


@pytest.mark.parametrize(
    ("shape", "shares", "most_joined"),
    [
        ((50257, 1600), cut_at((50257, 1600), 0, [1, 12007, 30011]), 0.05),
        ((20011, 9973), cut_at((20011, 9973), 1, [3001, 6007, 6008]), 0.2),
        ((100_000_007,), flat_ranges(Box.whole((100_000_007,)), 7), 0.1),
        ((8192, 16384), tensor_parallel_flat_ranges(), 0.1),
        ((512, 512, 3, 3, 3), flat_ranges(Box.whole((512, 512, 3, 3, 3)), 5), 0.3),
        ((4096, 4096), cut_at((4096, 4096), 0, range(2, 4096, 2)), 1),
    ],
)
def test_awkward_shards_get_large_chunks_and_little_padding(shape, shares, most_joined):
    grid, joins = planned(shape, shares)
    assert math.prod(grid.chunk) * 4 >= MIB // 4
    assert grid.size * math.prod(grid.chunk) <= 1.05 * math.prod(shape)
    assert len(joins) <= most_joined * grid.size
