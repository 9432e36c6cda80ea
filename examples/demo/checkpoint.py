"""Saves and restores the model and Adam. This is all that the demo needs of dist_ckpt."""

import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from model import LAYERS, Stage
from parallel import Layout
from torch import Tensor
from torch.optim import Adam

from dist_ckpt import (
    CheckpointStats,
    FileSystemAsyncWriter,
    ShardedTensor,
    ShardedTensorFactory,
    dist_checkpointing,
    get_param_id_to_sharded_param_map,
    optim_state_to_sharding_state,
)

# The axis along which tensor parallelism cuts a parameter. All others are replicated.
TP_AXIS = {
    "embedding.weight": 0,
    "layers.qkv.weight": 0,
    "layers.qkv.bias": 0,
    "layers.attention_out.weight": 1,
    "layers.mlp_in.weight": 0,
    "layers.mlp_in.bias": 0,
    "layers.mlp_out.weight": 1,
}


def describe(name: str, parameter: Tensor, layout: Layout) -> ShardedTensor | ShardedTensorFactory:
    """Say where one of this rank's parameters lies in the whole model."""
    key, offsets = name, []
    if name.startswith("layers."):
        # All layers share a key and are stacked on a prepended axis, which the stages divide.
        _, layer, rest = name.split(".", 2)
        key, offsets = f"layers.{rest}", [(0, int(layer), LAYERS)]
    prepended = len(offsets)
    if key in TP_AXIS:
        offsets.append((prepended + TP_AXIS[key], layout.tp_rank, layout.tp))
    # Exactly one of the ranks that hold the same values must have replica_id 0.
    replica_id = 0 if key in TP_AXIS else layout.tp_rank

    def shard(key: str, data: Tensor, replica_id: int) -> ShardedTensor:
        return ShardedTensor.from_rank_offsets(
            key, data, *offsets, replica_id=replica_id, prepend_axis_num=prepended
        )

    def split_qkv(key: str, data: Tensor, replica_id: int, _: slice | None) -> list[ShardedTensor]:
        # Use the arguments, not the parameter: Adam's moments pass through here too.
        parts = zip("qkv", data.chunk(3), strict=True)
        return [shard(f"{key}.{letter}", part, replica_id) for letter, part in parts]

    if key.startswith("layers.qkv."):
        # Stored fused, the order of the rows would depend on the number of ranks.
        return ShardedTensorFactory(key, parameter, split_qkv, torch.cat, replica_id)
    return shard(key, parameter, replica_id)


def sharded_state(model: Stage, optimizer: Adam) -> dict[str, Any]:
    """The same description serves to save and to load."""
    weights = {name: describe(name, p, model.layout) for name, p in model.named_parameters()}
    adam = optimizer.state_dict()
    # Adam's step has no shape to shard. It is equal for all parameters, so one plain value will do.
    step = int(adam["state"][0]["step"])
    leaves = get_param_id_to_sharded_param_map(weights, model.parameters())
    optim_state_to_sharding_state(adam, leaves, exclude_keys=("step",))
    return {"model": weights, "optimizer": adam, "step": step}


def open_writer() -> FileSystemAsyncWriter:
    """Its worker process writes while training goes on. `poll` commits what has been written."""

    def report(stats: CheckpointStats) -> None:
        if stats.rank == 0:
            writing, committing = stats.writing_seconds * 1000, stats.committing_seconds * 1000
            print(f"  written in the background in {writing:.1f} ms", end=", ")
            print(f"then committed in {committing:.1f} ms", flush=True)

    return FileSystemAsyncWriter(on_stats=report)


def warm_up(writer: FileSystemAsyncWriter, model: Stage, optimizer: Adam) -> None:
    """Start the worker, plan, and allocate the buffer, so that the save need not."""
    writer.warm_up(sharded_state(model, optimizer))


def save(writer: FileSystemAsyncWriter, model: Stage, optimizer: Adam, directory: Path) -> None:
    """Returns once the values are copied, after which training may change them."""
    state = sharded_state(model, optimizer)
    dist.barrier()  # Only for the measurement: waiting for a slower stage is not the save's cost.
    start = time.perf_counter()
    writer.save(state, directory)
    if dist.get_rank() == 0:
        stall = (time.perf_counter() - start) * 1000
        print(f"  the save stalled training for {stall:.1f} ms", flush=True)


def restore(model: Stage, optimizer: Adam, directory: Path) -> int:
    """Load a checkpoint of any layout, and return how many steps it had trained."""
    # Adam allocates its moments in its first step, and there must be tensors to load into.
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()

    # The weights are filled in place. The result adds the plain values, such as the learning rate.
    loaded = dist_checkpointing.load(sharded_state(model, optimizer), directory)
    for state in loaded["optimizer"]["state"].values():
        state["step"] = torch.tensor(float(loaded["step"]))
    optimizer.load_state_dict(loaded["optimizer"])
    return loaded["step"]
