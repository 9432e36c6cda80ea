"""The formulas of a family's rules: arithmetic and conditions on the fields of a config."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

# Nothing here can call code or reach into an object.
_ALLOWED = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Tuple, ast.IfExp),
    *(ast.BoolOp, ast.boolop, ast.Compare, ast.cmpop, ast.UnaryOp, ast.Not, ast.USub),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Formula:
    """A string is an expression as in Python; a number or a boolean stands for itself."""

    def __init__(self, given: object, where: str) -> None:
        if not isinstance(given, str | int | float):
            raise ValueError(f"{where} must be a number, true, false or a formula, not {given!r}")
        self.text, self.where = str(given).strip(), where
        try:
            tree = ast.parse(" ".join(self.text.splitlines()), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError(f"{where} is not a formula: {given!r}") from error
        if not all(isinstance(node, _ALLOWED) for node in ast.walk(tree)):
            raise ValueError(
                f"{where} may hold only names, constants, tuples, + - * / // %, comparisons, "
                f"and, or, not and if-else, not {given!r}"
            )
        names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        self.names = list(dict.fromkeys(names))
        self._code = compile(tree, where, "eval")

    def evaluate(self, look_up: Callable[[str], Any]) -> Any:
        """Only the names that decide the result are looked up."""
        return eval(self._code, {"__builtins__": {}}, _Names(look_up))  # type: ignore[arg-type]


class _Names:
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __getitem__(self, name: str) -> Any:
        return _WORDS[name.lower()] if name.lower() in _WORDS else self._look_up(name)
