"""Formats whose checkpoint is a file, or an index of files, and which nothing of ours writes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from ..errors import CheckpointCorruptError
from ..storage.store import Store
from .reading import CheckpointReader, ForeignReader, LoadShardedStrategy


class FileLoadStrategy(LoadShardedStrategy):
    """Opens a location that is a file, or a folder with one obvious file."""

    # Names that stand for their folder. The format with the lowest `precedence` wins.
    usual_names: Sequence[str] = ()
    precedence = 0
    # Endings by which a search knows the format's files, and those that stand for their folder
    # if it holds no other checkpoint.
    suffixes: tuple[str, ...] = ()
    sole_suffixes: tuple[str, ...] = ()

    def is_index(self, name: str) -> bool:
        """As Hugging Face names them, variants such as `model.safetensors.index.fp16.json` too."""
        return name.endswith(".json") and any(f"{end}.index." in name for end in self.suffixes)

    def spans_folder(self, store: Store, names: Sequence[str]) -> bool:
        """Whether a folder's files are parts of one checkpoint, which `open_foreign` opens."""
        return False

    @abstractmethod
    def recognizes(self, store: Store, name: str) -> bool:
        """Whether a file, which may be damaged, is in this format."""

    @abstractmethod
    def open_file(self, store: Store, name: str) -> ForeignReader:
        """Open a file that `recognizes` accepts."""

    def open(self, store: Store, index: bytes) -> CheckpointReader:
        raise CheckpointCorruptError(f"{store.path()} cannot be a save in {self.backend!r}")
