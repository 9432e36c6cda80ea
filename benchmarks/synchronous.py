"""Save and load, beside PyTorch DCP and beside bare file I/O."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import Results, State, remove

import dist_ckpt


def bare_write(state: State, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with open(folder / str(dist.get_rank()), "wb", buffering=0) as file:
        for tensor in state.tensors.values():
            file.write(tensor.numpy())
        os.fsync(file.fileno())


def bare_read(state: State, folder: Path) -> None:
    with open(folder / str(dist.get_rank()), "rb", buffering=0) as file:
        for tensor in state.tensors.values():
            file.readinto(tensor.numpy())


SAVES = {
    "floor": bare_write,
    "dist_ckpt": lambda state, folder: dist_ckpt.save(state.ours, folder),
    "DCP": lambda state, folder: dcp.save(state.dcp, checkpoint_id=folder),
}
LOADS = {
    "floor": bare_read,
    "dist_ckpt": lambda state, folder: dist_ckpt.load(state.ours, folder),
    "DCP": lambda state, folder: dcp.load(state.dcp, checkpoint_id=folder),
}


def measure(rows: State, columns: State, root: Path, rounds: int) -> Results:
    results = Results()
    for _ in range(rounds + 1):
        for name in SAVES:
            folder = root / name
            results.time("save", name, partial(SAVES[name], rows, folder))
            for row, state in [("load", rows), ("resharded load", columns)]:
                if name != "floor" or state is rows:
                    state.clear()
                    results.time(row, name, partial(LOADS[name], state, folder))
                    state.check()
            remove(folder)
    return results
