"""Megatron's optional list of each file's SHA-256, which goes with `verify_integrity`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence

from ..commit.files import publish_file
from ..commit.record import INTEGRITY
from ..concurrency import run_parallel
from ..errors import CheckpointCorruptError, CheckpointingException, abridge, parsing
from ..storage.fields import check_fields
from ..storage.store import FileRange, Store, checked_name
from .limits import MAX_JSON_BYTES, parse_json, read_limited

_ALGORITHM = "sha256"


def digest(store: Store, name: str, offset: int, length: int) -> str:
    file, state = FileRange(store, name, offset, length), hashlib.sha256()
    while piece := file.read(store.request_bytes):
        state.update(piece)
    return state.hexdigest()


def file_digests(store: Store, names: Sequence[str]) -> dict[str, str]:
    def of_file(name: str) -> str:
        return digest(store, name, 0, store.existing_size(name))

    return dict(zip(names, run_parallel(of_file, names, store.concurrency), strict=True))


def write_manifest(store: Store, digests: Mapping[str, str]) -> None:
    text = json.dumps({"algorithm": _ALGORITHM, "files": digests}, indent=2).encode()
    publish_file(store, INTEGRITY, text)


def check_manifest(store: Store, needed: Collection[str]) -> list[str]:
    """Compare files with the manifest. Returns what that leaves unchecked."""
    with parsing(store.path(INTEGRITY)):
        manifest = parse_json(read_limited(store, INTEGRITY, MAX_JSON_BYTES))
        check_fields(manifest, {"algorithm": str, "files": {str: str}})
        if manifest["algorithm"] != _ALGORITHM:
            return [f"{INTEGRITY} uses the unknown algorithm {manifest['algorithm']!r:.40}"]
        stated = {checked_name(name): own for name, own in manifest["files"].items()}
    found = file_digests(store, list(stated))
    if altered := [name for name in stated if found[name] != stated[name]]:
        raise CheckpointCorruptError(
            f"The SHA-256 in {store.path(INTEGRITY)} does not match {abridge(altered)}"
        )
    unlisted = [name for name in needed if name not in stated and name != INTEGRITY]
    return [f"{INTEGRITY} does not list {abridge(unlisted)}"] if unlisted else []


def require_manifest(store: Store) -> None:
    """Raise unless there is a manifest, and all of its files match it."""
    if store.size(INTEGRITY) is None:
        raise CheckpointingException(
            f"Integrity manifest not found at {store.path(INTEGRITY)}; only a save with "
            "verify_integrity=True writes one"
        )
    if unchecked := check_manifest(store, ()):
        raise CheckpointingException(f"Cannot verify {store.path()}: {unchecked[0]}")
