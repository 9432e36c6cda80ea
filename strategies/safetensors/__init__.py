"""safetensors files: one, those of a Hugging Face index, or the shards that DCP writes."""

from dist_ckpt.plugins.toolkit import StrategyAction, register_default_strategy

from .strategy import SafetensorsLoadStrategy


def register() -> None:
    load = SafetensorsLoadStrategy()
    register_default_strategy(StrategyAction.LOAD_SHARDED, load.backend, load.version, load)
