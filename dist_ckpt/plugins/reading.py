"""The load side of a strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ..commit.record import DCP_METADATA
from ..errors import CheckpointCorruptError, CheckpointingException
from ..geometry import Box
from ..planning.layout import TensorInfo
from ..storage.ranged import RangeReader, Scratch
from ..storage.store import Bytes, MissingFileError, Store

if TYPE_CHECKING:
    from ..serialization.decoding import Decoder
    from .tensor_read import TensorRead

DEFAULT_MEMORY_BUDGET = 64 << 20


@dataclass(slots=True)
class ObjectRead:
    """A stored object that is wanted. `key` is the key of its chunk."""

    key: str
    origin: str = ""
    _data: Bytes | None = None

    def fill(self, data: Bytes, origin: str = "") -> None:
        """Hand over the chunk's bytes, in memory that is not reused. Errors will name `origin`."""
        self._data, self.origin = data, origin

    def take(self) -> Bytes:
        data, self._data = self._data, None
        if data is None:
            raise CheckpointingException(f"The load strategy did not fill {self.key!r}")
        return data


@dataclass(frozen=True)
class ReadJob:
    """All that one rank wants from a checkpoint."""

    tensors: Sequence[TensorRead]
    objects: Sequence[ObjectRead]
    verify: bool
    memory_budget: int
    _scratch: Scratch | None = None  # The destinations' own, if they are on a GPU.

    def _ranges(self, store: Store, thread_count: int) -> RangeReader:
        return RangeReader(store, thread_count, self.memory_budget, self.verify, self._scratch)


def size_of(store: Store, name: str, key: str) -> int:
    """Of the file that holds `key`."""
    try:
        return store.existing_size(name)
    except MissingFileError as error:
        raise CheckpointCorruptError(f"{error}; it holds {key!r}") from error


class CheckpointReader(ABC):
    """An opened checkpoint."""

    # Values that the checkpoint holds but that cannot be read: the reason, by key.
    unsupported: Mapping[str, str] = MappingProxyType({})

    def __init__(self, tensors: Mapping[str, TensorInfo], object_keys: Collection[str]) -> None:
        self.tensors = tensors
        self.object_keys = object_keys
        # Where tensors were in the saved state's nesting, if the format records that.
        self.key_paths: Mapping[str, tuple[Any, ...]] = {}

    def files(self) -> Mapping[str, int] | None:
        """The files that it reads, each with the least size it must have. None if not known."""
        return None

    @abstractmethod
    def chunks(self, key: str) -> Sequence[Box]:
        """The stored boxes of a tensor."""

    @abstractmethod
    def read(self, job: ReadJob) -> None:
        """Fill every read of the job, or raise."""


class ForeignReader(CheckpointReader):
    """An opened checkpoint that another library wrote."""

    @abstractmethod
    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        """The state that is not sharded."""

    def audit(self) -> list[str]:
        """Raise for damage that reading everything would not show. Says what cannot be checked."""
        return []

    def can_be_rewritten(self) -> bool:
        """Whether its writer would read the same from a save of ours with the same contents."""
        return False

    def data_files(self) -> Collection[str]:
        """Top-level files and folders of no use once a save has replaced this checkpoint."""
        return ()


class LoadShardedStrategy(ABC):
    """Opens the checkpoints of one backend."""

    def __init__(self, backend: str, version: int) -> None:
        self.backend = backend
        self.version = version

    @abstractmethod
    def open(self, store: Store, index: bytes) -> CheckpointReader:
        """Open the folder that the save strategy wrote, given its verified index."""

    def detect(self, store: Store) -> bool:
        """Whether a location that names no backend holds another library's files in this format."""
        return False

    def open_foreign(self, store: Store) -> ForeignReader:
        """Open a location that has no commit record of ours."""
        raise CheckpointCorruptError(
            f"{store.path(DCP_METADATA)} is missing or damaged: it holds no commit record"
        )
