"""The program of the persistent worker process. It imports torch only if a job needs it."""

from __future__ import annotations

import mmap
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

from ..errors import CheckpointingException, describe, public_type
from .buffers import POPULATE

_HEARTBEAT_SECONDS = 0.2


class Job(NamedTuple):
    call: bytes  # A pickled function without arguments, or of one buffer.
    has_buffer: bool
    import_path: list[str]
    directory: str


class Reply(NamedTuple):
    value: Any = None
    error: type[CheckpointingException] | None = None
    traceback: str = ""


def main(descriptor: int, parent: int) -> None:
    # A signal to the whole job must leave the trainer the time to finish its save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):  # Training comes first, but some sandboxes forbid saying so.
        os.nice(5)
    _Worker(Connection(descriptor), parent).serve()


class _Worker:
    def __init__(self, connection: Connection, parent: int) -> None:
        self._connection = connection
        self._parent = parent
        self._sending = threading.Lock()
        self._busy = False

    def serve(self) -> None:
        threading.Thread(target=self._follow_parent, daemon=True).start()
        try:
            while True:
                job: Job = self._connection.recv()
                self._busy = True
                reply = self._run(job, recv_handle(self._connection) if job.has_buffer else None)
                sys.stdout.flush()
                with self._sending:
                    self._busy = False
                    self._connection.send(reply)
        except (EOFError, ConnectionError):
            os._exit(0)  # The trainer is gone, and a stuck writer thread must not keep us.

    def _run(self, job: Job, buffer: int | None) -> Reply:
        try:
            sys.path[:] = job.import_path
            os.chdir(job.directory)
            function: Callable[..., Any] = pickle.loads(job.call)
            if buffer is None:
                function()
                return Reply()
            pages = mmap.mmap(buffer, 0, mmap.MAP_SHARED | POPULATE)
            return Reply(function(memoryview(pages)))
        except Exception as error:
            return Reply(describe(error), public_type(error), traceback.format_exc())
        finally:
            if buffer is not None:
                os.close(buffer)

    def _follow_parent(self) -> None:
        # The trainer's forked children hold its end of the connection too, so EOF may never come.
        while os.getppid() == self._parent:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._sending, suppress(ConnectionError):
                if self._busy:
                    self._connection.send(None)
        os._exit(0)
