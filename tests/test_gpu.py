"""Tensors on a CUDA device. Skipped without one."""

from pathlib import Path

import pytest
import torch

import dist_ckpt
from dist_ckpt import AsyncCallsQueue, AsyncRequest, FileSystemAsyncWriter
from dist_ckpt.testing.samples import same_bits, values
from tests.async_support import append, buffers, lines, workers
from tests.helpers import whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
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
        "host": values("host", (6, 5), step=step),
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


def test_synchronous_save_and_load(path):
    live, targets, newer = tensors(0), tensors(2), tensors(1)
    keep_the_stream_busy()
    overwrite(live, newer)
    dist_ckpt.save(state_of(live), path)
    assert holds(dist_ckpt.load_plain_tensors(path), 1)

    keep_the_stream_busy()
    overwrite(targets, targets | {"large": torch.zeros_like(targets["large"])})
    loaded = dist_ckpt.load(state_of(targets), path)
    assert holds(targets, 1)
    assert loaded["large"].data_ptr() == targets["large"].data_ptr()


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
            memory = request.async_fn.call.snapshot.buffer.memory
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
