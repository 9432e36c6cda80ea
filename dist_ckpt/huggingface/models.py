"""A transformers model, as it is after sharding and wrapping."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ..adapters.modules import ModuleAdapter, is_plain, without_wrapper_attributes
from ..compat import apply_to_tensors, write_count
from ..errors import CheckpointLayoutError, abridge
from ..memory import same_bits
from ..state.kinds import is_dtensor

_INITIALIZED = "_is_hf_initialized"  # transformers leaves modules and tensors with it alone.


def unwrapped(model: Any) -> PreTrainedModel:
    """Without DDP and `torch.compile`."""
    while isinstance(model, nn.Module) and not isinstance(model, PreTrainedModel):
        inner = dict(model.named_children())
        if not (len(inner) == 1 and inner.keys() < {"module", "_orig_mod"}):
            break
        [model] = inner.values()
    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        raise CheckpointLayoutError(
            f"This {type(model).__name__} is no plain transformers model. With PEFT, add the "
            "adapters after loading, and call merge_and_unload() before saving"
        )
    if getattr(model, "hf_quantizer", None):
        raise CheckpointLayoutError("The model is quantized; use transformers' own methods")
    return model


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of its state dict, under their names without wrappers."""
    adapter = ModuleAdapter(model, ("model",), None)
    state = {adapter.clean(name): value for name, value in adapter.state_dict().items()}
    if others := [name for name, value in state.items() if is_plain(name, value)]:
        raise CheckpointLayoutError(
            f"A model folder has no place for the extra state {abridge(others)}; use "
            "dist_ckpt.save and dist_ckpt.load"
        )
    return state


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """All parameters and buffers, under all their names, with those of wrappers."""
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def ties_of(model: nn.Module) -> list[list[str]]:
    """For each tensor that has several names, those names."""
    names = defaultdict(list)
    for name, tensor in tensors_of(model).items():
        names[id(tensor)].append(without_wrapper_attributes(name))
    return [own for own in names.values() if len(own) > 1]


@contextmanager
def without_fsdp_classes(model: nn.Module) -> Iterator[None]:
    """transformers knows a model by its class's name and module, and FSDP2 changes both."""
    classes: dict[Any, type] = {m: type(m) for m in model.modules() if isinstance(m, FSDPModule)}
    try:
        for module, sharded in classes.items():
            module.__class__ = next(c for c in sharded.__mro__ if not issubclass(c, FSDPModule))
        yield
    finally:
        for module, sharded in classes.items():
            module.__class__ = sharded


def materialize(model: PreTrainedModel, device: torch.device | str | None) -> None:
    """As `to_empty`, but it keeps ties, and the tensors that are not on the meta device."""
    tensors = tensors_of(model).values()
    if not any(tensor.is_meta for tensor in tensors):
        return
    if device is None:
        meshes: Iterator[Any] = filter(is_dtensor, tensors)
        device = next((own.device_mesh.device_type for own in meshes), torch.get_default_device())
    if torch.device(device).type == "meta":
        raise CheckpointLayoutError("The default device is meta; pass device=, or leave its block")
    ties = ties_of(model)
    apply_to_tensors(model, lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
    for first, *others in ties:
        for name in others:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter_or_buffer(first))


def initial_values(
    model: PreTrainedModel, names: Collection[str], seed: int
) -> dict[str, torch.Tensor]:
    """Those of the named tensors that the model's own initialization fills, whole, on the CPU.

    It runs on stand-ins, so that it cannot touch a weight and need not know about shards.
    """
    if not names:
        return {}
    stand_ins = {}
    for name, tensor in tensors_of(model).items():
        if without_wrapper_attributes(name) in names:
            stand_ins[name] = _blank(tensor)
        else:
            stand_ins[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            setattr(stand_ins[name], _INITIALIZED, True)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), without_fsdp_classes(model):
        torch.default_generator.manual_seed(seed)
        replacements = {f"model.{name}": tensor for name, tensor in stand_ins.items()}
        after = torch.func.functional_call(_Initializer(model), replacements, tie_weights=False)
    return {
        without_wrapper_attributes(name): tensor
        for name, tensor in after.items()
        if without_wrapper_attributes(name) in names and not _is_blank(tensor, stand_ins[name])
    }


class _Initializer(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> dict[str, torch.Tensor]:
        for module in self.model.modules():
            setattr(module, _INITIALIZED, False)
        self.model.initialize_weights()
        return tensors_of(self.model)


def _blank(like: torch.Tensor) -> torch.Tensor:
    mark = torch.nan if like.is_floating_point() or like.is_complex() else 1
    return torch.full(like.shape, mark, dtype=like.dtype, device="cpu")


def _is_blank(tensor: torch.Tensor, stand_in: torch.Tensor) -> bool:
    is_untouched = tensor is stand_in and not write_count(tensor)
    return is_untouched and bool(tensor.numel()) and same_bits(tensor, _blank(tensor))
