"""Bad layouts and bad requests are refused early, alike on all ranks."""

import logging
import os
from dataclasses import replace

import pytest
import torch

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, ShardedObject, ShardedTensor, StrictHandling
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.testing.samples import blank, same_bits, slab, values
from tests.support.helpers import count_reads, data_files, loads_as, part, warnings_of, whole

W = values("w", (8, 4))


def faulty(rank, fault):
    if rank == 0:
        return slab("w", W, 0, 0, 4)
    right = slab("w", W, 0, 4, 8)
    return {
        "overlap": lambda: slab("w", W, 0, 3, 8),
        "hole": lambda: slab("w", W, 0, 6, 8),
        "bounds": lambda: replace(right, global_offset=(5, 0)),
        "dtype": lambda: slab("w", W.double(), 0, 4, 8),
        "shape": lambda: replace(right, global_shape=(9, 4)),
        "no main": lambda: replace(right, replica_id=(0, 1)),
        "two mains": lambda: [right, slab("w", W, 0, 0, 4)],
        "kind": lambda: ShardedObject("w", 1, (8, 4), (4, 0)),
        "no data": lambda: right.without_data(),
    }[fault]()


FAULTS = {
    "overlap": ["overlap in region [3:4, 0:4]", "rank 0", "rank 1"],
    "hole": ["no rank holds region [4:6, 0:4]", "ranks 0, 1"],
    "bounds": ["region [5:9, 0:4] leaves the bounds", "rank 1"],
    "dtype": ["rank 0 declares dtype float32", "rank 1 declares dtype float64"],
    "shape": ["(8, 4)", "rank 1", "(9, 4)"],
    "no main": ["region [4:8, 0:4] has no main replica", "rank 1"],
    "two mains": ["region [0:4, 0:4] has 2 main replicas", "ranks 0, 1"],
    "kind": ["rank 1 declares objects"],
    "no data": ["no data", "rank 1"],
}


def save_faulty(rank, path, fault, **options):
    dist_ckpt.save({"w": faulty(rank, fault)}, path, **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_layout_is_refused_before_any_write(ranks, path, fault):
    message = ranks(2).fail(CheckpointLayoutError, save_faulty, path, fault)
    assert all(text in message for text in ["'w'", *FAULTS[fault]]), message
    assert not path.exists()


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "no data"])
def test_the_same_check_runs_without_ranks(fault):
    with pytest.raises(CheckpointLayoutError) as caught:
        dist_ckpt.validate_sharding_integrity([[faulty(rank, fault)] for rank in range(2)])
    assert all(text in str(caught.value) for text in FAULTS[fault])


@pytest.mark.parametrize("fault", ["no main", "two mains"])
def test_without_validation_replica_ids_do_not_matter(ranks, path, fault):
    ranks(2).run(save_faulty, path, fault, validate_access_integrity=False)
    assert same_bits(dist_ckpt.load_plain_tensors(path)["w"], W)


def test_without_validation_a_hole_is_stored_but_never_loaded(ranks, path):
    ranks(2).fail(
        CheckpointLayoutError, save_faulty, path, "overlap", validate_access_integrity=False
    )
    ranks(2).run(save_faulty, path, "hole", validate_access_integrity=False)
    assert loads_as({"w": slab("w", W, 0, 6, 8)}, path, validate_access_integrity=False)
    target = torch.zeros(8, 4)
    with pytest.raises(CheckpointLayoutError, match=r"'w' has no stored chunk for region \[4:6"):
        dist_ckpt.load({"w": whole("w", target)}, path)
    assert not target.any()


def save_replicas(rank, path, drift, **options):
    tensor = values("tied", (64, 64))
    if rank == 2 and drift == "tensor":
        tensor.view(torch.int32)[63, 63] ^= 1
    coarse = whole("w", W + (drift == "other cut"), replica_id=1)
    state = {
        "tied": whole("tied", tensor, replica_id=rank),
        "object": ShardedObject(
            "o", {"seed", rank * (drift == "object")}, (1,), (0,), replica_id=rank
        ),
        "w": coarse if rank == 2 else slab("w", W + 0, 0, 4 * rank, 4 * rank + 4),
    }
    dist_ckpt.save(state, path, **options)


@pytest.mark.parametrize(
    ("drift", "expected"),
    [
        ("tensor", "'tied', region [0:64, 0:64]: ranks 0, 1 against rank 2"),
        ("object", "'o', region [0:1]: rank 0 against rank 1 against rank 2"),
        ("other cut", "'w', region [4:8, 0:4]: rank 1 against rank 2"),
    ],
)
def test_check_replicas_names_copies_that_differ(ranks, path, drift, expected):
    message = ranks(3).fail(CheckpointLayoutError, save_replicas, path, drift, check_replicas=True)
    assert expected in message
    assert not path.exists()
    ranks(3).run(save_replicas, path, None, check_replicas=True)


def save_replicated(rank, path, strategy=None):
    shapes = {"big": (1000, 1000), "small": (10,), "medium": (300, 100)}
    state = {key: whole(key, values(key, shape), replica_id=rank) for key, shape in shapes.items()}
    state["seed"] = ShardedObject("seed", rank, (1,), (0,), replica_id=(rank + 1) % 4)
    stats = []
    dist_ckpt.save(state, path, strategy, on_stats=stats.append)
    assert dist_ckpt.load(blank(state), path)["seed"] == 3
    del state["seed"]
    assert loads_as(state, path)
    return stats[0].nbytes


def test_replicas_are_stored_once_and_share_the_writing(ranks, path):
    written = ranks(4).run(save_replicated, path)
    on_disk = [
        sum(f.stat().st_size for f in data_files(path) if f"__{r}_" in f.name) for r in range(4)
    ]
    assert 4_120_040 < sum(on_disk) < 4_140_000
    assert max(on_disk) < 1.05 * min(on_disk)
    assert written == pytest.approx(on_disk, rel=0.01)


def test_spreading_can_be_turned_off(ranks, path):
    strategy = TorchDistSaveShardedStrategy(spread_replicas=False)
    assert ranks(4).run(save_replicated, path, strategy)[:3] == [4_120_040, 0, 0]


def save_plain(rank, path, hook):
    state = {"step": 5, "lr": [rank, 1], "args": {"rank": rank, "tags": {"a", "b", "c"}}}
    state |= {"late": torch.ones(2)} if rank == 2 else {}
    drop = (lambda common: {"step": common["step"]}) if hook else None
    return warnings_of(
        dist_ckpt.save, state, path, preprocess_common_before_consistancy_check=drop
    )[1]


def test_plain_values_that_differ_give_one_warning(ranks, path):
    [message], *others = ranks(3).run(save_plain, path, hook=False)
    assert others == [[], []]
    assert "state['lr'] (ranks 1, 2)" in message
    assert "state['args']['rank']" in message
    assert not any(key in message for key in ("step", "tags", "late"))
    assert ranks(3).run(save_plain, path, hook=True) == [[], [], []]
    stored = dist_ckpt.load_common_state_dict(path)
    assert stored.pop("late").tolist() == [1, 1]
    assert stored == {"step": 5, "lr": [0, 1], "args": {"rank": 0, "tags": {"a", "b", "c"}}}


def save_changing(rank, path, change):
    state = {"shared": part("shared", (4, 4), 0, rank, 2)}
    if rank == 1:
        key = "renamed" if change == "key" else "own"
        shape = (5,) if change == "shape" else (3,)
        state["own"] = whole(
            key, values(key, shape, torch.int32 if change == "dtype" else torch.float32)
        )
        state["shared"].replica_id = int(change == "replica")
    stats = []
    dist_ckpt.save(state, path, on_stats=stats.append)
    assert loads_as(state, path, strict="raise_all")
    return stats[0].plan_reused


@pytest.mark.parametrize("change", ["key", "shape", "dtype"])
def test_a_change_on_one_rank_makes_all_plan_again(ranks, path, change):
    ranks(2).run(save_changing, path, None)
    assert ranks(2).run(save_changing, path, None) == [True, True]
    assert ranks(2).run(save_changing, path, change) == [False, False]
    assert "no main replica" in ranks(2).fail(CheckpointLayoutError, save_changing, path, "replica")


def save_rng(rank, path, size):
    dist_ckpt.save({"rng": ShardedObject("rng", f"seed {rank}", (size,), (rank,)), "step": 1}, path)


def load_rng(rank, path, size, **options):
    return dist_ckpt.load({"rng": ShardedObject("rng", None, (size,), (rank,))}, path, **options)


def test_per_rank_objects_at_another_world_size(ranks, path):
    ranks(2).run(save_rng, path, 2)
    assert [loaded["rng"] for loaded in ranks(2).run(load_rng, path, 2)] == ["seed 0", "seed 1"]
    message = ranks(3).fail(CheckpointLayoutError, load_rng, path, 3)
    assert "'rng' was saved as objects of global shape (2,), but (3,)" in message
    assert ranks(3).run(load_rng, path, 3, strict="return_unexpected")[2] == (
        {"step": 1},
        set(),
        {"rng"},
    )
    everything = dist_ckpt.load(dist_ckpt.load_sharded_metadata(path), path)
    assert everything == {"rng/shard_0_2": "seed 0", "rng/shard_1_2": "seed 1", "step": 1}


@pytest.fixture
def two_keys(path):
    dist_ckpt.save({key: whole(key, values(key, (4,))) for key in ("layer.weight", "extra")}, path)
    return {"w": whole("layer.weight", torch.zeros(4)), "x": whole("layer.wieght", torch.zeros(4))}


@pytest.mark.parametrize("strict", ["assume_ok_unexpected", "raise_unexpected", "raise_all", True])
def test_an_absent_key_is_an_error_before_anything_is_read(path, two_keys, strict):
    with pytest.raises(CheckpointLayoutError, match=r"'layer.wieght'.*nearest: 'layer.weight'"):
        dist_ckpt.load(two_keys, path, strict=strict)
    assert not two_keys["w"].data.any()


def test_raise_all_minds_keys_that_nobody_requests(path, two_keys):
    del two_keys["x"]
    with pytest.raises(CheckpointLayoutError, match="no rank requests: extra"):
        dist_ckpt.load(two_keys, path, strict=StrictHandling.RAISE_ALL)
    assert not two_keys["w"].data.any()


@pytest.mark.parametrize(
    ("strict", "logged", "returned"),
    [
        ("log_unexpected", {"layer.wieght"}, None),
        (False, {"layer.wieght"}, None),
        ("log_all", {"layer.wieght", "extra"}, None),
        ("ignore_all", set(), None),
        ("return_unexpected", set(), (set(), {"layer.wieght"})),
        ("return_all", set(), ({"extra"}, {"layer.wieght"})),
    ],
)
def test_relaxed_modes(path, two_keys, caplog, strict, logged, returned):
    with caplog.at_level(logging.WARNING):
        result = dist_ckpt.load(two_keys, path, strict=strict)
    if returned:
        assert result[1:] == returned
        result = result[0]
    assert list(result) == ["w"]
    assert same_bits(result["w"], values("layer.weight", (4,)))
    assert {key for key in ("layer.wieght", "extra") if key in caplog.text} == logged


def load_with_one_wrong_rank(rank, path):
    target = torch.zeros(4 + rank)
    key = ["layer.weight", "extra"][rank]
    try:
        dist_ckpt.load({"w": whole(key, target)}, path)
    finally:
        assert not target.any()


def test_one_ranks_wrong_shape_stops_all_before_they_read(ranks, path, two_keys):
    message = ranks(2).fail(CheckpointLayoutError, load_with_one_wrong_rank, path)
    assert "rank 1" in message
    assert "'extra' has global shape (4,), but (5,) is requested" in message


def test_a_partial_request_needs_validation_turned_off(path, two_keys):
    half = {"w": part("extra", (4,), 0, 1, 2)}
    with pytest.raises(CheckpointLayoutError, match="validate_access_integrity=False"):
        dist_ckpt.load(blank(half), path)
    assert loads_as(half, path, validate_access_integrity=False)


def test_a_planned_layout_is_checked_from_metadata_alone(path, monkeypatch):
    dist_ckpt.save({"w": whole("w", torch.zeros(1024, 512)), "b": whole("b", torch.zeros(1))}, path)

    def planned(rows, key="w"):
        shard = torch.empty(rows // 64, 512, device="meta")
        return [[ShardedTensor.from_rank_offsets(key, shard, (0, r, 64))] for r in range(64)]

    reads = count_reads(monkeypatch)
    assert dist_ckpt.validate_against_checkpoint(planned(1024), path) == ({"b"}, set())
    assert sum(reads) < 10_000
    assert dist_ckpt.validate_against_checkpoint(planned(64, "x"), path, strict=False)[1] == {"x"}
    with pytest.raises(CheckpointLayoutError, match=r"\(1024, 512\), but \(2048, 512\)"):
        dist_ckpt.validate_against_checkpoint(planned(2048), path)
    with pytest.raises(CheckpointLayoutError, match=r"no rank holds region \[1008:1024"):
        dist_ckpt.validate_against_checkpoint(planned(1024)[:-1], path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"strategy": "torchdist"}, "no save strategy 'torchdist'.*torch_dist"),
        ({"strategy": ("torch_dist", 2)}, "version 2.*upgrade"),
        ({"strategy": object()}, "strategy must be"),
        ({"strategy": "torch_dist", "sharded_strategy": "torch_dist"}, "not both"),
        ({"timeout": -1}, "timeout must be"),
        ({"content_metadata": 3}, "content_metadata must be"),
        ({"checkpoint_dir": ""}, "must be a path"),
        ({"checkpoint_dir": None}, "must be a path"),
        ({"sharded_state_dict": [1]}, "must be a dict"),
    ],
)
def test_bad_arguments(path, options, expected):
    with pytest.raises(dist_ckpt.CheckpointingException, match=expected):
        dist_ckpt.save(**{"sharded_state_dict": {}, "checkpoint_dir": path, **options})
    assert not os.listdir(path.parent)
