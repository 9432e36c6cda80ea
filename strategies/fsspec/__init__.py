"""fsspec: another name for torch_dist, which takes its tuning from the store that it is given."""

from dist_ckpt.plugins.toolkit import StrategyAction, register_default_strategy

from ..torch_dist import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy


def register() -> None:
    save, load = TorchDistSaveShardedStrategy(), TorchDistLoadShardedStrategy()
    register_default_strategy(StrategyAction.SAVE_SHARDED, "fsspec", save.version, save)
    register_default_strategy(StrategyAction.LOAD_SHARDED, "fsspec", load.version, load)
