"""The local tier against the shaped bucket of `s3.py`, and `reuse_unchanged` against plain saves.

Two ranks are two hosts, each with a folder on a RAM disk.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import shutil
import socket
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import Results, State, remove
from s3 import S3Server, keep_away_from_aws, serve_proxy
from torch.distributed.device_mesh import init_device_mesh

from dist_ckpt import CheckpointManager

SHAPES = {f"layers.{n}.weight": (1000, 1000) for n in range(100)}


def written_mb() -> float:
    return int(Path("/proc/self/io").read_text().split()[3]) / 1e6


def measure_tier(state: State, url: str, storage: dict[str, Any], ram: Path, rounds: int) -> None:
    results, own = Results(), ram / f"host-{dist.get_rank()}"
    bucket = CheckpointManager(url, keep_last=1, storage_options=storage)
    options = {"storage_options": storage, "every_steps": 10**6, "local_dir": own}
    with bucket, CheckpointManager(url, **options) as tier:

        def restore(name: str, manager: CheckpointManager, step: int) -> None:
            state.clear()
            results.time("restore", name, partial(manager.restore, state.ours, step=step))
            state.check()

        for step in range(1, 2 * rounds + 3, 2):
            for name, manager in {"bucket": bucket, "local": tier}.items():
                results.time(
                    "stall", name, partial(manager.save, step + (manager is tier), state.ours)
                )
                results.time("until committed and copied", name, manager.wait)
            restore("bucket", bucket, step)
            restore("local", tier, step + 1)
            if dist.get_rank() == 1:
                shutil.rmtree(own)
            restore("local, a host lost", tier, step + 1)
    results.print("400 MB, the local tier")


def measure_reuse(state: State, root: Path, rounds: int) -> None:
    results, tensors = Results(), list(state.tensors.values())
    for title, changing in {"99% frozen": tensors[50:51], "all changed": tensors}.items():
        with ExitStack() as stack:
            managers = {
                name: stack.enter_context(
                    CheckpointManager(
                        root / name,
                        asynchronous=False,
                        keep_last=1,
                        reuse_unchanged=name == "reuse",
                    )
                )
                for name in ("plain", "reuse")
            }
            for step in range(6 * rounds + 1):
                torch._foreach_add_(changing, 1)
                for name in sorted(managers, reverse=step % 2 == 1):
                    before = written_mb()
                    results.time(
                        f"{title}: save", name, partial(managers[name].save, step, state.ours)
                    )
                    if step:
                        results.add(f"{title}: written (MB)", name, written_mb() - before)
                    managers[name].wait()
                    os.sync()  # Or the next save would pay for the deletion.
        for name in managers:
            remove(root / name)
    results.print("400 MB, reuse_unchanged")


def run_rank(
    rank: int, port: int, url: str, storage: Any, disk: Path, ram: Path, rounds: int
) -> None:
    torch.set_num_threads(1)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    dist.init_process_group("gloo", rank=rank, world_size=2)
    state = State(SHAPES, init_device_mesh("cpu", (2,)), axis=0)
    measure_tier(state, url, storage, ram, rounds)
    measure_reuse(state, disk, rounds)
    dist.destroy_process_group()


def compare(disk: Path, rounds: int) -> None:
    keep_away_from_aws()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as ram,
        tempfile.TemporaryDirectory(dir=disk) as directory,
        S3Server(directory) as server,
        socket.create_server(("127.0.0.1", 0), backlog=128) as listener,
    ):
        print(f"\nServer: {'MinIO' if server.is_minio else 'moto, too slow to tell anything'}")
        proxy = multiprocessing.get_context("fork").Process(
            target=serve_proxy, args=(listener, server.port), daemon=True
        )
        proxy.start()
        storage = server.options_at(listener.getsockname()[1])
        try:
            arguments = (port, server.url(), storage, disk, Path(ram), rounds)
            torch.multiprocessing.spawn(run_rank, arguments, nprocs=2)
        finally:
            proxy.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="rounds after one of warm-up")
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), parser.parse_args().rounds)
