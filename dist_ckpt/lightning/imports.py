"""Keeps a checkpoint's hyperparameters from importing modules."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import CheckpointingException

# Which strings are import paths depends on the constructor's annotations, and a string may hold
# YAML with more of them. So we watch the functions that import, and do not search the values.
_CLASS_PATH_LOOKUP = ("jsonargparse", "import_object")
_OTHER_LOOKUPS = {
    ("lightning", "_load_state"),
    ("jsonargparse", "adapt_typehints"),
    ("jsonargparse", "is_importable_module_path"),
}
_ALLOWED = ("lightning.pytorch.cli", "jsonargparse.")
_IMPORT_SYSTEM = ("importlib", "_frozen_importlib")


class _Refusal(BaseException):
    """Not an Exception, which jsonargparse would catch, to try another reading of the value."""


class _Guard:
    """Python asks a finder only about modules that are not imported yet."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if threading.get_ident() != self._thread or name.startswith(_ALLOWED):
            return
        if not _is_named_by_a_value():
            return
        # A value such as "data.csv" may be tried as an import path before it counts as text.
        finders = [finder for finder in sys.meta_path if not isinstance(finder, _Guard)]
        if any(finder.find_spec(name, path) for finder in finders):  # type: ignore[arg-type]
            raise _Refusal(name)


@contextmanager
def no_named_imports(checkpoint: str) -> Iterator[None]:
    """The module's own code still imports what it likes."""
    guard = _Guard()
    sys.meta_path.insert(0, guard)
    try:
        yield
    except _Refusal as refusal:
        raise CheckpointingException(
            f"The hyperparameters of {checkpoint} name the module {refusal}, which this program "
            f"has not imported. If you trust it, add `import {refusal}` before loading"
        ) from None
    finally:
        sys.meta_path.remove(guard)


def _is_named_by_a_value() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    stack = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in frames]
    callers = [
        (module.partition(".")[0], function)
        for module, function in stack
        if module != __name__ and not module.startswith(_IMPORT_SYSTEM)
    ]
    # Constructors run below the other lookups. Below this one, only a package's lazy imports do.
    return _CLASS_PATH_LOOKUP in callers or callers[0] in _OTHER_LOOKUPS
