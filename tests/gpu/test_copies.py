"""The CUDA copies: on a stand-in whose copies finish late, and on a real GPU if there is one."""

import logging
import threading

import pytest
import torch
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import CheckpointManager, FileSystemAsyncWriter
from dist_ckpt.device import offload, pinning
from dist_ckpt.runtime import runtime
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.testing.samples import same_bits, slabs, values
from tests.support.async_support import until
from tests.support.devices import RealGpu, StandIn
from tests.support.helpers import data_files, flip, warnings_of, whole

MIB = 1 << 20


@pytest.fixture
def stand_in(monkeypatch):
    # So that small states have many batches, which reach over the edges of pinned windows.
    monkeypatch.setattr(offload, "BATCH_BYTES", MIB)
    monkeypatch.setattr(pinning, "_WINDOW_BYTES", 3 * MIB)
    runtime.part(pinning._Warned).clear()
    cuda = StandIn(monkeypatch)
    yield cuda
    assert not cuda.faults and not cuda.windows and not cuda.thread.error
    assert cuda.contexts <= {1}


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return RealGpu() if request.param == "real" else request.getfixturevalue("stand_in")


def tensors(step, put=lambda tensor: tensor):
    def on_device(key, shape, dtype=torch.float32):
        return put(values(key, shape, dtype, step))

    return {
        "large": on_device("large", (2500, 1001)),
        "odd bytes": on_device("odd bytes", (MIB + 3,), torch.uint8),
        "half": on_device("half", (33, 7), torch.bfloat16),
        "float8": on_device("float8", (5, 3), torch.float8_e4m3fn),
        "flags": on_device("flags", (9,), torch.bool),
        "transposed": on_device("transposed", (700, 900)).T,
        "scalar": on_device("scalar", (), torch.int64),
        "complex": on_device("complex", (4, 3), torch.complex128),
        "every other": on_device("every other", (20, 6))[::2],
        "empty": on_device("empty", (0, 4)),
        "host": values("host", (6, 5), step=step),
        **{f"small {n}": on_device(f"small {n}", (n, 101), torch.float16) for n in range(1, 60)},
    }


def state_of(tensors):
    return {key: whole(key, tensor) for key, tensor in tensors.items()}


def overwrite(gpu, targets, step):
    """On the trainer's stream, behind other work."""
    sources = tensors(step, gpu.put)
    targets["host"].copy_(sources.pop("host"))
    gpu.later(lambda: [targets[key].copy_(source) for key, source in sources.items()])


def holds(found, step, get=lambda tensor: tensor):
    return all(same_bits(get(found[key]), want) for key, want in tensors(step).items())


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("form", ["torch_dist", "zarr", "plain"])
def test_a_save_and_a_load(gpu, path, form, blocking):
    live, wrap = tensors(0, gpu.put), dict if form == "plain" else state_of
    overwrite(gpu, live, 1)
    dist_ckpt.save(wrap(live), path, None if form == "plain" else form, blocking_copies=blocking)
    assert holds(dist_ckpt.load_plain_tensors(path, common_tensors=True), 1)
    overwrite(gpu, live, 2)
    dist_ckpt.load(wrap(live), path, blocking_copies=blocking)
    assert holds(live, 1, gpu.get)


@pytest.mark.parametrize("budget", [8192, 64 * MIB])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_load_into_views_and_other_dtypes(gpu, path, budget, dtype):
    stored = torch.randn(300, 1100).bfloat16()
    dist_ckpt.save({"w": slabs("w", stored, 0, [1, 170])}, path)
    for axis in (0, 1):
        target = gpu.put(torch.zeros_like(stored, dtype=dtype))
        dist_ckpt.load({"w": slabs("w", target, axis, [3, 200])}, path, memory_budget=budget)
        assert torch.equal(gpu.get(target), stored.to(dtype))


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_a_load_of_another_librarys_file(gpu, tmp_path, name):
    saved, targets = tensors(1), tensors(2, gpu.put)
    del targets["complex"], saved["complex"]
    if name == "model.pt":
        torch.save(saved, tmp_path / name)
    else:
        save_file({key: tensor.contiguous() for key, tensor in saved.items()}, tmp_path / name)
    warnings_of(dist_ckpt.load, state_of(targets), tmp_path / name)
    assert all(same_bits(gpu.get(targets[key]), saved[key]) for key in saved)


def test_a_load_that_fails_leaves_no_copy_under_way(stand_in, path):
    dist_ckpt.save(state_of(tensors(1)), path)
    flip(max(data_files(path), key=lambda file: file.stat().st_size), 5_000_000)
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match="'large'"):
        dist_ckpt.load(state_of(tensors(2, stand_in.put)), path)
    assert not any(stream.queue for stream in stand_in._streams)


def test_damage_among_small_tensors_is_named_by_its_key(gpu, path):
    saved = {f"t{n}": values(f"t{n}", (n + 50,), torch.uint8) for n in range(9)}
    dist_ckpt.save(state_of(saved), path, TorchDistSaveShardedStrategy(thread_count=1))
    [file], targets = data_files(path), {key: gpu.put(own * 0) for key, own in saved.items()}
    for key, tensor in saved.items():
        start = file.read_bytes().index(tensor.numpy().tobytes())
        for position in (start - 1, start, start + len(tensor)):  # Its frame counts too.
            flip(file, position)
            with pytest.raises(dist_ckpt.CheckpointCorruptError, match=f"for '{key}' in [^,]*: "):
                dist_ckpt.load(state_of(targets), path)
            flip(file, position)
    dist_ckpt.load(state_of(targets), path)
    assert all(same_bits(gpu.get(targets[key]), saved[key]) for key in saved)


@pytest.mark.parametrize("wrap", [state_of, dict])
@pytest.mark.parametrize(
    "options",
    [{}, {"blocking_copies": True}, *({"device_memory_budget": n * MIB} for n in (5, 99))],
    ids=str,
)
def test_tensors_may_change_once_an_asynchronous_save_returns(gpu, path, wrap, options):
    live = tensors(0, gpu.put)
    with FileSystemAsyncWriter(persistent=False) as writer:
        for step in (1, 3):  # The second finds the buffer pinned.
            overwrite(gpu, live, step)
            with gpu.slow():
                writer.save(wrap(live), path, **options if step == 3 else {})
                overwrite(gpu, live, 2)
                gpu.get(live["scalar"])
            writer.wait()
            assert holds(dist_ckpt.load_plain_tensors(path, common_tensors=True), step)


def test_an_overlapped_save_keeps_what_the_caller_drops_and_copies_plain_values(gpu, path):
    live, plain = tensors(0, gpu.put), gpu.put(torch.ones(5))
    overwrite(gpu, live, 1)
    with FileSystemAsyncWriter() as writer, gpu.slow():
        writer.save(state_of(live) | {"plain": plain}, path, overlap_staging=True)
        gpu.later(plain.zero_)
        gpu.get(plain)
        del live
    assert holds(found := dist_ckpt.load_plain_tensors(path, common_tensors=True), 1)
    assert found["plain"].tolist() == [1] * 5


def training(gpu):
    torch.manual_seed(0)
    layers = torch.nn.Linear(600, 600), torch.nn.BatchNorm1d(600), torch.nn.Linear(600, 600)
    model = gpu.adopt(torch.nn.Sequential(*layers))
    layers[2].requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    state = {"model": model, "optimizer": torch.optim.AdamW(trained, foreach=False)}
    batch = gpu.put(torch.randn(4, 600))

    def step():
        model(batch).pow(3).mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    step()
    gpu.adopt_state(state["optimizer"])
    return state, step


@pytest.mark.parametrize("option", [{"overlap_staging": True}, {"device_memory_budget": 99 * MIB}])
def test_training_goes_on_beside_a_managers_copy(gpu, tmp_path, option):
    state, step = training(gpu)
    dist_ckpt.save(state, tmp_path / "control")
    with CheckpointManager(tmp_path / "run", persistent=False, **option) as manager, gpu.slow():
        manager.save(1, state)
        assert isinstance(gpu, RealGpu) or gpu.is_slow()
        step()
    found, control = (
        dist_ckpt.load_plain_tensors(tmp_path / name) for name in ("run/step-1", "control")
    )
    assert found.keys() == control.keys()
    assert [key for key in found if not same_bits(found[key], control[key])] == []


@pytest.mark.parametrize("layer", [0, 2], ids=["trained", "frozen"])
def test_a_broken_promise_fails_the_save(stand_in, path, layer):
    state, _ = training(stand_in)
    with CheckpointManager(path, overlap_staging=True, persistent=False) as manager:
        with stand_in.slow(), torch.no_grad():
            manager.save(1, state)
            state["model"][layer].weight.clamp_(-0.01, 0.01)
        with pytest.raises(dist_ckpt.CheckpointingException, match=f"'model.{layer}.weight'"):
            manager.wait()
        assert manager.latest_step() is None
        manager.save(2, state)
    assert manager.latest_step() == 2


def test_without_an_optimizer_in_the_state_nothing_is_promised(stand_in, path):
    live = tensors(1, stand_in.put)
    with CheckpointManager(path, overlap_staging=True) as manager, stand_in.slow():
        manager.save(1, state_of(live))
        overwrite(stand_in, live, 2)
        stand_in.get(live["scalar"])
    assert holds(dist_ckpt.load_plain_tensors(path / "step-1"), 1)


def test_small_tensors_cross_the_bus_together(stand_in, path):
    live = {}
    for n in range(500):  # As Adam's state, whose steps lie on the host.
        live |= {f"{n}": stand_in.put(values(f"{n}", (64, 8))), f"step {n}": torch.tensor(1.0)}
    dist_ckpt.save(state_of(live), path)
    dist_ckpt.load(state_of(live), path)
    with FileSystemAsyncWriter(persistent=False) as writer:
        writer.save(state_of(live), path)
    assert 3 <= stand_in.bus_copies <= 6


def test_slabs_and_clones_keep_to_their_budgets(stand_in, path):
    state = state_of(tensors(1, stand_in.put))
    strategy = TorchDistSaveShardedStrategy(thread_count=2, per_thread_copy_ahead=MIB)
    dist_ckpt.save(state, path, strategy)
    assert MIB <= stand_in.peak["pinned"] <= 2 * MIB
    dist_ckpt.load(state, path, memory_budget=3 * MIB)
    assert max(stand_in.peak.values()) <= 3 * MIB
    with FileSystemAsyncWriter(persistent=False) as writer, stand_in.slow():
        writer.save(state, path, device_memory_budget=5 * MIB)
    assert 4 * MIB <= stand_in.peak["device"] <= 7 * MIB  # With the scratch of two batches.
    assert stand_in.used == {"device": 0, "pinned": 0}


def test_a_copy_beside_training_is_paced(stand_in, path):
    state = state_of({"large": tensors(1, stand_in.put)["large"]})
    with FileSystemAsyncWriter(persistent=False) as writer:
        writer.save(state, path, overlap_staging=True)
    assert stand_in.bus_copies >= 10
    assert stand_in.most_queued <= 3  # Waiting for the trainer, and one batch in two windows.
    assert stand_in.most_streams == 2  # That many on each.


@pytest.mark.parametrize("options", [{"overlap_staging": True}, {"device_memory_budget": 99 * MIB}])
def test_it_does_not_wait_for_the_work_that_follows_the_save(stand_in, path, options):
    live, done = tensors(1, stand_in.put), []
    with FileSystemAsyncWriter(persistent=False) as writer, stand_in.slow():
        writer.save(state_of(live), path, **options)
        stand_in.later(lambda: done.append("the next forward pass"))
    assert done == []
    assert holds(dist_ckpt.load_plain_tensors(path), 1)


@pytest.mark.parametrize("kind, limit", [("pinned", 0), ("pinned", 4 * MIB), ("device", 0)])
def test_a_lack_of_memory_only_slows_the_copies(stand_in, path, caplog, kind, limit):
    stand_in.limit[kind] = limit
    live = tensors(1, stand_in.put)
    with caplog.at_level(logging.WARNING, "dist_ckpt"):
        dist_ckpt.save(state_of(live), path / "now")
        with FileSystemAsyncWriter(persistent=False) as writer:
            writer.save(state_of(live), path / "later", device_memory_budget=MIB)
        for name in ("now", "later"):
            overwrite(stand_in, live, 2)
            dist_ckpt.load(state_of(live), path / name)
            assert holds(live, 1, stand_in.get)
    assert len(caplog.records) == (kind == "pinned")


@pytest.mark.parametrize("occasion", ["restore", "idle call"])
def test_the_first_buffer_is_made_in_the_background(stand_in, path, occasion):
    state = state_of({"w": stand_in.put(values("w", (5000, 1000)))})
    with CheckpointManager(path, every_steps=10, persistent=False) as manager:
        assert not (manager.restore(state) if occasion == "restore" else manager.save(1, state))
        until(lambda: sum(stand_in.windows.values()) > 20_000_000)
        pinned = dict(stand_in.windows)
        manager.save(10, state)
        assert stand_in.windows == pinned
        state["more"] = whole("more", stand_in.put(values("more", (3000, 1000))))
        manager.wait()
        manager.save(20, state)  # It grows where it is.
        assert stand_in.windows.items() > pinned.items()
    assert threading.main_thread() not in stand_in.pinning_threads
    found = dist_ckpt.load_plain_tensors(path / "step-20")
    assert all(same_bits(found[key], stand_in.get(leaf.data)) for key, leaf in state.items())
