"""Chooses the store for a location."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ..errors import CheckpointingException, CheckpointStorageError
from .local import LocalStore
from .store import Store

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.:-]*)://(.*)", re.DOTALL)


def open_store(location: Location, storage_options: StorageOptions = None) -> Store:
    """`storage_options` configure remote stores; a local one needs none."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    url = _URL.fullmatch(text) if isinstance(text, str) else None
    if url and url[1] != "file":
        raise CheckpointStorageError(
            f"There is no store for {url[1]}:// locations; use a local or mounted directory"
        )
    path = url[2] if url else text
    if not isinstance(path, str) or not path:
        raise CheckpointingException(f"checkpoint_dir must be a path, not {location!r}")
    return LocalStore(path)
