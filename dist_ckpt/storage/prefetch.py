"""Spares round trips to remote storage, so that callers need not ask whether it is remote."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ..concurrency import run_together
from .store import FileWriter, Head, Store, scatter, version_of

_PREFETCH_BYTES = 4 << 20


def prefetch(store: Store, *names: str) -> Store:
    """A view that keeps the named files as they are now; or the store, if requests are cheap."""
    return PrefetchedFiles(store, names) if store.is_remote else store


def overlap_round_trips(store: Store, *steps: Callable[[], Any]) -> list[Any]:
    """The results of independent steps: taken at once if requests are slow, or else in order."""
    return run_together(*steps) if store.is_remote else [step() for step in steps]


class PrefetchedFiles(Store):
    """Only for reading. All that it does not hold comes from the store."""

    def __init__(self, store: Store, names: Sequence[str], *, listing: bool = False) -> None:
        self._store = store
        self.take_tuning(store)
        steps = [partial(store.head, name, _PREFETCH_BYTES) for name in names]
        found = run_together(*steps, store.list) if listing else run_together(*steps)
        self._listing: list[str] | None = found.pop() if listing else None
        self._heads: dict[str, Head | None] = dict(zip(names, found, strict=True))

    def version(self, name: str) -> str | None:
        """The `if_version` that stands for this state of a named file."""
        return version_of(self._heads[name])

    def path(self, name: str = "") -> str:
        return self._store.path(name)

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        head, end = self._heads.get(name), offset + sum(map(len, buffers))
        if head and end <= len(head.data):
            scatter([memoryview(head.data)[offset:end]], buffers)
        else:
            self._store.read_into(name, offset, buffers)

    def size(self, name: str) -> int | None:
        if name not in self._heads:
            return self._store.size(name)
        head = self._heads[name]
        return head.size if head else None

    def list(self, folder: str = "") -> list[str]:
        return self._store.list(folder) if folder or self._listing is None else self._listing

    def create(self, name: str, size_hint: int = 0) -> AbstractContextManager[FileWriter]:
        raise NotImplementedError

    def delete(self, name: str) -> None:
        raise NotImplementedError
