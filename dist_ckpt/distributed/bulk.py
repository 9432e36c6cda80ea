"""Moves large buffers between some ranks, on the CPU and apart from the training groups."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import CheckpointingException, name_ranks
from .rounds import CollectiveCall

_LONGEST_TIMEOUT = 1e6


class BulkLink:
    """A gloo group of `ranks`, all of which must make it. Closing it fails whoever still waits."""

    def __init__(self, operation: CollectiveCall, ranks: Sequence[int]) -> None:
        self._ranks = list(ranks)
        name = operation.shared_key(f"link{hash(tuple(ranks))}")
        timeout = timedelta(seconds=min(operation.timeout, _LONGEST_TIMEOUT))
        store, rank = operation.communicator.private_store(name), self._ranks.index(operation.rank)
        gloo: Any = dist.ProcessGroupGloo
        self._group = gloo(store, rank, len(ranks), timeout)

    def broadcast(self, data: torch.Tensor, sender: int) -> None:
        try:
            self._group.broadcast(data, self._ranks.index(sender)).wait()
        except RuntimeError as error:
            raise CheckpointingException(
                f"Lost contact with one of {name_ranks(self._ranks)} ({str(error).splitlines()[0]})"
            ) from None

    def close(self) -> None:
        del self._group
