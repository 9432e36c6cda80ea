"""Sets the later steps of a run aside, so that training resumes from an earlier one."""

from __future__ import annotations

from datetime import datetime, timezone
from functools import partial

from ..commit.claims import pending_saves
from ..commit.garbage import delete_saves
from ..commit.record import COMMON_PT, DCP_METADATA, MEGATRON_JSON
from ..concurrency import run_parallel
from ..errors import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointNotFoundError,
    abridge,
)
from ..local_tier.identity import note_rollback
from ..storage.store import Store, copy_file, walk
from .steps import FileCheck, Steps


def roll_back(steps: Steps, step: int, *, is_local: bool = False) -> dict[int, str]:
    """Returns where each later step is now. If it is cut short, it can be done again.

    If the step `is_local`, the root need not have it.
    """
    root, numbers = steps.store(), steps.numbers()
    if not is_local:
        _check_whole(steps, step)
    later = [number for number in numbers if number > step]
    for number in later:
        if any(pending_saves(root.child(f"step-{number}")).values()):
            raise CheckpointingException(
                f"Step {number} is being saved; stop the trainer, or wait for that save"
            )
    note_rollback(root, step)
    stamp = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}"[:-3]
    names = {number: f"step-{number}.rolled-back-{stamp}" for number in later}
    for number in reversed(later):  # What a crash leaves is an earlier state of the run.
        root.run(partial(_move, root, f"step-{number}", names[number]))
    return {number: root.path(name) for number, name in names.items()}


def _check_whole(steps: Steps, step: int) -> None:
    found = FileCheck(steps)(step)
    if found is None or found.saved.status == "unfinished":
        others = [n for n, own in steps.scan().items() if own.saved.status == "committed"]
        raise CheckpointNotFoundError(
            f"{steps.store().path()} has no checkpoint of step {step} to go back to; it has "
            f"{abridge(others[::-1]) or 'none'}"
        )
    if found.saved.status not in ("committed", "foreign"):
        raise CheckpointCorruptError(
            f"Step {step} is {found.saved.status}, so choose another to go back to. {found.problem}"
        )


def _move(root: Store, source: str, target: str) -> None:
    if root.rename(source, target):
        return
    # The copy becomes a checkpoint only when it is whole, and the original stays one until then.
    files = set(walk(root.child(source), ""))
    top = [name for name in (COMMON_PT, DCP_METADATA, MEGATRON_JSON) if name in files]

    def copy(name: str) -> None:
        copy_file(root, f"{source}/{name}", f"{target}/{name}")

    run_parallel(copy, sorted(files - {*top}), root.file_streams)
    run_parallel(copy, top, 1)
    delete_saves(root, source)
    root.delete(source)
