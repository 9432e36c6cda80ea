"""Says which of our strategies stands for one of Megatron's. It goes by class name alone."""

from __future__ import annotations

import copy
from typing import Any

_WRAPPERS = ("FullyParallelSaveStrategyWrapper", "FullyParallelLoadStrategyWrapper")
_COMMON = ("TorchCommonSaveStrategy", "TorchCommonLoadStrategy")


def _class_name(given: object) -> str:
    """Empty for a user's class, whose methods we would pass over."""
    is_known = type(given).__module__.startswith(("megatron.core.", "dist_ckpt.api."))
    return type(given).__name__ if is_known else ""


def unwrap(given: Any) -> Any:
    """The strategy within the fully parallel wrappers."""
    while _class_name(given) in _WRAPPERS:
        given = given.base_strategy
    return given


def asks_to_share_reads(given: object) -> bool:
    return _class_name(given) == "FullyParallelLoadStrategyWrapper"


def is_torch_common(given: object) -> bool:
    return given in (None, ("torch", 1)) or _class_name(given) in _COMMON


def is_torch_dist(given: object, base: type) -> bool:
    """Whether it is Megatron's torch_dist strategy of the same direction as our class `base`."""
    return _class_name(given) == f"TorchDist{base.__name__}"


def tuned_like(given: object, default: Any) -> Any:
    """Our default strategy, with those of Megatron's settings that mean something here."""
    strategy = copy.copy(default)
    # One thread is what Megatron's trainer sets for every synchronous save, and no user's choice.
    if (threads := getattr(given, "thread_count", 1)) > 1:
        strategy.thread_count = threads
    if hint := getattr(given, "separation_hint", None):
        strategy.separation_hint = hint
    return strategy
