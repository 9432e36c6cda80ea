"""Prints what the commands for a run folder have found or done."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..ops.gathering import Gathering
from ..ops.runs import Finding, SavedStep, StepVerification
from ..ops.wording import abridge, counted, format_size
from .display import problem_lines, show, show_json, show_verification, table


def show_steps(found: Sequence[Finding], latest: int | None, as_json: bool) -> None:
    if as_json:
        steps = [_step_fields(own.saved) | {"problem": own.problem or None} for own in found]
        show_json({"latest": latest, "steps": steps})
        return
    show(_step_table([own.saved for own in found]))
    faulty = (own for own in found if own.problem and own.saved.status != "foreign")
    show(problem_lines([f"step {own.saved.step}: {own.problem}" for own in faulty]))


def show_rollback(step: int, moved: Mapping[int, str], as_json: bool) -> None:
    if as_json:
        aside = [{"step": number, "path": path} for number, path in moved.items()]
        show_json({"step": step, "set_aside": aside})
        return
    show(f"Step {number} is now at {path}" for number, path in moved.items())
    show([f"Set {counted(len(moved), 'step')} aside; training resumes from step {step}"])


def show_gathering(found: Gathering, as_json: bool) -> None:
    if as_json:
        show_json(vars(found))
        return
    show([*found.notes, f"Wrote step {found.step} to {found.path}: {format_size(found.nbytes)}"])


def show_run_verification(results: Sequence[StepVerification], as_json: bool) -> None:
    if as_json:
        steps = [{"step": own.step, "ok": own.found.ok, **vars(own.found)} for own in results]
        show_json({"ok": all(own.found.ok for own in results), "steps": steps})
        return
    for own in results:
        show_verification(own.found, False)
    sound = [own.step for own in results if own.found.ok]
    newest = f"; the newest is step {sound[-1]}" if sound else ""
    show([f"{len(sound):,} of {counted(len(results), 'step')} in order{newest}"])


def show_pruning(
    deleted: Sequence[SavedStep], kept: Sequence[SavedStep], dry_run: bool, as_json: bool
) -> None:
    if as_json:
        lists = {"deleted": list(map(_step_fields, deleted)), "kept": list(map(_step_fields, kept))}
        show_json({"dry_run": dry_run, **lists})
        return
    summary = f"{'Would delete' if dry_run else 'Deleted'} {counted(len(deleted), 'step')}"
    staying = abridge([saved.step for saved in kept], 20)
    show([*(_step_table(deleted) if deleted else ()), f"{summary}, keeping {staying}"])


def _step_fields(saved: SavedStep) -> dict[str, Any]:
    saved_at = saved.saved_at.isoformat() if saved.saved_at else None
    return saved._asdict() | {"metrics": dict(saved.metrics), "saved_at": saved_at}


def _step_table(steps: Sequence[SavedStep]) -> list[str]:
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
