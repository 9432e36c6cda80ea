"""Loads a local step from the hosts that are left, however their ranks are numbered now."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from typing import Any

from ..api.opened import open_checkpoint, short_files
from ..commit.record import DCP_METADATA, current_record, folder_time
from ..distributed.rounds import CollectiveCall
from ..errors import (
    CheckpointCorruptError,
    CheckpointNotFoundError,
    CheckpointStorageError,
    abridge,
)
from ..reporting import log
from ..storage.local import LocalStore
from ..storage.location import Location, OpenedLocation, open_store
from ..storage.store import Store
from .folders import COPIES, HeldFile, LocalSave, Source, UnionStore, held_files, local_saves
from .hosts import Hosts


class LocalSteps:
    """Serves one `restore`. All ranks must make the same calls."""

    def __init__(self, begin: Callable[[], CollectiveCall], hosts: Hosts) -> None:
        self._begin, self._hosts = begin, hosts
        self.restored: LocalSave | None = None
        self.metrics: Mapping[str, float] | None = None
        self.lost = self.has_changed_state = False
        with begin() as operation:
            self._rank, self._threads = operation.rank, operation.communicator.cores()
            self._untried: list[LocalSave] = operation.gather_and_decide(
                "looking for local steps",
                partial(self._on_host, local_saves),
                lambda found: sorted({save for own in found for save in own}),
            )
        rollbacks = hosts.identity.rollbacks
        self._untried = [save for save in self._untried if not save.is_rolled_back(rollbacks)]
        # When each of those steps was saved last.
        self.times = {save.step: folder_time(save.folder) for save in self._untried}

    def newest(self, step: int | None) -> int | None:
        """Of the steps that are still to be tried. If `step` is given, only that one counts."""
        steps = (save.step for save in self._untried if step in (None, save.step))
        return max(steps, default=None)

    def load(self, step: int, load: Callable[[Location], Any], notes: list[str]) -> list[Any]:
        """What `load` gave for the step's newest save, or nothing. `notes` get the reason."""
        save = max(own for own in self._untried if own.step == step)
        self._untried.remove(save)
        problem = None
        # Only damage is worth the second way, on which each host first reads all of its copies.
        for verify in (False, True):
            with ExitStack() as stack:
                union, is_committed = self._gather(save, verify, stack)
                if not is_committed:
                    return []
                location = OpenedLocation(union)
                try:
                    self._check(location)
                    self.has_changed_state = True
                    loaded = load(location)
                except (CheckpointCorruptError, CheckpointNotFoundError) as error:
                    problem = problem or error
                    continue
            if problem:
                notes.append(f"A local file is damaged, so its copy was used: {problem}")
            remote = sum(not isinstance(own, Store) for own in union.used.values())
            self.note_served(step, f"the local tier ({remote} of {len(union.used)} files by peers)")
            self.restored = save
            return [loaded]
        self.metrics, self.lost = None, True
        notes.append(f"The local checkpoint of step {step} cannot be used: {problem}")
        log.error("%s", notes[-1])
        return []

    def note_served(self, step: int, tier: str) -> None:
        (log.debug if self._rank else log.info)("Step %d is restored from %s", step, tier)

    def _check(self, location: OpenedLocation) -> None:
        with self._begin() as operation:
            check = partial(check_whole, location, operation.timeout)
            self.metrics = operation.run_on_first("checking a local step", check)

    def _gather(self, save: LocalSave, verify: bool, stack: ExitStack) -> tuple[UnionStore, bool]:
        """The save's files, and whether it was ever committed, as any copy shows."""
        hosts = self._hosts
        with self._begin() as operation:
            held: list[list[HeldFile]] = operation.gather_and_decide(
                "listing a local step",
                partial(self._on_host, partial(held_files, save=save, verify=verify)),
                lambda found: [found[host.ranks[0]] for host in hosts.all],
            )
        # This host first, and then those after it, so that not all ranks ask the same one.
        sources: list[tuple[Source, list[HeldFile]]] = [
            (LocalStore(hosts.directory), held[hosts.own])
        ]
        for distance in range(1, len(held)):
            host = (hosts.own + distance) % len(held)
            sources.append((stack.enter_context(closing(hosts.peer(host))), held[host]))
        files = [file for own in held for file in own]
        is_committed = verify or any(
            file.name == DCP_METADATA or file.place.startswith(f"{save.name}/{COPIES}/")
            for file in files
        )
        threads = min(max(self._threads, 4), 16)
        return UnionStore(f"local step {save.step}", sources, threads), is_committed

    def _on_host(self, look: Callable[[Store], list[Any]]) -> list[Any]:
        """A host whose disk fails holds nothing."""
        try:
            return self._hosts.run(look) if self._hosts.is_first else []
        except CheckpointStorageError as error:
            log.warning("This host's local files are passed over: %s", error)
            return []


def check_whole(location: OpenedLocation, timeout: float | timedelta | None) -> Mapping[str, float]:
    """Raises unless all files are there, before a load changes anything. Returns the metrics."""
    if (record := current_record(open_store(location, None, timeout))) is None:
        raise CheckpointCorruptError(f"No host has the commit record of {location}")
    if faults := short_files(open_checkpoint(location, timeout=timeout).files()):
        raise CheckpointCorruptError(f"No host has the whole of {abridge(faults, 3)}")
    return record.metrics
