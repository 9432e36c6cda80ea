"""Plain files that appear at their destination whole, or not at all."""

from __future__ import annotations

import json
import logging
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from dist_ckpt import CheckpointingException, Store

from .team import Team

log = logging.getLogger("dist_ckpt")

_DRAFTS = re.compile(r"\.dist-ckpt-draft-[0-9a-f]{12}-(.*)", re.DOTALL)
_JOURNAL = ".journal"
_BATCH_BYTES = 1 << 20


class Staging:
    """Drafts, in a hidden folder beside their destination.

    Its journal names the files outside that folder which this run is to add or make obsolete.
    Those of them that are not `in_use` at the end are deleted, by the next run if this one dies.
    """

    def __init__(
        self, store: Store, subject: str = "", in_use: Callable[[], Collection[str]] = tuple
    ) -> None:
        self.store = store
        self._subject = subject[-100:]  # Keeps runs apart that write other files in one folder.
        self._in_use = in_use
        self._folder = f".dist-ckpt-draft-{uuid.uuid4().hex[:12]}-{self._subject}"

    def leftovers(self) -> list[str]:
        """What unfinished runs have left, with each folder after the files that it answers for."""
        names = []
        for folder in self.store.list():
            if (match := _DRAFTS.fullmatch(folder)) and match[1] == self._subject:
                journal = self._journal(folder)
                in_use = self._in_use() if journal else ()
                names += [*(name for name in journal if name not in in_use), folder]
        return names

    def clear(self) -> None:
        for name in self.leftovers():
            if _DRAFTS.fullmatch(name) or self.store.size(name) is not None:
                self.store.delete(name)

    @contextmanager
    def running(self, team: Team | None = None, journal: Sequence[str] = ()) -> Iterator[None]:
        def begin() -> str:
            self.clear()
            if journal:
                self.store.write_bytes(self._draft(_JOURNAL), json.dumps(journal).encode())
            return self._folder

        try:
            self._folder = begin() if team is None else team.on_first(begin)
            yield
        finally:
            try:
                if team is None or team.rank == 0:
                    self.clear()
            except CheckpointingException as error:
                log.warning("Drafts stay until the next run there: %s", error)

    def write(
        self, name: str, pieces: Iterable[bytes | memoryview], size: int, *, large: bool = False
    ) -> None:
        """A bucket has no rename, but shows an object only once it is whole.

        So there a `large` file is published as soon as it is written.
        """
        direct = large and self.store.has_atomic_put
        with self.store.create(name if direct else self._draft(name), size) as file:
            small = bytearray()
            for piece in pieces:
                if len(small) + len(piece) < _BATCH_BYTES:
                    small += piece
                else:
                    file.write([memoryview(small), piece])
                    small = bytearray()
            file.write([memoryview(small)])

    def publish(self, name: str, *, large: bool = False) -> None:
        if not self.store.has_atomic_put:
            self.store.promote(self._draft(name), name)
        elif not large:
            self.store.put(name, self.store.read_bytes(self._draft(name)))

    def _draft(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _journal(self, folder: str) -> list[str]:
        if self.store.size(f"{folder}/{_JOURNAL}") is None:
            return []
        try:
            names = json.loads(self.store.read_bytes(f"{folder}/{_JOURNAL}"))
        except ValueError:
            return []  # It was cut short, so nothing came after it.
        return [name for name in names if name.endswith((".safetensors", ".index.json"))]
