"""The states that the frozen checkpoints under `tests/data/format_1_*` hold.

Every value is exact in binary and set by hand, so that no kernel or release of torch changes it.
"""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.data import DataLoader

from dist_ckpt import PerRank
from tests.support.subclasses import Flattening


def ramp(shape, start):
    return (torch.arange(float(torch.Size(shape).numel())).view(shape) + start) / 8


def network():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(5, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 5)}
    )
    model["head"].weight = model["embed"].weight
    return model


def fill(model, optimizer, step):
    """Gives both the values of `step`."""
    for number, tensor in enumerate([*model.parameters(), *model.buffers()]):
        tensor.detach().copy_(ramp(tensor.shape, 100 * step + number))
    for number, parameter in enumerate(model.parameters()):
        optimizer.state[parameter] = {
            "step": torch.tensor(float(step)),
            "exp_avg": ramp(parameter.shape, number + step),
            "exp_avg_sq": ramp(parameter.shape, 2 * number + step),
        }
    optimizer.param_groups[0]["lr"] = 2.0**-step


def run_state(rank, step):
    """For a manager's run on two ranks. Step 0 stands for a fresh start."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if step:
        fill(model, optimizer, step)
        schedule.last_epoch = step
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "position": PerRank(step * (10 + rank)),
        "best": {"weight": ramp((2, 3), step), "loss": step / 4},
    }


def nested_state(mesh, start):
    """DTensors in plain dicts and lists, and within an optimizer's state unless `start` is 0."""

    def spread(number, placement):
        return distribute_tensor(ramp((5, 2), start * number), mesh, [placement])

    weight = nn.Parameter(spread(1, Shard(0)))
    optimizer = torch.optim.SGD([("w", weight)])
    if start:
        past = [spread(2, Shard(0)), spread(3, Shard(0))]
        optimizer.state[weight] = {"past": past, "inner": {"m": spread(4, Shard(0)), "n": start}}
    return {
        "a": {"rows": spread(5, Shard(0)), "b": {"columns": spread(6, Shard(1)), "n": start}},
        "list": [spread(7, Replicate()), {"w": weight, "plain": ramp((3,), start)}],
        "optimizer": optimizer,
    }


def noted_state(rank, start):
    """What needs notes: a tie, a subclass, a key of one rank."""
    model = network()
    model["head"].register_buffer("coded", Flattening(ramp((2, 4), start).mul(8).char(), start / 2))
    optimizer = torch.optim.AdamW(model.parameters())
    for number, parameter in enumerate(model.parameters()):
        parameter.detach().copy_(ramp(parameter.shape, start * (1 + number)))
    state = {"model": model, "optimizer": optimizer, "table": ramp((40, 8), start)}
    return state | ({"only_here": start} if rank == 1 else {})


class Module(pl.LightningModule):
    """Its steps change nothing. With `step`, training starts by taking that step's values."""

    def __init__(self, step=0):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def on_train_start(self):
        if self.hparams.step:
            fill(self.net, self.trainer.optimizers[0], self.hparams.step)

    def training_step(self, batch):
        return None

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return DataLoader(range(2))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = {"net.head.bias": ramp((5,), 7), "count": 3}
