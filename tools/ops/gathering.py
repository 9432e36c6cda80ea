"""Makes an ordinary checkpoint from the folders that a local tier has left on its hosts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from dist_ckpt import (
    CheckpointCorruptError,
    CheckpointExistsError,
    CheckpointingException,
    CheckpointNotFoundError,
)
from dist_ckpt.commit.files import publish_file
from dist_ckpt.commit.record import COMMON_PT, DCP_METADATA, MEGATRON_JSON
from dist_ckpt.local_tier.folders import LocalSave, UnionStore, held_files, local_saves
from dist_ckpt.local_tier.identity import read_identity
from dist_ckpt.local_tier.restoring import check_whole
from dist_ckpt.storage.guarded_store import GuardedStore
from dist_ckpt.storage.location import Location, OpenedLocation, Storage
from dist_ckpt.storage.store import FileWriter, Store, read_pieces

from .source import Meter, Progress
from .verification import verify
from .wording import abridge, message_of

_TOP_FILES = (COMMON_PT, DCP_METADATA, MEGATRON_JSON)  # In the order in which they may appear.
_WITH_ROOT = re.compile(r"/run-[0-9a-f]{16}-[0-9a-f]{8}/?$")


@dataclass(frozen=True)
class Gathering:
    path: str
    step: int
    nbytes: int
    notes: list[str]


def gather(
    folders: Sequence[Location],
    destination: Location,
    storage: Storage,
    *,
    step: int | None = None,
    run: str | None = None,
    progress: Progress = None,
) -> Gathering:
    """Takes the newest step that is whole, or `step`. The result is read back and verified."""
    hosts, target = _run_folders(list(map(storage.open, folders)), run), storage.open(destination)
    if held := target.list():
        raise CheckpointExistsError(
            f"{target.path()} exists and holds {abridge(held, 3)}; choose another place"
        )
    rollbacks = max(
        (own.rollbacks for own in map(read_identity, hosts) if own), key=len, default=()
    )
    saves = sorted({save for host in hosts for save in local_saves(host)}, reverse=True)
    notes = []
    for save in saves:
        if save.step != step if step is not None else save.is_rolled_back(rollbacks):
            continue
        try:
            nbytes = _gather_save(hosts, save, target, progress)
            found = verify(destination, **storage.keywords)
            if found.problems:
                raise CheckpointCorruptError(found.problems[0])
        except BaseException as error:
            for name in (*reversed(_TOP_FILES), save.folder):
                target.delete(name)
            if not isinstance(error, CheckpointCorruptError):
                raise
            notes.append(f"Step {save.step} cannot be used: {message_of(error)}")
            continue
        if step is None and any(_WITH_ROOT.search(host.path()) for host in hosts):
            notes.append(
                "This run has a root. If `dist-ckpt rollback` has set that back since the job last "
                f"ran, step {save.step} may be one that you gave up; choose with --step"
            )
        return Gathering(target.path(), save.step, nbytes, notes)
    if notes:
        raise CheckpointCorruptError(f"No step is whole in these folders. {' '.join(notes)}")
    held_steps = abridge(sorted({save.step for save in saves})) or "none"
    raise CheckpointNotFoundError(f"These folders hold no such step; they have {held_steps}")


def _run_folders(folders: Sequence[Store], run: str | None) -> list[Store]:
    """Each folder is a host's `local_dir`, or a run's folder in it."""
    direct = [folder for folder in folders if local_saves(folder)]
    found: dict[str, list[Store]] = {}
    for folder in folders:
        if not (names := folder.list()):
            raise CheckpointNotFoundError(f"{folder.path()} is no folder, or is empty")
        if folder in direct:
            found.setdefault(folder.path().rstrip("/").rpartition("/")[2], []).append(folder)
        for name in names:
            if name.startswith("run-") and folder not in direct:
                found.setdefault(name, []).append(folder.child(name))
    if len(direct) == len(folders) and not any(name.startswith("run-") for name in found):
        return direct  # Renamed when they were copied here.
    names = [name for name in found if run is None or name in (run, f"run-{run}")]
    if len(names) > 1:
        raise CheckpointingException(f"These folders hold {abridge(names)}; choose one with --run")
    if not names:
        raise CheckpointNotFoundError(
            f"These folders hold no such run of a local tier; they have {abridge(found) or 'none'}"
        )
    return found[names[0]]


def _gather_save(
    hosts: Sequence[Store], save: LocalSave, target: GuardedStore, progress: Progress
) -> int:
    held = [(host, held_files(host, save, verify=True)) for host in hosts]
    union = UnionStore(f"local step {save.step}", held, 1)
    check_whole(OpenedLocation(union), target.guard.timeout)
    sizes = union.sizes
    meter = Meter(progress, sum(sizes.values()))

    def copy(name: str, file: FileWriter) -> None:
        for piece in read_pieces(union, name):
            file.write([piece])
            meter.advance(len(piece))

    for name in sorted(sizes.keys() - set(_TOP_FILES)):
        with target.create(name, sizes[name]) as file:
            copy(name, file)
    for name in filter(sizes.__contains__, _TOP_FILES):
        publish_file(target, name, partial(copy, name), sizes[name])
    return sum(sizes.values())
