"""`ls` and `prune`, for the folder of a CheckpointManager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dist_ckpt import (
    CheckpointingException,
    CheckpointNotFoundError,
    Retention,
    RunFolder,
    SavedStep,
    open_store,
)

from .display import show, show_json, table
from .locations import StorageOptions
from .wording import counted, some_of


def list_steps(run: str, storage_options: StorageOptions, as_json: bool) -> None:
    folder, steps = _scan(run, storage_options)
    if as_json:
        show_json({"latest": folder.latest_step(), "steps": list(map(_fields, steps))})
    else:
        show(_table(steps))


def prune_steps(
    run: str, retention: Retention, storage_options: StorageOptions, dry_run: bool, as_json: bool
) -> None:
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
    kept = [saved for saved in steps if saved.step not in gone]
    if as_json:
        lists = {"deleted": list(map(_fields, deleted)), "kept": list(map(_fields, kept))}
        show_json({"dry_run": dry_run, **lists})
        return
    summary = f"{'Would delete' if dry_run else 'Deleted'} {counted(len(deleted), 'step')}"
    staying = some_of([saved.step for saved in kept], 20)
    show([*(_table(deleted) if deleted else ()), f"{summary}, keeping {staying}"])


def _scan(run: str, storage_options: StorageOptions) -> tuple[RunFolder, list[SavedStep]]:
    folder = RunFolder(run, storage_options=storage_options)
    if steps := folder.scan():
        return folder, steps
    others = folder.other_checkpoints()
    raise CheckpointNotFoundError(
        f"{open_store(run, storage_options).path()} holds no step-<n> folders of a "
        "CheckpointManager" + (f"; use inspect for {some_of(others, 3)}" if others else "")
    )


def _fields(saved: SavedStep) -> dict[str, Any]:
    saved_at = saved.saved_at.isoformat() if saved.saved_at else None
    return saved._asdict() | {"metrics": dict(saved.metrics), "saved_at": saved_at}


def _table(steps: Sequence[SavedStep]) -> list[str]:
    rows = [
        (
            str(saved.step),
            saved.status,
            f"{saved.saved_at.astimezone():%Y-%m-%d %H:%M:%S}" if saved.saved_at else "",
            " ".join(f"{name}={value:g}" for name, value in saved.metrics.items()),
        )
        for saved in steps
    ]
    return table([("step", "status", "saved", "metrics"), *rows])
