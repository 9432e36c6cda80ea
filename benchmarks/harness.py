"""States, timers and tables that the benchmarks share."""

from __future__ import annotations

import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dist_ckpt import ShardedTensor

Shapes = dict[str, tuple[int, int]]


def large_shapes(times: int = 1) -> Shapes:
    """About 1 GB of fp32 in 98 tensors, shaped like a transformer's."""
    shapes = {"embedding": (50304, 768), "head": (50304, 768)}
    layer = {"qkv": (2304, 768), "proj": (768, 768), "up": (3072, 768), "down": (768, 3072)}
    shapes |= {f"layers.{n}.{name}": layer[name] for n in range(24) for name in layer}
    return {key: (rows * times, columns) for key, (rows, columns) in shapes.items()}


def small_shapes(times: int = 1) -> Shapes:
    """3,000 fp32 tensors of 32 KB."""
    return {f"experts.{n}.weight": (64, 128) for n in range(3000 * times)}


class State:
    """This rank's part of every tensor, cut along `axis`, in the forms that both libraries take."""

    def __init__(self, shapes: Shapes, mesh: DeviceMesh, axis: int) -> None:
        self._shapes, self.axis, self.device = shapes, axis, mesh.device_type
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self.tensors = {key: self._expected(n, key) for n, key in enumerate(shapes)}
        self.ours = {
            key: ShardedTensor.from_rank_offsets(key, tensor, (axis, self._rank, self._size))
            for key, tensor in self.tensors.items()
        }
        self.dcp = {
            key: DTensor.from_local(tensor, mesh, [Shard(axis)], run_check=False)
            for key, tensor in self.tensors.items()
        }

    def clear(self) -> None:
        for tensor in self.tensors.values():
            tensor.zero_()
        self.wait()

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def check(self) -> None:
        for number, (key, tensor) in enumerate(self.tensors.items()):
            if not torch.equal(tensor, self._expected(number, key)):
                raise RuntimeError(f"{key} was loaded wrongly")

    def _expected(self, number: int, key: str) -> torch.Tensor:
        indices = [torch.arange(length, dtype=torch.float32) for length in self._shapes[key]]
        indices[self.axis] = indices[self.axis].chunk(self._size)[self._rank]
        return (indices[0][:, None] * 1.37 + indices[1] / 1024 + number).to(self.device)


def slowest(value: float) -> float:
    shared = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        os.sync()  # Or the next contender would pay for the deletion.
    dist.barrier()


def resident_mb(field: str = "VmRSS", process: int | str = "self") -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def read_mb() -> float:
    """What this process has asked the system to read, from the cache or not."""
    return int(Path("/proc/self/io").read_text().split()[1]) / 1e6


class Results:
    """Figures by row and contender. Each is that of the worst rank."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, row: str, contender: str, value: float) -> None:
        self._rows[row][contender].append(slowest(value))

    def time(self, row: str, contender: str, work: Callable[[], object]) -> None:
        """Record how long `work` takes, and how far it raises the resident memory."""
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, read_before = resident_mb(), read_mb()
        dist.barrier()
        start = time.perf_counter()
        work()
        self.add(f"{row} (ms)", contender, (time.perf_counter() - start) * 1000)
        self.add(f"{row}, added memory (MB)", contender, resident_mb("VmHWM") - before)
        if "load" in row:
            self.add(f"{row}, read (MB)", contender, read_mb() - read_before)

    def summary(
        self, choose: Callable[[list[float]], float] = statistics.median
    ) -> dict[str, dict[str, float]]:
        return {
            row: {name: choose(values[1:] or values) for name, values in own.items()}
            for row, own in self._rows.items()
        }

    def print_overhead(self, contender: str, base: str) -> None:
        """The fastest rounds show a small overhead best: no full collection has hit them."""
        medians, fastest = self.summary(), self.summary(min)
        for row in (row for row in medians if row.endswith("(ms)") and dist.get_rank() == 0):
            if medians[row].keys() >= {contender, base}:
                ratios = (own[row][contender] / own[row][base] for own in (medians, fastest))
                cells = "{:.2f} by medians, {:.2f} by the fastest rounds".format(*ratios)
                print(f"  {row[:-5] + ', ratio':38}{cells}", flush=True)

    def print(self, title: str) -> None:
        """Times are the median and range without the warm-up round; memory is the most of any."""
        if dist.get_rank() != 0:
            return
        print(f"\n{title}")
        for row, contenders in self._rows.items():
            cells = []
            for name, values in contenders.items():
                steady = values[1:] or values
                figures = (statistics.median(steady), min(steady), max(steady))
                spread = "{} ({} to {})".format(*(f"{float(f'{x:.4g}'):g}" for x in figures))
                cells.append(f"{name} {f'{max(values):.0f}' if 'MB' in row else spread}")
            print(f"  {row + '  ':38}{'   '.join(cells)}", flush=True)
