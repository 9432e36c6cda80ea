"""The save side of a strategy. It needs no torch: data arrives as bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..concurrency import NO_TURN, Turn
from ..device.streaming import DEFAULT_COPY_AHEAD as DEFAULT_COPY_AHEAD
from ..device.streaming import DeviceBytes, streaming
from ..geometry import Box, Shape
from ..planning.layout import TensorInfo
from ..storage.store import Bytes, Store

# Buffers that stay valid, or a function that stages pieces of a given size through one buffer.
Content = Sequence[Bytes] | Callable[[int], Iterable[Bytes]]

# Copying a staged piece this small is cheaper than a system call of its own.
_SMALL_PIECE_BYTES = 64 << 10


@dataclass(slots=True)
class Chunk:
    """Bytes to be stored."""

    key: str
    nbytes: int
    _content: Content

    @property
    def is_staged(self) -> bool:
        """Whether each of the `pieces` is valid only until the next one is taken."""
        return callable(self._content)

    def pieces(self, copy_ahead: int = DEFAULT_COPY_AHEAD) -> Iterable[Bytes]:
        """The bytes in order. At most `copy_ahead` of them are copied at a time, if any."""
        return self._content(copy_ahead) if callable(self._content) else self._content


@dataclass(slots=True)
class TensorChunk(Chunk):
    """A box of the global tensor `key`, row-major and little-endian."""

    info: TensorInfo
    box: Box


def in_turn(
    chunks: Sequence[Chunk],
    copy_ahead: int,
    turn: Turn = NO_TURN,
    flush: Callable[[], object] = bool,
) -> Generator[tuple[Chunk, Iterable[Bytes]], None, None]:
    """Each chunk with its `pieces`, for a caller that takes all. A GPU then copies ahead.

    Staged pieces stay valid until `flush` is called.
    """

    def staged(chunk: Chunk) -> Iterator[Bytes]:
        for piece in chunk.pieces(copy_ahead):
            if chunk.nbytes <= min(_SMALL_PIECE_BYTES, copy_ahead):
                yield bytes(piece)
            else:
                yield piece
                flush()

    contents = filter(callable, [chunk._content for chunk in chunks])
    with streaming(contents, copy_ahead, turn, flush) as take:
        for chunk in chunks:
            if not callable(own := chunk._content):
                yield chunk, own
            else:
                yield chunk, take(own) if isinstance(own, DeviceBytes) else staged(chunk)


@dataclass(frozen=True)
class EarlierSave:
    """This rank's part of the save before, whose files a new save may share."""

    store: Store  # Holds both saves.
    folder: str
    receipt: Any  # What `write` returned. Empty if nothing is to be reused this time.
    new_folder: str

    def share(self, source: str, name: str) -> bool:
        """Make a file of the new save without writing its bytes, if the storage can."""
        give = self.store.copy if self.store.has_atomic_put else self.store.link
        return give(source, f"{self.new_folder}/{name}")


@dataclass(frozen=True)
class WriteJob:
    """One rank's share of a save. No other rank has any of these bytes in its share."""

    store: Store  # A new folder, which all ranks share.
    rank: int
    tensors: Sequence[TensorChunk]
    objects: Sequence[Chunk]  # Each one's key is the `unique_key` of a ShardedObject.
    note: Any  # What `plan` made for this rank.
    timeout: float  # In seconds, for any waiting that the strategy does itself.
    # For keys that came as Megatron's own flattened ranges: the shape of a cell of their grid.
    flat_cells: Mapping[str, Shape] = field(default_factory=dict)
    _earlier: EarlierSave | None = None


@dataclass(frozen=True)
class SaveSummary:
    """What the first rank knows once all ranks have written."""

    store: Store  # The same folder.
    folder: str  # Its name within the checkpoint.
    tensors: Mapping[str, TensorInfo]  # Empty tensors too, which have no chunks.
    receipts: Sequence[Any]  # What `write` returned, by rank.
    common_item_bytes: int = 0  # The size of the folder's `common-item.pt`, if it has one.
    # What `build_index` leaves for `build_dcp_metadata`.
    _shared: dict[type, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


class SaveShardedStrategy(ABC):
    """Says where bytes go. Validation, deduplication and the commit are done for it."""

    # Whether copies of a shard share the writing. Otherwise the main replica writes all of it.
    spread_replicas = True
    _reuses_files = False  # Whether `write` makes use of an `EarlierSave`.

    def __init__(self, backend: str, version: int) -> None:
        self.backend = backend
        self.version = version

    def plan(
        self, tensors: Mapping[str, TensorInfo], shares: Sequence[Sequence[tuple[str, Box]]]
    ) -> Sequence[Any]:
        """On the first rank, given the keys and boxes that each rank will write: a note for each.

        The notes are cached with the plan for as long as the strategy's attributes stay the same.
        """
        return [None] * len(shares)

    @abstractmethod
    def write(self, job: WriteJob) -> Any:
        """On every rank: store the chunks durably, and return a small picklable receipt."""

    @abstractmethod
    def build_index(self, summary: SaveSummary) -> bytes:
        """On the first rank: the bytes that the load strategy's `open` will be given."""

    def build_dcp_metadata(self, summary: SaveSummary) -> bytes:
        """On the first rank: the pickle for `.metadata`, if PyTorch DCP can read the format."""
        return b""
