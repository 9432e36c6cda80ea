"""Sizes and lists, as people write and read them."""

from __future__ import annotations

import re
from collections.abc import Collection
from difflib import get_close_matches
from itertools import islice

from dist_ckpt.errors import abridge as abridge

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(text: str) -> int | None:
    """The bytes in "256MB" or "1.5 GiB"; None if it is no size."""
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(nbytes: float) -> str:
    for power, unit in reversed(list(enumerate(("kB", "MB", "GB", "TB"), 1))):
        if nbytes >= 1000**power:
            return f"{nbytes / 1000**power:.1f} {unit}"
    return f"{nbytes:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def nearest(name: str, names: Collection[str]) -> str:
    """The end of a message about a name that is not among `names`."""
    close = get_close_matches(name, list(islice(names, 20_000)), n=3, cutoff=0.3)
    if close:
        return f"; the nearest are {abridge(close)}"
    return f"; there are {abridge(names, 3)}" if names else ""


def message_of(error: Exception) -> str:
    """Without the advice that only callers of `load` can follow."""
    return (
        str(error)
        .replace(". Use another checkpoint, or verify=False to read them anyway", "")
        .replace("; verify=False loads without it", "")
    )


def printable(text: str) -> str:
    """Keys come from files, and must not send commands to a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )
