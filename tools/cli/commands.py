"""The commands and their options. Operations are imported when they run, so that help is quick."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Argument, Option

from ..ops import __version__
from . import model_commands, options, run_commands
from .options import pairs, storage_options
from .session import Exit, is_first_rank, reporting, run

_MEMORY = options.MEMORY

app = typer.Typer(
    name="dist-ckpt",
    help="Inspect, verify, compare, convert, reshard and export checkpoints.",
    epilog=(
        "Exit codes: 0 done, 1 a difference or fault was found, 2 bad request or unsupported "
        "value, 3 no checkpoint, 4 damaged checkpoint, 5 storage failed."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    run(lambda: app(prog_name="dist-ckpt"))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dist-ckpt {__version__}")
        raise typer.Exit


def _verdict(is_found: bool, is_unsupported: bool) -> Exit:
    """What cannot be read is neither damage nor a difference, and not in order either."""
    return Exit.FOUND if is_found else Exit.BAD_REQUEST if is_unsupported else Exit.OK


@app.callback()
def _before_any(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def inspect(
    path: options.Checkpoint,
    key: Annotated[
        str | None, Argument(metavar="[KEY]", help="Draw how this tensor is cut.")
    ] = None,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Show what a checkpoint holds, without reading its tensors."""
    from ..ops import inspection
    from ..ops.locations import Storage
    from .inspection_report import show_inspection

    if is_first_rank():
        with reporting():
            found = inspection.survey(
                path, key, Storage(storage_options(storage), timeout), inspection.outline_common
            )
            show_inspection(found, key, as_json)
        raise typer.Exit(_verdict(bool(found.problems), bool(found.unsupported)))


@app.command()
def verify(
    path: options.Checkpoint,
    finite: Annotated[bool, Option("--finite", help="Also look for NaN and Inf.")] = False,
    all_steps: Annotated[bool, Option("--all", help="Check every step of a run folder.")] = False,
    memory: options.Memory = _MEMORY,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Check the cover, the sizes and every checksum."""
    from ..ops import runs, verification
    from . import display, run_report

    if all_steps:
        if is_first_rank():
            with reporting(), display.progress_bar("Verifying") as progress:
                run = runs.Run(path, storage_options(storage), timeout)
                results = run.verify_all(memory, finite=finite, progress=progress)
            run_report.show_run_verification(results, as_json)
            has_problems = any(own.found.problems for own in results)
            raise typer.Exit(_verdict(has_problems, any(own.found.unsupported for own in results)))
        return
    with reporting(), display.progress_bar("Verifying") as progress:
        found = verification.verify(
            path,
            finite=finite,
            memory=memory,
            progress=progress,
            timeout=timeout,
            storage_options=storage_options(storage),
        )
    display.show_verification(found, as_json)
    raise typer.Exit(_verdict(bool(found.problems), bool(found.unsupported)))


@app.command()
def diff(
    a: Annotated[str, Argument(metavar="A", help="A checkpoint or run folder: path or URL.")],
    b: Annotated[str, Argument(metavar="B", help="Another, in any format and layout.")],
    rtol: Annotated[float, Option(help="Floats may differ by atol + rtol * |B|.")] = 0.0,
    atol: Annotated[float, Option(help="The absolute part of that tolerance.")] = 0.0,
    include: options.Include = None,
    exclude: options.Exclude = None,
    memory: options.Memory = _MEMORY,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Compare tensors, objects and common state by value."""
    from ..ops import comparison
    from . import display

    if is_first_rank():
        with reporting(), display.progress_bar("Comparing") as progress:
            found = comparison.diff(
                a,
                b,
                rtol=rtol,
                atol=atol,
                include=include or (),
                exclude=exclude or (),
                memory=memory,
                progress=progress,
                timeout=timeout,
                storage_options=storage_options(storage),
            )
        display.show_comparison(found, as_json)
        raise typer.Exit(_verdict(found.differs, not found.equal))


@app.command()
def convert(
    source: options.Source,
    destination: Annotated[str, Argument(metavar="DST", help="A new folder or file.")],
    to: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="torch_dist, zarr, safetensors or torch. By default, as the suffix of DST says, "
            "or else torch_dist.",
        ),
    ] = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Replace a prefix, or a pattern as in 'a.*.w=b.*.weight'."),
    ] = None,
    dtype: options.Dtype = None,
    shard_size: options.ShardSize = options.SHARD_SIZE,
    overwrite: options.Overwrite = False,
    memory: options.Memory = _MEMORY,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Write a checkpoint in another format."""
    from ..ops import conversion
    from . import display

    with reporting(), display.progress_bar("Converting") as progress:
        done = conversion.convert(
            source,
            destination,
            to,
            include=include or (),
            exclude=exclude or (),
            rename=pairs(rename, "--rename", "OLD=NEW"),
            dtype=dtype,
            shard_size=shard_size,
            overwrite=overwrite,
            memory=memory,
            progress=progress,
            timeout=timeout,
            storage_options=storage_options(storage),
        )
    display.show_conversion(done, as_json)


@app.command()
def reshard(
    source: options.Source,
    destination: Annotated[str | None, Argument(metavar="DST", help="A new folder.")] = None,
    shards: Annotated[
        int | None, Option(metavar="N", help="Cut every tensor into this many parts.")
    ] = None,
    axis: Annotated[
        int | None, Option(metavar="N", help="The axis for --shards; by default 0.")
    ] = None,
    layout: Annotated[
        str | None, Option(metavar="FILE", help="TOML: parallel sizes, and key patterns to axes.")
    ] = None,
    to: Annotated[str, Option(metavar="FORMAT", help="torch_dist or zarr.")] = "torch_dist",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the layout, and show the bytes of each rank.")
    ] = False,
    overwrite: options.Overwrite = False,
    memory: options.Memory = _MEMORY,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Rewrite the chunks so that each future rank reads only its own."""
    from ..ops import resharding
    from . import display

    with reporting(), display.progress_bar("Resharding") as progress:
        done = resharding.reshard(
            source,
            destination,
            shards=shards,
            axis=axis,
            layout=layout,
            to=to,
            dry_run=dry_run,
            overwrite=overwrite,
            memory=memory,
            progress=progress,
            timeout=timeout,
            storage_options=storage_options(storage),
        )
    display.show_resharding(done, as_json)


app.command("export")(model_commands.export_model)
app.command("import")(model_commands.import_model)
for _command in (run_commands.ls, run_commands.prune, run_commands.rollback, run_commands.gather):
    app.command()(_command)
