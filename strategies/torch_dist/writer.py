"""Writes one data file straight from the tensors' memory, checksumming as it goes."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from contextlib import closing

from zlib_ng.zlib_ng import crc32

from dist_ckpt.plugins.toolkit import (
    NO_TURN,
    Bytes,
    Chunk,
    FileWriter,
    Shape,
    Store,
    TensorChunk,
    Turn,
    in_turn,
)

from .flattening import flatten
from .framing import Frame, frame_for
from .receipts import LEAST_BLOCK_BYTES, DataFile, Item, block_size

# Written while the checksum's pass has it in the CPU's cache.
_BATCH_BYTES = 1 << 20
# A GPU's slab goes in one call: more calls on many threads cost more than the cache gains.
_STAGED_BATCH_BYTES = 8 << 20
# A chunk up to this size has blocks whose checksums take less time than passing the GIL on.
SHORT_BLOCKS_UP_TO = 16 << 20
_ROUGH_FRAME_BYTES = 1 << 10


def write_data_file(
    store: Store,
    name: str,
    chunks: Sequence[Chunk],
    copy_ahead: int,
    flat_cells: Mapping[str, Shape],
    turn: Turn,
) -> DataFile:
    items, cells = [], {}
    size_hint = sum(chunk.nbytes for chunk in chunks) + _ROUGH_FRAME_BYTES * len(chunks)
    with store.create(name, size_hint) as file:
        stream = _ItemStream(file, copy_ahead, turn)
        with closing(in_turn(chunks, copy_ahead, turn, stream.flush)) as turns:
            for chunk, pieces in turns:
                if isinstance(chunk, TensorChunk):
                    if cell := flat_cells.get(chunk.key):
                        cells[chunk.key] = cell
                    frame = frame_of(chunk, flat_cells)
                    items.append(Item(chunk.key, chunk.box, frame.length, len(frame.head)))
                else:
                    frame = None
                    items.append(Item(chunk.key, None, chunk.nbytes, 0))
                for piece in pieces:
                    stream.append(chunk, frame, piece)
            stream.flush()
    return DataFile.of(name, items, stream.crcs.tobytes(), cells)


def frame_of(chunk: TensorChunk, flat_cells: Mapping[str, Shape]) -> Frame:
    stored = flatten(chunk.box, cell) if (cell := flat_cells.get(chunk.key)) else chunk.box
    return frame_for(chunk.info.dtype, stored.sizes, chunk.nbytes)


class _ItemStream:
    """Batches pieces for vectored writes. It frames them, and notes the CRC at each block's end."""

    def __init__(self, file: FileWriter, copy_ahead: int, turn: Turn) -> None:
        self.crcs = array("I")
        self._file, self._turn = file, turn
        self._staged_limit = min(copy_ahead, _STAGED_BATCH_BYTES)
        self._batch: list[tuple[int, Frame | None, Bytes]] = []  # Each with its chunk's length.
        self._batch_bytes = 0
        self._stable = True
        # Of the item that is being written: the bytes left of its chunk, and of its block.
        self._left = self._room = self._block = self._crc = 0

    def append(self, chunk: Chunk, frame: Frame | None, data: Bytes) -> None:
        if len(data) > _BATCH_BYTES:
            for start in range(0, len(data), _BATCH_BYTES):
                self.append(chunk, frame, memoryview(data)[start : start + _BATCH_BYTES])
        elif data:
            self._batch.append((chunk.nbytes, frame, data))
            self._batch_bytes += len(data)
            self._stable = self._stable and not chunk.is_staged
            if self._batch_bytes >= (_BATCH_BYTES if self._stable else self._staged_limit):
                self.flush()

    def flush(self) -> None:
        if not self._batch:
            return
        buffers: list[Bytes] = []
        # Only the larger batches, of staged pieces, are worth the wait for a turn.
        is_short = not self._stable and max(own[0] for own in self._batch) <= SHORT_BLOCKS_UP_TO
        with self._turn if is_short else NO_TURN:
            for nbytes, frame, piece in self._batch:
                if frame and len(piece) == nbytes and frame.length <= LEAST_BLOCK_BYTES:
                    # A whole item in one block. Thousands of small tensors take this way.
                    tail = frame.tail(crc := crc32(piece, frame.head_crc))
                    buffers += (frame.head, piece, tail)
                    self.crcs.append(crc32(tail, crc))
                    continue
                if not self._left:
                    self._left, self._crc = nbytes, 0
                    self._block = self._room = block_size(frame.length if frame else nbytes)
                    if frame:
                        buffers.append(self._summed(frame.head))
                buffers.append(self._summed(piece))
                self._left -= len(piece)
                if not self._left:
                    if frame:
                        buffers.append(self._summed(frame.tail(self._crc)))
                    self.crcs.append(self._crc)
        self._file.write(buffers, stable=self._stable)
        self._batch, self._batch_bytes, self._stable = [], 0, True

    def _summed(self, data: Bytes) -> Bytes:
        crc, room, rest = self._crc, self._room, data
        while len(rest) > room:
            rest = memoryview(rest)
            self.crcs.append(crc := crc32(rest[:room], crc))
            rest, room = rest[room:], self._block
        self._crc, self._room = crc32(rest, crc), room - len(rest)
        return data
