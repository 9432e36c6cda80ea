"""A save's claim names the process that will commit it, which tells a pending save from debris."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone

from ..distributed.liveness import ProcessId, has_ended, this_process
from ..runtime import runtime
from ..storage.store import MissingFileError, Store
from .garbage import FoldersInUse
from .record import CLAIM, current_record, folder_time, save_folders

# For a process on another host, only its age can show that a save is over.
_LONGEST_SAVE = timedelta(hours=24)


def own_claim() -> bytes:
    host, pid = this_process() or ProcessId("unknown", 0)
    return f"{host} {pid}".encode()


def pending_saves(location: Store) -> dict[str, bool]:
    """The folders of saves that may yet commit there, and whether their process is seen to run."""
    record, here = current_record(location), this_process()
    folders = [name for name in save_folders(location) if not record or name != record.folder]
    of_others = runtime.part(FoldersInUse).unused(folders)
    pending = {folder: True for folder in folders if folder not in of_others}
    for folder in of_others:
        owner = _owner(location, folder)
        is_recent = datetime.now(timezone.utc) - folder_time(folder) < _LONGEST_SAVE
        if owner and owner != here and is_recent and not has_ended(owner):
            pending[folder] = here is not None and owner.host == here.host
    return pending


def _owner(location: Store, folder: str) -> ProcessId | None:
    try:
        claim = location.head(f"{folder}/{CLAIM}", 256)
    except MissingFileError:
        return None  # Its save has just ended.
    host, _, pid = (claim.data if claim else b"").rpartition(b" ")
    return ProcessId(host.decode(errors="replace"), int(pid)) if pid.isdigit() else None
