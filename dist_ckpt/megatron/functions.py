"""Our functions under the signatures of the installed Megatron."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from .. import dist_checkpointing as api
from ..api.request import request_for
from ..api.save import start_save
from ..plugins import megatron
from ..reporting import log
from ..runtime import runtime

_SHARED = {
    "sharded_state_dict",
    "checkpoint_dir",
    "sharded_strategy",
    "common_strategy",
    "validate_access_integrity",
    "verify_integrity",
    "process_group",
}
# What is replaced, with the arguments that mean the same here. Megatron's other functions either
# call these, or only list a checkpoint's contents, and must do that with its own leaves.
ARGUMENTS = {
    "save": _SHARED
    | {
        "async_sharded_save",
        "async_strategy",
        "content_metadata",
        "preprocess_common_before_consistancy_check",
    },
    "load": _SHARED | {"strict"},
    "load_common_state_dict": {"checkpoint_dir", "cache_metadata"},
    "remove_sharded_tensors": {"checkpoint_dir", "key_prefix"},
}


def replacement(
    name: str, stock: Callable[..., Any], release: tuple[int, ...]
) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    ours = partial(_save, release) if name == "save" else getattr(api, name)
    # 0.13 has none, and loads straight into FP8 tensors.
    dequantize = getattr(sys.modules[stock.__module__], "force_all_tensors_to_non_fp8", None)

    @wraps(stock)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if (foreign := _beyond_us(bound.arguments)) is not None:
            log.warning("Megatron's own %s runs, since dist_ckpt has no %r", name, foreign)
            return stock(*args, **kwargs)
        if name == "load" and dequantize:
            # The trainer may start its main parameters from the unquantized values that it gets.
            dequantize(bound.arguments["sharded_state_dict"])
        return ours(**bound.arguments)

    return replaced


def _save(
    release: tuple[int, ...], sharded_state_dict: Any, checkpoint_dir: Any, **options: Any
) -> api.AsyncRequest | None:
    """Megatron's common state is the first rank's alone, and its loaders count on that."""
    # If such a release later saved over a `common.pt`, it would go on reading that file.
    internal = {"unite": False, "common_as_item": release >= (0, 19)}
    with runtime.uninterrupted():
        job = start_save(sharded_state_dict, checkpoint_dir, internal, **options)
        return request_for(job) if options["async_sharded_save"] else None


def _beyond_us(arguments: dict[str, Any]) -> object:
    """A strategy or a location that only Megatron can honour, if the call has one."""
    if str(arguments["checkpoint_dir"]).startswith("msc://"):
        return "msc://"
    if not megatron.is_torch_common(common := arguments.get("common_strategy")):
        return common
    strategy = megatron.unwrap(arguments.get("sharded_strategy"))
    bases = (api.SaveShardedStrategy, api.LoadShardedStrategy)
    if any(isinstance(strategy, base) or megatron.is_torch_dist(strategy, base) for base in bases):
        return None
    # Megatron cannot read our zarr, so ("zarr", 1) is its own too.
    return None if strategy == ("torch_dist", 1) else strategy
