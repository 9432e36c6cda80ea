"""Trains under FSDP2, and resumes where it stopped, on any number of processes.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py runs/fsdp2 40
torchrun --standalone --nproc-per-node 3 examples/fsdp2.py runs/fsdp2 80
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import CheckpointManager


def main(folder: str, steps: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    fully_shard(model, mesh=init_device_mesh(device, (size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with CheckpointManager(folder, every_steps=10, keep_last=2) as manager:
        start = manager.restore(state) or 0
        for step in range(start + 1, steps + 1):
            batch = torch.randn(48, 16, generator=torch.Generator().manual_seed(step))
            inputs = batch[rank::size].to(device)
            loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if manager.save(step, state, force=step == steps) and rank == 0:
                print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
