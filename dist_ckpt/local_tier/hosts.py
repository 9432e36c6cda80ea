"""Finds out, once for a job, which ranks share a folder and how their hosts reach each other."""

from __future__ import annotations

import os
import secrets
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointCorruptError, CheckpointingException, CheckpointStorageError
from ..reporting import log
from ..storage.location import open_store
from ..storage.store import Store
from .identity import Identity, identity_of_root, read_identity, write_identity
from .peers import SECRET_BYTES, Address, Peer, PeerServer, address_towards

Result = TypeVar("Result")

_PHASE = "setting up the local tier"
_LONGEST_SILENCE = 30.0  # Of a peer, before another copy is tried.


@dataclass(frozen=True, kw_only=True)
class TierOptions:
    directory: str
    copies: int | None
    run_id: str | None
    address: str | None
    root: Callable[[], Store] | None


class Host(NamedTuple):
    ranks: list[int]  # The first of them serves the host's files, and deletes them.
    address: Address | None  # None in a job of one host.


class _Start(NamedTuple):
    identity: Identity
    folder: str
    secret: bytes
    marker: str
    copies: int | None


class Hosts:
    """All ranks must call the constructor."""

    def __init__(self, operation: CollectiveCall, options: TierOptions) -> None:
        self._rank, self._timeout = operation.rank, operation.timeout
        self._server: PeerServer | None = None
        start = operation.gather_and_decide(
            _PHASE, lambda: (options.run_id, options.copies), partial(_start, options)
        )
        self.directory = os.path.join(options.directory, start.folder)
        self._secret = start.secret
        operation.run_on_all(_PHASE, partial(self._try, partial(self._sign, start.marker), None))
        ranks, self.identity, self.is_settled = operation.gather_and_decide(
            _PHASE, partial(self._look, start, options), partial(_group, start.identity)
        )
        self.own = next(number for number, own in enumerate(ranks) if self._rank in own)
        self.is_first = self._rank == ranks[self.own][0]

        def serve() -> Address | None:
            if not self.is_first:
                return None
            self._try(lambda run: run.delete(start.marker), None)
            self._try(self._update_identity, None)  # It may have been absent at a rollback.
            if len(ranks) == 1:
                return None
            try:
                host = options.address or address_towards(operation.communicator.first_host())
                self._server = PeerServer(self.directory, host, self._secret, self._timeout)
            except OSError as error:
                raise CheckpointStorageError(
                    f"Cannot listen for the other hosts ({error}); pass an address of this host "
                    "as local_address"
                ) from error
            return self._server.address

        try:
            addresses = operation.gather_and_decide(
                _PHASE, serve, lambda found: [found[own[0]] for own in ranks]
            )
        except BaseException:
            self.close()
            raise
        self.all = [Host(*own) for own in zip(ranks, addresses, strict=True)]
        self.copies = min(start.copies or 2, len(ranks))
        if self._rank == 0 and self.copies < (start.copies or 0):
            log.warning("local_copies is %d, but the job has %d host(s)", start.copies, len(ranks))

    def run(self, work: Callable[[Store], Result]) -> Result:
        """`work` gets the run's folder on this host."""
        store = open_store(self.directory, None, self._timeout)
        return store.run(partial(work, store))

    def peer(self, host: int) -> Peer:
        if (address := self.all[host].address) is None:
            raise CheckpointingException("A job of one host has no peers")
        return Peer(address, self._secret, min(_LONGEST_SILENCE, self._timeout / 4))

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _try(self, work: Callable[[Store], Result], otherwise: Result) -> Result:
        """A host with a bad disk must not keep the job from restoring."""
        try:
            return self.run(work)
        except (CheckpointStorageError, CheckpointCorruptError) as error:
            log.warning("This host's folder of the local tier is at fault: %s", error)
            return otherwise

    def _sign(self, marker: str, run: Store) -> None:
        run.write_bytes(f"{marker}/{self._rank}", b"")

    def _look(self, start: _Start, options: TierOptions) -> tuple[int | None, Identity | None]:
        """The first rank whose signature this one sees, and what the host knows of rollbacks."""
        seen = self._try(lambda run: run.list(start.marker), list[str]())
        first = min(map(int, seen)) if str(self._rank) in seen else None
        return first, None if options.root else self._try(read_identity, None)

    def _update_identity(self, run: Store) -> None:
        if self.identity.rollbacks:
            write_identity(run, self.identity)


def _start(options: TierOptions, settings: list[tuple[str | None, int | None]]) -> _Start:
    if len(set(settings)) > 1:
        raise CheckpointingException("All ranks must pass the same run_id and local_copies")
    root = options.root() if options.root else None
    identity = identity_of_root(root) if root else Identity(options.run_id or "")
    marker, secret = f"ranks-{uuid.uuid4().hex}", secrets.token_bytes(SECRET_BYTES)
    return _Start(identity, identity.folder(root), secret, marker, options.copies)


def _group(
    identity: Identity, seen: list[tuple[int | None, Identity | None]]
) -> tuple[list[list[int]], Identity, bool]:
    """Each host's ranks, the latest identity, and whether all ranks could tell their hosts."""
    hosts = defaultdict(list)
    for rank, (first, _) in enumerate(seen):
        hosts[rank if first is None else first].append(rank)
    known = [identity, *(own for _, own in seen if own)]
    latest = max(known, key=lambda own: len(own.rollbacks))
    return list(hosts.values()), latest, all(first is not None for first, _ in seen)
