"""Runs a script or a module as Python would, with `install()` called once it imports Megatron.

Importing Megatron first would be too early for what the script sets in the environment.
"""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import install

USAGE = "usage: python -m dist_ckpt.megatron (SCRIPT | -m MODULE) [ARGUMENT ...]"


class _InstallAfterImport:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "megatron.core":
            return None
        # It stays for later look-ups, since this one may only be a probe, or the import may fail.
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                install()

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    command = sys.argv[2:] if is_module else sys.argv[1:]
    if not command or command[0].startswith("-"):
        sys.exit(USAGE)
    if not is_module and not os.path.exists(command[0]):
        sys.exit(f"There is no script {command[0]}\n{USAGE}")
    sys.argv[:] = command
    if "megatron.core" in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, _InstallAfterImport())
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        return
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main()
