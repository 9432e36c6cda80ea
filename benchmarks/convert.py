"""Converts a large checkpoint within a memory limit, against a durable copy of its files.

    python benchmarks/convert.py [--gigabytes 4] [--memory 256MB] [--rounds 3] [--dir DIR]

It needs Linux, and twice the checkpoint's size on the disk. Each run has a new process, which
times itself once torch is imported.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import dist_ckpt
from dist_ckpt import Box, StreamedTensor
from dist_ckpt.tools import convert, diff, reshard, verify

WIDTH = 4096
MOST_ADDED_MB, MOST_TIMES_COPY = 400, 1.5


def make_source(path: Path, gigabytes: float) -> None:
    """fp32, in two parts: a quarter in one tensor, and the rest in matrices and small vectors."""
    rows = int(gigabytes * 1e9 / 4 / WIDTH / 8) * 2
    shapes: dict[str, tuple[int, ...]] = {"embedding": (rows, WIDTH)}
    for number in range(3 * rows // 2048):
        shapes[f"layers.{number}.weight"] = (2048, WIDTH)
        shapes |= {f"layers.{number}.vector{n}": (WIDTH,) for n in range(4)}
    leaves = [
        StreamedTensor(key, torch.float32, shape, box, lambda _, out: out.uniform_())
        for key, shape in shapes.items()
        for box in Box.whole(shape).split(torch.Size(shape).numel() // 2)
    ]
    dist_ckpt.save({"model": leaves, "step": 1}, path)


def copy_durably(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination)
    for entry in [*destination.rglob("*"), destination]:
        descriptor = os.open(entry, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def resident_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most memory above the idle process."""
    # A virtual machine gives freed memory back to its host, after which it is several times slower
    # to fill. Without the pause, a run's time would depend on what the run before it has freed.
    time.sleep(10)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    idle, start = resident_mb("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - start, resident_mb("VmHWM") - idle


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def command_seconds(*arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "dist_ckpt.tools", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def print_against_copy(results: dict[str, list[tuple[float, float]]]) -> None:
    print(f"Targets: {MOST_TIMES_COPY} times the copy, {MOST_ADDED_MB} MB above the idle process")
    copy_seconds = statistics.median(seconds for seconds, _ in results["durable copy"])
    for name, figures in results.items():
        times, added = zip(*figures, strict=True)
        median = statistics.median(times)
        print(
            f"  {name:26}{median:6.2f} s ({min(times):.2f}-{max(times):.2f})"
            f"{median / copy_seconds:7.2f} x copy{max(added):6.0f} MB"
        )


def run(folder: Path, gigabytes: float, memory: str, rounds: int) -> None:
    source, out = folder / "source", folder / "out"
    make_source(source, gigabytes)
    cases: dict[str, Callable[[], object]] = {"durable copy": partial(copy_durably, source, out)}
    for target in ("torch_dist", "zarr", "safetensors", "torch"):
        cases[f"convert --to {target}"] = partial(convert, source, out, target, memory=memory)
    cases["reshard --shards 8"] = partial(reshard, source, out, shards=8, memory=memory)
    cases["verify"] = partial(verify, source, memory=memory)
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for number in range(rounds):
        for name, work in cases.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results[name].append(pool.apply(measure, (work,)))
            if number == 0 and out.exists() and not diff(source, out, exclude="step").equal:
                raise RuntimeError(f"{name} changed the values")
            remove(out)

    nbytes = sum(file.stat().st_size for file in source.rglob("*") if file.is_file())
    print(f"{nbytes / 1e9:.2f} GB in the page cache, --memory {memory}, median of {rounds} rounds")
    print_against_copy(results)
    print(f"  {'dist-ckpt --help':26}{command_seconds('--help'):6.2f} s")
    starting = command_seconds("inspect", str(source))
    print(f"  {'dist-ckpt inspect':26}{starting:6.2f} s, mostly the start that every command adds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--memory", default="256MB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", help="a folder on the disk to be measured")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        run(Path(folder), arguments.gigabytes, arguments.memory, arguments.rounds)


if __name__ == "__main__":
    main()
