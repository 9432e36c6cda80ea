"""The commands that lead to and from Hugging Face model folders."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from . import options
from .options import storage_options
from .session import reporting

_Destination = Annotated[str, Argument(metavar="DST", help="A new folder.")]
_Rules = Annotated[
    str | None, Option(metavar="FILE", help="TOML: further families, or changes to their rules.")
]


def export_model(
    source: options.Source,
    destination: _Destination,
    config_from: Annotated[
        str | None,
        Option(
            metavar="FOLDER",
            help="Where the model's config.json and tokenizer are. By default, in SRC.",
        ),
    ] = None,
    rules: _Rules = None,
    prefix: Annotated[
        str | None, Option(metavar="KEY", help="Which model, if SRC holds several.")
    ] = None,
    exclude: options.Exclude = None,
    dtype: options.Dtype = None,
    shard_size: options.ShardSize = options.SHARD_SIZE,
    overwrite: options.Overwrite = False,
    memory: options.Memory = options.MEMORY,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Turn a checkpoint into a Hugging Face model folder."""
    from ..ops.models import transfer
    from . import display

    with reporting(), display.progress_bar("Exporting") as progress:
        done = transfer.export_model(
            source,
            destination,
            config_from=config_from,
            rules=rules,
            prefix=prefix,
            exclude=exclude or (),
            dtype=dtype,
            shard_size=shard_size,
            overwrite=overwrite,
            memory=memory,
            progress=progress,
            timeout=timeout,
            storage_options=storage_options(storage),
        )
    display.show_conversion(done, as_json)


def import_model(
    source: Annotated[
        str, Argument(metavar="MODEL_FOLDER", help="A Hugging Face model: path or URL.")
    ],
    destination: _Destination,
    rules: _Rules = None,
    exclude: options.Exclude = None,
    per_layer: Annotated[
        bool, Option("--per-layer", help="Give each layer keys of its own, and do not stack them.")
    ] = False,
    overwrite: options.Overwrite = False,
    memory: options.Memory = options.MEMORY,
    timeout: options.Timeout = options.TIMEOUT,
    as_json: options.AsJson = False,
    storage: options.Storage = None,
) -> None:
    """Turn a Hugging Face model folder into a checkpoint for Megatron."""
    from ..ops.models import transfer
    from . import display

    with reporting(), display.progress_bar("Importing") as progress:
        done = transfer.import_model(
            source,
            destination,
            rules=rules,
            exclude=exclude or (),
            per_layer=per_layer,
            overwrite=overwrite,
            memory=memory,
            progress=progress,
            timeout=timeout,
            storage_options=storage_options(storage),
        )
    display.show_import(done, as_json)
