"""The arguments that several commands share."""

from __future__ import annotations

import json
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

TIMEOUT = 1800.0
MEMORY = "512MB"
SHARD_SIZE = "5GB"

Source = Annotated[str, Argument(metavar="SRC", help="A checkpoint or run folder: path or URL.")]
Checkpoint = Annotated[
    str, Argument(metavar="PATH", help="A checkpoint or run folder: path or URL.")
]
Run = Annotated[str, Argument(metavar="RUN", help="The folder of a CheckpointManager.")]
Memory = Annotated[str, Option(metavar="SIZE", help="The most memory to use for tensor data.")]
Dtype = Annotated[
    str | None, Option("--dtype", metavar="DTYPE", help="Cast the floating-point tensors.")
]
ShardSize = Annotated[
    str, Option(metavar="SIZE", help="Where a safetensors file ends and the next begins.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the checkpoint that is at DST.")]
Timeout = Annotated[
    float, Option(metavar="SECONDS", help="How long to wait for storage that does not answer.")
]
Include = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Only keys that match, or lie below one. * is any text."),
]
Exclude = Annotated[list[str] | None, Option(metavar="PATTERN", help="Leave such keys out.")]
Storage = Annotated[
    list[str] | None,
    Option("--storage-option", metavar="NAME=VALUE", help="For URLs, such as endpoint_url=..."),
]


def pairs(given: list[str] | None, option: str, form: str) -> dict[str, str]:
    if any("=" not in text for text in given or ()):
        raise BadParameter(f"write it as {form}", param_hint=option)
    split = [text.partition("=") for text in given or ()]
    result = {name: value for name, _, value in split}
    if len(result) < len(split):
        raise BadParameter("one name is given twice", param_hint=option)
    return result


def storage_options(given: list[str] | None) -> dict[str, Any] | None:
    options = pairs(given, "--storage-option", "NAME=VALUE")
    return {name: _value(name, text) for name, text in options.items()} or None


def _value(name: str, text: str) -> Any:
    """JSON where it is that. Credentials stay text even if they are all digits."""
    if name in ("key", "secret", "token", "username", "password"):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
