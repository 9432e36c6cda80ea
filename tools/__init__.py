"""The operations of the `dist-ckpt` command, as functions.

They are imported on first use, so that `dist-ckpt --help` does not load torch.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Comparison",
    "Conversion",
    "Inspection",
    "Resharding",
    "Verification",
    "convert",
    "diff",
    "inspect",
    "reshard",
    "verify",
]

if TYPE_CHECKING:
    from .comparison import Comparison, diff
    from .conversion import Conversion, convert
    from .inspection import Inspection, inspect
    from .resharding import Resharding, reshard
    from .verification import Verification, verify
else:
    _MODULES = {
        "Comparison": "comparison",
        "Conversion": "conversion",
        "Inspection": "inspection",
        "Resharding": "resharding",
        "Verification": "verification",
        "convert": "conversion",
        "diff": "comparison",
        "inspect": "inspection",
        "reshard": "resharding",
        "verify": "verification",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
