"""What a tensor subclass needs beside its inner tensors, as data that a checkpoint can hold."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import torch

from ..errors import CheckpointLayoutError
from ..geometry import Shape
from ..state.kinds import Path, mapped

_RECORD = "dist_ckpt.dataclass"


def packed_context(kind: type, context: Any) -> Any:
    """A dataclass from the tensor class's own module becomes a dict, as it may not be allowed."""

    def pack(value: Any, _: Path) -> Any:
        is_record = dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
        if not is_record or _record_class(kind, type(value).__name__) is not type(value):
            return value
        return {_RECORD: type(value).__name__, **mapped(vars(value), pack)}

    return mapped(context, pack)


def stored_context(kind: type, form: dict[str, Any], shape: Shape, device: torch.device) -> Any:
    """The context for a shard of this shape on this device. No code of a dataclass runs."""

    def unpack(value: Any, _: Path) -> Any:
        if isinstance(value, torch.device):
            return device
        if isinstance(value, tuple) and value == form["local_shape"] != shape:
            return type(value)(shape)
        if not (type(value) is dict and _RECORD in value):
            return value
        if (record_class := _record_class(kind, value[_RECORD])) is None:
            raise CheckpointLayoutError(
                f"{kind.__module__} has no dataclass {value[_RECORD]!r}, which a stored "
                f"{kind.__name__} needs; install the release that saved it"
            )
        record = object.__new__(record_class)
        vars(record).update(mapped({k: v for k, v in value.items() if k != _RECORD}, unpack))
        return record

    return mapped(form["context"], unpack)


def _record_class(kind: type, name: str) -> Any:
    found = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(name)
    return found if isinstance(found, type) and dataclasses.is_dataclass(found) else None
