"""Where an operation writes, and the checks that keep it from harming what is there."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointExistsError,
    CheckpointingException,
    CheckpointNotFoundError,
    open_checkpoint,
    open_store,
)
from dist_ckpt.commit.files import delete_drafts
from dist_ckpt.commit.record import is_save_folder
from dist_ckpt.storage.location import Location, StorageOptions

from .locations import canonical, is_remote, open_file
from .source import Size, Source, memory_limit
from .wording import some_of

# Each upload under way holds a copy of its part, which is 8 MB or more.
_MEMORY_PER_UPLOAD = 32 << 20
_MOST_UPLOADS = 16


class Destination:
    """A folder or, if `file` is not empty, one file in the folder that `store` holds."""

    def __init__(
        self,
        location: Location,
        source: Location,
        overwrite: bool,
        memory: Size,
        storage_options: StorageOptions,
        is_file: bool = False,
    ) -> None:
        self.overwrite = overwrite
        self.storage_options = storage_options
        limit = memory_limit(memory)
        self.address = open_store(location, storage_options).address()
        if self.address.startswith(("s3://", "s3a://")):
            uploads = max(1, min(_MOST_UPLOADS, limit // _MEMORY_PER_UPLOAD))
            self.storage_options = {"max_concurrency": uploads, **(storage_options or {})}
        if is_file:
            self.store, self.file = open_file(location, self.storage_options)
        else:
            self.store, self.file = open_store(location, self.storage_options), ""
        self.path = self.store.path(self.file)
        if is_file and os.fspath(location).endswith("/"):
            raise CheckpointingException(f"{self.path}/ names a folder; give the name of a file")
        shown = open_store(source, storage_options).path()
        outer, inner = canonical(shown), canonical(self.path)
        if f"{inner}/".startswith(f"{outer}/"):
            relation = "is" if inner == outer else "lies inside"
            raise CheckpointingException(
                f"The destination {self.path} {relation} the source {shown}; choose another place"
            )

    def claim_file(self, source: Source) -> list[str]:
        self.check(())
        self.spare(source, [self.file])
        delete_drafts(self.store, self.file)
        return [self.file]

    def check(self, formats: Collection[str], leftovers: Collection[str] = ()) -> None:
        """Raise unless it is free, or holds one of `formats` and may be overwritten."""
        local = not is_remote(self.path)
        if self.file:
            if self.store.list(self.file) or (local and os.path.isdir(self.path)):
                raise CheckpointExistsError(f"{self.path} is a folder; give the name of a file")
            held = [self.file] if self.store.size(self.file) is not None else []
        else:
            if local and os.path.lexists(self.path) and not os.path.isdir(self.path):
                raise CheckpointExistsError(f"{self.path} is a file; give the name of a folder")
            held = [n for n in self.store.list() if n not in leftovers and not is_save_folder(n)]
        if held and not self.overwrite:
            holding = "" if self.file else f" and holds {some_of(held, 3)}"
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
        checkpoint = source.checkpoint
        # The folder is resolved and not the file: replacing a link leaves its target alone.
        touched = {f"{canonical(self.store.path())}/{name}" for name in names}
        for file in checkpoint.files():
            path = checkpoint.store.path(file.name)
            if touched & {canonical(path), f"{canonical(checkpoint.store.path())}/{file.name}"}:
                raise CheckpointingException(
                    f"Writing to {self.path} would replace {path}, which is part of the source; "
                    "choose another place"
                )

    def _format(self) -> str | None:
        try:
            found = open_checkpoint(self.address, storage_options=self.storage_options)
        except (CheckpointNotFoundError, CheckpointCorruptError):
            return None
        return found.backend if found.store.path() == self.path else None
