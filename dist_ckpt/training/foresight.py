"""What a manager can tell of a state at a glance, without calling any object's `state_dict`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ..adapters.placed import local_part
from ..api.writer import SaveQueue
from ..compat import runs_step_hooks
from ..distributed.groups import group_for
from ..distributed.host import free_memory
from ..memory import PLAIN_TYPES, why_not_dense
from ..saving.prepare import Promise
from ..state.kinds import Kind, Path, entries, is_dtensor, key_of, kind_of
from ..state.leaves import is_main_replica

_WORTH_PREPARING = 16 << 20
_DEEPEST = 8  # A value may contain itself.


class Forecast(NamedTuple):
    """About a rank's snapshot."""

    likely_bytes: int
    most_bytes: int
    cuda_device: torch.device | None
    has_optimizer: bool


class Foresight:
    """Has the first snapshot's buffer made in the background. It involves no other rank."""

    def __init__(
        self, queue: SaveQueue, group: ProcessGroup | None, has_schedule: bool, *, pins: bool
    ) -> None:
        self._queue, self._group = queue, group
        self._has_schedule, self._pins = has_schedule, pins
        self._calls = 0
        self.is_over = False

    def note_call(self, state: Mapping[Any, Any]) -> None:
        """It looks less and less often. A new optimizer has no state before its first step."""
        self._calls += 1
        if self._calls.bit_count() == 1:
            self._prepare(state, will_save=True)

    def note_restore(self, state: Mapping[Any, Any]) -> None:
        self._prepare(state, will_save=self._has_schedule)

    def _prepare(self, state: Mapping[Any, Any], *, will_save: bool) -> None:
        if self.is_over or not isinstance(state, Mapping):
            return
        ranks = group_for(self._group).communicator()
        likely, most, device, has_optimizer = forecast(state, ranks.rank, ranks.size)
        # An evaluation restores too, and a guess must not take the host's last memory.
        fits = _WORTH_PREPARING <= likely <= free_memory() // (2 * min(ranks.size, 8))
        if fits and (will_save or has_optimizer):
            self._queue.prepare_buffer(likely, 4 * most, device if self._pins else None)


def forecast(state: Mapping[Any, Any], rank: int, size: int) -> Forecast:
    likely, most, device, has_optimizer = 0.0, 0, None, False
    for _, value in _parts(state, ()):
        has_optimizer |= isinstance(value, Optimizer)
        tensors: list[Any] = [value]
        share = float(rank == 0)  # A plain tensor.
        if isinstance(value, nn.Module):
            tensors, share = [*value.parameters(), *value.buffers()], 1 / size
        elif isinstance(value, Optimizer):
            tensors, share = [tensor for _, tensor in _state_of(value)], 1 / size
        elif kind_of(value) is Kind.TENSOR:
            tensors, share = [value.data], float(is_main_replica(value.replica_id))
        for tensor in tensors:
            if isinstance(local := local_part(tensor), torch.Tensor) and not why_not_dense(local):
                nbytes = 0 if local.is_meta else local.numel() * local.dtype.itemsize
                likely += nbytes * (1 / _copies_of(tensor) if is_dtensor(tensor) else share)
                most += nbytes
                device = device or (local.device if local.is_cuda else None)
    return Forecast(int(likely), most, device, has_optimizer)


def promise(state: Mapping[Any, Any]) -> Promise:
    """The tensors that only a step which we can fence may change. Frozen parameters count too."""
    parts = list(_parts(state, ()))
    found: dict[int, tuple[str, torch.Tensor]] = {}
    names: dict[int, tuple[str, torch.Tensor]] = {}
    for path, value in parts:
        if isinstance(value, nn.Module):
            prefix = key_of(path)
            names |= {id(own): (name, own) for name, own in value.named_parameters(prefix)}
    optimizers = [(path, value) for path, value in parts if isinstance(value, Optimizer)]
    if optimizers and all(runs_step_hooks(optimizer) for _, optimizer in optimizers):
        found = {at: own for at, own in names.items() if not own[1].requires_grad}
        for path, optimizer in optimizers:
            key = key_of(path)
            parameters = (own for group in optimizer.param_groups for own in group["params"])
            for number, own in enumerate(parameters):
                found[id(own)] = names.get(id(own), (f"{key}.params.{number}", own))
            found |= {id(own): (f"{key}.state.{name}", own) for name, own in _state_of(optimizer)}
    locals_ = ((name, own, local_part(own)) for name, own in found.values())
    kept = [
        (name, own, local.data_ptr())
        for name, own, local in locals_
        if type(local) in PLAIN_TYPES and local.is_cuda and not own.is_inference()
    ]
    return Promise({address for _, _, address in kept}, {name: own for name, own, _ in kept})


def _parts(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Tensors, leaves, modules and optimizers, also as the attributes of a stateful object."""
    kind = kind_of(value)
    if isinstance(value, torch.Tensor | nn.Module | Optimizer) or kind is Kind.TENSOR:
        yield path, value
    elif kind is Kind.ADAPTED:
        for name, inner in getattr(value, "__dict__", {}).items():
            for own in inner if isinstance(inner, list | tuple) else [inner]:
                if isinstance(own, nn.Module | Optimizer) and not _is_scheduler(value):
                    yield (*path, name), own
    elif isinstance(value, Mapping | list | tuple) and len(path) < _DEEPEST:
        for key, inner in entries(value):
            yield from _parts(inner, (*path, key))


def _is_scheduler(value: object) -> bool:
    return isinstance(value, torch.optim.lr_scheduler.LRScheduler)


def _state_of(optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for number, own in enumerate(getattr(optimizer, "state", {}).values()):
        for kind, value in own.items() if isinstance(own, dict) else ():
            if isinstance(value, torch.Tensor):
                yield f"{number}.{kind}", value


def _copies_of(dtensor: Any) -> int:
    sizes = zip(dtensor.device_mesh.shape, dtensor.placements, strict=True)
    return prod(size for size, placement in sizes if placement.is_replicate())
