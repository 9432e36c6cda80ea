"""Lets the ranks of one job read the files of one run from each other's hosts.

A connection begins with the job's secret, which the ranks have from their group's key-value store.
Each request then names a range of a file, and its reply is a status byte and those bytes.
"""

from __future__ import annotations

import hmac
import os
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ..concurrency import Task
from ..errors import CheckpointStorageError
from ..reporting import log
from ..storage.store import MissingFileError

SECRET_BYTES = 32

_REQUEST = struct.Struct("<QQH")  # Offset, length, and the length of the name that follows.
_GRANTED, _REFUSED = b"+", b"-"
_GREETING_SECONDS = 5.0


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def address_towards(host: str) -> str:
    """This host's own address on the way to another. No packet is sent."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


class PeerServer:
    """Threads of a rank, which only read. They end with `close`, or with the process."""

    def __init__(self, folder: str, host: str, secret: bytes, timeout: float) -> None:
        self._folder, self._secret, self._timeout = folder, secret, timeout
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._listener.settimeout(None)
        self.address = Address(*self._listener.getsockname()[:2])
        Task(self._accept).start()

    def close(self) -> None:
        with suppress(OSError):  # Only this wakes the thread, but not every system allows it.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection = self._listener.accept()[0]
            except OSError:  # `close`, a client that gave up, or too many open files.
                time.sleep(0.05)
            else:
                Task(partial(self._serve, connection)).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection:
                connection.settimeout(_GREETING_SECONDS)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                if not hmac.compare_digest(_receive(connection, SECRET_BYTES), self._secret):
                    return
                connection.settimeout(self._timeout)
                while self._listener.fileno() >= 0:
                    offset, length, name = _REQUEST.unpack(_receive(connection, _REQUEST.size))
                    self._send(connection, os.fsdecode(_receive(connection, name)), offset, length)
        except OSError as error:  # The client tells its own user, if this matters.
            log.debug("A peer's connection has ended: %s", error)

    def _send(self, connection: socket.socket, name: str, offset: int, length: int) -> None:
        try:
            folder = os.path.realpath(self._folder)
            path = os.path.realpath(os.path.join(folder, name))
            is_inside = path.startswith(folder + os.sep) and os.path.isfile(path)
            if not is_inside or os.path.getsize(path) < offset + length:
                raise FileNotFoundError(name)
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except (OSError, ValueError):
            connection.sendall(_REFUSED)
            return
        with file:
            connection.sendall(_GRANTED)
            if length and connection.sendfile(file, offset, length) < length:
                raise OSError(f"{path} has shrunk")


class Peer:
    """A run's folder on another host. It reads ranges of files whose names and sizes are known."""

    def __init__(self, address: Address, secret: bytes, timeout: float) -> None:
        self._address, self._secret, self._timeout = address, secret, timeout
        self._idle: list[socket.socket] = []
        self._failure: str | None = None

    def path(self, name: str = "") -> str:
        return f"{self._address}/{name}"

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._failure:  # Each further read would wait as long.
            raise CheckpointStorageError(self._failure)
        encoded, connection = os.fsencode(name), None
        try:
            connection = self._connection()
            request = _REQUEST.pack(offset, sum(map(len, buffers)), len(encoded))
            connection.sendall(request + encoded)
            if is_granted := _receive(connection, 1) == _GRANTED:
                for buffer in buffers:
                    _receive_into(connection, buffer)
        except OSError as error:
            if connection:
                connection.close()
            self._failure = f"The peer at {self._address} does not answer ({error})"
            raise CheckpointStorageError(self._failure) from error
        self._idle.append(connection)
        if not is_granted:
            raise MissingFileError(f"{self.path(name)} is missing, too short or unreadable")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connection(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        connection = socket.create_connection(self._address, self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.sendall(self._secret)
        return connection


def _receive(connection: socket.socket, nbytes: int) -> bytes:
    data = bytearray(nbytes)
    _receive_into(connection, memoryview(data))
    return bytes(data)


def _receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer)):
            raise ConnectionError("the other end has closed the connection")
        buffer = buffer[count:]
