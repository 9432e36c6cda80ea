"""A model's config.json, and the values that its family's formulas take from it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.storage.store import Store

from ..sidecars import LARGEST_CONFIG
from ..wording import abridge
from .families import Family
from .formulas import Formula


class Config:
    def __init__(self, store: Store, name: str, families: Mapping[str, Family]) -> None:
        self.path = store.path(name)
        self.fields = fields = _read(store, name)
        kind = fields.get("model_type")
        if not isinstance(kind, str) or kind.lower() not in families:
            raise CheckpointLayoutError(
                f"{self.path} has the model_type {kind!r}, and there are rules only for "
                f"{abridge(families)}; --rules adds a family"
            )
        if fields.get("quantization_config"):
            raise CheckpointLayoutError(
                f"{self.path} has a quantization_config, which the rules do not cover; use the "
                "folder of the model that is not quantized"
            )
        self.family = families[kind.lower()]
        # transformers 5 gathers in one table what earlier releases spread over three fields.
        rope = fields.get("rope_scaling") or fields.get("rope_parameters")
        if isinstance(rope, dict):
            older = {"rope_type": rope["type"]} if "type" in rope else {}
            self.fields = fields | older | rope

    def check_against(self, own: Config) -> None:
        """Shapes do not show other heads or rotary settings, nor that tokens were added."""
        formulas = (*self.family.args.values(), *self.family.values.values())
        names = {"vocab_size", *(name for formula in formulas for name in formula.names)}
        pairs = {name: (own.fields.get(name), self.fields.get(name)) for name in sorted(names)}
        # Releases of transformers differ in which settings they leave empty.
        if conflicts := [
            f"{name} is {saved!r}, not {given!r}"
            for name, (saved, given) in pairs.items()
            if None not in (saved, given) and saved != given
        ]:
            raise CheckpointLayoutError(
                f"By {own.path}, the checkpoint is not the model of {self.path}: "
                f"{'; '.join(conflicts)}. Leave out --config-from, or correct that config"
            )

    def value(self, formula: Formula, scope: Mapping[str, Any]) -> Any:
        """A name is looked up in `scope`, then in the config, and then in the family's values."""

        def look_up(name: str) -> Any:
            for known in (scope, self.fields):
                if name in known:
                    return known[name]
            if name.lower() not in self.family.values:
                raise CheckpointLayoutError(f"{self.path} lacks {name!r}, for {formula.where}")
            return self.value(self.family.values[name.lower()], scope)

        try:
            return formula.evaluate(look_up)
        except (TypeError, ArithmeticError, RecursionError) as error:
            why = "it depends on itself" if isinstance(error, RecursionError) else error
            raise CheckpointLayoutError(
                f"{formula.where} ({formula.text}) cannot be computed from {self.path}: {why}"
            ) from error

    def size(self, formula: Formula, scope: Mapping[str, Any]) -> int:
        size = self.value(formula, scope)
        if type(size) is not int or size < 1:
            raise CheckpointLayoutError(
                f"By {self.path}, {formula.text} is {size!r}, and not a positive whole number, "
                f"in {formula.where}"
            )
        return size

    def holds(self, formula: Formula, scope: Mapping[str, Any]) -> bool:
        verdict = self.value(formula, scope)
        if isinstance(verdict, str):  # Even "false" would count as true.
            raise CheckpointLayoutError(
                f"By {self.path}, {formula.text} is the text {verdict!r}, and not true or false"
            )
        return bool(verdict)


def _read(store: Store, name: str) -> dict[str, Any]:
    path = store.path(name)
    if store.existing_size(name) > LARGEST_CONFIG:
        raise CheckpointLayoutError(f"{path} is too large to be a model's config")
    data = store.read_bytes(name)
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointLayoutError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise CheckpointLayoutError(f"{path} is not a JSON object")
    return fields
