"""Prints results: as text for people, or as JSON for scripts."""

from __future__ import annotations

import json
import math
import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import rich.progress
import torch
import typer
from rich.console import Console

from ..ops.source import Progress, dtype_name, is_numeric
from ..ops.wording import counted, format_size, printable
from .session import Exit, say

if TYPE_CHECKING:
    from ..ops.comparison import Comparison
    from ..ops.conversion import Conversion
    from ..ops.models.transfer import ModelImport
    from ..ops.resharding import Resharding
    from ..ops.verification import Verification

_MOST_RANKS = 16
_MOST_PROBLEMS = 50


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield None
        return
    columns = (
        rich.progress.TextColumn(label),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def show(lines: Iterable[str]) -> None:
    """Lines are never wrapped or cut, so that keys can be copied and searched."""
    try:
        print("".join(f"{printable(line)}\n" for line in lines), end="", flush=True)
    except BrokenPipeError:  # As after `| head`. Python would report it again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(Exit.BROKEN_PIPE) from None


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(note, "note")


def unsupported_lines(unsupported: Mapping[str, str]) -> list[str]:
    return problem_lines([f"{key!r}: {why}" for key, why in unsupported.items()], "unsupported")


def problem_lines(problems: Sequence[str], label: str = "problem") -> list[str]:
    lines = [f"{label}: {problem}" for problem in problems[:_MOST_PROBLEMS]]
    if rest := len(problems) - len(lines):
        lines.append(f"... and {rest:,} more, which --json lists")
    return lines


def show_json(value: Any) -> None:
    show(json.dumps(_json_value(value), indent=2, allow_nan=False).splitlines())


def _json_value(value: Any) -> Any:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return describe(value)


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        is_number = value.numel() == 1 and value.itemsize > 1 and is_numeric(value.dtype)
        number = f" = {value.item()}" if is_number else ""
        return f"tensor {dtype_name(value.dtype)} {list(value.shape)}{number}"
    if isinstance(value, bytes | bytearray) and len(value) > 32:
        return f"{len(value):,} bytes"
    return repr(value)


def show_verification(found: Verification, as_json: bool) -> None:
    show_notes(found.notes)
    if as_json:
        show_json({"ok": found.ok, **vars(found)})
        return
    show([*problem_lines(found.problems), *unsupported_lines(found.unsupported)])
    show(f"not checked: {line}" for line in found.unchecked)
    read = f"{counted(found.tensors, 'tensor')}, {counted(found.objects, 'object')}"
    if found.ok:
        show([f"OK: {found.path} ({read}, {format_size(found.nbytes)})"])
    elif not found.problems:
        unread = counted(len(found.unsupported), "key")
        show([f"UNSUPPORTED: {found.path} has {unread} that cannot be read; {read} are in order"])
    else:
        show([f"FAILED: {found.path} has {counted(len(found.problems), 'problem')}"])


def show_comparison(found: Comparison, as_json: bool) -> None:
    show_notes(found.notes)
    if as_json:
        show_json({"equal": found.equal, **vars(found)})
        return
    rows = [
        (key, entry.status, "" if entry.largest is None else f"{entry.largest:.3g}", entry.detail)
        for key, entry in found.keys.items()
        if entry.status != "equal" or entry.detail
    ]
    if rows:
        show(table([("key", "result", "largest", ""), *rows]))
    counts = Counter(entry.status for entry in found.keys.values())
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "no keys"
    verdict = "SAME" if found.equal else "DIFFERENT" if found.differs else "UNSUPPORTED"
    show([f"{verdict}: {summary}"])


def _show_remarks(done: Conversion | Resharding) -> None:
    show_notes(done.notes)
    for line in done.left_out:
        say(line, "left out")


def show_conversion(done: Conversion, as_json: bool) -> None:
    _show_remarks(done)
    if as_json:
        show_json(done)
        return
    what = f"{counted(done.tensors, 'tensor')} ({format_size(done.nbytes)})"
    show([f"Wrote {what} to {done.path} as {done.format}"])


def show_import(done: ModelImport, as_json: bool) -> None:
    show_conversion(done, as_json)
    if not as_json:
        show([f"Start Megatron with: {shlex.join(['--load', done.path, *done.megatron_flags])}"])


def show_resharding(done: Resharding, as_json: bool) -> None:
    _show_remarks(done)
    if as_json:
        show_json(done)
        return
    ranks = zip(product(*map(range, done.sizes.values())), done.rank_bytes, strict=True)
    rows = [(*map(str, place), format_size(nbytes)) for place, nbytes in islice(ranks, _MOST_RANKS)]
    show(table([(*done.sizes, "reads"), *rows]))
    if len(done.rank_bytes) > _MOST_RANKS:
        least, most = format_size(min(done.rank_bytes)), format_size(max(done.rank_bytes))
        show([f"... {len(done.rank_bytes):,} ranks in all, which read from {least} to {most} each"])
    what = f"{counted(done.tensors, 'tensor')} in {counted(done.chunks, 'chunk')}"
    show([f"Wrote {what} to {done.path}" if done.path else f"Would write {what}"])
