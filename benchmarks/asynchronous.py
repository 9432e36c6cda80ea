"""What a background save costs the trainer, beside PyTorch DCP and beside one bare copy."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import Results, State, remove, slowest
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import dist_ckpt

IsDone = Callable[[], bool]

STEP_ITERATIONS = 200_000  # About 10 ms.
BASELINE_STEPS = 20

logging.disable(logging.INFO)  # On import, so that DCP's checkpoint process is quiet too.


class Ours:
    def __init__(self, state: State, *, persistent: bool) -> None:
        self._state = state
        self._writer = dist_ckpt.FileSystemAsyncWriter(persistent=persistent)

    def start(self, folder: Path) -> IsDone:
        return self._writer.save(self._state.ours, folder).done

    def load(self, folder: Path) -> None:
        dist_ckpt.load(self._state.ours, folder)

    def close(self) -> None:
        self._writer.close()


class Dcp:
    """Tuned, it has a checkpoint process, reused shared memory and cached plans."""

    def __init__(self, state: State, *, tuned: bool) -> None:
        self._state = state
        # Its background thread makes collectives, which must not mix with the trainer's.
        self._options: dict[str, Any] = {"process_group": dist.new_group(backend="gloo")}
        if tuned:
            staging = StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=True,
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
            self._options |= {
                "async_checkpointer_type": AsyncCheckpointerType.PROCESS,
                "async_stager": DefaultStager(staging),
                "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
            }

    def start(self, folder: Path) -> IsDone:
        future = dcp.async_save(self._state.dcp, checkpoint_id=folder, **self._options)
        return partial(_has_succeeded, future)

    def load(self, folder: Path) -> None:
        dcp.load(self._state.dcp, checkpoint_id=folder)

    def close(self) -> None:
        if stager := self._options.get("async_stager"):
            stager.close()


def _has_succeeded(future: Future[Any]) -> bool:
    if not future.done():
        return False
    future.result()
    return True


def copy_all(targets: list[torch.Tensor], state: State) -> None:
    for target, source in zip(targets, state.tensors.values(), strict=True):
        target.copy_(source)


def seconds_of(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def train_step() -> None:
    """Pure Python, the worst case for a writer that shares the GIL."""
    total = 0
    for number in range(STEP_ITERATIONS):
        total += number & 7


def train_until(is_done: IsDone) -> tuple[float, list[float]]:
    """Step and poll until all ranks are done. Returns the time that took, and that of each poll."""
    polls, start = [], time.perf_counter()
    while True:
        train_step()
        seconds, done = seconds_of(is_done)
        polls.append(seconds)
        if not slowest(not done):  # It keeps the ranks in step, as gradients would.
            return time.perf_counter() - start, polls


def undisturbed_step() -> float:
    answers = iter([False] * (BASELINE_STEPS - 1) + [True])
    dist.barrier()
    return train_until(partial(next, answers))[0] / BASELINE_STEPS


def measure_save(results: Results, name: str, start: Callable[[], IsDone]) -> None:
    step = undisturbed_step()
    dist.barrier()
    stall, is_done = seconds_of(start)
    elapsed, polls = train_until(is_done)
    *waiting, finalizing = polls
    expected = step * len(polls)
    results.add("stall (ms)", name, stall * 1000)
    results.add("finalization blocks (ms)", name, finalizing * 1000)
    results.add("poll while writing (ms)", name, statistics.median(waiting or [0]) * 1000)
    results.add("loop slowdown while writing (x)", name, (elapsed - finalizing) / expected)
    results.add("training time lost in all (ms)", name, (stall + elapsed - expected) * 1000)
    results.add("time to commit (ms)", name, (stall + elapsed) * 1000)


def measure(state: State, root: Path, rounds: int) -> Results:
    results = Results()
    warm = [tensor.clone() for tensor in state.tensors.values()]
    contenders: dict[str, Ours | Dcp] = {
        "dist_ckpt process": Ours(state, persistent=True),
        "dist_ckpt thread": Ours(state, persistent=False),
        "DCP tuned": Dcp(state, tuned=True),
        "DCP": Dcp(state, tuned=False),
    }
    folder = root / "asynchronous"
    for _ in range(rounds + 1):
        undisturbed_step()  # So that the copy starts as the saves do, after some training.
        dist.barrier()
        results.add("stall (ms)", "floor", seconds_of(partial(copy_all, warm, state))[0] * 1000)
        for name, contender in contenders.items():
            measure_save(results, name, partial(contender.start, folder))
            state.clear()
            contender.load(folder)
            state.check()
            remove(folder)
    for contender in contenders.values():
        contender.close()
    return results
