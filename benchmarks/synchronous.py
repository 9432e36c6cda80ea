"""Save, load and resharded load."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import torch.distributed as dist
from contenders import Contender
from harness import Results, State, remove


def drop_from_cache(folder: Path) -> None:
    dist.barrier()
    for file in filter(Path.is_file, folder.rglob("*")):
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def load(contender: Contender, state: State, folder: Path) -> None:
    contender.load(state, folder)
    state.wait()


def measure(
    contenders: dict[str, Contender], rows: State, columns: State, root: Path, rounds: int
) -> Results:
    results, folder = Results(), root / "synchronous"
    for number in range(rounds + 1):
        # A save's time depends on what memory the one before it has freed.
        for name, contender in list(contenders.items())[:: -1 if number % 2 else 1]:
            if name in ("dist_ckpt thread", "dist_ckpt overlap"):
                continue
            results.time("save", name, partial(contender.save, rows, folder))
            loads = {"load": rows, "resharded load": columns, "cold load": rows}
            if not contender.reshards:
                del loads["resharded load"]
            for row, state in {} if name == "DCP tuned" else loads.items():  # It loads as DCP does.
                if row == "cold load":
                    drop_from_cache(folder)
                state.clear()
                results.time(row, name, partial(load, contender, state, folder))
                state.check()
            remove(folder)
    return results
