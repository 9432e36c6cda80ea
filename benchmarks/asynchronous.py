"""What a background save costs the trainer, beside one bare copy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contenders import Contender, IsDone
from harness import Results, State, remove, slowest

STEP_ITERATIONS = 200_000  # About 10 ms.
BASELINE_STEPS = 20


def copy_all(targets: list[torch.Tensor], state: State) -> None:
    for target, source in zip(targets, state.tensors.values(), strict=True):
        target.copy_(source, non_blocking=True)
    state.wait()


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


def measure(contenders: dict[str, Contender], state: State, root: Path, rounds: int) -> Results:
    results = Results()
    warm = [
        torch.empty(tensor.shape, pin_memory=tensor.is_cuda) for tensor in state.tensors.values()
    ]
    contenders = {name: own for name, own in contenders.items() if own.has_background}
    folder = root / "asynchronous"
    for number in range(rounds + 1):
        copy_all(warm, state)  # A peer's fork leaves page faults to the next write.
        undisturbed_step()  # So that the copy starts as the saves do, after some training.
        dist.barrier()
        results.add("stall (ms)", "floor", seconds_of(partial(copy_all, warm, state))[0] * 1000)
        for name, contender in contenders.items():
            measure_save(results, name, partial(contender.start, state, folder))
            if number == rounds:  # The peers' loads would take most of the run.
                state.clear()
                contender.load(state, folder)
                state.check()
            remove(folder)
    for contender in contenders.values():
        contender.close()
    return results
