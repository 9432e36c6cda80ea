"""Tensors on a CUDA device. Skipped without one."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import dist_ckpt
from dist_ckpt import AsyncCallsQueue, AsyncRequest, FileSystemAsyncWriter, PerRank, RandomState
from dist_ckpt.device import pinning
from dist_ckpt.runtime import runtime
from dist_ckpt.testing.samples import same_bits, slabs, values
from tests.support.async_support import append, buffers, lines, workers
from tests.support.helpers import data_files, flip, warnings_of, whole

pytestmark = pytest.mark.gpu
BOTH_MODES = pytest.mark.parametrize("persistent", [False, True], ids=["thread", "process"])
DEVICE = "cuda"


def tensors(step=0):
    def on_device(key, shape, dtype=torch.float32):
        return values(key, shape, dtype, step).to(DEVICE)

    return {
        "large": on_device("large", (3000, 1000)),
        "half": on_device("half", (33, 7), torch.bfloat16),
        "float8": on_device("float8", (5, 3), torch.float8_e4m3fn),
        "flags": on_device("flags", (9,), torch.bool),
        "transposed": on_device("transposed", (40, 30)).T,
        "scalar": on_device("scalar", (), torch.int64),
        "complex": on_device("complex", (4, 3), torch.complex64),
        "every other": on_device("every other", (20, 6))[::2],
        "empty": on_device("empty", (0, 4)),
        "host": values("host", (6, 5), step=step),
        **{f"small {n}": on_device(f"small {n}", (n, 101), torch.float16) for n in range(1, 200)},
    }


def state_of(tensors):
    return {key: whole(key, tensor) for key, tensor in tensors.items()}


def overwrite(targets, sources):
    for key, target in targets.items():
        target.copy_(sources[key])


def holds(found, step):
    return all(same_bits(found[key].cpu(), want.cpu()) for key, want in tensors(step).items())


def keep_the_stream_busy():
    """Queue enough work that whatever follows it is still waiting when the save begins."""
    matrix = torch.ones(4096, 4096, device=DEVICE)
    for _ in range(50):
        matrix @ matrix


@pytest.mark.parametrize("strategy", ["torch_dist", "zarr"])
def test_synchronous_save_and_load(path, strategy):
    live, targets, newer = tensors(0), tensors(2), tensors(1)
    keep_the_stream_busy()
    overwrite(live, newer)
    dist_ckpt.save(state_of(live), path, strategy)
    assert holds(dist_ckpt.load_plain_tensors(path), 1)

    keep_the_stream_busy()
    overwrite(targets, targets | {"large": torch.zeros_like(targets["large"])})
    loaded = dist_ckpt.load(state_of(targets), path)
    assert holds(targets, 1)
    assert loaded["large"].data_ptr() == targets["large"].data_ptr()


def test_a_bucket(s3):
    url, targets = s3.url(), tensors(2)
    dist_ckpt.save(state_of(tensors(1)), url, storage_options=s3.options)
    dist_ckpt.load(state_of(targets), url, storage_options=s3.options)
    assert holds(targets, 1)


@pytest.mark.parametrize("budget", [8192, 64 << 20])
def test_resharding_into_views_and_other_dtypes(path, budget):
    stored = torch.randn(1500, 1100, device=DEVICE).bfloat16()
    dist_ckpt.save({"w": slabs("w", stored, 0, [1, 700])}, path)
    for dtype in (torch.bfloat16, torch.float32):
        for axis in (0, 1):
            target = torch.zeros_like(stored, dtype=dtype)
            dist_ckpt.load({"w": slabs("w", target, axis, [3, 900])}, path, memory_budget=budget)
            assert torch.equal(target, stored.to(dtype))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2, torch.uint16]
)
def test_every_pattern_of_bits_survives_crossing_with_others(path, dtype):
    bits = torch.arange(1 << 16, device=DEVICE).to(torch.int16)
    saved = {"up": bits.view(dtype), "down": bits.flip(0).view(dtype)}
    dist_ckpt.save(state_of(saved), path / "now")
    with FileSystemAsyncWriter() as writer:
        writer.save(state_of(saved), path / "later", device_memory_budget=1 << 20)
    for name in ("now", "later"):
        targets = {key: torch.zeros_like(bits).view(dtype) for key in saved}
        dist_ckpt.load(state_of(targets), path / name)
        assert all(same_bits(targets[key], saved[key]) for key in saved)


def test_a_failure_to_pin_leaves_no_error_for_the_trainer(path, monkeypatch, caplog):
    monkeypatch.setattr(pinning, "_FOR_ALL_DEVICES", 1 << 20)  # CUDA itself refuses this flag.
    runtime.part(pinning._Warned).clear()
    with FileSystemAsyncWriter() as writer:
        for step in (1, 2):
            writer.save(state_of(tensors(step)), path, overlap_staging=True).wait_staged()
            assert torch.ones(3, device=DEVICE).sum().item() == 3
            writer.wait()
            assert holds(dist_ckpt.load_plain_tensors(path), step)
    assert ["cannot be pinned" in record.message for record in caplog.records] == [True]


def test_a_full_device_only_slows_the_copies(path):
    live, targets = tensors(1), tensors(2)
    del live["transposed"], live["every other"]  # Making these dense takes device memory.
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        dist_ckpt.save(state_of(live), path / "now")
        with FileSystemAsyncWriter() as writer:
            writer.save(state_of(live), path / "later", device_memory_budget=1 << 30)
        for name in ("now", "later"):
            dist_ckpt.load(state_of({key: targets[key].zero_() for key in live}), path / name)
            assert all(same_bits(targets[key], live[key]) for key in live)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_damage_is_found_on_the_way_to_the_device(path):
    dist_ckpt.save(state_of({"large": tensors()["large"]}), path)
    flip(data_files(path)[0], 5_000_000)
    with pytest.raises(dist_ckpt.CheckpointCorruptError, match="'large'"):
        dist_ckpt.load(state_of({"large": tensors()["large"]}), path)


@pytest.mark.parametrize("name", ["dcp", "model.pt", "model.safetensors"])
def test_what_other_libraries_saved_from_a_device(tmp_path, name):
    path, targets = tmp_path / name, tensors(2)
    saved = {key: tensor.contiguous() for key, tensor in tensors(1).items()}
    if name == "dcp":
        dcp.save(saved, checkpoint_id=path, no_dist=True)
    else:
        (torch.save if name == "model.pt" else save_file)(saved, path)
    warnings_of(dist_ckpt.load, state_of(targets), path)
    assert holds(targets, 1)


def test_plain_tensors_and_generators(path):
    generator = torch.Generator(DEVICE).manual_seed(3)
    state = {"plain": tensors(1), "random": PerRank(RandomState()), "own": PerRank(generator)}
    dist_ckpt.save(state, path)
    drawn = torch.rand(5, device=DEVICE), torch.rand(5, device=DEVICE, generator=generator)

    state["plain"] = tensors(2)
    dist_ckpt.load(state, path)

    assert holds(state["plain"], 1)
    assert torch.equal(torch.rand(5, device=DEVICE), drawn[0])
    assert torch.equal(torch.rand(5, device=DEVICE, generator=generator), drawn[1])


@pytest.mark.parametrize("kind", ["foreach", "fused", "capturable"])
def test_training_resumes_exactly(path, kind):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        return {"model": model, "optimizer": optimizer, "scaler": torch.amp.GradScaler()}

    def train(state):
        loss = state["model"](torch.arange(32.0, device=DEVICE).view(4, 8).sin()).pow(3).mean()
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["optimizer"].zero_grad()

    original, resumed = build(0), build(1)
    train(original)
    with dist_ckpt.CheckpointManager(path) as manager:
        manager.save(1, original)
        train(original)
    with dist_ckpt.CheckpointManager(path) as manager:
        assert manager.restore(resumed) == 1
    train(resumed)
    for name in ("model", "optimizer"):
        found, expected = (state[name].state_dict() for state in (resumed, original))
        torch.testing.assert_close(
            found.get("state", found), expected.get("state", expected), rtol=0, atol=0
        )


@BOTH_MODES
@pytest.mark.parametrize("overlap", [False, True])
def test_an_asynchronous_save_holds_the_values_at_the_call(path, persistent, overlap):
    live, current, later = tensors(0), tensors(1), tensors(2)
    with FileSystemAsyncWriter(persistent=persistent) as writer:
        writer.warm_up(state_of(live))
        keep_the_stream_busy()
        overwrite(live, current)
        handle = writer.save(state_of(live), path, overlap_staging=overlap)
        if overlap:
            keep_the_stream_busy()  # Forward and backward, which only read the weights.
            handle.wait_staged()
        overwrite(live, later)
    assert holds(dist_ckpt.load_plain_tensors(path), 1)


def test_overlapped_staging_keeps_alive_a_tensor_that_the_caller_lets_go(path):
    with FileSystemAsyncWriter() as writer:
        live = tensors(1)
        writer.warm_up(state_of(live))
        keep_the_stream_busy()
        writer.save(state_of(live), path, overlap_staging=True)
        del live
        torch.zeros(3000, 1000, device=DEVICE)  # The allocator would hand out the same block.
    assert holds(dist_ckpt.load_plain_tensors(path), 1)


def test_the_buffer_is_pinned_until_it_is_released(path):
    for _ in range(2):  # The second buffer may get the first one's address.
        with AsyncCallsQueue() as queue:
            request = dist_ckpt.save(state_of(tensors()), path, async_sharded_save=True)
            memory = request.async_fn.job.snapshot.buffer.memory
            assert torch.frombuffer(memory, dtype=torch.uint8).is_pinned()
            del memory
            queue.schedule_async_request(request)
        assert not buffers()


def test_the_worker_makes_no_cuda_context(path, tmp_path):
    before, file = workers(), tmp_path / "devices"
    with AsyncCallsQueue(persistent=True) as queue:
        request = dist_ckpt.save(state_of(tensors()), path, async_sharded_save=True)
        queue.schedule_async_request(request)
        queue.maybe_finalize_async_calls(blocking=True)
        [worker] = workers(besides=before)
        mapped = Path(f"/proc/{worker.pid}/maps").read_text()
        assert "libcuda" not in mapped and "/dev/nvidia" not in mapped
        # Nor can a user's function that imports torch make one.
        queue.schedule_async_request(
            AsyncRequest(lambda: append(file, torch.cuda.is_available()), (), [])
        )
    assert lines(file) == ["False"]
