"""A private name space in a process group's key-value store.

Ranks talk through the store that torch made for their rendezvous, not through collectives. The
training group is never touched, a missed deadline shows who is absent, and it breaks nothing.
"""

from __future__ import annotations

import pickle
import socket
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from .. import clock
from ..errors import CheckpointingException
from .host import host_name, own_cores
from .liveness import ProcessId, has_ended, this_process
from .store_caller import StoreCaller

ROLL_CALL_SECONDS = 0.5
_PART_BYTES = 4 << 20  # TCPStore refuses values above 8 MiB.
_GREETINGS = "dist_ckpt/greetings"
# A store that is merely busy must not hide which rank missed a short deadline.
_SHORTEST_SILENCE = 5.0


class Communicator(ABC):
    """Keys and values that the ranks of a group share. `docs/architecture.md` lists the keys."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.calls = 0
        # A rank that skipped a call cannot always be told from one that came late to it.
        self.may_be_out_of_step = False

    @abstractmethod
    def has(self, *keys: str) -> bool: ...

    @abstractmethod
    def put(self, key: str, value: object) -> int:
        """Store a value of any size. Returns its number of extra parts, which `delete` needs."""

    @abstractmethod
    def get(self, keys: Sequence[str]) -> list[Any]:
        """The values of keys that are known to be there."""

    @abstractmethod
    def settle(self, key: str, value: object) -> Any:
        """Store a small value unless another rank was first. Returns the one that stands."""

    @abstractmethod
    def swap(self, key: str, expected: bytes, desired: bytes) -> bytes:
        """Compare and set raw bytes; an absent key counts as empty. Returns what then stands."""

    @abstractmethod
    def add(self, key: str, amount: int) -> int: ...

    @abstractmethod
    def delete(self, key: str, extra_parts: int = 0) -> None: ...

    def use(self, timeout: float) -> None:  # noqa: B027
        """Begin or continue a call. From now on the store may be silent for `timeout`."""

    def admit(self) -> None:  # noqa: B027
        """On rank 0: let in the ranks that are waiting to `join`."""

    def join(self) -> bool:
        """Whether this rank can use keys yet."""
        return True

    def dead_neighbours(self) -> list[int]:
        """Those of the two adjacent ranks that are known to have died."""
        return []

    def ranks_on_host(self) -> int:
        """Known once all ranks have played a round."""
        return 1

    def first_host(self) -> str:
        """A host that all ranks reach."""
        return socket.gethostname()

    def cores(self) -> int:
        """This rank's share of its host's."""
        return own_cores(self.ranks_on_host())

    def private_store(self, key: str) -> Any:
        raise CheckpointingException("A single process has nobody to exchange data with")

    def wait_until(
        self,
        ready: Callable[[], object],
        seconds: float,
        roll_call: Callable[[], object] | None = None,
    ) -> bool:
        """False once `seconds` have passed, or `roll_call`, which is asked now and then, says so.

        It polls, since the store's own wait would lock out other threads and ignore Ctrl-C.
        """
        longest_pause = max(0.002, self.size * 50e-6)  # Bounds the load on the store's server.
        start, next_roll_call = clock.now(), ROLL_CALL_SECONDS
        while True:
            waited = clock.now() - start
            if ready():
                return True
            if roll_call and waited >= next_roll_call:
                next_roll_call = waited + ROLL_CALL_SECONDS
                if roll_call():
                    return False
            if waited >= seconds:
                return False
            clock.sleep(min(waited / 16 + 50e-6, longest_pause))


class LocalCommunicator(Communicator):
    """For one call of a single process. Values are not copied."""

    def __init__(self) -> None:
        super().__init__(0, 1)
        self._values: dict[str, Any] = {}
        self._adding = threading.Lock()

    def has(self, *keys: str) -> bool:
        return all(key in self._values for key in keys)

    def put(self, key: str, value: object) -> int:
        self._values[key] = value
        return 0

    def get(self, keys: Sequence[str]) -> list[Any]:
        return [self._values[key] for key in keys]

    def settle(self, key: str, value: object) -> Any:
        return self._values.setdefault(key, value)

    def swap(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            self._values[key] = desired
        return bytes(self._values.get(key, b""))

    def add(self, key: str, amount: int) -> int:
        with self._adding:
            self._values[key] = total = int(self._values.get(key, 0)) + amount
        return total

    def delete(self, key: str, extra_parts: int = 0) -> None:
        self._values.pop(key, None)


class StoreCommunicator(Communicator):
    """One rank's end, through the key-value store of a process group."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._store = store
        self._nonce = uuid.uuid4().hex
        self._prefix = f"dist_ckpt/{self._nonce}/" if rank == 0 else None
        self._admitted: set[bytes] = set()
        self._deferred: list[tuple[str, object]] = []
        self._neighbours: dict[int, ProcessId | None] = {}
        self._has_greeted = False
        self._ranks_on_host = 0
        self._silence = _SHORTEST_SILENCE
        self._caller = StoreCaller()
        weakref.finalize(self, self._caller.close).atexit = False

    def use(self, timeout: float) -> None:
        self._silence = max(timeout, _SHORTEST_SILENCE)
        if not self._has_greeted:
            self._ask("append", _GREETINGS, "" if self.rank == 0 else f"{self._nonce} ")
            if self.rank == 0:
                self._introduce()
            self._has_greeted = True

    # A store can outlive a job that is restarted, so keys carry a prefix that is new each time.
    # Rank 0 chooses it and tells it to each rank under that rank's own random name.

    def admit(self) -> None:
        """On rank 0: tell the prefix to the ranks that have asked for it."""
        for nonce in set(self._ask("get", _GREETINGS).split()) - self._admitted:
            self._ask("set", f"dist_ckpt/welcome/{nonce.decode()}", self._prefix)
            self._admitted.add(nonce)

    def join(self) -> bool:
        """Whether this rank knows the prefix, which it needs before it can use any key."""
        if self._prefix is None:
            welcome = f"dist_ckpt/welcome/{self._nonce}"
            if not self._ask("check", [welcome]):
                return False
            self._prefix = self._ask("get", welcome).decode()
            self._introduce()
            while self._deferred:
                self.settle(*self._deferred.pop())
        return True

    def has(self, *keys: str) -> bool:
        return bool(self._ask("check", [self._full(key) for key in keys]))

    def put(self, key: str, value: object) -> int:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        extra = (len(data) - 1) // _PART_BYTES
        for part in range(1, extra + 1):
            piece = data[part * _PART_BYTES : (part + 1) * _PART_BYTES]
            self._ask("set", self._full(f"{key}#{part}"), piece)
        self._ask("set", self._full(key), extra.to_bytes(4, "little") + data[:_PART_BYTES])
        return extra

    def get(self, keys: Sequence[str]) -> list[Any]:
        values = []
        heads = self._ask("multi_get", [self._full(key) for key in keys])
        for key, head in zip(keys, heads, strict=True):
            extra = range(1, int.from_bytes(head[:4], "little") + 1)
            parts = [self._ask("get", self._full(f"{key}#{part}")) for part in extra]
            values.append(b"".join([head[4:], *parts]))
        return [pickle.loads(value) for value in values]

    def settle(self, key: str, value: object) -> Any:
        if self._prefix is None:
            self._deferred.append((key, value))
            return value
        data = bytes(4) + pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return pickle.loads(self._ask("compare_set", self._full(key), b"", data)[4:])

    def swap(self, key: str, expected: bytes, desired: bytes) -> bytes:
        return bytes(self._ask("compare_set", self._full(key), expected, desired))

    def add(self, key: str, amount: int) -> int:
        return int(self._ask("add", self._full(key), amount))

    def delete(self, key: str, extra_parts: int = 0) -> None:
        for part in range(1, extra_parts + 1):
            self._ask("delete_key", self._full(f"{key}#{part}"))
        self._ask("delete_key", self._full(key))

    def private_store(self, key: str) -> Any:
        return dist.PrefixStore(self._full(key), self._store)  # type: ignore[attr-defined]

    def dead_neighbours(self) -> list[int]:
        if self._prefix is None:
            return []
        for rank in {(self.rank - 1) % self.size, (self.rank + 1) % self.size}:
            if rank not in self._neighbours and self.has(f"process/{rank}"):
                [self._neighbours[rank]] = self.get([f"process/{rank}"])
        return [rank for rank, process in self._neighbours.items() if has_ended(process)]

    def ranks_on_host(self) -> int:
        self._ranks_on_host = self._ranks_on_host or self.add(f"host/{host_name()}", 0)
        return max(1, self._ranks_on_host)

    def first_host(self) -> str:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(store.host) if hasattr(store, "host") else super().first_host()

    def _introduce(self) -> None:
        self.put(f"process/{self.rank}", this_process())
        self.add(f"host/{host_name()}", 1)

    def _ask(self, method: str, *arguments: object) -> Any:
        return self._caller.call(self._silence, getattr(self._store, method), *arguments)

    def _full(self, key: str) -> str:
        return f"{self._prefix}{key}"
