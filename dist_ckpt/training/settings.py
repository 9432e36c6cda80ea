"""Checks a manager's arguments."""

from __future__ import annotations

from ..errors import CheckpointingException, checked_int
from ..local_tier.hosts import TierOptions
from ..local_tier.identity import checked_run_id
from ..storage.location import Location, open_store
from .durable import DurableTier


def interval(name: str, steps: int | None, is_always_by_default: bool) -> int | None:
    if steps is None:
        return 1 if is_always_by_default else None
    return checked_int(name, steps)


def tier_options(
    durable: DurableTier | None,
    directory: Location | None,
    every_steps: int | None,
    copies: int | None,
    address: str | None,
    run_id: str | None,
) -> TierOptions | None:
    if durable is None and (directory is None or run_id is None):
        raise CheckpointingException("A manager needs a root, or else local_dir and run_id")
    if directory is None:
        if (every_steps, copies, address, run_id) != (None,) * 4:
            raise CheckpointingException("The options local_* and run_id go with local_dir")
        return None
    if durable and run_id is not None:
        raise CheckpointingException("run_id is for a run without a root; a root keeps its own id")
    if (store := open_store(directory)).is_remote:
        raise CheckpointingException(f"local_dir must be a folder of this host, not {store.path()}")
    return TierOptions(
        directory=store.path(),
        copies=None if copies is None else checked_int("local_copies", copies),
        run_id=None if durable else checked_run_id(run_id),
        address=address,
        root=durable.folder._steps.store if durable else None,
    )
