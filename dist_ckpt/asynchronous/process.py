"""The trainer's end of the persistent worker process."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import cloudpickle

from ..engine.reporting import log
from ..errors import CheckpointingException, CheckpointTimeoutError, describe
from .worker import Job, Reply

# A fresh interpreter: the trainer is not forked, and its script does not run again.
_BOOTSTRAP = (
    "import json, os, sys; os.setpgid(0, 0); sys.path[:] = json.loads(sys.argv[1]); "
    "from dist_ckpt.asynchronous.worker import main; main(int(sys.argv[2]), int(sys.argv[3]))"
)
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
_POLL_SECONDS = 0.05


class WorkerTraceback(Exception):
    """Shows where in the worker an error arose."""


def pack_job(function: Callable[..., Any], *, has_buffer: bool = False) -> Job:
    """Whatever the script itself defines travels by value, since the worker cannot import it."""
    main = sys.modules["__main__"]
    renamed = main.__name__ != "__main__"  # As in a process that multiprocessing has spawned.
    if renamed:
        cloudpickle.register_pickle_by_value(main)
    try:
        call = cloudpickle.dumps(function)
    except Exception as error:
        raise CheckpointingException(
            f"The work cannot be sent to the worker process ({describe(error)}); make it "
            "picklable, or use persistent=False"
        ) from error
    finally:
        if renamed:
            cloudpickle.unregister_pickle_by_value(main)
    return Job(call, has_buffer, _import_path(), os.getcwd())


def _import_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


class WorkerProcess:
    """Runs one job at a time. It starts on first use, and again after a death."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, job: Job, buffer: int | None, timeout: float, cancelled: threading.Event) -> Any:
        """The job's result. A job with a buffer has its own deadline, if the worker stays alive."""
        process, connection = self._ensure_started()
        try:
            connection.send(job)
            if buffer is not None:
                send_handle(connection, buffer, process.pid)
            reply = _await_reply(connection, timeout, cancelled, extend=buffer is not None)
        except BaseException as error:
            self.stop()
            if isinstance(error, EOFError | ConnectionError):
                raise CheckpointingException(
                    f"The worker process {process.pid} died (exit status {process.returncode}); "
                    "the next save starts a new one"
                ) from None
            raise
        if reply.error is not None:
            self.stop()  # A failed job may have left threads that still use its buffer.
            raise reply.error(reply.value) from WorkerTraceback(f"\n{reply.traceback}")
        return reply.value

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        process, connection = running
        process.kill()
        connection.close()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            log.warning("The killed worker process %d is stuck in a system call", process.pid)

    def _ensure_started(self) -> tuple[subprocess.Popen[bytes], Connection]:
        if self._running and self._running[0].poll() is not None:
            log.warning("The idle worker process %d died; starting another", self._running[0].pid)
            self.stop()
        if self._running is None:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(True)  # Whatever socket.setdefaulttimeout says.
                theirs.setblocking(True)
                arguments = [json.dumps(_import_path()), str(theirs.fileno()), str(os.getpid())]
                process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, *arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ENVIRONMENT,
                )
                self._running = (process, Connection(ours.detach()))
        return self._running


def _await_reply(
    connection: Connection, timeout: float, cancelled: threading.Event, *, extend: bool
) -> Reply:
    deadline = time.monotonic() + timeout
    while not cancelled.is_set():
        if connection.poll(_POLL_SECONDS):
            reply: Reply | None = connection.recv()
            if reply is not None:
                return reply
            if extend:  # It was a heartbeat.
                deadline = time.monotonic() + timeout
        if time.monotonic() > deadline:
            raise CheckpointTimeoutError(f"The worker process gave no result for {timeout:g} s")
    raise CheckpointingException("The work was cancelled")
