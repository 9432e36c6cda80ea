"""Carries the position of torchdata's StatefulDataLoader over to another world size.

A DistributedSampler deals one order out in turn, whatever the number of ranks. So ranks that have
each taken n samples have together taken the start of that order, and any other number can go on.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler

from ..errors import CheckpointLayoutError
from ..reporting import issue_warnings

_SNAPSHOT, _MAIN = "_snapshot", "_main_snapshot"  # Where a loader with workers has its position.
_BATCHES, _ITERATOR = "_sampler_iter_yielded", "_sampler_iter_state"


def resize_loader(loader: Any) -> Callable[[list[Any]], Any]:
    """An `on_resize` for `PerRank(loader)`, with which a StatefulDataLoader goes on where it was.

    That takes a `DistributedSampler`, with the dataset and seed that it had. With any other
    sampler, loading at another world size raises. Only with that size may the batch size and
    the number of workers change.
    """
    return partial(_resized_state, loader)


def _resized_state(loader: Any, states: list[Any]) -> dict[str, Any]:
    sampler = _dealing_sampler(loader)
    counts = set(map(_samples_taken, states))
    if len(counts) > 1:
        raise _refusal(f"the saving ranks had taken different numbers of samples, {sorted(counts)}")
    taken = counts.pop() * len(states)
    is_finished = states[0]["_iterator_finished"]
    if is_finished or taken >= min(len(sampler.dataset), sampler.total_size):
        own = len(sampler)
    else:
        # Ranks that started at different counts could end with different numbers of batches.
        own, repeated = divmod(taken, sampler.num_replicas)
        if repeated:
            problem = f"{taken} samples cannot be dealt evenly to {sampler.num_replicas} ranks"
            issue_warnings([f"{problem}, so the loader gives the last {repeated} again"])
    return _state_at(loader, own) | {"_iterator_finished": is_finished}


def _dealing_sampler(loader: Any) -> Any:
    sampler = getattr(loader, "sampler", None)
    if not hasattr(loader, "snapshot_every_n_steps"):
        raise _refusal(f"a {type(loader).__name__} is no StatefulDataLoader")
    if loader.batch_sampler is not None and loader.batch_size is None:
        raise _refusal("it has a batch_sampler of its own")
    origin = getattr(type(sampler), "__iter__", object).__module__
    if not (
        isinstance(sampler, DistributedSampler) and origin.startswith(("torch.", "torchdata."))
    ):
        raise _refusal("only a DistributedSampler has one order for every number of ranks")
    if hasattr(loader.dataset, "load_state_dict"):
        raise _refusal("its dataset has state on each rank")
    if not loader.in_order:
        raise _refusal("with in_order=False its position is not known")
    return sampler


def _samples_taken(state: dict[str, Any]) -> int:
    position = state[_SNAPSHOT][_MAIN] if _SNAPSHOT in state else state
    batches, iterator = position[_BATCHES], position[_ITERATOR] or {}
    # Only the fetcher of an iterable dataset has state.
    fetchers = state[_SNAPSHOT]["_worker_snapshots"].values() if _SNAPSHOT in state else [state]
    if "sampler_iter_state" in iterator or any(own.get("fetcher_state") for own in fetchers):
        raise _refusal("the saving loader had no DistributedSampler")
    if state.get("_steps_since_snapshot"):
        raise _refusal("it was saved between two snapshots; set snapshot_every_n_steps=1")
    return int(iterator.get("samples_yielded", batches))


def _state_at(loader: Any, samples: int) -> dict[str, Any]:
    """This loader's own state, as it would be after so many samples."""
    state: dict[str, Any] = copy.deepcopy(loader.state_dict())
    batches = -(-samples // (loader.batch_size or 1))
    if _SNAPSHOT in state:
        position = state[_SNAPSHOT][_MAIN]
        state[_SNAPSHOT]["_snapshot_step"], state["_steps_since_snapshot"] = batches, 0
    else:
        position, state["_num_yielded"] = state, batches
    position[_BATCHES] = batches
    sampler_state = position["_index_sampler_state"]
    if iterator := position[_ITERATOR]:
        iterator["samples_yielded"], sampler_state = samples, iterator.get("sampler_state")
    if sampler_state:
        sampler_state["yielded"] = samples
    return state


def _refusal(reason: str) -> CheckpointLayoutError:
    return CheckpointLayoutError(
        f"The data loader cannot go on from the same sample at another world size: {reason}. "
        'Pass on_resize="keep" to start its epoch anew, or a function of your own'
    )
