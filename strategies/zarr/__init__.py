"""zarr: each global tensor as a Zarr v3 array. It also reads Megatron's older zarr format."""

from dist_ckpt.plugins.toolkit import StrategyAction, register_default_strategy

from .paths import array_paths
from .strategy import (
    BACKEND,
    MEGATRON_VERSION,
    VERSION,
    ZarrLoadShardedStrategy,
    ZarrSaveShardedStrategy,
)

__all__ = ["ZarrLoadShardedStrategy", "ZarrSaveShardedStrategy", "array_paths"]


def register() -> None:
    save, load = ZarrSaveShardedStrategy(), ZarrLoadShardedStrategy()
    register_default_strategy(StrategyAction.SAVE_SHARDED, BACKEND, VERSION, save)
    for version in (MEGATRON_VERSION, VERSION):
        register_default_strategy(StrategyAction.LOAD_SHARDED, BACKEND, version, load)
