"""`torch.save` files: one, those of a Hugging Face index, or one for each rank."""

from dist_ckpt.plugins.toolkit import StrategyAction, register_default_strategy

from .strategy import TorchSaveLoadStrategy


def register() -> None:
    load = TorchSaveLoadStrategy()
    register_default_strategy(StrategyAction.LOAD_SHARDED, load.backend, load.version, load)
