"""Knows `torch.save` files by their names and first bytes."""

from __future__ import annotations

from collections.abc import Sequence

from dist_ckpt.plugins.toolkit import MAGIC, FileLoadStrategy, ForeignReader, Store

from .magic import LEGACY_MAGIC, first_bytes
from .rank_files import find_sets, holds_model


class TorchSaveLoadStrategy(FileLoadStrategy):
    usual_names = ("pytorch_model.bin", "pytorch_model.bin.index.json")
    precedence = 1
    suffixes = (".pt", ".pth", ".bin", ".ckpt")

    def __init__(self) -> None:
        super().__init__("torch_save", 1)

    def recognizes(self, store: Store, name: str) -> bool:
        if self.is_index(name):
            return True
        start = first_bytes(store, name)
        if name.endswith(".distcp"):  # Many archives in a row, which would pass for the last one.
            return False
        return start.startswith(MAGIC) or LEGACY_MAGIC in start

    def spans_folder(self, store: Store, names: Sequence[str]) -> bool:
        return holds_model(store, names)

    def open_file(self, store: Store, name: str) -> ForeignReader:
        from .reader import open_saved  # Late, since it needs torch.

        return open_saved(store, name, self.is_index(name))

    def open_foreign(self, store: Store) -> ForeignReader:
        from .rank_reader import RankFilesReader

        return RankFilesReader(store, find_sets(store))
