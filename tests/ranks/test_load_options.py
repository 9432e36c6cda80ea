"""Loading in turns, and reading each byte once."""

import errno
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ckpt
from dist_ckpt import CheckpointingException, CheckpointStorageError, ShardedTensorFactory
from dist_ckpt.distributed import host
from dist_ckpt.loading import load as loading
from dist_ckpt.loading.throttle import MemoryNeed, assign_turns
from dist_ckpt.testing.samples import blank, matches, model_state, values
from tests.support.helpers import count_reads, loads_as, part, save_step, whole
from tests.support.layouts import layouts, leaves_of, shapes
from tests.support.ranks import DIED, Ranks


def load_and_note_when(rank, path, at_once, hosts=1, free=1 << 40, fault=None):
    """The time of each read of tensor data, and that at which the user's merge_fn ran."""
    reads, merged, real = [], [], os.preadv

    def preadv(descriptor, *args):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".distcp"):
            if rank == 1 and fault == "error":
                raise OSError(errno.EIO, "bad disk")
            if rank == 1 and fault == "death":
                os._exit(1)
            reads.append(time.monotonic())
            time.sleep(0.1)
            reads.append(time.monotonic())
        return real(descriptor, *args)

    def merge(data):
        merged.append(time.monotonic())
        return data

    state = model_state(rank, 4)
    request = blank(state)
    rows = request["rows"]
    request["rows"] = ShardedTensorFactory("rows", rows.data, lambda *_: rows, merge)
    machine = {"host_name": lambda: str(rank % hosts), "free_memory": lambda: free}
    with mock.patch.object(os, "preadv", preadv), mock.patch.multiple(loading, **machine):
        assert matches(dist_ckpt.load(request, path, ranks_at_once=at_once), state)
    return min(reads), max(reads), merged[0]


def most_at_once(spans):
    return max(sum(start <= moment < end for start, end, _ in spans) for moment, _, _ in spans)


@pytest.mark.parametrize(
    ("at_once", "free", "limit"),
    [(1, 1 << 40, 1), (2, 1 << 40, 2), ("auto", 1, 1), ("auto", 170 << 20, 2)],
)
def test_no_more_ranks_read_at_once_than_allowed(ranks, path, at_once, free, limit):
    save_step(0, 1, path, 0)
    spans = ranks(4).run(load_and_note_when, path, at_once, free=free)
    assert most_at_once(spans) <= limit
    assert min(merged for _, _, merged in spans) > max(end for _, end, _ in spans)


def test_each_host_has_turns_of_its_own(ranks, path):
    save_step(0, 1, path, 0)
    spans = ranks(4).run(load_and_note_when, path, 1, hosts=2)
    assert most_at_once(spans[::2]) == most_at_once(spans[1::2]) == 1


def test_turns_by_host_and_memory():
    roomy, tight = MemoryNeed("a", 1000, 100, 0), MemoryNeed("b", 1000, 100, 200)
    turns = assign_turns([roomy, tight] * 3, None)
    assert all(turn.after <= 0 for turn in turns[::2])
    assert [turn.after for turn in turns[1::2]] == [-1, 0, 1]


def test_a_failure_in_one_turn_reaches_all_ranks(ranks, path):
    save_step(0, 1, path, 0)
    message = ranks(4).fail(CheckpointStorageError, load_and_note_when, path, 1, fault="error")
    assert "rank 1" in message and "bad disk" in message


def test_a_death_in_one_turn_leaves_nobody_waiting(path):
    save_step(0, 1, path, 0)
    with Ranks(4) as world:
        world.start(load_and_note_when, path, 1, fault="death")
        outcomes = [value for _, value in world.collect(60)]
    assert outcomes.pop(1) == DIED
    assert all("rank 1 died" in str(error) for error, _ in outcomes)


@pytest.mark.parametrize("version", [1, 2])
def test_free_memory_respects_the_tightest_cgroup(tmp_path, monkeypatch, version):
    limit, used, prefix, mount, line = {
        1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "memory", "4:memory:/a/b"),
        2: ("memory.max", "memory.current", "", ".", "0::/a/b"),
    }[version]
    files = {
        "meminfo": "MemTotal: 99999 kB\nMemAvailable: 50 kB\n",
        "self/cgroup": f"9:cpu:/\n{line}\n",
        f"{mount}/a/b/{limit}": "max" if version == 2 else str(2**63),
        f"{mount}/a/b/{used}": "10",
        f"{mount}/a/{limit}": "9000\n",
        f"{mount}/a/{used}": "7000\n",
        f"{mount}/a/memory.stat": f"anon 5\n{prefix}inactive_file 500\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert host.free_memory() == 2500
    (tmp_path / "self/cgroup").unlink()
    assert host.free_memory() == 50 << 10


def replicated_state(rank):
    """TP2 x DP2, and tensors that all four ranks hold."""
    halves = {
        f"w{n}": part(f"w{n}", (512, 512), 0, rank % 2, 2, replica_id=rank // 2) for n in "abc"
    }
    shapes = {"big": (2048, 1024), "odd": (7,), "one": ()}
    return halves | {key: whole(key, values(key, s), replica_id=rank) for key, s in shapes.items()}


def count_bytes(rank, path, **options):
    with pytest.MonkeyPatch.context() as patch:
        reads = count_reads(patch)
        assert loads_as(replicated_state(rank), path, **options)
    return sum(reads)


@pytest.mark.parametrize("writer", ["dist_ckpt", "DCP"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_with_shared_reads_storage_serves_each_byte_once(ranks, path, writer):
    state = {key: leaf for key, leaf in replicated_state(0).items() if key[0] != "w"}
    halves = {f"w{n}": whole(f"w{n}", values(f"w{n}", (512, 512))) for n in "abc"}
    if writer == "DCP":
        dcp.save({k: leaf.data for k, leaf in (state | halves).items()}, checkpoint_id=path)
    else:
        dist_ckpt.save(state | halves, path)
    size = sum(leaf.data.nbytes for leaf in (state | halves).values())
    assert sum(ranks(4).run(count_bytes, path)) > 3.4 * size
    shared = ranks(4).run(count_bytes, path, share_reads=True, ranks_at_once=2)
    if writer == "DCP":  # Both halves of an item are read whole, for its one checksum.
        assert size < sum(shared) < 1.05 * (size + 3 * 512 * 512 * 4)
    else:
        assert size < sum(shared) < 1.07 * size and max(shared) < 0.3 * size


def load_shared(rank, path, shape, wanted, budget):
    state = {"w": leaves_of(rank, "w", shape, torch.float32, wanted)}
    loaded = dist_ckpt.load(blank(state), path, share_reads=True, memory_budget=budget)
    assert matches(loaded.get("w", []), state["w"])


@settings(max_examples=15)
@given(st.data())
def test_shared_reads_under_random_layouts(ranks, tmp_path_factory, data):
    shape, path = data.draw(shapes | st.just((3, 150, 400))), tmp_path_factory.mktemp("shared")
    dist_ckpt.save({"w": whole("w", values("w", shape))}, path)
    budget = data.draw(st.sampled_from([50_000, 1 << 26]))
    ranks(3).run(load_shared, path, shape, data.draw(layouts(shape, 3)), budget)


def load_padded(rank, path):
    leaf = whole("w", torch.ones(700, 100).double(), replica_id=rank, allow_shape_mismatch=True)
    absent = whole("absent", torch.ones(3), replica_id=rank)
    dist_ckpt.load({"w": leaf, "absent": absent}, path, share_reads=True, strict="ignore_all")
    return leaf.data.sum(1).tolist(), absent.data.tolist()


def test_shared_reads_with_a_cast_padding_and_an_absent_key(ranks, path):
    dist_ckpt.save({"w": whole("w", torch.full((500, 100), 2.0))}, path)
    assert ranks(2).run(load_padded, path) == [([200] * 500 + [0] * 200, [1] * 3)] * 2


def load_with(rank, path, options):
    dist_ckpt.load({}, path, **options[rank])


@pytest.mark.parametrize(
    "options", [[{"share_reads": True}, {}], [{}, {"ranks_at_once": 1}], [{"ranks_at_once": 0}] * 2]
)
def test_bad_or_unequal_options_are_refused(ranks, path, options):
    message = ranks(2).fail(CheckpointingException, load_with, path, options)
    assert next(iter(options[0] | options[1])) in message
