"""Checks of other writers' checkpoints that loading does not make."""

from __future__ import annotations

import hashlib
from collections.abc import Collection

from dist_ckpt.plugins.toolkit import (
    MAX_JSON_BYTES,
    CheckpointCorruptError,
    FileRange,
    Store,
    abridge,
    check_fields,
    checked_name,
    parse_json,
    parsing,
    read_limited,
    run_parallel,
)

from .dcp_metadata import FileSpan

INTEGRITY = "integrity.json"


def digest(store: Store, place: FileSpan) -> str:
    file, state = FileRange(store, *place[:3]), hashlib.sha256()
    while piece := file.read(store.request_bytes):
        state.update(piece)
    return state.hexdigest()


def check_integrity(store: Store, needed: Collection[str]) -> list[str]:
    """Compare files with Megatron's manifest. Returns what that leaves unchecked."""
    with parsing(store.path(INTEGRITY)):
        manifest = parse_json(read_limited(store, INTEGRITY, MAX_JSON_BYTES))
        check_fields(manifest, {"algorithm": str, "files": {str: str}})
        if manifest["algorithm"] != "sha256":
            return [f"{INTEGRITY} uses the unknown algorithm {manifest['algorithm']!r:.40}"]
        stated: dict[str, str] = manifest["files"]

    def is_intact(name: str) -> bool:
        return (
            digest(store, FileSpan(checked_name(name), 0, store.existing_size(name), ()))
            == stated[name]
        )

    intact = run_parallel(is_intact, list(stated), store.concurrency)
    if altered := [name for name, good in zip(stated, intact, strict=True) if not good]:
        raise CheckpointCorruptError(
            f"The SHA-256 in {store.path(INTEGRITY)} does not match {abridge(altered)}"
        )
    unlisted = [name for name in needed if name not in stated and name != INTEGRITY]
    return [f"{INTEGRITY} does not list {abridge(unlisted)}"] if unlisted else []
