"""torch_dist: the format of Megatron-Core and PyTorch DCP, without their per-tensor work."""

from dist_ckpt.plugins.toolkit import StrategyAction, register_default_strategy

from .strategy import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy

__all__ = ["TorchDistLoadShardedStrategy", "TorchDistSaveShardedStrategy"]


def register() -> None:
    save, load = TorchDistSaveShardedStrategy(), TorchDistLoadShardedStrategy()
    register_default_strategy(StrategyAction.SAVE_SHARDED, save.backend, save.version, save)
    register_default_strategy(StrategyAction.LOAD_SHARDED, load.backend, load.version, load)
