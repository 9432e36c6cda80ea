"""Checkpoints for models that are sharded over many processes.

The API is imported on first use, so that a process that only moves bytes never loads torch.
"""

import importlib.util
import pkgutil
from typing import TYPE_CHECKING

# In a checkout, the installed sub-packages are not below this folder.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import dist_checkpointing as dist_checkpointing
    from .dist_checkpointing import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return [*_api().__all__, "dist_checkpointing"]
        if name == "dist_checkpointing":
            return _api()
        is_module = name.isidentifier() and importlib.util.find_spec(f".{name}", __name__)
        if not (name.startswith("_") or is_module) and name in _api().__all__:
            return globals().setdefault(name, getattr(_api(), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})

    def _api() -> object:
        return importlib.import_module(".dist_checkpointing", __name__)
