"""Where an operation writes, and the checks that keep it from harming what is there."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable

from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointExistsError,
    CheckpointingException,
    CheckpointNotFoundError,
    Store,
    open_checkpoint,
)
from dist_ckpt.commit.files import delete_drafts
from dist_ckpt.commit.record import is_save_folder
from dist_ckpt.storage.location import Location, Storage

from .source import Size, Source, memory_limit
from .wording import abridge

# Each upload under way holds a copy of its part, which is 8 MB or more.
_MEMORY_PER_UPLOAD = 32 << 20
_MOST_UPLOADS = 16
_OTHER_KIND = re.compile(
    r".*\.distcp|.*\.index(\..*)?\.json|shard-\d+-model-\d+-of-\d+\.safetensors"
)


class Destination:
    """A folder or, if `file` is not empty, one file in the folder that `store` holds."""

    def __init__(
        self,
        location: Location,
        source: Location,
        overwrite: bool,
        memory: Size,
        storage: Storage,
        is_file: bool = False,
    ) -> None:
        self.overwrite = overwrite
        limit = memory_limit(memory)
        self.address, origin = storage.open(location).address(), storage.open(source)
        if self.address.startswith(("s3://", "s3a://")):
            uploads = max(1, min(_MOST_UPLOADS, limit // _MEMORY_PER_UPLOAD))
            options = {"max_concurrency": uploads, **(storage.options or {})}
            storage = Storage(options, storage.timeout)
        self.storage = storage
        self.store, self.file = (
            storage.open_file(location) if is_file else (storage.open(location), "")
        )
        self.path = self.store.path(self.file)
        if is_file and os.fspath(location).endswith("/"):
            raise CheckpointingException(f"{self.path}/ names a folder; give the name of a file")
        if _OTHER_KIND.fullmatch(self.file):
            raise CheckpointingException(
                f"Readers would take {self.file!r} for an index, or for one rank's part of a "
                "checkpoint; give the file another name"
            )
        outer, inner = _canonical(origin), _canonical(self.store, self.file)
        if f"{inner}/".startswith(f"{outer}/"):
            relation = "is" if inner == outer else "lies inside"
            raise CheckpointingException(
                f"The destination {self.path} {relation} the source {origin.path()}; choose "
                "another place"
            )

    def claim_file(self, source: Source) -> list[str]:
        self.check(())
        self.spare(source, [self.file])
        delete_drafts(self.store, self.file)
        return [self.file]

    def check(self, formats: Collection[str], leftovers: Collection[str] = ()) -> None:
        """Raise unless it is free, or holds one of `formats` and may be overwritten."""
        # A store does not show an empty folder.
        exists, is_folder = (
            self.store._on_disk(own, self.file) for own in (os.path.lexists, os.path.isdir)
        )
        if self.file:
            if self.store.list(self.file) or is_folder:
                raise CheckpointExistsError(f"{self.path} is a folder; give the name of a file")
            held = [self.file] if self.store.size(self.file) is not None else []
        else:
            if exists and not is_folder:
                raise CheckpointExistsError(f"{self.path} is a file; give the name of a folder")
            held = [n for n in self.store.list() if n not in leftovers and not is_save_folder(n)]
        if held and not self.overwrite:
            holding = "" if self.file else f" and holds {abridge(held, 3)}"
            raise CheckpointExistsError(
                f"{self.path} exists{holding}; pass --overwrite, or choose another place"
            )
        if held and not self.file and (found := self._format()) not in (None, *formats):
            raise CheckpointExistsError(
                f"{self.path} holds a {found} checkpoint, which would stay beside the new one; "
                "delete it, or choose another place"
            )

    def spare(self, source: Source, names: Iterable[str]) -> None:
        """Raise if replacing or deleting these files would harm the source."""
        own, folder = _canonical(self.store), _canonical(source.store)
        # The folder is resolved and not the file: replacing a link leaves its target alone.
        touched = {f"{own}/{name}" for name in names}
        for file, _, _ in source.checkpoint.files():
            if touched & {_canonical(source.store, file), f"{folder}/{file}"}:
                raise CheckpointingException(
                    f"Writing to {self.path} would replace {source.store.path(file)}, which is "
                    "part of the source; choose another place"
                )

    def _format(self) -> str | None:
        try:
            found = open_checkpoint(self.address, **self.storage.keywords)
        except (CheckpointNotFoundError, CheckpointCorruptError):
            return None
        return found.backend if found.store.path() == self.path else None


def _canonical(store: Store, name: str = "") -> str:
    """One spelling for all paths that lead to the same place."""
    return store._on_disk(os.path.realpath, name) or store.path(name)
