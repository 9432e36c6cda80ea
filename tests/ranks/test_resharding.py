"""Any layout loads into any other, in place."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import ShardedTensor, ShardedTensorFactory, dist_checkpointing
from dist_ckpt.strategies.torch_dist import (
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
)
from dist_ckpt.testing.samples import blank, flat_slabs, matches, same_bits, slab, slabs, values
from tests.support.helpers import added_memory_mb, loads_as, part, warnings_of, whole
from tests.support.layouts import layouts, leaves_of, shapes, spread_out

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


def save_random(rank, path, tensors):
    state = {
        key: leaves_of(rank, key, shape, dtype, saved) for key, shape, dtype, saved, _ in tensors
    }
    dist_ckpt.save(state, path, check_replicas=True)


def load_random(rank, path, tensors):
    for key, shape, dtype, _, wanted in tensors:
        expected = leaves_of(rank, key, shape, dtype, wanted)
        targets = [
            replace(
                leaf, data=target.data if leaf.data.is_contiguous() else spread_out(target.data)
            )
            for leaf, target in zip(expected, blank(expected), strict=True)
        ]
        loaded = dist_ckpt.load({"leaves": targets}, path).get("leaves", [])
        assert matches(loaded, expected)
        assert all(tensor is leaf.data for tensor, leaf in zip(loaded, targets, strict=True))


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(1, 4), st.data())
def test_random_layouts_round_trip(ranks, tmp_path_factory, savers, loaders, data):
    tensors = []
    for key in ("a", "b"):
        shape, dtype = data.draw(shapes), data.draw(st.sampled_from(DTYPES))
        cuts = data.draw(layouts(shape, savers)), data.draw(layouts(shape, loaders))
        tensors.append((key, shape, dtype, *cuts))
    path = tmp_path_factory.mktemp("random")
    ranks(savers).run(save_random, path, tensors)
    ranks(loaders).run(load_random, path, tensors)


@settings(max_examples=40)
@given(st.data())
def test_cuts_across_checksum_blocks_and_budgets(tmp_path_factory, data):
    shape = data.draw(st.sampled_from([(3, 150, 400), (5, 70_000), (190_001,)]))
    saved, wanted = data.draw(layouts(shape, 1)), data.draw(layouts(shape, 1))
    path = tmp_path_factory.mktemp("blocks")
    threads = data.draw(st.integers(1, 3))
    copy_ahead = data.draw(st.sampled_from([5000, 100_000, 10**7]))
    writer = TorchDistSaveShardedStrategy(thread_count=threads, per_thread_copy_ahead=copy_ahead)
    dist_ckpt.save({"w": leaves_of(0, "w", shape, torch.float32, saved)}, path, writer)
    assert loads_as(
        {"w": leaves_of(0, "w", shape, torch.float32, wanted)},
        path,
        strategy=TorchDistLoadShardedStrategy(thread_count=threads),
        memory_budget=data.draw(st.sampled_from([5000, 70_001, 10**8])),
    )


def parallel_state(rank, tp, pp, ep, dp):
    """Layers over PP, experts over EP, weights over TP, and optimizer state in ZeRO ranges."""
    tp_rank, pp_rank = rank % tp, rank // tp % pp
    ep_rank, dp_rank = rank // (tp * pp) % ep, rank // (tp * pp * ep)
    state = {}
    for layer in range(pp_rank * 4 // pp, (pp_rank + 1) * 4 // pp):
        for expert in range(ep_rank * 4 // ep, (ep_rank + 1) * 4 // ep):
            offsets = [(0, layer, 4), (1, expert, 4), (3, tp_rank, tp)]
            weight = values("w", (4, 4, 5, 12))[layer, expert].chunk(tp, 1)[tp_rank]
            moment = values("m", (4, 4, 5, 12))[layer, expert].chunk(tp, 1)[tp_rank]
            mine = slice(moment.numel() * dp_rank // dp, moment.numel() * (dp_rank + 1) // dp)
            state[layer, expert] = [
                ShardedTensor.from_rank_offsets(
                    "w", weight, *offsets, prepend_axis_num=2, replica_id=(0, dp_rank)
                ),
                ShardedTensor.from_rank_offsets_flat(
                    "m",
                    moment.flatten()[mine],
                    moment.shape,
                    *offsets,
                    prepend_axis_num=2,
                    flattened_range=mine,
                ),
            ]
    return state


def save_parallel(rank, path, sizes):
    dist_checkpointing.save(parallel_state(rank, *sizes), path, strategy="torch_dist")


def load_parallel(rank, path, sizes):
    return loads_as(parallel_state(rank, *sizes), path, strict="raise_all")


PARALLEL = [(1, 1, 1, 1), (2, 2, 1, 1), (3, 1, 1, 1), (1, 1, 2, 2), (2, 1, 1, 2), (1, 1, 1, 3)]


@pytest.mark.parametrize("source", PARALLEL)
def test_tensor_pipeline_expert_and_zero_parallelism(ranks, path, source):
    ranks(torch.Size(source).numel()).run(save_parallel, path, source)
    for target in PARALLEL:
        assert all(ranks(torch.Size(target).numel()).run(load_parallel, path, target))


ALL_DTYPES = sorted(
    {
        d
        for d in vars(torch).values()
        if isinstance(d, torch.dtype) and "qint" not in str(d) and "quint" not in str(d)
    },
    key=str,
)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(path, dtype):
    tensor = values("w", (6, 8), dtype)
    dist_ckpt.save({"w": slabs("w", tensor, 1, [3]), "plain": tensor.t()}, path)
    assert loads_as({"w": slabs("w", tensor, 0, [1]), "plain": tensor.t()}, path)


def test_lazily_conjugated_and_negated_tensors_are_saved_by_value(path):
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    dist_ckpt.save({"c": whole("c", numbers.conj()), "n": whole("n", numbers.conj().imag)}, path)
    loaded = dist_ckpt.load_plain_tensors(path)
    assert loaded["c"].tolist() == [1 - 2j, 3 + 4j]
    assert loaded["n"].tolist() == [-2, 4]
    target = torch.zeros(2, dtype=torch.complex64).conj()
    dist_ckpt.load({"c": whole("c", target)}, path)
    assert target.tolist() == [1 - 2j, 3 + 4j]


def test_parameters_are_filled_in_place_and_autograd_notices(path):
    dist_ckpt.save({"w": whole("w", values("w", (4, 4)))}, path)
    parameter = torch.nn.Parameter(torch.ones(4, 4))
    loss = (parameter * parameter).sum()
    assert dist_ckpt.load({"w": whole("w", parameter)}, path)["w"] is parameter
    assert same_bits(parameter, values("w", (4, 4)))
    assert parameter.untyped_storage().resizable()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_and_missing_data_are_filled(path):
    tensor = values("w", (4, 6))
    dist_ckpt.save({"w": whole("w", tensor)}, path)
    with torch.inference_mode():
        target = torch.zeros(6, 4).t()
    for leaf in (
        whole("w", target),
        whole("w", tensor).without_data(),
        whole("w", tensor.to("meta")),
    ):
        assert same_bits(dist_ckpt.load({"w": leaf}, path)["w"], tensor)
    flat = [leaf.without_data() for leaf in flat_slabs("w", tensor, [7])]
    assert same_bits(torch.cat(dist_ckpt.load({"w": flat}, path)["w"]), tensor.flatten())


def test_an_expanded_tensor_is_a_source_but_no_destination(path):
    expanded = torch.arange(3.0).expand(4, 3)
    dist_ckpt.save({"w": whole("w", expanded)}, path)
    assert torch.equal(dist_ckpt.load_plain_tensors(path)["w"], expanded)
    with pytest.raises(dist_ckpt.CheckpointLayoutError, match=r"'w'.*expanded"):
        dist_ckpt.load({"w": whole("w", expanded)}, path)


def only_rank_one_has_data(rank, path):
    state = {"w": whole("w", values("w", (3,)))} if rank == 1 else {}
    dist_ckpt.save(state, path)
    return loads_as(state, path)


def test_ranks_may_hold_nothing(ranks, path):
    assert all(ranks(3).run(only_rank_one_has_data, path))


def test_a_lossy_cast_warns_once_and_an_exact_one_does_not(path):
    weights = {key: torch.randn(5, 3) for key in "ab"}
    dist_ckpt.save({key: whole(key, data) for key, data in weights.items()}, path)
    for dtype, count in [(torch.bfloat16, 1), (torch.float64, 0)]:
        targets = {key: whole(key, torch.zeros(5, 3, dtype=dtype)) for key in weights}
        loaded, messages = warnings_of(dist_ckpt.load, targets, path)
        assert all(same_bits(loaded[key], weights[key].to(dtype)) for key in weights)
        assert len(messages) == count
        assert all("Precision is lost" in m and "'a'" in m and "'b'" in m for m in messages)


@pytest.mark.parametrize(
    ("stored", "wanted", "lossy"),
    [
        (torch.bfloat16, torch.float16, True),
        (torch.float16, torch.bfloat16, True),
        (torch.int32, torch.float32, True),
        (torch.int8, torch.uint8, True),
        (torch.float32, torch.int64, True),
        (torch.int16, torch.float32, False),
        (torch.float8_e4m3fn, torch.bfloat16, False),
        (torch.uint8, torch.int16, False),
        (torch.float32, torch.complex64, False),
    ],
)
def test_which_casts_warn(path, stored, wanted, lossy):
    dist_ckpt.save({"w": whole("w", torch.tensor([2]).to(stored))}, path)
    loaded, messages = warnings_of(
        dist_ckpt.load, {"w": whole("w", torch.zeros(1, dtype=wanted))}, path
    )
    assert loaded["w"].item() == 2
    assert bool(messages) == lossy


def load_vocabulary(rank, path, rows):
    data = torch.ones(rows // 3, 4)
    leaf = ShardedTensor.from_rank_offsets("v", data, (0, rank, 3), allow_shape_mismatch=True)
    return dist_ckpt.load({"v": leaf}, path)["v"]


@pytest.mark.parametrize("rows", [9, 12, 30])
def test_a_padded_vocabulary_changes_size(ranks, path, rows):
    stored = values("v", (10, 4))
    dist_ckpt.save({"v": slabs("v", stored, 0, [5])}, path)
    loaded = torch.cat(ranks(3).run(load_vocabulary, path, rows))
    assert same_bits(loaded, torch.cat([stored, torch.zeros(20, 4)])[:rows])


def gate_and_up(key, data, rank, size):
    def build(key, fused, replica_id, flattened_range):
        return [
            ShardedTensor.from_rank_offsets(key, half, (0, number * size + rank, 2 * size))
            for number, half in enumerate(fused.chunk(2))
        ]

    return ShardedTensorFactory(key, data, build, torch.cat)


def fused(rank, size):
    return torch.cat([half.chunk(size)[rank] for half in values("fc1", (16, 6)).chunk(2)])


def save_fused(rank, path):
    dist_ckpt.save({"fc1": gate_and_up("fc1", fused(rank, 2), rank, 2)}, path)


def load_fused(rank, path):
    target = torch.zeros(4, 6)
    loaded = dist_ckpt.load({"fc1": gate_and_up("fc1", target, rank, 4)}, path)
    return loaded["fc1"] is target and same_bits(target, fused(rank, 4))


def test_fused_weights_go_through_a_factory_from_tp2_to_tp4(ranks, path):
    ranks(2).run(save_fused, path)
    assert same_bits(dist_ckpt.load_plain_tensors(path)["fc1"], values("fc1", (16, 6)))
    assert all(ranks(4).run(load_fused, path))


def test_a_factory_that_copies_still_fills_its_tensor(path):
    def transposing(data):
        return ShardedTensorFactory(
            "w", data, lambda key, t, *_: {"t": whole(key, t.t().clone())}, lambda d: d["t"].t()
        )

    dist_ckpt.save({"w": transposing(values("w", (3, 5)))}, path)
    target = torch.nn.Parameter(torch.zeros(3, 5))
    assert dist_ckpt.load({"w": transposing(target)}, path)["w"] is target
    assert same_bits(target, values("w", (3, 5)))


def memory_of_round_trip(rank, path, kind):
    tensors = [torch.full((2048, 4096), float(n)) for n in range(8)]  # 256 MB
    leaf = {
        "plain": whole,
        "transposed": lambda key, data: whole(key, data.t()),
        "factory": lambda key, data: gate_and_up(key, data, 0, 1),
    }[kind]
    state = {n: leaf(str(n), tensor) for n, tensor in enumerate(tensors)}
    saving = added_memory_mb(lambda: dist_ckpt.save(state, path))
    for tensor in tensors:
        tensor.fill_(-1)
    loading = added_memory_mb(lambda: dist_ckpt.load(state, path, memory_budget=1 << 20))
    assert all(bool((tensor == n).all()) for n, tensor in enumerate(tensors))
    return saving, loading


@pytest.mark.parametrize(
    ("kind", "limits"), [("plain", (16, 16)), ("transposed", (64, 16)), ("factory", (16, 80))]
)
def test_no_second_copy_of_the_state_is_made(ranks, path, kind, limits):
    [(saving, loading)] = ranks(1).run(memory_of_round_trip, path, kind)
    assert saving < limits[0]
    assert loading < limits[1]


def test_the_same_chunk_can_fill_several_destinations(path):
    tensor = values("w", (300, 300))
    dist_ckpt.save({"w": whole("w", tensor)}, path)
    wanted = [
        whole("w", tensor),
        whole("w", tensor, replica_id=1),
        slab("w", tensor, 1, 5, 9, replica_id=2),
    ]
    assert loads_as({"w": wanted}, path)


@pytest.mark.gpu
@pytest.mark.parametrize("copy_ahead", [1000, 10**7])
def test_cuda_tensors_round_trip_from_a_side_stream(path, copy_ahead):
    with torch.cuda.stream(torch.cuda.Stream()):
        saved = part("w", (600, 500), 0, 0, 1).data.cuda(non_blocking=True)
        strategy = TorchDistSaveShardedStrategy(per_thread_copy_ahead=copy_ahead)
        dist_ckpt.save({"w": slabs("w", saved, 1, [7])}, path, strategy)
        target = torch.zeros(500, 600, device="cuda").t()
        dist_ckpt.load({"w": slabs("w", target, 0, [100])}, path)
        assert same_bits(target.cpu(), values("w", (600, 500)))


def test_small_strided_tensors_keep_to_the_copy_ahead(path, monkeypatch):
    state = {f"{n}": whole(f"{n}", values(f"{n}", (128, 64)).T) for n in range(100)}
    write, held = os.writev, []

    def writev(descriptor, buffers):
        held.append(sum(map(len, buffers)))
        return write(descriptor, buffers)

    monkeypatch.setattr(os, "writev", writev)
    strategy = TorchDistSaveShardedStrategy(thread_count=1, per_thread_copy_ahead=1 << 20)
    dist_ckpt.save(state, path, strategy)
    assert 1 << 20 <= max(held) < 1.1 * (1 << 20)  # With their frames.
    assert loads_as(state, path)
