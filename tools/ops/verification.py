"""Reads all of a checkpoint, to find every fault that can be found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed import ProcessGroup

from dist_ckpt import CheckpointCorruptError
from dist_ckpt.storage.location import Location, Storage, StorageOptions

from .ranks import ToolCall, call_on, own_share
from .source import DEFAULT_MEMORY, Meter, Piece, Progress, Size, Source, is_numeric, piece_size
from .wording import abridge, counted, message_of

Item = TypeVar("Item")

_OBJECTS_AT_ONCE = 64
_ELEMENTS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Verification:
    path: str
    tensors: int
    objects: int
    nbytes: int  # Of the tensors.
    problems: list[str]
    unchecked: list[str]  # What this checkpoint gives no means to check.
    notes: list[str]
    unsupported: dict[str, str] = field(default_factory=dict)  # Why a key cannot be read.

    @property
    def ok(self) -> bool:
        return not self.problems and not self.unsupported


def verify(
    path: Location,
    *,
    finite: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: Progress = None,
    process_group: ProcessGroup | None = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> Verification:
    """Check cover, sizes and checksums; with `finite`, also that no tensor holds NaN or Inf.

    Damage is returned, not raised. In a process group all ranks must call it, and share the work.
    """
    source: Source
    storage = Storage(storage_options, timeout)

    def open_source() -> str | None:
        nonlocal source
        try:
            source = Source(resolved, piece_size(memory, resolved), storage)
        except CheckpointCorruptError as error:
            return message_of(error)
        return None

    with call_on(path, storage, process_group, "verify") as (call, resolved, notes):
        if damage := list(filter(None, call.gather("opening the checkpoint", open_source))):
            unread = ["All data, since the checkpoint does not open"]
            shown = storage.open(resolved).path()
            return Verification(shown, 0, 0, 0, damage[:1], unread, notes)
        shares = call.gather("verifying", lambda: _check_share(source, call, finite, progress))
    problems = list(dict.fromkeys(problem for share in shares for problem in share.problems))
    if problems:
        problems += source.store._on_disk(partial(_sharers, problems)) or []
    counts = sum((share.not_finite for share in shares), Counter[str]())
    problems += [f"{key!r} holds {counted(n, 'NaN or Inf value')}" for key, n in counts.items()]
    unchecked = shares[0].unchecked
    if finite and (opaque := [key for key, d in source.dtypes.items() if not is_numeric(d)]):
        unchecked.append(f"NaN and Inf in the packed dtypes of {abridge(opaque)}")
    nbytes = sum(map(source.tensor_bytes, source.shapes))
    objects = len(source.checkpoint.object_keys)
    return Verification(
        source.path,
        len(source.shapes),
        objects,
        nbytes,
        problems,
        unchecked,
        notes,
        source.unsupported,
    )


def _sharers(problems: Sequence[str], step: Path) -> list[str]:
    """The run's other steps that have a damaged file too, under a name of their own."""
    found = []
    for file in sorted(step.glob("save-*/*")):
        if file.is_file() and any(str(file) in problem for problem in problems):
            steps = {own.parents[1] for own in step.parent.glob("*/save-*/*") if _same(own, file)}
            if others := sorted((own.name for own in steps - {step}), key=lambda n: (len(n), n)):
                found.append(f"{file} is also a file of {', '.join(others)}; verify those too")
    return found


def _same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:  # Another step may be pruned meanwhile, or be closed to us.
        return False


class _Findings:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.unchecked: list[str] = []
        self.not_finite = Counter[str]()

    def attempt(self, check: Callable[[], object]) -> None:
        try:
            check()
        except CheckpointCorruptError as error:
            self.problems.append(message_of(error))

    def attempt_all(self, check: Callable[[Sequence[Item]], object], items: Sequence[Item]) -> None:
        """A read stops at its first fault, so the items of one that fails are tried in halves."""
        if len(items) == 1:
            self.attempt(partial(check, items))
            return
        try:
            check(items)
        except CheckpointCorruptError:
            self.attempt_all(check, items[: len(items) // 2])
            self.attempt_all(check, items[len(items) // 2 :])


def _check_share(source: Source, call: ToolCall, finite: bool, progress: Progress) -> _Findings:
    found, checkpoint = _Findings(), source.checkpoint
    chunks: list[Piece] = []
    found.attempt(lambda: found.problems.extend(source.file_faults()))
    files_are_whole = not found.problems
    found.attempt(
        lambda: chunks.extend(
            Piece(k, box) for k in source.shapes for box in source.stored_boxes(k)
        )
    )
    if call.rank == 0:
        found.attempt(
            lambda: found.problems.extend(
                f"{key!r} has {fault}" for key, fault in checkpoint.cover_faults().items()
            )
        )
        found.attempt(source.read_common)
        found.attempt(source.read_notes)
        if files_are_whole:
            found.attempt(lambda: found.unchecked.extend(checkpoint.audit()))
    names = own_share(call, list(checkpoint.object_keys))
    for first in range(0, len(names), _OBJECTS_AT_ONCE):
        found.attempt_all(source.read_objects, names[first : first + _OBJECTS_AT_ONCE])

    own, buffer = own_share(call, chunks, source.nbytes), source.new_buffer()
    meter = Meter(progress, sum(map(source.nbytes, own)))

    def check(batch: Sequence[Piece]) -> None:
        for piece, values in zip(batch, source.read(batch, buffer), strict=True):
            if finite and (count := _count_not_finite(values)):
                found.not_finite[piece.key] += count

    def check_large(chunk: Piece) -> None:
        for piece in source.split(chunk):
            check([piece])
            meter.advance(source.nbytes(piece))

    for batch in source.batches(own):
        if source.nbytes(batch[0]) > source.piece_bytes:
            found.attempt(partial(check_large, batch[0]))
        else:
            found.attempt_all(check, batch)
            meter.advance(sum(map(source.nbytes, batch)))
    return found


def _count_not_finite(values: torch.Tensor) -> int:
    if not (values.is_floating_point() or values.is_complex()) or not is_numeric(values.dtype):
        return 0
    count = 0
    for part in values.view(-1).split(_ELEMENTS_AT_ONCE):
        wide = part.to(torch.complex128) if part.is_complex() else part
        wide = wide.float() if wide.itemsize == 1 else wide
        if not wide.sum().isfinite():  # Much faster than looking at each element.
            count += len(wide) - int(wide.isfinite().sum())
    return count
