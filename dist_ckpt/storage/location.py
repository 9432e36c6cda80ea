"""Chooses the store for a location."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from ..clock import DEFAULT_TIMEOUT, parse_timeout
from ..errors import CheckpointingException
from .guard import StallGuard
from .guarded_store import GuardedStore
from .local import LocalStore
from .store import Store

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.:_-]*)://(.*)", re.DOTALL)


class OpenedLocation(str):
    """Stands for a store that no path or URL leads to. Only its own process can use it."""

    store: Store

    def __new__(cls, store: Store) -> OpenedLocation:
        location = super().__new__(cls, store.path())
        location.store = store
        return location


def open_store(
    location: Location,
    storage_options: StorageOptions = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
) -> GuardedStore:
    """The files at a path or URL. A call raises if the storage is silent for `timeout`.

    `storage_options` configure remote stores; a local one needs none.
    """
    store = _open(location, storage_options)
    return GuardedStore(store, StallGuard(store.path(), parse_timeout(timeout)))


class Storage(NamedTuple):
    """How a caller reaches all its locations."""

    options: StorageOptions
    timeout: float | timedelta | None

    @property
    def keywords(self) -> dict[str, Any]:
        """For the public functions."""
        return {"storage_options": self.options, "timeout": self.timeout}

    def open(self, location: Location) -> GuardedStore:
        return open_store(location, *self)

    def open_file(self, location: Location) -> tuple[GuardedStore, str]:
        """The folder that holds a file, and the file's name in it."""
        store = self.open(location)
        if (above := store.above()) is None:
            raise CheckpointingException(f"{store.path()} is not the name of a file")
        return above


def _open(location: Location, storage_options: StorageOptions) -> Store:
    if isinstance(location, OpenedLocation):
        return location.store
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    url = _URL.fullmatch(text) if isinstance(text, str) else None
    if url and url[1] != "file":
        return _open_remote(url[0], url[1], {} if storage_options is None else storage_options)
    path = url[2] if url else text
    if not isinstance(path, str) or not path:
        raise CheckpointingException(f"checkpoint_dir must be a path, not {location!r}")
    return LocalStore(path)


def _open_remote(url: str, scheme: str, options: Mapping[str, Any]) -> Store:
    if not isinstance(options, Mapping):
        raise CheckpointingException(
            f"storage_options must be a dict, not a {type(options).__name__}"
        )
    try:
        if scheme in ("s3", "s3a"):
            from .s3.store import S3Store

            return S3Store(url, options)
        from .fsspec_store import FileSystemStore
    except ImportError as error:
        raise CheckpointingException(
            f"{scheme}:// locations need {error.name}: pip install 'dist_ckpt[s3]'"
        ) from error
    return FileSystemStore(url, options)
