"""Fetches a few small files in one round trip, for code that reads them bit by bit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from .conditions import version_of
from .record import COMMON, Record, common_name
from .store import FileWriter, Head, MissingFileError, Store, scatter
from .watch import run_together

_PEEK_BYTES = 4 << 20


def peek(store: Store, *names: str) -> Store:
    """A view that keeps the named files as they are now; or the store, if requests are cheap."""
    return Peek(store, names) if store.is_remote else store


class Peek(Store):
    """Only for reading. All that it does not hold comes from the store."""

    def __init__(self, store: Store, names: Sequence[str], *, listing: bool = False) -> None:
        self._store = store
        self.take_tuning(store)
        steps = [partial(store.head, name, _PEEK_BYTES) for name in names]
        found = run_together(*steps, *[store.list] * listing)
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


class SaveFiles(Peek):
    """A save's index and common state. It follows the latter if the commit is still moving it."""

    def __init__(self, store: Store, record: Record, index: str) -> None:
        self._record = record
        self._own = self._current = f"{record.folder}/{COMMON}"
        super().__init__(store, (index, self._own))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if name != self._own:
            super().read_into(name, offset, buffers)
            return
        try:
            super().read_into(self._current, offset, buffers)
        except MissingFileError:
            self._current = common_name(self._store, self._record)
            if self._current == self._own:
                raise
            super().read_into(self._current, offset, buffers)
