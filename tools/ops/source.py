"""A checkpoint that is read piece by piece, within a memory limit."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from dist_ckpt import (
    Box,
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointWarning,
    ShardedObject,
    ShardedTensor,
    open_checkpoint,
)
from dist_ckpt.concurrency import Task
from dist_ckpt.memory import can_cast, find_dtype
from dist_ckpt.memory import dtype_name as dtype_name
from dist_ckpt.state.kinds import key_of
from dist_ckpt.state.notes import Notes
from dist_ckpt.storage.location import Storage

from .simplifier import check_nesting
from .wording import abridge, format_size, parse_size

Size = int | str
Progress = Callable[[int, int], object] | None  # Is given the bytes done, and the bytes in all.

DEFAULT_MEMORY = "512MB"
_LEAST_MEMORY = 1_000_000
# Buffers for reading, casting and writing, on several threads, are each the size of a piece.
_PIECES_IN_MEMORY = 16
# Larger pieces only fall out of the CPU's cache, unless every request is a round trip.
_LOCAL_PIECE_BYTES = 16 << 20
_MOST_IN_BATCH = 1024
_ALIGNMENT = 16


class Piece(NamedTuple):
    key: str
    box: Box


def size_argument(name: str, size: Size, least: int) -> int:
    nbytes = parse_size(size) if isinstance(size, str) else size
    if not isinstance(nbytes, int):
        raise CheckpointingException(f"{name} must be a size such as 256MB or 2GiB, not {size!r}")
    if nbytes < least:
        raise CheckpointingException(
            f"{name} must be at least {format_size(least)}, not {size!r}; write it as in 256MB"
        )
    return nbytes


def memory_limit(memory: Size) -> int:
    return size_argument("--memory", memory, _LEAST_MEMORY)


def piece_size(memory: Size, *paths: str) -> int:
    share = memory_limit(memory) // _PIECES_IN_MEMORY
    nbytes = share if any("://" in path for path in paths) else min(share, _LOCAL_PIECE_BYTES)
    return nbytes - nbytes % _ALIGNMENT


def is_numeric(dtype: torch.dtype) -> bool:
    """Whether torch can compute with it. Packed and opaque dtypes can only be copied."""
    return can_cast(dtype, torch.float32)


class Meter:
    """Counts bytes for a progress callback, from any thread."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self._lock = threading.Lock()
        self.advance(0)

    def advance(self, nbytes: int) -> None:
        if self._progress is not None:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)


class Source:
    def __init__(self, address: str, piece_bytes: int, storage: Storage) -> None:
        self.piece_bytes = piece_bytes
        opened = partial(open_checkpoint, address, memory_budget=piece_bytes, **storage.keywords)
        try:
            self.checkpoint = opened(common_tensors=True)
        except CheckpointCorruptError:
            # If only the common state is damaged, reading it says so, and the rest can be checked.
            self.checkpoint = opened()
        self.unsupported = dict(self.checkpoint.unsupported)
        self.object_keys, self.metrics = self.checkpoint.object_keys, self.checkpoint.metrics
        self.key_paths = self.checkpoint.key_paths
        # The places of the plain tensors in the common state.
        self.plain = {key: self.checkpoint.key_paths[key] for key in self.checkpoint.common_keys}
        self.store = self.checkpoint.store
        self.path = (storage.open(address) if self.checkpoint.is_file else self.store).path()
        self.shapes = {key: info.shape for key, info in self.checkpoint.tensors.items()}
        self.dtypes: dict[str, torch.dtype] = {}
        for key, info in self.checkpoint.tensors.items():
            if (dtype := find_dtype(info.dtype)) is None:
                raise CheckpointingException(
                    f"{key!r} is {info.dtype}, which this torch lacks; upgrade torch"
                )
            self.dtypes[key] = dtype

    def name(self, key: str) -> str:
        """The key, except for a plain tensor whose dotted name another tensor has."""
        return key_of(self.plain[key]) if key in self.plain else key

    def whole(self, key: str) -> Piece:
        return Piece(key, Box.whole(self.shapes[key]))

    def nbytes(self, piece: Piece) -> int:
        return piece.box.volume * self.dtypes[piece.key].itemsize

    def tensor_bytes(self, key: str) -> int:
        return prod(self.shapes[key]) * self.dtypes[key].itemsize

    def stored_boxes(self, key: str) -> list[Box]:
        return [box for box in self.checkpoint.chunks(key) if box.volume]

    def file_faults(self) -> list[str]:
        path = self.store.path
        return [
            f"{path(name)} is missing"
            if size is None
            else f"{path(name)} is cut short: it has {size:,} of {needed:,} bytes"
            for name, size, needed in self.checkpoint.files()
            if size is None or size < needed
        ]

    def require_cover(self, keys: Iterable[str]) -> None:
        """Also keeps an absurd shape from being taken for work to do."""
        faults = self.checkpoint.cover_faults()
        if faulty := [f"{key!r} has {faults[key]}" for key in keys if key in faults]:
            raise CheckpointCorruptError(f"{self.path} is incomplete: {abridge(faulty, 3)}")

    def split(self, piece: Piece, itemsize: int = 0) -> Iterator[Piece]:
        """Parts in row-major order, which also fit as elements of `itemsize` bytes."""
        limit = self.piece_bytes // max(itemsize, self.dtypes[piece.key].itemsize)
        return (Piece(piece.key, box) for box in piece.box.split(limit) if box.volume)

    def batches(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        """Runs that fit in one buffer. Reading has a cost for each call, which they share."""
        batch: list[Piece] = []
        used = 0
        for piece in pieces:
            nbytes = _padded(self.nbytes(piece))
            if batch and (used + nbytes > self.piece_bytes or len(batch) == _MOST_IN_BATCH):
                yield batch
                batch, used = [], 0
            batch.append(piece)
            used += nbytes
        if batch:
            yield batch

    def new_buffer(self) -> torch.Tensor:
        return torch.empty(self.piece_bytes, dtype=torch.uint8, device="cpu")

    def read(
        self, batch: Sequence[Piece], buffer: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """The values of each piece, in the memory of `buffer` or of a new one."""
        if buffer is None:
            nbytes = sum(_padded(self.nbytes(piece)) for piece in batch)
            buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        values, start = [], 0
        for piece in batch:
            nbytes, dtype = self.nbytes(piece), self.dtypes[piece.key]
            values.append(buffer[start : start + nbytes].view(dtype).view(piece.box.sizes))
            start += _padded(nbytes)
        self.read_into(zip(batch, values, strict=True))
        return values

    def read_into(self, wanted: Iterable[tuple[Piece, torch.Tensor]]) -> None:
        leaves = (
            ShardedTensor(key, out, out.dtype, sizes, self.shapes[key], offsets, None)
            for (key, (offsets, sizes)), out in wanted
        )
        self.checkpoint.read(dict(enumerate(leaves)))

    def stream(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, torch.Tensor]]:
        """Each piece with its values, which last until the next is taken. It reads ahead."""
        buffers = [self.new_buffer(), self.new_buffer()]
        ready: Iterable[tuple[Piece, torch.Tensor]] = ()
        for number, batch in enumerate(self.batches(pieces)):
            reading = Task(partial(self.read, batch, buffers[number % 2]))
            reading.start()
            yield from ready
            ready = zip(batch, reading.result(), strict=True)
        yield from ready

    def read_common(self, *, whole: bool = False) -> dict[Any, Any]:
        """Only with `whole` does it hold the plain tensors."""
        return self._read_values(partial(self.checkpoint.read_common, whole=whole))

    def read_notes(self) -> Notes:
        return self._read_values(lambda: self.checkpoint._notes)

    def read_objects(self, unique_keys: Iterable[str]) -> dict[str, Any]:
        leaves = {key: ShardedObject.empty_from_unique_key(key) for key in unique_keys}
        return self._read_values(lambda: self.checkpoint.read(leaves)) if leaves else {}

    def _read_values(self, read: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
        with warnings.catch_warnings():
            # Every operation here handles placeholders, so the advice on them does not apply.
            warnings.filterwarnings("ignore", ".*Placeholder", CheckpointWarning)
            values = read()
        check_nesting(values, self.path)
        return values


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
