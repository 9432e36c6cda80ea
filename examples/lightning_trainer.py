"""Trains with Lightning, and resumes where it stopped, on any number of devices.

python examples/lightning_trainer.py runs/lightning --devices 2 --epochs 3
python examples/lightning_trainer.py runs/lightning --devices 1 --epochs 6
"""

import argparse

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from dist_ckpt.lightning import DDPStrategy, load_from_checkpoint


class Mirror(pl.LightningModule):
    """Learns to reverse a vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16))

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.layers(inputs), inputs.flip(1))
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    data = DataLoader(torch.randn(256, 16), batch_size=16, num_workers=1, persistent_workers=True)
    checkpoints = ModelCheckpoint(arguments.folder, monitor="loss", save_top_k=2, save_last=True)
    trainer = pl.Trainer(
        strategy=DDPStrategy(),
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        callbacks=[checkpoints],
        logger=False,
    )
    trainer.fit(Mirror(width=64), data, ckpt_path="last")

    if trainer.is_global_zero:
        best = load_from_checkpoint(Mirror, checkpoints.best_model_path)
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(best.layers(inputs), inputs.flip(1))
        print(f"step {trainer.global_step}: the best model's loss is {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
