"""Knows the tensors that a pickle describes with more than a view of one storage."""

from __future__ import annotations

from typing import Any

import torch

from dist_ckpt.plugins.toolkit import SUBCLASS_BUILDER, Placeholder, storages_within

_DENSE = "save a plain, dense tensor in its place"
_BUILDERS = {
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor; save its to_dense()",
    "torch._utils._rebuild_sparse_csr_tensor": "a sparse tensor; save its to_dense()",
    "torch._utils._rebuild_qtensor": "a quantized tensor; save its dequantize()",
    "torch._utils._rebuild_nested_tensor": "a nested tensor; save its unbind()",
    "torch.nested._internal.nested_tensor._rebuild_njt": "a nested tensor; save its unbind()",
    "torch._utils._rebuild_meta_tensor_no_storage": "a tensor on the meta device, without values",
}


def wrapper_class(value: object) -> str | None:
    """The class of a tensor whose data are its attributes, such as a DTensor."""
    if not isinstance(value, Placeholder) or value.type_name != SUBCLASS_BUILDER:
        return None
    kind = value.args[1]
    is_named = isinstance(kind, type) and issubclass(kind, Placeholder)
    return str(kind.type_name) if is_named else torch.Tensor.__name__


def describe_tensor(value: object) -> str | None:
    """What kind of tensor a placeholder stands for, with the way out. None if it is no tensor."""
    if not isinstance(value, Placeholder):
        return None
    if subclass := wrapper_class(value):
        if value.args[0].type_name in _BUILDERS:
            return _BUILDERS[value.args[0].type_name]
        return f"a tensor of the class {subclass}; {_DENSE}"
    name = value.type_name
    if name in _BUILDERS:
        return _BUILDERS[name]
    # Subclasses with a `__reduce_ex__` of their own, as in Transformer Engine, show only by name.
    is_tensor = name.startswith("torch._utils._rebuild_") or any(
        part.endswith(("Tensor", "_tensor")) for part in name.split(".")[-2:]
    )
    return f"a tensor made by {name}; {_DENSE}" if is_tensor and storages_within(value) else None


def describe_module(value: object) -> str | None:
    if not isinstance(value, Placeholder) or "_parameters" not in attributes(value):
        return None
    return f"a pickled {value.type_name}; save its state_dict()" if storages_within(value) else None


def attributes(value: Any) -> dict[str, Any]:
    """Of a placeholder, or of a pickled state: a dict, or a dict and the slots."""
    state = value.state if isinstance(value, Placeholder) else value
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}
