"""Reads the TOML files that people write, whatever editor saved them."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Mapping
from typing import Any

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.storage.location import Location, Storage

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 1 << 20
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


def read_toml(
    location: Location, storage: Storage, kind: str, hint: str
) -> tuple[dict[str, Any], str]:
    """The document and its path. `hint` is the likeliest cure for bad syntax."""
    store, name = storage.open_file(location)
    path, size = store.path(name), store.size(name)
    if size is None:
        raise CheckpointLayoutError(f"There is no {kind} file at {path}")
    if size > _MAX_FILE_BYTES:
        raise CheckpointLayoutError(f"{path} is too large to be a {kind} file")
    data = store.read_bytes(name)
    try:
        return parse_toml(data), path
    except (ValueError, RecursionError) as error:
        if any(quote in _decode(data) for quote in _CURLY_QUOTES):
            hint = "use straight quotes"
        raise CheckpointLayoutError(f"{path} is not valid TOML: {error}; {hint}") from error


def parse_toml(data: bytes) -> dict[str, Any]:
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    return tomllib.loads(text.replace("\xa0", " "))


def folded(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The table with its names in lower case."""
    result = {str(name).strip().lower(): value for name, value in table.items()}
    if len(result) < len(table):
        raise ValueError(f"{where} has a name twice, in different letter case")
    return result


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
