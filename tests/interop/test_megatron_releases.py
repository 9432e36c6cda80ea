"""`install()` and the launcher on the oldest release, on the newest, and on those between.

Functions that take `rank` run in the ranks, and only they import Megatron.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from tests.support.command import run
from tests.support.megatron_ranks import blank, exact, values
from tests.support.megatron_trainer import Worlds, release_folder
from tests.support.ranks import free_port

pytestmark = pytest.mark.timeout(400)

RELEASES = os.environ.get("MEGATRON_TESTED", "0.13.1 0.19.2 0.21.0").split()
SHAPE = (4, 6)


@pytest.fixture(scope="module")
def worlds():
    running = Worlds()
    yield running
    running.close()


@pytest.fixture(scope="module", params=RELEASES)
def each_release(request):
    return request.param


@pytest.fixture
def release(request, each_release):
    marker = request.node.get_closest_marker("megatron")
    if marker and not marker.args[0] <= int(each_release.split(".")[1]) <= marker.args[1]:
        pytest.skip(f"megatron-core {each_release} has no such thing")
    return each_release


@pytest.fixture
def ours(worlds, release):
    return worlds(release, True)


@pytest.fixture
def stock(worlds, release):
    return worlds(release, False)


def only_in(first, last=99):
    return pytest.mark.megatron(first, last)


def megatron():
    from megatron.core import dist_checkpointing

    return dist_checkpointing


def state_of(rank, axis, tensor, step=0):
    leaf = megatron().ShardedTensor.from_rank_offsets
    return {
        "w": leaf("w", tensor.chunk(2, axis)[rank].clone(), (axis, rank, 2)),
        "copy": leaf("optimizer.copy", tensor.clone(), replica_id=rank),
        "rng": megatron().ShardedObject("rng", [rank], (2,), (rank,)),
        "step": step,
    }


def expected(step=0):
    whole = values("w", SHAPE, step=step)
    return [
        exact({"w": whole.chunk(2, 1)[rank], "copy": whole, "rng": [rank], "step": step})
        for rank in range(2)
    ]


def wrapped(kind, **attributes):
    from megatron.core.dist_checkpointing.strategies import fully_parallel
    from megatron.core.dist_checkpointing.strategies import torch as strategies

    arguments = ("torch_dist", 1) if kind == "Save" else ()
    strategy = getattr(strategies, f"TorchDist{kind}ShardedStrategy")(*arguments)
    vars(strategy).update(attributes)
    return getattr(fully_parallel, f"FullyParallel{kind}StrategyWrapper")(strategy, None)


def save(rank, path, step=0, tuning=None, **options):
    path.mkdir(exist_ok=True)
    state = state_of(rank, 0, values("w", SHAPE, step=step), step)
    return megatron().save(state, str(path), wrapped("Save", **tuning or {}), **options)


def load(rank, path, **options):
    state = state_of(rank, 1, blank(SHAPE))
    return exact(megatron().load(state, str(path), wrapped("Load"), **options))


def test_checkpoints_cross_over_through_the_wrappers(ours, stock, tmp_path):
    ours.run(save, tmp_path / "ours", tuning={"separation_hint": "optimizer"})
    stock.run(save, tmp_path / "stock")
    assert list(tmp_path.glob("ours/save-*/optimizer__*.distcp"))
    for reader, writer in [(ours, "ours"), (ours, "stock"), (stock, "ours")]:
        assert reader.run(load, tmp_path / writer, strict="raise_all") == expected()


def use_the_other_functions(rank, path):
    if rank == 0:
        megatron().remove_sharded_tensors(str(path), "optimizer")
    dist.barrier()
    leaves = megatron().load_tensors_metadata(str(path))
    assert type(leaves["w"]) is megatron().ShardedTensor
    assert megatron().load_common_state_dict(str(path)) == {"step": 0}
    return exact(megatron().load_plain_tensors(str(path)))


def test_megatrons_other_functions_keep_their_meaning(ours, path):
    ours.run(save, path)
    remaining = exact({"w": values("w", SHAPE), "step": 0})
    assert ours.run(use_the_other_functions, path) == [remaining] * 2


def save_a_value_of_the_second_rank(rank, path):
    state = {"step": 1} | ({"own": 2} if rank else {})
    with pytest.warns(match=r"\['own'\] \(rank 1\)") if rank == 0 else nullcontext():
        megatron().save(state, str(path))
    return megatron().load(state, str(path))


def test_common_state_is_the_first_ranks_as_in_megatron(ours, path):
    assert ours.run(save_a_value_of_the_second_rank, path) == [{"step": 1}] * 2


def save_with_a_gap(rank, path, validate):
    """By position, which differs between releases."""
    from megatron.core.dist_checkpointing.core import CheckpointingException
    from megatron.core.dist_checkpointing.serialization import save

    state = {"w": megatron().ShardedTensor.from_rank_offsets("w", torch.ones(2), (0, rank, 3))}
    common = [None] * ("common_strategy" in save.__wrapped__.__code__.co_varnames)
    try:
        return save(state, path, None, *common, validate)
    except CheckpointingException as error:
        return isinstance(error, dist_ckpt.CheckpointLayoutError)


def test_arguments_bind_by_the_installed_signature_and_errors_are_megatrons_too(ours, path):
    assert ours.run(save_with_a_gap, path, True) == [True] * 2
    assert ours.run(save_with_a_gap, path, False) == [None] * 2


def save_with_a_subclass(rank, path):
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    class Noting(TorchDistSaveShardedStrategy):
        def save(self, *args):
            calls.append(rank)
            super().save(*args)

    calls, state = [], state_of(rank, 0, values("w", SHAPE))
    with pytest.raises(dist_ckpt.CheckpointingException, match="no subclass"):
        dist_ckpt.save(state, path, Noting("torch_dist", 1))
    megatron().save(state, str(path), Noting("torch_dist", 1))
    return calls


def test_a_users_strategy_is_left_to_megatron_or_refused(ours, tmp_path):
    assert ours.run(save_with_a_subclass, tmp_path) == [[0], [1]]
    assert ours.run(load, tmp_path) == expected()


def load_quantized(rank, path):
    """A bfloat16 tensor stands in for FP8, which needs a GPU."""
    from megatron.core import fp8_utils

    state = state_of(rank, 1, blank(SHAPE))
    quantized = state["copy"].data = torch.zeros(SHAPE, dtype=torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fp8_utils, "is_float8tensor", lambda tensor: tensor is quantized)
        patch.setattr(fp8_utils, "dequantize_fp8_tensor", torch.Tensor.float)
        return exact(megatron().load(state, str(path)))


@only_in(14)
def test_an_fp8_leaf_comes_back_unquantized(ours, path):
    ours.run(save, path)
    assert ours.run(load_quantized, path) == expected()


@only_in(17)
def test_megatron_verifies_our_manifest_and_we_its(ours, stock, path):
    for step, writer in enumerate([stock, ours, ours]):  # Each replaces the one before.
        writer.run(save, path, step, verify_integrity=True)
        for reader in (stock, ours):
            assert reader.run(load, path, verify_integrity=True) == expected(step)
    listed = json.loads((path / "integrity.json").read_text())["files"]
    files = [str(file.relative_to(path)) for file in path.glob("*/*.distcp")]
    assert files and {*files, ".metadata", "metadata.json"} <= listed.keys()
    assert any(name.endswith(("common.pt", "common-item.pt")) for name in listed)
    with open(path / files[0], "ab") as file:
        file.write(b"!")
    for reader in (stock, ours):
        assert files[0] in reader.run(error_of, load, path, verify_integrity=True)[0]
    (path / "integrity.json").unlink()
    assert "not found" in ours.run(error_of, load, path, verify_integrity=True)[0]


@only_in(17)
@pytest.mark.parametrize("first_is_ours", [False, True])
def test_no_manifest_outlives_its_files(ours, stock, path, first_is_ours):
    first = ours if first_is_ours else stock
    first.run(save, path, verify_integrity=True)
    dist_ckpt.remove_sharded_tensors(path, "optimizer")
    assert stock.run(load_without_the_optimizer, path) == [{"step": 0}] * 2
    first.run(save, path, verify_integrity=True)
    ours.run(save, path, 1)
    assert not (path / "integrity.json").exists()


def load_without_the_optimizer(rank, path):
    return megatron().load({}, str(path), verify_integrity=True)


@pytest.mark.parametrize("shrunk", [False, True])
def test_megatron_loads_what_it_saved_over_our_checkpoint(ours, stock, path, shrunk):
    dist_ckpt.save({"step": -1}, path)
    ours.run(save, path, 1)
    assert stock.run(load, path, strict="raise_all") == expected(1)
    run("verify", path)
    if shrunk:
        dist_ckpt.remove_sharded_tensors(path, "optimizer")
    stock.run(save, path, 2)
    for reader in (stock, ours):
        assert reader.run(load, path) == expected(2)


@only_in(19)
def test_we_pass_over_a_common_file_that_megatron_has_left_behind(ours, stock, tmp_path):
    torch.save({"step": -1}, tmp_path / "common.pt")
    stock.run(save, tmp_path, 2)
    assert ours.run(load, tmp_path) == expected(2)


@only_in(19)
def test_damage_to_the_common_state_that_megatron_reads_is_found(ours, path):
    ours.run(save, path)
    [file] = path.glob("save-*/common-item.pt")
    file.write_bytes(file.read_bytes().replace(b"step", b"stop"))
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match=r"common-item\.pt"):
        dist_ckpt.load_common_state_dict(path)
    assert dist_ckpt.load({}, path, verify=False) == {"step": 0}


def error_of(rank, function, *args, **kwargs):
    with pytest.raises(megatron().core.CheckpointingException) as caught:
        function(rank, *args, **kwargs)
    return str(caught.value)


def new_queue(persistent):
    from megatron.core.dist_checkpointing.strategies import async_utils

    return async_utils.AsyncCallsQueue(persistent), async_utils.AsyncRequest


def save_in_the_background(rank, folder, persistent):
    """Between the saves is other work, which takes over the first one's finalizers."""
    (queue, request_class), seen = new_queue(persistent), []

    def note(step):
        seen.append((step, dist_ckpt.load_common_state_dict(folder / str(step))["step"]))

    first = save(rank, folder / "1", 1, async_sharded_save=True)
    first.add_finalize_fn(partial(note, 1))
    # Megatron's persistent worker needs a GPU.
    work = None if persistent else (folder / f"other{rank}").touch
    other = request_class(work, (), first.finalize_fns.copy())
    first.finalize_fns.clear()
    numbers = [queue.schedule_async_request(request) for request in (first, other)]
    assert queue.get_num_unfinalized_calls() == 2
    second = save(rank, folder / "2", 2, async_sharded_save=True)
    second.add_finalize_fn(partial(note, 2))
    numbers.append(queue.schedule_async_request(second))
    finalized = []
    while queue.get_num_unfinalized_calls():
        finalized += queue.maybe_finalize_async_calls(False, no_dist=False)
        time.sleep(0.01)
    last = save(rank, folder / "3", 3, async_sharded_save=True)
    queue.schedule_async_request(last)
    queue.close()
    return numbers, finalized, seen


@only_in(13, 19)
@pytest.mark.parametrize("persistent", [False, True])
def test_megatrons_queue_runs_our_saves_and_other_work_in_order(ours, stock, tmp_path, persistent):
    results = ours.run(save_in_the_background, tmp_path, persistent)
    assert results == [([0, 1, 2], [0, 1, 2], [(1, 1), (2, 2)])] * 2
    assert persistent or (tmp_path / "other1").exists()
    for step in (1, 2, 3):
        assert stock.run(load, tmp_path / str(step)) == expected(step)


def announce_a_failed_save(rank, path):
    (queue, request_class), announced = new_queue(False), []
    request = save(rank, path, async_sharded_save=True)
    request.add_finalize_fn(partial(announced.append, path))
    other = request_class(None, (), request.finalize_fns.copy())
    request.finalize_fns.clear()
    if rank == 0:
        next(path.glob("save-*/claim")).unlink()
    for own in (request, other):
        queue.schedule_async_request(own)
    for message in ("does not count", "Cannot announce"):
        with pytest.raises(megatron().core.CheckpointingException, match=message):
            queue.maybe_finalize_async_calls(blocking=True)
    return announced


@only_in(13, 19)
def test_finalizers_that_were_moved_never_announce_a_failed_save(ours, path):
    assert ours.run(announce_a_failed_save, path) == [[], []]


def schedule_without_install(rank, path, persistent):
    state = state_of(rank, 0, values("w", SHAPE))
    options = {"async_sharded_save": True, "async_strategy": "nvrx", "verify_integrity": True}
    request = dist_ckpt.save(state, path, wrapped("Save", thread_count=3), **options)
    with pytest.raises(dist_ckpt.CheckpointingException, match=r"megatron\.install"):
        new_queue(persistent)[0].schedule_async_request(request)
    with dist_ckpt.AsyncCallsQueue() as queue:
        queue.schedule_async_request(request)
    state = state_of(rank, 1, blank(SHAPE))
    return exact(dist_ckpt.load(state, path, wrapped("Load"), verify_integrity=True))


@only_in(13, 19)
@pytest.mark.parametrize("persistent", [False, True])
def test_without_install_megatrons_queue_refuses_our_request_at_once(stock, path, persistent):
    assert stock.run(schedule_without_install, path, persistent) == expected()


def flat_state(rank, source, cells, axis):
    """As the distributed optimizer has it: each rank has a range of each cell, ending mid-row."""
    leaf = megatron().ShardedTensor.from_rank_offsets_flat
    state = {}
    for key, shape in {"exp_avg": (6, 4, 10), "bias": (12,), "large": (1024, 1030)}.items():
        for number, cell in enumerate(source(key, shape).chunk(cells, axis % len(shape))):
            span = slice(*(0, cell.numel() // 2 - 1, cell.numel())[rank : rank + 2])
            whole, replica = slice(0, cell.numel()), rank
            span, replica = (whole, replica) if key == "large" else (span, 0)
            place = ((0, 0, 1), (1 + axis % len(shape), number, cells))
            options = {"flattened_range": span, "prepend_axis_num": 1, "replica_id": replica}
            data = cell.flatten()[span].clone()
            state[f"{key}.{number}"] = leaf(key, data, cell.shape, *place, **options)
    return state


def save_flat(rank, path, background):
    request = megatron().save(flat_state(rank, values, 2, -1), path, async_sharded_save=background)
    if background:
        request.execute_sync()


def load_flat(rank, path, cells, axis):
    loaded = megatron().load(flat_state(rank, lambda _, shape: blank(shape), cells, axis), path)
    saved = flat_state(rank, values, cells, axis)
    return exact(loaded) == exact({name: leaf.data for name, leaf in saved.items()})


@only_in(13, 15)
@pytest.mark.parametrize("background", [False, True])
def test_megatron_reshards_our_flattened_ranges(ours, stock, tmp_path, background):
    ours.run(save_flat, tmp_path, background)
    for reader in (stock, ours):
        for cells, axis in [(2, -1), (1, 0)]:
            assert reader.run(load_flat, tmp_path, cells, axis) == [True] * 2
    stored = dist_ckpt.load_plain_tensors(tmp_path)["exp_avg"]
    assert exact(stored) == exact(values("exp_avg", (6, 4, 10))[None])
    run("verify", tmp_path)


SCRIPT = """
import os, sys
assert "torch" not in sys.modules and "megatron.core" not in sys.modules
import beside
from tests.support.megatron_cpu import pretend_cuda
pretend_cuda()
import torch
from megatron.core.dist_checkpointing import ShardedTensor, save

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    leaf = ShardedTensor.from_rank_offsets("w", torch.tensor([rank]), (0, rank, 2))
    save({"w": leaf}, sys.argv[1])
    import dist_ckpt.megatron
    dist_ckpt.megatron.install()
    torch.distributed.destroy_process_group()
"""


def python(*arguments, search=()):
    folders = os.pathsep.join(map(str, [*search, Path(__file__).parents[2]]))
    environment = os.environ | {"PYTHONPATH": folders, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)


def test_torchrun_runs_a_script_that_knows_nothing_of_us(tmp_path, path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").touch()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch = [f"--master-port={free_port()}", "-m", "dist_ckpt.megatron", tmp_path / "train.py"]
    done = python(*torchrun, *launch, path, search=[release_folder("0.19.2")])
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("saves and loads for megatron-core 0.19.2") == 1
    assert list(path.glob("save-*/index"))
    assert dist_ckpt.load_plain_tensors(path)["w"].tolist() == [0, 1]


def test_the_launcher_passes_on_a_modules_arguments_and_exit_code(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    done = python("-m", "dist_ckpt.megatron", "-m", "job", "-m", "x", search=[tmp_path])
    assert (done.returncode, done.stdout) == (7, "__main__ ['-m', 'x']\n")
    for arguments in ([], ["--help"], [tmp_path / "absent.py"]):
        done = python("-m", "dist_ckpt.megatron", *arguments)
        assert done.returncode == 1 and "usage:" in done.stderr


def install_on_another_release(rank):
    import megatron.core.package_info as about
    from megatron.core.dist_checkpointing import serialization

    import dist_ckpt.megatron

    def newer(sharded_state_dict, checkpoint_dir, compression=None):
        pass

    before = megatron().load
    changes = {
        "its save takes compression": (serialization, "save", newer),
        "the oldest that it serves is 0.13": (about, "__version__", "0.12.3"),
    }
    for message, change in changes.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*change)
            with pytest.raises(dist_ckpt.CheckpointingException, match=message):
                dist_ckpt.megatron.install()
    return megatron().load is before


def test_a_release_that_we_do_not_understand_is_refused_and_left_alone(stock):
    assert stock.run(install_on_another_release) == [True] * 2
