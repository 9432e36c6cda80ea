"""What this process keeps for each process group."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist

from ..compat import group_store
from ..errors import CheckpointingException
from ..runtime import Parts, runtime
from .communicator import Communicator, LocalCommunicator, StoreCommunicator

# As a `process_group`: this process only, whatever groups there are.
ALONE: Any = object()


class Group(Parts):
    """Its parts, such as its plans, last as long as the process group does."""

    def __init__(self, shared: StoreCommunicator | None = None) -> None:
        super().__init__()
        self._shared = shared
        self.size = shared.size if shared else 1

    def communicator(self) -> Communicator:
        """A single process gets a new one for each call, so that its threads never meet."""
        return self._shared or LocalCommunicator()


class _Groups:
    def __init__(self) -> None:
        self.alone = Group()
        self.known: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


def group_for(process_group: dist.ProcessGroup | None) -> Group:
    groups = runtime.part(_Groups)
    if process_group is ALONE or not (dist.is_available() and dist.is_initialized()):
        return groups.alone
    member_of = dist.group.WORLD if process_group is None else process_group
    if not isinstance(member_of, dist.ProcessGroup):
        raise CheckpointingException(
            f"process_group must be a group that this rank belongs to, not {process_group!r}"
        )
    if member_of.size() == 1:
        return groups.alone
    if member_of not in groups.known:
        if dist.get_backend() == dist.Backend.MPI:  # Its subgroups have no store either.
            raise CheckpointingException(
                "torch's MPI back end has no key-value store, which the ranks need to agree on a "
                'checkpoint; call init_process_group with "gloo" or "nccl", also under mpirun'
            )
        shared = StoreCommunicator(group_store(member_of), member_of.rank(), member_of.size())
        groups.known.setdefault(member_of, Group(shared))
    return groups.known[member_of]
