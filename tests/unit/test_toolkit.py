"""The strategies reach the core through one module."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import dist_ckpt
from dist_ckpt.plugins import toolkit

STRATEGIES = Path(__file__).parents[2] / "strategies"


def imports_of(file):
    """Pairs of an absolute module and a name from it, late imports included."""
    package = ("dist_ckpt", *file.relative_to(STRATEGIES.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join(filter(None, (*base, node.module)))
            yield from ((module, alias.name) for alias in node.names)


@pytest.mark.parametrize(
    "strategy", sorted(own.parent.name for own in STRATEGIES.glob("*/__init__.py"))
)
def test_a_strategy_imports_only_the_toolkit_from_the_core(strategy):
    used = {
        (module, name)
        for file in (STRATEGIES / strategy).rglob("*.py")
        for module, name in imports_of(file)
        if module.split(".")[0] == "dist_ckpt" and not module.startswith("dist_ckpt.strategies")
    }
    used -= {("dist_ckpt", name) for name in dist_ckpt.__all__}
    assert {module for module, _ in used} == {toolkit.__name__}
    assert [name for _, name in used if not hasattr(toolkit, name)] == []


def test_the_toolkit_and_the_writers_need_no_torch():
    program = (
        "import sys, dist_ckpt.plugins.toolkit, dist_ckpt.strategies.fsspec,"
        "dist_ckpt.strategies.safetensors, dist_ckpt.strategies.torch_save,"
        "dist_ckpt.strategies.zarr; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
