"""The index with which Hugging Face libraries spread a model over several files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Generic, Protocol, TypeVar

from dist_ckpt.plugins.toolkit import (
    MAX_JSON_BYTES,
    CheckpointCorruptError,
    Store,
    abridge,
    check_fields,
    checked_name,
    parse_json,
    parsing,
    read_limited,
    run_parallel,
)


class _File(Protocol):
    def keys(self) -> Collection[str]: ...


File = TypeVar("File", bound=_File)


def open_files(
    store: Store, names: Sequence[str], open_file: Callable[[str], File]
) -> dict[str, File]:
    return dict(zip(names, run_parallel(open_file, names, store.concurrency), strict=True))


class FileSet(Generic[File]):
    """One file, or those of an index. `owners` has the file of each key."""

    def __init__(
        self, store: Store, name: str, indexed: bool, open_file: Callable[[str], File]
    ) -> None:
        listed: dict[str, str] = {}
        if indexed:
            with parsing(store.path(name)):
                index = parse_json(read_limited(store, name, MAX_JSON_BYTES))
                check_fields(index, {"weight_map": {str: str}})
                listed = {key: checked_name(file) for key, file in index["weight_map"].items()}
        self.files = open_files(
            store, sorted(set(listed.values())) if indexed else [name], open_file
        )
        held = {file: set(opened.keys()) for file, opened in self.files.items()}
        if absent := [key for key, file in listed.items() if key not in held[file]]:
            raise CheckpointCorruptError(
                f"{store.path(name)} places {abridge(list(map(repr, absent)))} in files such as "
                f"{listed[absent[0]]}, which do not hold them"
            )
        # As in transformers, keys that the index leaves out count too.
        self.owners = {key: self.files[file] for key, file in listed.items()}
        for file, opened in self.files.items():
            for key in opened.keys():  # noqa: SIM118
                if self.owners.setdefault(key, opened) is not opened and key not in listed:
                    raise CheckpointCorruptError(
                        f"{key!r} is in {store.path(file)} and in another file, and {name} does "
                        "not say which one counts"
                    )
