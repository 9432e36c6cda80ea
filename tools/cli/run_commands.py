"""The commands for the folder of a CheckpointManager."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from . import options
from .options import storage_options
from .session import is_first_rank, reporting


def ls(
    folder: options.Run,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """List the steps in a run folder."""
    from ..ops import runs
    from . import run_report

    if is_first_rank():
        with reporting():
            found, latest = runs.Run(folder, storage_options(storage), timeout).list_steps()
        run_report.show_steps(found, latest, as_json)


def prune(
    folder: options.Run,
    keep_last: Annotated[int | None, Option(metavar="N", min=1, help="The newest N.")] = None,
    keep_every: Annotated[
        int | None, Option(metavar="N", min=1, help="Steps that are a multiple of N.")
    ] = None,
    keep_best: Annotated[int | None, Option(metavar="N", min=1, help="The best N.")] = None,
    best_metric: Annotated[
        str | None, Option(metavar="NAME", help="The metric for --keep-best.")
    ] = None,
    highest: Annotated[
        bool, Option("--highest/--lowest", help="Which value of that metric is best.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would go.")] = False,
    verify: Annotated[
        bool,
        Option("--verify", help="First read every byte of the newest and best steps that stay."),
    ] = False,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Delete the steps that no rule keeps. The newest always stays."""
    from ..ops import runs
    from . import run_report

    if is_first_rank():
        with reporting():
            deleted, kept = runs.Run(folder, storage_options(storage), timeout).prune(
                dry_run,
                verify,
                keep_last=keep_last,
                keep_every=keep_every,
                keep_best=keep_best,
                best_metric=best_metric,
                best_mode="max" if highest else "min",
            )
        run_report.show_pruning(deleted, kept, dry_run, as_json)


def rollback(
    folder: options.Run,
    step: Annotated[int, Argument(metavar="STEP", min=0, help="The step to resume from.")],
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Set the steps after STEP aside, without deleting them."""
    from ..ops import runs
    from . import run_report

    if is_first_rank():
        with reporting():
            moved = runs.Run(folder, storage_options(storage), timeout).roll_back(step)
        run_report.show_rollback(step, moved, as_json)


def gather(
    folders: Annotated[
        list[str], Argument(metavar="FOLDER...", help="Each host's local_dir, or a copy of it.")
    ],
    destination: Annotated[str, Argument(metavar="DST", help="A new folder: path or URL.")],
    step: Annotated[
        int | None, Option(metavar="N", min=0, help="By default the newest that is whole.")
    ] = None,
    run: Annotated[str | None, Option(metavar="NAME", help="If the folders hold several.")] = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Make an ordinary checkpoint from the hosts' folders of a local tier."""
    from ..ops import gathering
    from ..ops.locations import Storage
    from . import display, run_report

    if is_first_rank():
        with reporting(), display.progress_bar("Gathering") as progress:
            way = Storage(storage_options(storage), timeout)
            found = gathering.gather(
                folders, destination, way, step=step, run=run, progress=progress
            )
        run_report.show_gathering(found, as_json)
