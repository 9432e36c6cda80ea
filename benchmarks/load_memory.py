"""The node's peak memory while four ranks load, all at once and one at a time.

    python benchmarks/load_memory.py [--megabytes 256] [--ranks 4] [--folder DIR]

Every rank loads the whole state into tensors that it already has. The figure is the highest sum of
the ranks' resident memory, sampled about every millisecond, less that sum before the load. The
page cache is not counted. Linux only.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

import dist_ckpt

TENSORS = 8
DEADLINE_SECONDS = 300
# The file, and who reads it: dist_ckpt with this `ranks_at_once`, or torch.load.
CASES = [
    ("common state", None),
    ("common state", 1),
    ("torch.save file", None),
    ("torch.save file", 1),
    ("torch.save file", "torch.load"),
]


def state_of(megabytes: int, first_value: int) -> dict[str, torch.Tensor]:
    size = (megabytes << 20) // 4 // TENSORS
    return {f"w{n}": torch.full((size,), float(first_value + n)) for n in range(TENSORS)}


def load(state: dict[str, torch.Tensor], path: Path, how: int | str | None) -> None:
    if how == "torch.load":
        for key, tensor in torch.load(path).items():
            state[key].copy_(tensor)
        dist.barrier()
    else:
        dist_ckpt.load(state, path, ranks_at_once=how)


def serve(rank: int, options: argparse.Namespace, folder: Path, parent: Connection) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=options.ranks,
        timeout=timedelta(seconds=DEADLINE_SECONDS),
    )
    state = state_of(options.megabytes, 0)
    while case := parent.recv():
        name, how = case
        for tensor in state.values():
            tensor.zero_()
        parent.send("ready")
        parent.recv()
        load(state, folder / name, how)
        parent.send("loaded")
        parent.recv()
        for value, tensor in enumerate(state.values(), 1):
            if not tensor.min() == tensor.max() == value:
                raise RuntimeError(f"Rank {rank} got wrong values from the {name}")
        parent.send("checked")
    dist.destroy_process_group()


def resident_megabytes(pids: list[int]) -> float:
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure(ranks: list[Connection], pids: list[int], case: object) -> tuple[float, float]:
    def step(message: object) -> float:
        """The peak until every rank has answered."""
        peak = 0.0
        for rank in ranks:
            rank.send(message)
        for rank in ranks:
            while not rank.poll(0.001):
                peak = max(peak, resident_megabytes(pids))
            rank.recv()
        return max(peak, resident_megabytes(pids))

    step(case)
    before, start = resident_megabytes(pids), time.perf_counter()
    added, seconds = step("load") - before, time.perf_counter() - start
    step("check")
    return added, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=256, help="the size of the state")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--folder", help="where the files go; by default a temporary folder")
    options = parser.parse_args()
    # Otherwise glibc may keep what one case has freed, and hide the next one's needs in it.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "dist_ckpt.dist_checkpointing"])
    with tempfile.TemporaryDirectory(prefix="dist_ckpt-", dir=options.folder) as name:
        folder = Path(name).resolve()
        dist_ckpt.save(state_of(options.megabytes, 1), folder / "common state")
        torch.save(state_of(options.megabytes, 1), folder / "torch.save file")
        ranks, processes = [], []
        for rank in range(options.ranks):
            ours, theirs = context.Pipe()
            arguments = (rank, options, folder, theirs)
            processes.append(context.Process(target=serve, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            ranks.append(ours)
        print(f"{options.ranks} ranks, each loading {options.megabytes} MiB\n")
        print("| Source | Reader | Added peak memory | Time |\n|---|---|--:|--:|")
        for source, how in CASES:
            added, seconds = measure(ranks, [process.pid for process in processes], (source, how))
            reader = how if how == "torch.load" else f"ranks_at_once={how}"
            print(f"| {source} | `{reader}` | {added:.0f} MiB | {seconds:.2f} s |", flush=True)
        for rank in ranks:
            rank.send(None)
        for process in processes:
            process.join()


if __name__ == "__main__":
    main()
