"""The operations of the `dist-ckpt` command, as functions.

They are imported on first use, so that `dist-ckpt --help` does not load torch.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Comparison",
    "Conversion",
    "Inspection",
    "ModelImport",
    "Resharding",
    "Verification",
    "convert",
    "diff",
    "export_model",
    "import_model",
    "inspect",
    "reshard",
    "verify",
]

if TYPE_CHECKING:
    from .ops.comparison import Comparison, diff
    from .ops.conversion import Conversion, convert
    from .ops.inspection import Inspection, inspect
    from .ops.models.transfer import ModelImport, export_model, import_model
    from .ops.resharding import Resharding, reshard
    from .ops.verification import Verification, verify
else:
    # Each result has the name of its module.
    _MODULES = {name: name.lower() for name in __all__ if name.istitle()}
    _MODULES |= {"convert": "conversion", "diff": "comparison", "inspect": "inspection"}
    _MODULES |= {"reshard": "resharding", "verify": "verification"}
    _MODULES |= dict.fromkeys(("ModelImport", "export_model", "import_model"), "models.transfer")

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".ops.{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
