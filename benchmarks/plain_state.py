"""Plain tensors beside the same ShardedTensors, in one process.

    make bench ARGS="--parts plain"

The two forms take turns. Times are medians without a round of warm-up. Memory is the most that
any call added to the process's resident memory, so for the stall it is the staging buffer.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from harness import Shapes, resident_mb

import dist_ckpt

FORMS = ("plain", "sharded")


def measured(row: str, work: Callable[[], object]) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident_mb(), time.perf_counter()
    work()
    milliseconds = (time.perf_counter() - start) * 1000
    return {f"{row} (ms)": milliseconds, f"{row}, added memory (MB)": resident_mb("VmHWM") - before}


def stored_mb(folder: Path) -> float:
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values()) / 1e6


def remove(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()  # Or the next call would pay for the deletion.


def one_round(
    state: dict[str, Any], queue: dist_ckpt.AsyncCallsQueue, folder: Path
) -> dict[str, float]:
    def start() -> None:
        request = dist_ckpt.save(state, folder, async_sharded_save=True)
        queue.schedule_async_request(request)

    figures = measured("save", partial(dist_ckpt.save, state, folder))
    figures["stored (MB)"] = stored_mb(folder)
    figures |= measured("load", partial(dist_ckpt.load, state, folder))
    remove(folder)
    began = time.perf_counter()
    figures |= measured("stall", start)
    queue.maybe_finalize_async_calls(blocking=True)
    figures["asynchronous save (ms)"] = (time.perf_counter() - began) * 1000
    remove(folder)
    return figures


def serve(form: str, shapes: Shapes, folder: Path, parent: Connection) -> None:
    """Each form has a process of its own, so that neither reuses what the other allocated."""
    torch.set_num_threads(1)
    model: dict[str, Any] = {key: torch.rand(shape) for key, shape in shapes.items()}
    if form == "sharded":
        model = {key: dist_ckpt.ShardedTensor.from_rank_offsets(key, model[key]) for key in model}
    with dist_ckpt.AsyncCallsQueue(persistent=True) as queue:
        while parent.recv():
            parent.send(one_round({"model": model}, queue, folder))


def compare(shapes: Shapes, root: Path, rounds: int) -> None:
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for form in FORMS:
        pipes[form], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(form, shapes, root / form, theirs)))
        processes[-1].start()
        theirs.close()
    rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    try:
        for _ in range(rounds + 1):
            for form, pipe in pipes.items():
                pipe.send(True)
                for row, value in pipe.recv().items():
                    rows[row][form].append(value)
        for pipe in pipes.values():
            pipe.send(False)
    finally:
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.close()
            process.join()
    megabytes = sum(a * b * 4 for a, b in shapes.values()) / 1e6
    print(f"\n{len(shapes)} tensors, {megabytes:.0f} MB, in one process")
    print(f"  {'':30}{'plain':>10}{'sharded':>10}{'ratio':>8}")
    for row, values in rows.items():
        plain, sharded = (
            max(values[form]) if "MB" in row else statistics.median(values[form][1:])
            for form in FORMS
        )
        ratio = f"{plain / sharded:.2f}" if sharded else ""
        print(f"  {row:30}{plain:10.1f}{sharded:10.1f}{ratio:>8}", flush=True)
