"""`dist_ckpt.dcp` beside our own calls, on one state of DTensors and plain values.

make bench ARGS="--parts dcp --rounds 9"
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from harness import Results, State, remove

import dist_ckpt
from dist_ckpt import dcp

OWN, DCP = "dist_ckpt", "dist_ckpt.dcp"


def whole_state(state: State, step: int) -> dict[str, Any]:
    """Beside the model: what an optimizer, the trainer and each rank's loader keep."""
    group = {"lr": step / 1000, "betas": (0.9, 0.95), "params": list(state.dcp)}
    loader = {f"dp_rank_{dist.get_rank()}": bytes(1000)}
    return {"model": state.dcp, "param_groups": [group], "step": step, "loader": loader}


def measure(state: State, root: Path, rounds: int) -> Results:
    results, folder = Results(), root / "dcp"
    writer = dist_ckpt.FileSystemAsyncWriter(persistent=False, auto_commit=True)
    calls = {
        OWN: [
            partial(function, checkpoint_dir=folder)
            for function in (dist_ckpt.save, dist_ckpt.load, writer.save)
        ],
        DCP: [
            partial(function, checkpoint_id=folder)
            for function in (dcp.save, dcp.load, dcp.async_save)
        ],
    }
    for number in range(rounds + 1):
        for name in sorted(calls, reverse=bool(number % 2)):
            one_round(results, name, state, folder, *calls[name])
    writer.close()
    return results


def one_round(
    results: Results, name: str, state: State, folder: Path, *calls: Callable[[Any], Any]
) -> None:
    save, load, start = calls
    saved, request = whole_state(state, 7), whole_state(state, 0)
    results.time("save", name, partial(save, saved))
    state.clear()
    returned = []
    results.time("load", name, lambda: returned.append(load(request)))
    state.check()
    if (returned[0] or request)["step"] != saved["step"]:
        raise RuntimeError("The step was loaded wrongly")
    remove(folder)
    began = time.perf_counter()
    pending = start(saved)
    stall = time.perf_counter() - began
    pending.result()
    total = time.perf_counter() - began
    results.add("stall (ms)", name, stall * 1000)
    results.add("time to commit (ms)", name, total * 1000)
    remove(folder)
