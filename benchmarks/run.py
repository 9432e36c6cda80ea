"""Runs the benchmarks. docs/performance.md has the method and the figures."""

from __future__ import annotations

import argparse
import json
import os
import socket
import tempfile
from pathlib import Path

import asynchronous
import dcp_interface
import export
import frequent
import megatron_interface
import plain_state
import synchronous
import torch
import torch.distributed as dist
from contenders import CONTENDERS
from harness import Shapes, State, large_shapes, small_shapes
from torch.distributed.device_mesh import init_device_mesh

RANKS = 2
STATES = {"large": large_shapes, "small": small_shapes}
PARTS = ["sync", "async", "dcp", "trainer", "megatron", "plain", "frequent", "export"]


def title_of(shapes: Shapes) -> str:
    return f"{len(shapes)} tensors, {sum(a * b * 4 for a, b in shapes.values()) / 1e6:.0f} MB"


def run_rank(rank: int, port: int, root: Path, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    dist.init_process_group("gloo", rank=rank, world_size=RANKS)
    mesh = init_device_mesh(arguments.device, (RANKS,))
    figures: dict[str, dict[str, dict[str, float]]] = {}
    for size in arguments.states:
        shapes = STATES[size](arguments.times)
        title = title_of(shapes)
        rows = State(shapes, mesh, axis=0)
        for part in arguments.parts:
            if part not in ("sync", "async", "dcp"):  # The others start their own processes.
                continue
            if part == "dcp":
                results = dcp_interface.measure(rows, root, arguments.rounds)
                results.print(f"{title}, {part}")
                results.print_overhead(dcp_interface.DCP, dcp_interface.OWN)
                continue
            contenders = {name: CONTENDERS[name](arguments.device) for name in arguments.contenders}
            if part == "sync":
                columns = State(shapes, mesh, axis=1)
                results = synchronous.measure(contenders, rows, columns, root, arguments.rounds)
            else:
                results = asynchronous.measure(contenders, rows, root, arguments.rounds)
            results.print(f"{title}, {part}")
            figures.setdefault(title, {}).update(results.summary())
    if "trainer" in arguments.parts:
        import trainer_stall  # Late, since transformers is slow to import.

        trainer_stall.compare(root, arguments.rounds, arguments.device)
    # Last, since it changes the Megatron that the other parts measure.
    for size in arguments.states if "megatron" in arguments.parts else ():
        shapes = STATES[size](arguments.times)
        rows, columns = (State(shapes, mesh, axis) for axis in (0, 1))
        megatron_interface.compare(title_of(shapes), rows, columns, root, arguments.rounds)
    if arguments.json and rank == 0:
        Path(arguments.json).write_text(json.dumps(figures, indent=1))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="where to write; by default the temporary directory")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the tensors")
    parser.add_argument("--rounds", type=int, default=3, help="rounds after one of warm-up")
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--times", type=int, default=1, help="multiplies the bytes or the tensors")
    parser.add_argument("--json", help="where to write the medians, for chart.py")
    arguments = parser.parse_args()
    if arguments.device == "cpu" and "dist_ckpt overlap" in arguments.contenders:
        arguments.contenders.remove("dist_ckpt overlap")  # Only a device copies by itself.
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
        torch.multiprocessing.spawn(run_rank, (port, Path(root), arguments), nprocs=RANKS)
        if "plain" in arguments.parts and arguments.device == "cpu":
            for size in arguments.states:
                plain_state.compare(STATES[size](arguments.times), Path(root), arguments.rounds)
        if "frequent" in arguments.parts and arguments.device == "cpu":
            frequent.compare(Path(root), arguments.rounds)
        if "export" in arguments.parts and arguments.device == "cpu":
            export.compare(Path(root), arguments.rounds)


if __name__ == "__main__":
    main()
