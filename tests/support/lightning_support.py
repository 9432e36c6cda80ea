"""A small LightningModule, and Trainers that run in the ranks of `ranks.py` or alone."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch import strategies as stock
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from dist_ckpt import lightning as ours

STEPS_PER_EPOCH = 2


class RunningRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Model(pl.LightningModule):
    """Every world size computes the same steps. It has tied, unused and uneven parameters."""

    def __init__(self, seed=0, scores=(), notes=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(11, 64)
        self.up, self.down = nn.Linear(64, 100), nn.Linear(100, 64)
        self.head = nn.Linear(64, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Parameter(torch.randn(5, 3), requires_grad=False)
        self.register_buffer("seen", torch.tensor(seed))

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is None or isinstance(self.up.weight, DTensor):
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(self, mesh["tensor_parallel"], plan)
        else:
            for part in (self.up, self.down, self):
                fully_shard(part, mesh=mesh["data_parallel"])

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embedding(tokens)).tanh()))

    def loss(self, tokens):
        return nn.functional.cross_entropy(self(tokens), (tokens + 1) % 11)

    def training_step(self, tokens):
        self.seen += 1
        share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return self.loss(tokens[share["rank"] :: share["num_replicas"]])

    def validation_step(self, tokens):
        self.loss(tokens)
        scores = self.hparams.scores
        score = scores[self.current_epoch] if scores else -self.current_epoch
        self.log("score", score + self.global_rank / 8, batch_size=1)  # Not synchronized.

    def test_step(self, tokens):
        self.loss(tokens)

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1]},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]

    def train_dataloader(self):
        return DataLoader(torch.arange(6 * STEPS_PER_EPOCH) % 11, batch_size=6)

    def val_dataloader(self):
        return DataLoader(torch.arange(6), batch_size=6)

    test_dataloader = val_dataloader


def trainer_for(
    kind, epochs, *callbacks, is_stock=False, plugins=(), settings=None, device="cpu", **io_options
):
    """`kind` is "single", "ddp", "tp", "fsdp", or for Lightning's own "fsdp to file"."""
    size, source = 1 if kind == "single" else dist.get_world_size(), stock if is_stock else ours
    plugins = list(plugins)
    if not is_stock:
        plugins.append(ours.DistCheckpointIO(**{"persistent": False, "timeout": 60} | io_options))
    if kind == "single":
        strategy = source.SingleDeviceStrategy(device if device == "cpu" else f"{device}:0")
    else:
        plugins.append(RunningRanks())
        shape = (1, size) if kind == "tp" else (size, 1, kind == "fsdp")
        strategy = source.DDPStrategy() if kind == "ddp" else source.ModelParallelStrategy(*shape)
    return pl.Trainer(
        accelerator=device,
        devices=size,
        strategy=strategy,
        plugins=plugins,
        max_epochs=epochs,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        **{"logger": False} | (settings or {}),
    )


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights_of(module):
    return {name: whole(tensor) for name, tensor in module.state_dict().items()}


def state_of(trainer):
    """All that training changes, by name."""
    module, [optimizer] = trainer.lightning_module, trainer.optimizers
    weights = weights_of(module)
    moments = {
        f"{name}/{kind}": whole(value)
        for name, parameter in module.named_parameters()
        for kind, value in optimizer.state.get(parameter, {}).items()
    }
    rates = torch.tensor([[g["lr"], g["weight_decay"]] for g in optimizer.param_groups])
    return weights | moments | {"rates": rates, "step": torch.tensor(trainer.global_step)}


def fit(kind, epochs, *callbacks, model=None, resume=None, **options):
    trainer = trainer_for(kind, epochs, *callbacks, **options)
    trainer.fit(model or Model(seed=1 if resume else 0), ckpt_path=resume)
    return trainer


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())
