"""`torch.distributed.checkpoint` on our engine: `import dist_ckpt.dcp as dcp`.

Any name that is not defined here, such as `FileSystemWriter`, is PyTorch's own. All are imported on
first use, so that the worker process can use `strategy` without loading torch.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__all__ = ["async_save", "install", "load", "save"]

if TYPE_CHECKING:
    from .installing import install
    from .loading import load
    from .saving import async_save, save

_MODULES = {"async_save": "saving", "install": "installing", "load": "loading", "save": "saving"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    is_module = name.isidentifier() and importlib.util.find_spec(f".{name}", __name__)
    if name.startswith("__") or is_module:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("torch.distributed.checkpoint"), name)
