"""Looks for what a location stands for when it is not itself a distributed checkpoint."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..commit.record import COMMON_PT, DCP_METADATA, MEGATRON_JSON, is_save_folder
from ..concurrency import run_parallel
from ..errors import CheckpointNotFoundError, CheckpointStorageError, abridge
from ..plugins.files import FileLoadStrategy
from ..plugins.reading import LoadShardedStrategy
from ..plugins.registry import all_load_strategies
from ..storage.guarded_store import GuardedStore

NEMO_FOLDERS = ("weights", "model_weights")

_DEEPEST = 3
_MOST_LISTINGS = 500
_PART = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\b")  # As in model-00001-of-00003.safetensors.
_DATA_SUFFIXES = (".distcp", ".json", ".txt", ".safetensors", ".bin", ".pt")


class Target(NamedTuple):
    """A file in the location or, if `is_itself`, the location itself; or a folder in it.

    Without a name it is the location's files together, as when each rank wrote one.
    """

    name: str
    strategy: FileLoadStrategy | None = None  # None for a folder.
    is_itself: bool = False


class Search:
    def __init__(self, store: GuardedStore) -> None:
        self._store = store
        self._strategies, self._problems = all_load_strategies()
        by_file = (s for s in self._strategies if isinstance(s, FileLoadStrategy))
        self._by_file = sorted(by_file, key=lambda strategy: strategy.precedence)
        self._found: list[str] | None = None
        self._is_cut_short = False

    def detect(self, store: GuardedStore) -> LoadShardedStrategy | None:
        return next((strategy for strategy in self._strategies if strategy.detect(store)), None)

    def as_file(self) -> Target | None:
        if file := self._store.as_file():
            for strategy in self._by_file:
                if strategy.recognizes(*file):
                    return Target(file[1], strategy, is_itself=True)
        return None

    def inside(self, *, files: bool) -> Target | None:
        """The one obvious checkpoint in the folder."""
        store = self._store
        names = store.list()
        # A web server may list nothing, so the usual names are tried all the same.
        folders = [name for name in NEMO_FOLDERS if name in names or (files and not names)]
        targets = [Target(name) for name in folders if self._is_checkpoint(store.child(name))]
        for strategy in self._by_file if files else ():
            if usual := [name for name in strategy.usual_names if store.size(name) is not None]:
                targets += [Target(name, strategy) for name in usual]
                break
        if targets or not files:
            return targets[0] if len(targets) == 1 else None
        if spanning := self._spanning(store, names):
            return Target("", spanning)
        if len(held := self._files_among(names)) != 1 or _is_unfinished(names):
            return None
        [(name, strategy)] = held.items()
        is_whole = name.endswith((*strategy.sole_suffixes, ".json")) and not _PART.search(name)
        return Target(name, strategy) if is_whole and self._below() == [name] else None

    def failure(self) -> CheckpointNotFoundError:
        store = self._store
        names = store.list()
        if any(map(is_save_folder, names)):
            reason = (
                f"a save there never finished, or {DCP_METADATA} was left out when it was copied"
            )
        elif _is_unfinished(names):
            reason = (
                f"it has neither {MEGATRON_JSON} nor {DCP_METADATA}, as when a save never finished"
            )
        elif names:
            reason = (
                f"it has neither {MEGATRON_JSON} nor {DCP_METADATA}, nor one obvious "
                "file of weights"
            )
        elif file := store.as_file():
            reason = "it is a file, but not a safetensors or torch.save file or an index of those"
            reason += "; give its folder" if self._is_checkpoint(file[0]) else ""
        else:
            reason = "it is not a directory, or an empty one"
        parts = [f"There is no checkpoint at {store.path()}: {reason}"]
        if found := self._below():
            more = "; there may be more" if self._is_cut_short else ""
            parts.append(f"Give one of those found below it: {abridge(found, 20)}{more}")
        return CheckpointNotFoundError(". ".join([*parts, *self._problems]))

    def _is_checkpoint(self, store: GuardedStore) -> bool:
        is_marked = store.size(MEGATRON_JSON) is not None and store.size(COMMON_PT) is not None
        return is_marked or self.detect(store) is not None

    def _spanning(self, store: GuardedStore, names: Sequence[str]) -> FileLoadStrategy | None:
        return next((s for s in self._by_file if s.spans_folder(store, names)), None)

    def _files_among(self, names: Sequence[str]) -> dict[str, FileLoadStrategy]:
        """By name alone. Parts are left out where an index stands for them."""
        indexes = {n: s for s in self._by_file for n in names if s.is_index(n)}
        files = {
            name: strategy
            for strategy in self._by_file
            for name in names
            if name.endswith(strategy.suffixes) and name != COMMON_PT
        }
        stems = tuple(name.partition(".")[0] for name in indexes)
        parts = {name for name in files if name.startswith(stems) and "-of-" in name}
        return indexes | {name: s for name, s in files.items() if name not in parts}

    def _below(self) -> list[str]:
        """The checkpoints in the location, as far as a bounded search finds them."""
        if self._found is None:
            self._found, level, left = [], [""], _MOST_LISTINGS
            for _ in range(_DEEPEST + 1):
                self._is_cut_short |= len(level) > left
                level = level[:left]
                left -= len(level)
                looks = run_parallel(self._look, level, self._store.concurrency)
                self._found += [name for found, _ in looks for name in found]
                level = [name for _, deeper in looks for name in deeper]
        return self._found

    def _look(self, folder: str) -> tuple[list[str], list[str]]:
        """The checkpoints directly in a folder, and the names that may be further folders."""
        store = self._store.child(folder)
        try:
            names = store.list()
            if folder and names and (self._is_checkpoint(store) or self._spanning(store, names)):
                return [folder], []
        except CheckpointStorageError:
            return [], []  # Such as lost+found. The search only adds to a message.
        usual = [n for strategy in self._by_file for n in strategy.usual_names if n in names]
        if folder and len(usual) == 1:
            return [folder], []
        prefix = f"{folder}/" if folder else ""
        deeper = [n for n in names if n[0] != "." and not is_save_folder(n)]
        # Lightning's checkpoints can be folders whose names end as those of files do.
        files = [n for n in self._files_among(names) if not n.endswith(".ckpt") or store.size(n)]
        return (
            [prefix + name for name in files],
            [prefix + n for n in deeper if not n.endswith(_DATA_SUFFIXES) and n not in files],
        )


def _is_unfinished(names: Sequence[str]) -> bool:
    return COMMON_PT in names or any(name.endswith(".distcp") for name in names)
