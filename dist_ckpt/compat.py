"""Every private name of torch that we call or read: the list to check against a new release.

Names that only stand in a stored pickle belong to its format, and stay with that format's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import nn

# The `__torch_function__` of a subclass that overrides no operation.
DISABLED_TORCH_FUNCTION = torch._C._disabled_torch_function_impl

# Within this context, a subclass's `__torch_function__` is not called.
disabled_subclasses = torch._C.DisableTorchFunctionSubclass

# The attribute that makes a tensor subclass count as an `nn.Parameter`.
PARAMETER_MARK = "_is_param"

# The attribute of a module's state dict that has the versions of its layers.
LAYER_VERSIONS = "_metadata"

# The attribute of a scheduler, and the entry of its state dict, that has the latest rates.
LAST_RATES = "_last_lr"

# What `torch.save` pickles a tensor as a call to.
rebuild_tensor_v2 = torch._utils._rebuild_tensor_v2
rebuild_tensor_v3 = torch._utils._rebuild_tensor_v3
rebuild_from_type = torch._tensor._rebuild_from_type_v2
rebuild_parameter = torch._utils._rebuild_parameter
rebuild_parameter_with_state = torch._utils._rebuild_parameter_with_state


def write_count(tensor: torch.Tensor) -> int:
    """How often it was changed in place. An inference tensor keeps no count."""
    return tensor._version


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a GPU, dense tensors of one dtype take a few launches between them."""
    torch._foreach_copy_(targets, sources)


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """The constructor, which a wrapper may skip, puts the hooks around its class's `step`."""
    return bool(getattr(type(optimizer).step, "hooked", False))


def local_tensor(dtensor: Any) -> Any:
    """Not through `to_local`, which takes a view that a subclass may not give."""
    return dtensor._local_tensor


def spread_like(like: Any, local: torch.Tensor) -> Any:
    """A DTensor that holds `local` itself. `from_local` takes a view, which a subclass may copy."""
    blank = torch.empty((), dtype=local.dtype, device=like.device_mesh.device_type)
    layout = blank.expand(local.shape), like.device_mesh, like.placements
    spec = type(like).from_local(*layout, shape=like.shape, stride=like.stride())._spec
    return type(like)(local, spec, requires_grad=False)


def non_persistent_buffers(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its own, without those of its submodules."""
    for name in module._non_persistent_buffers_set:
        if (buffer := module._buffers.get(name)) is not None:
            yield name, buffer


def apply_to_tensors(module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `to` and `to_empty` do, which FSDP2 hears of."""
    module._apply(function)


def loading_functions(module: nn.Module) -> list[Callable[..., object]]:
    """Those that see a state dict before the module's own tensors are filled from it."""
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    return [*hooks, module._load_from_state_dict, module.load_state_dict]


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass that wraps another optimizer may have skipped the constructor."""
    return hasattr(optimizer, "_optimizer_state_dict_post_hooks")


def group_store(group: Any) -> Any:
    """The key-value store of a process group. Older torch has no public way to it."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def group_devices(group: Any) -> list[torch.device]:
    """Those for which a process group has a back end."""
    return list(group._device_types)


def group_timeout(group: Any) -> timedelta | None:
    """What the group was made with. None for a back end that does not say."""
    backends = [group._get_backend(device) for device in group_devices(group)]
    options = [getattr(backend, "options", None) for backend in backends]
    return max((own._timeout for own in options if own and hasattr(own, "_timeout")), default=None)


def stages_in_background(stager: Any) -> bool:
    """Whether it is a `DefaultStager` of DCP that was made with `use_async_staging`."""
    return hasattr(stager, "_config") and bool(stager._config.use_async_staging)
