"""Cuts one rank's share into chunks and fragments, and writes them in bounded memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from dist_ckpt.plugins.toolkit import (
    Box,
    Bytes,
    CheckpointingException,
    Checksum,
    Chunk,
    Store,
    TensorChunk,
    WriteJob,
    run_parallel,
)

from .arrays import Array
from .fragments import Join, append_fragment, assemble, await_fragments, fragment_file
from .index import ChunkRow, Entries, ObjectPlace

_Task = Callable[[], None]


class Note(NamedTuple):
    """What the plan tells one rank."""

    arrays: dict[str, Array]  # Those that it has a part of.
    straddling: list[tuple[str, Box]]  # Its boxes that have fragments, in their file's order.
    joins: list[Join]  # The straddling chunks that it owns.
    documents: list[tuple[Array, bytes]]


class Writer:
    """Writes files into a save's folder, and keeps what the index must say of them."""

    def __init__(self, store: Store, thread_count: int) -> None:
        self.entries = Entries([], [], [])
        self._store = store
        self._thread_count = thread_count

    def write_share(self, job: WriteJob, patience: float) -> list[Join]:
        """Returns the joins that it left undone, because another rank was late."""
        _run_as_made(self._tasks(job), self._thread_count)
        ready, late = await_fragments(self._store, job.note.joins, patience)
        self.write_joins(ready)
        return late

    def write_joins(self, joins: Sequence[Join]) -> None:
        def write(join: Join) -> None:
            self._write_chunk(join.array, join.number, assemble(self._store, join))

        run_parallel(write, joins, self._thread_count)

    def _tasks(self, job: WriteJob) -> Generator[_Task]:
        """Fragments go first, so that they are there by the time that their owners look."""
        note: Note = job.note
        sources = {(source.key, source.box): source for source in job.tensors}
        at_most = sum(sources[place].nbytes for place in note.straddling)
        with fragment_file(self._store, job.rank, at_most) if at_most else nullcontext() as file:
            for key, box in note.straddling:
                source, array = sources[key, box], note.arrays[key]
                if source.is_staged:  # It can be read only once, so its whole chunks go now.
                    del sources[key, box]
                for number, region, values in _parts(source, array):
                    if file and region != array.grid.cell(number):
                        append_fragment(file, array, region, values)
                    elif source.is_staged:
                        yield partial(self._write_chunk, array, number, values)
        if job.objects:
            yield partial(self._write_objects, f"objects.{job.rank}", job.objects)
        for source in sources.values():
            array = note.arrays[source.key]
            for number, region, values in _parts(source, array):
                if region == array.grid.cell(number):
                    yield partial(self._write_chunk, array, number, values)
        for array, document in note.documents:
            yield partial(self._write_document, array, document)

    def _write_chunk(self, array: Array, number: int, values: np.ndarray) -> None:
        if values.shape != array.grid.chunk:
            padded = np.zeros(array.grid.chunk, values.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        row = ChunkRow(array)
        with self._store.create(array.chunk_file(number), array.chunk_bytes) as file:
            for piece in array.encode(values):
                row.add(piece)
                file.write([piece], stable=True)
        self.entries.chunks.append((array.key, number, row.encode()))

    def _write_document(self, array: Array, document: bytes) -> None:
        self._store.write_bytes(array.document_file, document)
        self.entries.arrays.append((array, Checksum.of([document])))

    def _write_objects(self, name: str, objects: Sequence[Chunk]) -> None:
        offset = 0
        with self._store.create(name, sum(chunk.nbytes for chunk in objects)) as file:

            def written(chunk: Chunk) -> Iterator[Bytes]:
                for piece in chunk.pieces():
                    file.write([piece], stable=not chunk.is_staged)
                    yield piece

            for chunk in objects:
                size, crc = Checksum.of(written(chunk))
                self.entries.objects.append(ObjectPlace(chunk.key, name, offset, size, crc))
                offset += size


def _parts(source: TensorChunk, array: Array) -> Iterator[tuple[int, Box, np.ndarray]]:
    """For each cell that the source meets: its number, the region, and values that stay valid."""
    stream = _Stream(source, array.chunk_bytes)
    for band in array.grid.bands(source.box):
        data = stream.take(band.volume * array.itemsize)
        values = data.view(f"V{array.itemsize}").reshape(band.sizes)
        for number, region in array.grid.meeting(band):
            yield number, region, values[region.slices_in(band)] if band.sizes else values
    stream.finish()


class _Stream:
    """A source's bytes in portions of our choosing. They are copied only if they must be."""

    def __init__(self, source: TensorChunk, copy_ahead: int) -> None:
        self._source = source
        self._pieces = filter(len, source.pieces(max(copy_ahead, 4 << 20)))
        self._rest = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> np.ndarray:
        part = self._up_to(nbytes)
        if len(part) == nbytes and not self._source.is_staged:
            return part
        data, done = np.empty(nbytes, np.uint8), 0
        while True:
            data[done : done + len(part)] = part
            done += len(part)
            if done == nbytes:
                return data
            part = self._up_to(nbytes - done)

    def finish(self) -> None:
        if len(self._rest) or next(self._pieces, None) is not None:
            raise self._wrong_length()

    def _up_to(self, nbytes: int) -> np.ndarray:
        if not len(self._rest):
            piece = next(self._pieces, None)
            if piece is None:
                raise self._wrong_length()
            self._rest = np.frombuffer(piece, np.uint8)
        part, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        return part

    def _wrong_length(self) -> CheckpointingException:
        key, box = self._source.key, self._source.box
        return CheckpointingException(f"The data of {key!r} is not as long as its region {box}")


def _run_as_made(tasks: Generator[_Task], thread_count: int) -> None:
    """A task is made only when a thread is free for it, since it may hold a copy of its data."""
    turn = threading.Lock()

    def run_next() -> bool:
        with turn:
            task = next(tasks, None)
        if task:
            task()
        return task is not None

    def drain(_: int) -> None:
        try:
            while run_next():
                pass
        finally:
            with turn:
                tasks.close()

    run_parallel(drain, range(thread_count), thread_count)
