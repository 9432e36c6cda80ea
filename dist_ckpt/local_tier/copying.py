"""One local save, from its snapshot until other hosts hold copies of its files.

It runs on a thread of each rank, in rounds of its own call. It can be restored once the first rank
has committed it. It replaces the save before it only when all copies are there.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from zlib_ng.zlib_ng import crc32

from ..background.process import WorkerProcess
from ..commit.files import DRAFT_PREFIX
from ..commit.record import COMMON_PT, SMALL_COMMON_BYTES
from ..distributed.rounds import CollectiveCall
from ..plugins.registry import resolve_save_strategy
from ..reporting import CheckpointStats
from ..saving.prepare import PreparedSave
from ..saving.publisher import Publisher
from ..saving.staging import Snapshot
from ..storage.location import open_store
from ..storage.store import Store
from .folders import COPIES, OWN, HeldFile, LocalSave, copy_name, held_files, local_saves
from .hosts import Hosts
from .peers import Peer

_PIECE_BYTES = 8 << 20  # All the memory that a rank's copying takes.

_Fetches = list[tuple[int, list[HeldFile]]]  # Each host's files.


class LocalWrite:
    def __init__(
        self,
        operation: CollectiveCall,
        hosts: Hosts,
        step: int,
        prepared: PreparedSave,
        snapshot: Snapshot,
        staging_seconds: float,
    ) -> None:
        self.operation, self.prepared = operation, prepared
        self.save = LocalSave(step, len(hosts.identity.rollbacks), prepared.folder)
        self.is_working = False  # On this rank's own part, and not waiting for another.
        self.hosts, self._snapshot = hosts, snapshot
        self._location = f"{hosts.directory}/{self.save.name}/{OWN}"
        self._strategy = resolve_save_strategy("torch_dist")
        self._publisher: Publisher | None = None
        self._seconds = {"staging_seconds": staging_seconds}

    def run(self, worker: WorkerProcess | None, is_obsolete: Callable[[LocalSave], bool]) -> None:
        operation = self.operation
        try:
            operation.run_on_all("making room", self._own(self._make_room, is_obsolete))
            operation.gather_and_decide("writing", self._own(self._write, worker), self._commit)
        finally:
            self._snapshot.release()
            if self._publisher:
                self._publisher.clean_up()
        if self.hosts.copies > 1:
            fetches = operation.scatter("listing the files", self._list, self._divide)
            operation.run_on_all("copying to other hosts", self._own(self._fetch, fetches))

    def stats(self) -> CheckpointStats:
        return CheckpointStats(
            operation="save",
            location=self._location,
            rank=self.operation.rank,
            nbytes=self._snapshot.nbytes,
            plan_reused=self.prepared.plan_reused,
            planning_seconds=self.prepared.planning_seconds,
            **self._seconds,
        )

    def _own(self, work: Callable[..., object], *arguments: object) -> Callable[[], object]:
        def run() -> object:
            self.is_working = True
            try:
                return work(*arguments)
            finally:
                self.is_working = False

        return run

    def _make_room(self, is_obsolete: Callable[[LocalSave], bool]) -> None:
        def delete(run: Store) -> None:
            for save in filter(is_obsolete, local_saves(run)):
                run.delete(save.name)

        if self.hosts.is_first:
            self.hosts.run(delete)
        if self.operation.rank == 0:
            self._publisher = Publisher(
                open_store(self._location, None, self.operation.timeout),
                self._strategy,
                self.save.folder,
                overwrite=True,
                metrics=self.prepared.options.metrics,
                with_manifest=False,
                common_as_item=False,
            )
            self._publisher.claim()

    def _write(self, worker: WorkerProcess | None) -> bytes:
        snapshot = self._snapshot
        staged = replace(
            snapshot.staged_write,
            strategy=self._strategy,
            location=self._location,
            storage_options=None,
            note=None,
        )
        try:
            snapshot.wait()
            receipt, seconds = staged.write_in(worker, snapshot.buffer)
        finally:
            snapshot.release()
        self._seconds["writing_seconds"] = seconds
        return receipt

    def _commit(self, receipts: Sequence[object]) -> None:
        if publisher := self._publisher:
            start, self.is_working = time.perf_counter(), True
            try:
                written = [pickle.loads(own) for own in receipts if isinstance(own, bytes)]
                publisher.prepare(self.prepared.rank_plan.tensors, written)
                publisher.publish()
            finally:
                self.is_working = False
            self._seconds["committing_seconds"] = time.perf_counter() - start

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
