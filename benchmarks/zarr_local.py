"""The zarr strategy beside torch_dist and bare tensorstore, on two ranks and a local disk."""

from __future__ import annotations

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import tensorstore
import torch
import torch.distributed as dist
from harness import Results, State, large_shapes, remove, small_shapes
from torch.distributed.device_mesh import init_device_mesh

import dist_ckpt
from dist_ckpt.strategies.zarr import ZarrSaveShardedStrategy

RANKS = 2
STATES = {"large": large_shapes, "small": small_shapes}


def write_with_tensorstore(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """The easiest case: each rank has whole tensors, and each is one chunk. It syncs its files."""
    context, arrays = tensorstore.Context(), []
    for key, tensor in tensors.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder / key)}}
        form = {"shape": tensor.shape, "dtype": tensorstore.float32, "context": context}
        layout = tensorstore.ChunkLayout(chunk_shape=tensor.shape)
        arrays.append(tensorstore.open(spec, create=True, chunk_layout=layout, **form))
    writes = [
        array.result().write(tensor.numpy(), can_reference_source_data_indefinitely=True)
        for array, tensor in zip(arrays, tensors.values(), strict=True)
    ]
    for write in writes:
        write.result()


def run_rank(rank: int, root: Path, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{root}/meeting", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    strategies = {"torch_dist": "torch_dist", "zarr": "zarr"}
    if arguments.zstd:
        strategies["zarr+zstd"] = ZarrSaveShardedStrategy(zstd_level=arguments.zstd)
    for name in arguments.states:
        shapes = STATES[name]()
        rows, columns = State(shapes, mesh, axis=0), State(shapes, mesh, axis=1)
        results, folder = Results(), root / "checkpoint"
        whole = {key: torch.rand(shapes[key]) for key in list(shapes)[rank::RANKS]}
        for _ in range(arguments.rounds + 1):
            results.time("save", "tensorstore", partial(write_with_tensorstore, whole, folder))
            remove(folder)
            for contender, strategy in strategies.items():
                results.time(
                    "save", contender, partial(dist_ckpt.save, rows.ours, folder, strategy)
                )
                for row, state in [("load", rows), ("resharded load", columns)]:
                    state.clear()
                    results.time(row, contender, partial(dist_ckpt.load, state.ours, folder))
                    state.check()
                remove(folder)
        megabytes = sum(a * b * 4 for a, b in shapes.values()) / 1e6
        results.print(f"{len(shapes)} tensors, {megabytes:.0f} MB")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="where to write; by default the temporary directory")
    parser.add_argument("--rounds", type=int, default=5, help="rounds after one of warm-up")
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--zstd", type=int, metavar="LEVEL", help="also measure with compression")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
        torch.multiprocessing.spawn(run_rank, (Path(root), arguments), nprocs=RANKS)


if __name__ == "__main__":
    main()
