"""One local save, from its snapshot until other hosts hold copies of its files.

It runs on a thread of each rank, in rounds of its own call. It can be restored once the first rank
has committed it. It replaces the save before it only when all copies are there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from zlib_ng.zlib_ng import crc32

from ..background.process import WorkerProcess
from ..commit.files import DRAFT_PREFIX
from ..commit.record import COMMON_PT, SMALL_COMMON_BYTES
from ..distributed.rounds import CollectiveCall
from ..plugins.registry import resolve_save_strategy
from ..saving.job import SaveJob
from ..saving.local_state import LocalState
from ..saving.prepare import PreparedSave
from ..saving.staging import Snapshot
from ..storage.location import open_store
from ..storage.store import Store
from .folders import COPIES, OWN, HeldFile, LocalSave, copy_name, held_files, local_saves
from .hosts import Hosts
from .peers import Peer

_PIECE_BYTES = 8 << 20  # All the memory that a rank's copying takes.

_Fetches = list[tuple[int, list[HeldFile]]]  # Each host's files.


class LocalSaveJob(SaveJob):
    """Its folder is each host's own, and its thread plays all its rounds."""

    def __init__(
        self, operation: CollectiveCall, hosts: Hosts, step: int, prepared: PreparedSave
    ) -> None:
        """`prepared` may be for the root, whose save of this step then shares its snapshot."""
        self.hosts = hosts
        self.save = LocalSave(step, len(hosts.identity.rollbacks), prepared.folder)
        self.is_working = False  # On this rank's own part, and not waiting for another.
        store = open_store(f"{hosts.directory}/{self.save.name}/{OWN}", None, operation.timeout)
        options = replace(
            prepared.options,
            strategy=resolve_save_strategy("torch_dist"),
            storage_options=None,
            overwrite=True,
            with_manifest=False,
            common_as_item=False,
            on_commit=None,
            reuse=None,
        )
        plan = prepared.rank_plan._replace(note=None)  # That of the root's strategy.
        super().__init__(operation, replace(prepared, options=options, store=store, rank_plan=plan))

    def share(self, snapshot: Snapshot) -> None:
        """In place of `stage`."""
        self.snapshot, self._nbytes = snapshot, snapshot.nbytes

    def run_alone(
        self, worker: WorkerProcess | None, is_obsolete: Callable[[LocalSave], bool]
    ) -> None:
        operation = self.operation
        try:
            operation.run_on_all("making room", partial(self._make_room, is_obsolete))
            operation.gather_and_decide(self._phase, partial(self._work, worker), self._commit)
        finally:
            self._finished.set()
            if self.snapshot:
                self.snapshot.release()
            if publisher := self._publisher:  # Now, so that its claim is not copied.
                self._publisher = None
                publisher.clean_up()
        if self.hosts.copies > 1:
            fetches = operation.scatter("listing the files", self._list, self._divide)
            operation.run_on_all("copying to other hosts", partial(self._fetch, fetches))

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Around `run_alone`. It takes the place of `finalize`."""
        with self._ending_on_error():
            yield
        self._end(None)

    def stage(self, local: LocalState) -> None:
        """The folder is claimed later, once there is room for it."""
        self.operation.is_interruptible = False
        with self._ending_on_error(), self._stopwatch.phase("staging"):
            self.operation.run_on_all("staging a local save", partial(self._take_snapshot, local))

    @contextmanager
    def _working(self) -> Iterator[None]:
        self.is_working = True
        try:
            yield
        finally:
            self.is_working = False

    def _make_room(self, is_obsolete: Callable[[LocalSave], bool]) -> None:
        def delete(run: Store) -> None:
            for save in filter(is_obsolete, local_saves(run)):
                run.delete(save.name)

        with self._working():
            if self.hosts.is_first:
                self.hosts.run(delete)
            if self._publisher:
                self._publisher.claim()

    def _work(self, worker: WorkerProcess | None) -> Any:
        with self._working():
            return super()._work(worker)

    def _commit(self, outcomes: list[Any]) -> None:
        with self._working(), self._stopwatch.phase("committing"):
            super()._commit(outcomes)

    def _list(self) -> list[HeldFile]:
        return self.hosts.run(partial(held_files, save=self.save)) if self.hosts.is_first else []

    def _divide(self, listed: list[list[HeldFile]]) -> list[_Fetches]:
        """Each host fetches from the hosts before it, and its ranks share that work."""
        hosts = self.hosts.all
        fetches: list[_Fetches] = [[] for _ in listed]
        for number, host in enumerate(hosts):
            for distance in range(1, self.hosts.copies):
                source = (number - distance) % len(hosts)
                shares: list[list[HeldFile]] = [[] for _ in host.ranks]
                for file in sorted(listed[hosts[source].ranks[0]], key=lambda own: -own.size):
                    lightest = min(shares, key=lambda share: sum(own.size for own in share))
                    (shares[0] if file.name.endswith(COMMON_PT) else lightest).append(file)
                for rank, share in zip(host.ranks, shares, strict=True):
                    fetches[rank].append((source, share))
        return fetches

    def _fetch(self, fetches: _Fetches) -> None:
        memory = memoryview(bytearray(_PIECE_BYTES))

        def fetch_all(run: Store) -> None:
            folder = run.child(self.save.name)
            for host, files in fetches:
                common: int | None = None
                with closing(self.hosts.peer(host)) as peer:
                    for file in files:
                        # As on its own host, a large common state is one file with two names.
                        if file.name.endswith(COMMON_PT) and file.size > SMALL_COMMON_BYTES:
                            if common is None:
                                first, common = file.name, _fetch_file(peer, file, folder, memory)
                                continue
                            if folder.link(copy_name(first, common), copy_name(file.name, common)):
                                continue
                        _fetch_file(peer, file, folder, memory)

        with self._working():
            self.hosts.run(fetch_all)


def _fetch_file(peer: Peer, file: HeldFile, folder: Store, memory: memoryview) -> int:
    """Returns its checksum. It gets its name only once it is whole."""
    parent, _, name = f"{COPIES}/{file.name}".rpartition("/")
    draft, crc = f"{parent}/{DRAFT_PREFIX}{name}", 0
    with folder.create(draft, file.size) as writer:
        for offset in range(0, file.size, len(memory)):
            piece = memory[: file.size - offset]
            peer.read_into(file.place, offset, [piece])
            crc = crc32(piece, crc)
            writer.write([piece])
    folder.promote(draft, copy_name(file.name, crc))
    return crc
