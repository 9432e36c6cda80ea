"""`ls` and `prune`, for the folder of a CheckpointManager."""

from __future__ import annotations

from typing import Any

from dist_ckpt import (
    CheckpointingException,
    CheckpointNotFoundError,
    Retention,
    RunFolder,
    open_store,
)
from dist_ckpt import SavedStep as SavedStep
from dist_ckpt.storage.location import StorageOptions

from .wording import some_of


def list_steps(run: str, storage_options: StorageOptions) -> tuple[list[SavedStep], int | None]:
    """All steps, and the number of the one to resume from."""
    folder, steps = _scan(run, storage_options)
    return steps, folder.latest_step()


def prune_steps(
    run: str, storage_options: StorageOptions, dry_run: bool, **rules: Any
) -> tuple[list[SavedStep], list[SavedStep]]:
    """The steps that go, and those that stay. `rules` are those of `Retention`."""
    if (rules["keep_best"] is None) != (rules["best_metric"] is None):
        raise CheckpointingException("--keep-best and --best-metric go together")
    retention = Retention(**rules)
    if retention == Retention(best_mode=retention.best_mode):
        raise CheckpointingException("Say what to keep: --keep-last, --keep-every or --keep-best")
    folder, steps = _scan(run, storage_options)
    metrics = sorted({name for saved in steps for name in saved.metrics})
    if retention.best_metric not in (None, *metrics):
        raise CheckpointingException(
            f"No checkpoint has the metric {retention.best_metric!r}, so none would be kept as "
            f"the best; they have {some_of(metrics) or 'no metrics'}"
        )
    deleted = folder.prune(retention, dry_run=dry_run)
    gone = {saved.step for saved in deleted}
    return deleted, [saved for saved in steps if saved.step not in gone]


def _scan(run: str, storage_options: StorageOptions) -> tuple[RunFolder, list[SavedStep]]:
    folder = RunFolder(run, storage_options=storage_options)
    if steps := folder.scan():
        return folder, steps
    others = folder.other_checkpoints()
    raise CheckpointNotFoundError(
        f"{open_store(run, storage_options).path()} holds no step-<n> folders of a "
        "CheckpointManager" + (f"; use inspect for {some_of(others, 3)}" if others else "")
    )
