"""Geometry and planning against brute force."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import Box, CheckpointLayoutError, ShardedTensor
from dist_ckpt.geometry import find_cover_fault, flat_range_boxes, split_by_volume
from dist_ckpt.planning.layout import ShardSpec
from dist_ckpt.planning.table import ShardTable, pack_layout
from dist_ckpt.planning.validation import merge_layouts
from dist_ckpt.planning.writers import MAX_CHUNK_BYTES, assign_writers
from tests.support.layouts import shapes, tilings


def elements(boxes, shape):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return [n for box in boxes for n in numbers[box.slices_in(Box.whole(shape))].ravel().tolist()]


@st.composite
def boxes_in(draw, shape):
    offsets = tuple(draw(st.integers(0, length - 1)) for length in shape)
    sizes = tuple(draw(st.integers(1, n - at)) for n, at in zip(shape, offsets, strict=True))
    return Box(offsets, sizes)


@given(shapes, st.data())
def test_a_flat_range_is_few_boxes_in_order(shape, data):
    box = Box.whole(shape)
    start, stop = sorted(data.draw(st.integers(0, box.volume)) for _ in range(2))
    boxes = flat_range_boxes(box, start, stop)
    assert elements(boxes, shape) == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@given(shapes, st.integers(1, 50))
def test_splitting_keeps_order_and_limit(shape, limit):
    parts = list(split_by_volume(Box.whole(shape), limit))
    assert elements(parts, shape) == list(range(Box.whole(shape).volume))
    assert max(part.volume for part in parts) <= limit


@settings(max_examples=300)
@given(shapes, st.data())
def test_a_cover_fault_is_found_exactly_when_there_is_one(shape, data):
    region = Box.whole(shape)
    boxes = [box for box in data.draw(tilings(region, depth=5)) if box.volume]
    boxes = boxes[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_in(shape), max_size=1))
    counts = np.bincount(np.array(elements(boxes, shape), int), minlength=region.volume)
    fault = find_cover_fault(region, boxes)
    assert (fault is None) == bool((counts == 1).all())
    if fault:
        in_fault = counts[elements([fault.region], shape)]
        assert (in_fault > 1).all() if fault.holders else (in_fault == 0).all()


def leaf(offsets, sizes, shape):
    return ShardedTensor("w", None, torch.float32, sizes, shape, offsets, None)


def test_a_hole_is_not_hidden_by_an_overlap_of_the_same_size():
    with pytest.raises(CheckpointLayoutError, match=r"overlap in region \[3:4\]"):
        dist_ckpt.validate_sharding_integrity([[leaf((0,), (4,), (8,))], [leaf((3,), (4,), (8,))]])


def test_a_pinwheel_is_an_exact_cover():
    blades = [((0, 0), (1, 2)), ((0, 2), (2, 1)), ((2, 1), (1, 2)), ((1, 0), (2, 1))]
    ranks = [[leaf(*blade, (3, 3))] for blade in blades]
    dist_ckpt.validate_sharding_integrity([*ranks, [leaf((1, 1), (1, 1), (3, 3))]])
    with pytest.raises(CheckpointLayoutError, match=r"no rank holds region \[1:2, 1:2\]"):
        dist_ckpt.validate_sharding_integrity(ranks)


@given(
    st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=8),
    st.integers(2, 9),
)
def test_replicated_bytes_are_written_once_and_evenly(tensor_shapes, size):
    layouts = [
        [
            ShardSpec(str(number), "float32", 4, shape, Box.whole(shape), rank == 0)
            for number, shape in enumerate(tensor_shapes)
        ]
        for rank in range(size)
    ]
    plans = planned_writes(layouts)
    for number, shape in enumerate(tensor_shapes):
        boxes = [box for plan in plans for position, box in plan if position == number]
        assert find_cover_fault(Box.whole(shape), boxes) is None
    loads = [sum(box.volume * 4 for _, box in plan) for plan in plans]
    assert max(loads) <= sum(loads) / size + (128 << 10)


def planned_writes(layouts):
    writes = assign_writers(merge_layouts(ShardTable([pack_layout(own) for own in layouts])))
    return [
        own.unpack(spec.box for spec in layout) for own, layout in zip(writes, layouts, strict=True)
    ]


def test_a_thousand_ranks_of_tensor_and_data_parallelism_are_balanced():
    def layout(tp, dp):
        shards = [
            ShardSpec(
                f"w{n}", "bfloat16", 2, (8192, 8192), Box((1024 * tp, 0), (1024, 8192)), dp == 0
            )
            for n in range(20)
        ]
        norm = ShardSpec("norm", "float32", 4, (8192,), Box.whole((8192,)), tp == dp == 0)
        return [*shards, norm]

    layouts = [layout(tp, dp) for dp in range(128) for tp in range(8)]
    plans = planned_writes(layouts)
    loads = [
        sum(box.volume * specs[position].itemsize for position, box in plan)
        for specs, plan in zip(layouts, plans, strict=True)
    ]
    assert sum(loads) == 20 * 8192 * 8192 * 2 + 8192 * 4
    assert max(loads) <= 1.05 * sum(loads) / 1024


def test_a_huge_shard_is_stored_in_bounded_chunks():
    shape = (3, 1 << 30)
    [plan] = planned_writes([[ShardSpec("w", "int16", 2, shape, Box.whole(shape), True)]])
    assert find_cover_fault(Box.whole(shape), [box for _, box in plan]) is None
    assert max(box.volume * 2 for _, box in plan) <= MAX_CHUNK_BYTES
