"""The leaf classes and Megatron's helpers."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, ShardedObject, ShardedTensor
from dist_ckpt.testing.samples import same_bits, values
from tests.support.helpers import whole


def test_fields_are_in_megatrons_order():
    leaf = ShardedTensor.from_rank_offsets(
        "w", torch.zeros(2, 3), (0, 1, 4), (2, 2, 5), replica_id=(0, 1), prepend_axis_num=1
    )
    fields = dataclasses.astuple(leaf.without_data())
    assert fields == (
        *("w", None, torch.float32, (2, 3), (4, 2, 15), (1, 0, 6), (4, 1, 5)),
        *((0, 1), 1, False, None),
    )
    assert leaf.global_slice() == (1, slice(0, 2), slice(6, 9))
    assert leaf.local_chunk_offset_in_global() == (1, 0, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda t: ShardedTensor.from_rank_offsets("w", t, (2, 0, 2)),
        lambda t: ShardedTensor.from_rank_offsets("w", t, (0, 2, 2)),
        lambda t: ShardedTensor.from_rank_offsets("w", t, (0, 0, 2), (0, 1, 2)),
        lambda t: ShardedTensor.from_rank_offsets("w", t, flattened_range=slice(0, 6)),
        lambda t: ShardedTensor.from_rank_offsets_flat("w", t.flatten(), (2, 3)),
        lambda t: ShardedTensor.from_rank_offsets_flat(
            "w", t[0], (2, 3), flattened_range=slice(0, 4)
        ),
        lambda t: ShardedTensor.from_rank_offsets_flat(
            "w", t[0], (2, 3), flattened_range=slice(4, 7)
        ),
        lambda t: ShardedTensor("w", t, torch.int8, (2, 3), (2, 3), (0, 0), None),
        lambda t: ShardedTensor("w", t, t.dtype, (3, 2), (3, 2), (0, 0), None),
        lambda t: ShardedTensor("w", t, t.dtype, (2, 3), (2, 3), (0,), None),
        lambda t: ShardedTensor("w", t, t.dtype, (2, 3), (4, 3), (1, 0), (2, 1)),
        lambda t: ShardedTensor("w", t, t.dtype, (2, 3), (4.5, 3), (0, 0), None),
        lambda t: ShardedObject("w", t, (2,), (0, 0)),
    ],
)
def test_contradictory_fields_are_refused_by_key(make):
    with pytest.raises(CheckpointLayoutError, match="'w'"):
        make(torch.zeros(2, 3))


def test_a_leaf_that_was_changed_is_checked_again(path):
    leaf = whole("w", torch.zeros(4))
    leaf.data = torch.zeros(3)
    with pytest.raises(CheckpointLayoutError, match=r"shape \(3,\), not \(4,\)"):
        dist_ckpt.save({"w": leaf}, path)


def test_a_sparse_tensor_is_refused_with_the_way_out(path):
    with pytest.raises(CheckpointLayoutError, match=r"'w'.*to_dense"):
        dist_ckpt.save({"w": whole("w", torch.eye(2).to_sparse())}, path)


def test_main_replicas():
    ids = [0, (0, 0), (), [0], 1, (0, 2)]
    assert list(map(dist_ckpt.is_main_replica, ids)) == [True] * 4 + [False] * 2


@given(st.integers(0, 2), st.data())
def test_narrowing_a_flattened_range_keeps_each_value_in_its_place(dim, data):
    shape = (3, 4, 5)
    shard = torch.arange(60).view(shape)
    low, high = sorted(data.draw(st.integers(0, 60)) for _ in range(2))
    start = data.draw(st.integers(0, shape[dim] - 1))
    length = data.draw(st.integers(1, shape[dim] - start))
    offsets = ((0, 1, 2), (dim + 1, 2, 3))
    flat = ShardedTensor.from_rank_offsets_flat(
        "w",
        shard.flatten()[low:high],
        shape,
        *offsets,
        prepend_axis_num=1,
        flattened_range=slice(low, high),
    )
    kept = shard.narrow(dim, start, length)
    expected = ShardedTensor.from_rank_offsets("w", kept, *offsets, prepend_axis_num=1)
    [regular] = ShardedTensor.from_rank_offsets("w", shard, *offsets, prepend_axis_num=1).narrow(
        dim, start, length
    )
    assert regular.without_data() == expected.without_data()
    assert torch.equal(regular.data, kept)
    pieces = flat.narrow(dim, start, length)
    for piece in pieces:
        assert piece.global_slice() == expected.global_slice()
        assert torch.equal(piece.data, kept.flatten()[piece.flattened_range])
    found = [value for piece in pieces for value in piece.data.tolist()]
    assert found == [value for value in kept.flatten().tolist() if low <= value < high]


def test_object_names_round_trip():
    leaf = ShardedObject("a/b_c", None, (2, 3), (1, 0))
    assert leaf.unique_key == "a/b_c/shard_1.0_2.3"
    assert ShardedObject.empty_from_unique_key(leaf.unique_key) == leaf


def test_prefix_helpers():
    tied = whole("a.w", torch.zeros(1))
    state = {"x": [tied, tied], "o": ShardedObject("b.o", 1, (1,), (0,)), "plain": "a.w"}
    dist_ckpt.add_prefix_for_sharding(state, "m.")
    assert (tied.key, state["o"].key) == ("m.a.w", "m.b.o")
    with pytest.raises(CheckpointLayoutError, match=r"m\.b\.o"):
        dist_ckpt.replace_prefix_for_sharding(state, "m.a.", "")
    dist_ckpt.replace_prefix_for_sharding(state, "m.", "n.")
    dist_ckpt.apply_prefix_mapping(state, {"n.a": "first", "n.a.w": "second", "first": "third"})
    assert (tied.key, state["o"].key, state["plain"]) == ("first.w", "n.b.o", "a.w")


def test_adam_state_is_sharded_like_its_parameters(path):
    def train(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters(), lr=seed)
        model(torch.randn(3)).sum().backward()
        optimizer.step()
        leaves = {key: whole(key, value) for key, value in model.named_parameters()}
        by_number = dist_ckpt.get_param_id_to_sharded_param_map(leaves, model.parameters())
        with pytest.raises(CheckpointLayoutError, match="exclude_keys"):
            dist_ckpt.optim_state_to_sharding_state(optimizer.state_dict(), by_number)
        state = optimizer.state_dict()
        dist_ckpt.optim_state_to_sharding_state(state, by_number, exclude_keys=("step",))
        return state, optimizer.state[model.weight]

    saved, moments = train(1)
    dist_ckpt.save({"optimizer": saved}, path)
    assert same_bits(
        dist_ckpt.load_plain_tensors(path)["optimizer.state.exp_avg.weight"], moments["exp_avg"]
    )
    wanted, restored = train(2)
    [group] = dist_ckpt.load({"optimizer": wanted}, path)["optimizer"]["param_groups"]
    assert (group["lr"], group["params"]) == (1, [0, 1])
    assert same_bits(restored["exp_avg_sq"], moments["exp_avg_sq"])


def test_leaves_made_from_copies_of_the_parameters_give_a_warning():
    parameter = torch.nn.Parameter(values("w", (2,)))
    with pytest.warns(dist_ckpt.CheckpointWarning, match="keep_vars"):
        dist_ckpt.get_param_id_to_sharded_param_map(
            {"w": whole("w", parameter.detach())}, [parameter]
        )
