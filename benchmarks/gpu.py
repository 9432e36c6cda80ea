"""One GPU and a RAM disk: saves and loads beside their floors, and what a save costs training."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import dist_ckpt

# The number of bf16 tensors, and the elements of each.
STATES = {"8 GB": (81, 49_400_000), "3.1 GB": (6000, 1 << 18), "98 MB": (3000, 1 << 14)}
FLOOR_THREADS, SLAB = 8, 8 << 20


def wait(device: str) -> None:
    torch.get_device_module(device).synchronize()


def milliseconds(work: Callable[[], object], device: str) -> float:
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return 1000 * (time.perf_counter() - start)


def floor(flat: torch.Tensor, folder: Path, *, save: bool) -> None:
    """All bytes as one tensor, through a slab for each thread, without a format or checksums."""

    def move(number: int, share: torch.Tensor) -> None:
        slab = torch.empty(SLAB, dtype=torch.uint8, pin_memory=flat.is_cuda)
        with (
            torch.cuda.stream(torch.cuda.Stream()) if flat.is_cuda else nullcontext(),
            open(folder / f"floor-{number}", "wb" if save else "rb", buffering=0) as file,
        ):
            for part in share.split(SLAB):
                if save:
                    file.write(slab[: len(part)].copy_(part).numpy())
                else:
                    file.readinto(slab[: len(part)].numpy())
                    part.copy_(slab[: len(part)])
            os.fsync(file.fileno())

    with ThreadPoolExecutor(FLOOR_THREADS) as pool:
        list(pool.map(move, range(FLOOR_THREADS), flat.view(torch.uint8).chunk(FLOOR_THREADS)))


def measure_state(title: str, root: Path, arguments: argparse.Namespace) -> None:
    device, (count, length) = arguments.device, STATES[title]
    flat = torch.randn(count * (length // arguments.shrink), device=device, dtype=torch.bfloat16)
    expected = flat.clone()
    tensors = {f"layers.{n}.weight": part for n, part in enumerate(flat.chunk(count))}
    state = {k: dist_ckpt.ShardedTensor.from_rank_offsets(k, own) for k, own in tensors.items()}
    save_file({key: own.clone() for key, own in tensors.items()}, file := root / "m.safetensors")
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, work: Callable[[], object], *, loads: bool = False) -> None:
        if loads:
            flat.zero_()
        times[name].append(milliseconds(work, device))
        if not torch.equal(flat, expected):
            raise RuntimeError(f"{name} gave wrong values")

    with dist_ckpt.FileSystemAsyncWriter() as writer:
        for _ in range(arguments.rounds + 1):
            (folder := root / "round").mkdir()
            timed("floor's save", partial(floor, flat, folder, save=True))
            timed("floor's load", partial(floor, flat, folder, save=False), loads=True)
            for name, blocking in {"": False, ", blocking copies": True}.items():
                options = {"checkpoint_dir": folder / str(blocking), "blocking_copies": blocking}
                timed(f"save{name}", partial(dist_ckpt.save, state, **options))
                timed(f"load{name}", partial(dist_ckpt.load, state, **options), loads=True)
            timed("safetensors' load", partial(load_file, file, device))
            timed("our load of that file", partial(dist_ckpt.load, state, file), loads=True)
            for name, overlap in {"stall": False, "stall with overlap": True}.items():
                start = time.perf_counter()
                writer.save(state, folder / name, overlap_staging=overlap)
                times[name].append(1000 * (time.perf_counter() - start))
                writer.wait()
            shutil.rmtree(folder)
    file.unlink()
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    print(f"\n{title} in {count} tensors, in ms")
    for name, median in medians.items():
        least = medians.get(f"floor's {name}")
        print(
            f"  {name:26}{median:8.1f}" + (f"  {least / median:.0%} of the floor" if least else "")
        )


def measure_training(root: Path, arguments: argparse.Namespace) -> None:
    """0.75B parameters with AdamW, which is 9 GB of state."""
    device, width = arguments.device, 2048 // arguments.shrink
    layer = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True, device=device)
    model = torch.nn.TransformerEncoder(layer, 15, enable_nested_tensor=False)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-5)}
    batch = torch.randn(8, width // 2, width, device=device)

    def steps(reads_loss: bool, save: Callable[[], object] = bool, after: int = 0) -> None:
        for done in range(3):
            if done == after:
                save()
            with torch.autocast(device, torch.bfloat16):
                loss = model(batch).square().mean()
            if reads_loss:
                loss.item()
            loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()

    options: dict[str, dict[str, Any]] = {
        "default": {},
        "overlap_staging": {"overlap_staging": True},
    }
    options["device_memory_budget"] = {"device_memory_budget": 10 << 30}
    print("\nTraining lost to a manager's save, in ms")
    print(f"  {'':36}{'first':>8}{'idle GPU':>10}{'in loop':>10}{'a step':>8}")
    for name, option in options.items():
        for reads_loss in (False, True):
            train = partial(steps, reads_loss)
            calm = statistics.median(milliseconds(train, device) for _ in range(4))
            with dist_ckpt.CheckpointManager(
                root / name, every_steps=2, keep_last=1, **option
            ) as run:
                # The buffer is made during these steps, which count towards the first save.
                early = [milliseconds(partial(train, partial(run.save, 1, state)), device)]
                early += [milliseconds(train, device) for _ in range(8)]
                lost = []
                for number in range(2 * arguments.rounds + 1):
                    # After a step the GPU still has work queued, which hides our Python.
                    work = partial(train, partial(run.save, 2 * number + 2, state), number % 2)
                    lost.append(milliseconds(work, device) - calm)
                    run.wait()
            shutil.rmtree(root / name)
            first, loop = lost[0] + sum(early) - calm * len(early), ", loss.item()" * reads_loss
            idle, busy = statistics.median(lost[2::2]), statistics.median(lost[1::2])
            print(f"  {name + loop:36}{first:8.0f}{idle:10.0f}{busy:10.0f}{calm / 3:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="it needs 50 GB")
    parser.add_argument(
        "--device", default="cuda", help="cpu, with --shrink, only tries the script"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divides the tensors' sizes")
    parser.add_argument("--rounds", type=int, default=3, help="rounds after one of warm-up")
    parser.add_argument(
        "--parts", nargs="+", choices=(parts := [*STATES, "training"]), default=parts
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
        for part in arguments.parts:
            if part in STATES:
                measure_state(part, Path(root), arguments)
            else:
                measure_training(Path(root), arguments)


if __name__ == "__main__":
    main()
