"""The program of the persistent worker process. It imports torch only if a task needs it."""

from __future__ import annotations

import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ..errors import CheckpointingException, describe, public_type
from .buffers import POPULATE

# A signal to the whole job must leave the trainer the time to finish its save.
IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_HEARTBEAT_SECONDS = 0.2


class WorkerTask(NamedTuple):
    call: bytes  # A pickled function without arguments, or of one buffer.
    import_path: list[str]
    directory: str
    environment: dict[str, str]  # Credentials may have been renewed since the worker started.


class Reply(NamedTuple):
    value: Any = None
    error: type[CheckpointingException] | None = None
    traceback: str = ""


def main(descriptor: int, parent: int) -> None:
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    with suppress(OSError):  # Training comes first, but some sandboxes forbid saying so.
        os.nice(5)
    os.set_inheritable(descriptor, False)
    _Worker(descriptor, parent).serve()


class _Worker:
    def __init__(self, descriptor: int, parent: int) -> None:
        self._tasks = socket.socket(fileno=os.dup(descriptor))
        self._connection = Connection(descriptor)
        self._parent = parent
        self._sending = threading.Lock()
        self._busy = False

    def serve(self) -> None:
        threading.Thread(target=self._follow_parent, daemon=True).start()
        with suppress(ConnectionError):
            while descriptors := socket.recv_fds(self._tasks, 1, 2)[1]:
                self._busy = True
                reply = self._run(*descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)
                with suppress(OSError):  # That nobody reads the output must not fail a save.
                    print(end="", flush=True)
                with self._sending:
                    self._busy = False
                    self._connection.send(reply)
        os._exit(0)  # The trainer is gone, and a stuck writer thread must not keep us.

    def _run(self, task_file: int, buffer: int | None = None) -> Reply:
        try:
            with mmap.mmap(task_file, 0) as pickled:
                task: WorkerTask = pickle.loads(pickled)
            sys.path[:] = task.import_path
            os.chdir(task.directory)
            for name in os.environ.keys() - task.environment.keys():
                del os.environ[name]
            os.environ.update(task.environment)
            function: Callable[..., Any] = pickle.loads(task.call)
            if buffer is None:
                function()
                return Reply()
            pages = mmap.mmap(buffer, 0, mmap.MAP_SHARED | POPULATE)
            return Reply(function(memoryview(pages)))
        except (Exception, SystemExit) as error:
            return Reply(describe(error), public_type(error), traceback.format_exc())

    def _follow_parent(self) -> None:
        # The trainer's forked children hold its end of the connection too, so EOF may never come.
        while os.getppid() == self._parent:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._sending, suppress(ConnectionError):
                if self._busy:
                    self._connection.send(None)
        os._exit(0)
