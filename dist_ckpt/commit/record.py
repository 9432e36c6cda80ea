"""The files at the top of a checkpoint, and the commit record at the end of `.metadata`."""

from __future__ import annotations

import json
import re
import struct
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import CheckpointCorruptError, CheckpointingException, parsing
from ..storage.fields import check_fields, encode_json
from ..storage.store import Checksum, Head, Store, checked_name

FORMAT_VERSION = 1

DCP_METADATA = ".metadata"
COMMON_PT = "common.pt"
MEGATRON_JSON = "metadata.json"
INTEGRITY = "integrity.json"  # Only on request, and no part of the commit.

# Within a save's own folder, beside its copy of COMMON_PT.
INDEX = "index"
CLAIM = "claim"
# From 0.19 on, Megatron keeps the common state as this object, but prefers any COMMON_PT to it.
COMMON_ITEM, COMMON_ITEM_FILE = "common_state/shard_0_1", "common-item.pt"
DRAFT, UNDO = "draft-", "undo-"
READY = f"{DRAFT}ready-"  # Prepared, but unlike a draft of DCP_METADATA never taken for a commit.
# A member of the COMMON_PT archive that names the save it belongs to.
OWNER_MEMBER = "dist_ckpt_folder"
# A COMMON_PT of up to this size is stored twice. A larger one is stored once, where that is safe.
SMALL_COMMON_BYTES = 64 << 10

_FOLDER = re.compile(r"save-[0-9a-f]{12}-[0-9a-f]{12}")
_FOOTER = struct.Struct("<II8s")
_MAGIC = b"DISTCKPT"
_MARKER_LIMIT = 1 << 20
_OWNER_BYTES = 256  # OWNER_MEMBER is the archive's first member.
_RECORD_FIELDS = {
    "backend": str,
    "version": int,
    "folder": str,
    "index": (int, int),
    "common": (int, int),
    "dcp_metadata": (int, int),
    "replaces": [str],
    "metrics": {str: float | int},
}


class Format(NamedTuple):
    backend: str
    version: int


@dataclass(frozen=True)
class Record:
    """Which save a location holds, with the checksums of all that the core wrote for it."""

    format: Format
    folder: str
    index: Checksum
    common: Checksum
    dcp_metadata: Checksum
    replaces: tuple[str, ...]  # Another writer's files, which this save made obsolete.
    metrics: Mapping[str, float] = field(default_factory=dict)
    common_item: Checksum | None = None  # Of COMMON_ITEM_FILE. Then there is no top COMMON_PT.


def new_folder_name() -> str:
    return f"save-{time.time_ns() // 1_000_000:012x}-{uuid.uuid4().hex[:12]}"


def folder_time(folder: str) -> datetime:
    """When the save began, by the first rank's clock."""
    return datetime.fromtimestamp(min(int(folder.split("-")[1], 16) / 1000, 2**37), timezone.utc)


def is_save_folder(name: str) -> bool:
    return _FOLDER.fullmatch(name) is not None


def save_folders(store: Store) -> list[str]:
    """The folders of all saves at a location, committed or not, oldest first."""
    return sorted(filter(is_save_folder, store.list()))


def encode_record(record: Record) -> bytes:
    fields = vars(record) | record.format._asdict() | {"format": FORMAT_VERSION}
    text = encode_json({name: value for name, value in fields.items() if value is not None})
    return text + _FOOTER.pack(len(text), crc32(text), _MAGIC)


def read_record(store: Store, name: str) -> Record | None:
    """The record at the end of a file; None if there is no such file or it ends otherwise."""
    # Another job's commit may replace the file between two reads, so a failure must repeat.
    size = store.size(name)
    if size is None:
        return None
    with suppress(CheckpointCorruptError):
        if record := _read_record(store, name, size):
            return record
    return _read_record(store, name, store.size(name) or 0)


def _read_record(store: Store, name: str, size: int) -> Record | None:
    end = size - _FOOTER.size
    if end < 0:
        return None
    length, crc, magic = _FOOTER.unpack(store.read_bytes(name, end, _FOOTER.size))
    if magic != _MAGIC:
        return None
    with parsing(store.path(name)):
        text = store.read_bytes(name, end - length, length) if length <= end else b""
        if not text or crc32(text) != crc:
            raise ValueError("its commit record fails its checksum")
        fields = {"metrics": {}} | json.loads(text)
        check_fields(fields, {"format": int})
        if fields["format"] > FORMAT_VERSION:
            raise CheckpointingException(
                f"{store.path()} has format version {fields['format']}, and this release reads "
                f"up to {FORMAT_VERSION}; upgrade dist_ckpt"
            )
        check_fields(fields, _RECORD_FIELDS)
        if (item := fields.get("common_item")) is not None:
            check_fields(item, (int, int), "'common_item'")
        record = Record(
            Format(fields["backend"], fields["version"]),
            fields["folder"],
            Checksum(*fields["index"]),
            Checksum(*fields["common"]),
            Checksum(*fields["dcp_metadata"]),
            tuple(map(checked_name, fields["replaces"])),
            {name: float(value) for name, value in fields["metrics"].items()},
            item and Checksum(*item),
        )
        if not _FOLDER.fullmatch(record.folder) or any("/" in file for file in record.replaces):
            raise ValueError("its commit record names files outside the checkpoint")
        if record.dcp_metadata.size != end - length:
            raise ValueError("its length is not the recorded one")
    return record


def current_record(store: Store) -> Record | None:
    """The record of the committed save; None if there is none, or another writer came later."""
    if record := read_record(store, DCP_METADATA):
        return record
    # Without rename, a commit copies its draft over DCP_METADATA, and may have died half-way.
    torn_size = store.size(DCP_METADATA) or 0
    for folder in reversed(save_folders(store)):
        for draft in (f"{folder}/{UNDO}{DCP_METADATA}", f"{folder}/{DRAFT}{DCP_METADATA}"):
            if torn_size >= (store.size(draft) or 0):
                continue
            torn = store.read_bytes(DCP_METADATA) if torn_size else b""
            if store.read_bytes(draft, 0, len(torn)) == torn and (
                record := read_record(store, draft)
            ):
                return record
    return None


def common_name(store: Store, record: Record) -> str:
    """The file that holds the record's common state, relative to the location.

    On S3 a save deletes its folder's copy of a large one once the top file is in place. That can
    happen under a reader who came just after the commit: after a MissingFileError, ask again.
    """
    own = f"{record.folder}/{COMMON_PT}"
    if record.common.size <= SMALL_COMMON_BYTES or store.size(own) is not None:
        return own
    return COMMON_PT if belongs_to(top_common(store), record) else own


def megatron_common(record: Record) -> tuple[str, Checksum]:
    """The file from which Megatron reads the record's common state, and what it must hold."""
    if record.common_item:
        return f"{record.folder}/{COMMON_ITEM_FILE}", record.common_item
    return COMMON_PT, record.common


def top_common(store: Store) -> Head | None:
    """Enough of the top COMMON_PT to tell which save it belongs to."""
    return store.head(COMMON_PT, _OWNER_BYTES)


def belongs_to(top: Head | None, record: Record) -> bool:
    return top is not None and record.folder.encode() in top.data


def encode_marker(saved: Format) -> bytes:
    # Megatron 0.16 fails on any other field.
    fields = {
        "sharded_backend": saved.backend,
        "sharded_backend_version": saved.version,
        "common_backend": "torch",
        "common_backend_version": 1,
    }
    return json.dumps(fields).encode()


def read_marker(store: Store) -> Format | None:
    """The format that MEGATRON_JSON names; None without that file."""
    size = store.size(MEGATRON_JSON)
    if size is None:
        return None
    with parsing(store.path(MEGATRON_JSON)):
        fields = json.loads(store.read_bytes(MEGATRON_JSON, 0, min(size, _MARKER_LIMIT)))
        fields = {"sharded_backend_version": 1} | fields
        check_fields(fields, {"sharded_backend": str, "sharded_backend_version": int})
    return Format(fields["sharded_backend"], fields["sharded_backend_version"])
