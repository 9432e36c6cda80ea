"""Writes one data file straight from the tensors' memory, checksumming as it goes."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import Bytes, Chunk, FileWriter, Shape, Store, TensorChunk, in_turn

from .flattening import flatten
from .framing import Frame, frame_for
from .receipts import DataFile, Item, block_size

# Written while the checksum's pass has it in the CPU's cache.
_BATCH_BYTES = 1 << 20
# Copying a staged piece this small is cheaper than a system call of its own.
_SMALL_PIECE_BYTES = 64 << 10
_ROUGH_FRAME_BYTES = 1 << 10


def write_data_file(
    store: Store,
    name: str,
    chunks: Sequence[Chunk],
    copy_ahead: int,
    flat_cells: Mapping[str, Shape],
) -> DataFile:
    items, cells = [], {}
    size_hint = sum(chunk.nbytes for chunk in chunks) + _ROUGH_FRAME_BYTES * len(chunks)
    with store.create(name, size_hint) as file, closing(in_turn(chunks, copy_ahead)) as turns:
        stream = _ItemStream(file)
        for chunk, pieces in turns:
            if isinstance(chunk, TensorChunk):
                if cell := flat_cells.get(chunk.key):
                    cells[chunk.key] = cell
                frame = frame_of(chunk, flat_cells)
                stream.begin_item(frame.length)
                stream.append(frame.head)
                _append_chunk(stream, chunk, pieces, copy_ahead)
                stream.append(frame.tail(stream.crc))
                item = Item(chunk.key, chunk.box, frame.length, len(frame.head))
            else:
                stream.begin_item(chunk.nbytes)
                _append_chunk(stream, chunk, pieces, copy_ahead)
                item = Item(chunk.key, None, chunk.nbytes, 0)
            stream.end_item()
            items.append(item)
        stream.flush()
    return DataFile.of(name, items, stream.crcs.tobytes(), cells)


def frame_of(chunk: TensorChunk, flat_cells: Mapping[str, Shape]) -> Frame:
    stored = flatten(chunk.box, cell) if (cell := flat_cells.get(chunk.key)) else chunk.box
    return frame_for(chunk.info.dtype, stored.sizes, chunk.nbytes)


class _ItemStream:
    """Batches buffers for vectored writes, and notes the running CRC at each block's end."""

    def __init__(self, file: FileWriter) -> None:
        self.position = 0
        self.crc = 0
        self.crcs = array("I")
        self._file = file
        self._batch: list[Bytes] = []
        self._stable = True
        self._flushed = 0
        self._block = self._room = 0

    def begin_item(self, length: int) -> None:
        self.crc = 0
        self._block = self._room = block_size(length)

    def end_item(self) -> None:
        self.crcs.append(self.crc)

    def append(self, data: Bytes) -> None:
        while len(data) > (step := min(self._room, _BATCH_BYTES)):
            data = memoryview(data)
            self._add(data[:step])
            data = data[step:]
            if not self._room:
                self.crcs.append(self.crc)
                self._room = self._block
        self._add(data)

    def append_staged(self, data: Bytes) -> None:
        """Its memory may be reused once this returns."""
        self._stable = False
        self.append(data)
        self.flush()
        self._stable = True

    def flush(self) -> None:
        self._file.write(self._batch, stable=self._stable)
        self._batch, self._flushed = [], self.position

    def _add(self, data: Bytes) -> None:
        self.crc = crc32(data, self.crc)
        self._batch.append(data)
        self._room -= len(data)
        self.position += len(data)
        if self.position - self._flushed >= _BATCH_BYTES:
            self.flush()


def _append_chunk(
    stream: _ItemStream, chunk: Chunk, pieces: Iterable[Bytes], copy_ahead: int
) -> None:
    is_staged = chunk.is_staged
    for piece in pieces:
        if not is_staged:
            stream.append(piece)
        elif chunk.nbytes <= min(_SMALL_PIECE_BYTES, copy_ahead):
            stream.append(bytes(piece))
        else:
            stream.append_staged(piece)
