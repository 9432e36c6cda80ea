"""The trainer's end of the persistent worker process."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from .. import clock
from ..errors import CheckpointingException, CheckpointTimeoutError, describe
from ..reporting import log
from .buffers import anonymous_file
from .worker import IGNORED_SIGNALS, Reply, WorkerTask

# A fresh interpreter: the trainer is not forked, and its script does not run again.
_BOOTSTRAP = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[3:]; "
    "from dist_ckpt.background.worker import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
_POLL_SECONDS = 0.05

_packing = threading.Lock()  # What cloudpickle takes by value is set for the whole process.


class WorkerTraceback(Exception):
    """Shows where in the worker an error arose."""


def pack_task(function: Callable[..., Any]) -> WorkerTask:
    try:
        call = _pickled(function)
    except Exception as error:
        raise CheckpointingException(
            f"The work cannot be sent to the worker process ({describe(error)}); make it "
            "picklable, or use persistent=False"
        ) from error
    try:
        directory = os.getcwd()
    except FileNotFoundError:  # It was deleted, which need not matter to the task.
        directory = os.sep
    return WorkerTask(call, _import_path(), directory, os.environ | _ENVIRONMENT)


def _pickled(function: Callable[..., Any]) -> bytes:
    """Whatever the script itself defines travels by value, since the worker cannot import it."""
    main = sys.modules["__main__"]
    if main.__name__ == "__main__":
        return bytes(cloudpickle.dumps(function))
    with _packing:  # The script has another name in a process that multiprocessing has spawned.
        cloudpickle.register_pickle_by_value(main)
        try:
            return bytes(cloudpickle.dumps(function))
        finally:
            cloudpickle.unregister_pickle_by_value(main)


def _import_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


class WorkerProcess:
    """Runs one task at a time. It starts on first use, and again after a death."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(
        self,
        task: WorkerTask,
        buffer: int | None,
        timeout: float,
        cancelled: Callable[[], bool] = bool,
    ) -> Any:
        """The task's result. A task with a buffer has its own deadline while the worker lives."""
        process, connection = self._ensure_started()
        try:
            _send(connection, task, [] if buffer is None else [buffer])
            reply = _await_reply(process, connection, timeout, cancelled, extend=buffer is not None)
        except BaseException as error:
            self.stop()
            if isinstance(error, EOFError | ConnectionError):
                raise CheckpointingException(
                    f"The worker process {process.pid} died (exit status {process.returncode}); "
                    "the next save starts a new one"
                ) from None
            raise
        if reply.error is not None:
            self.stop()  # A failed task may have left threads that still use its buffer.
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
            self._running = _start()
        return self._running


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = socket.socketpair()
    # The worker inherits the mask, which protects it until it can ignore these signals itself.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
    try:
        with ours, theirs:
            ours.setblocking(True)  # Whatever socket.setdefaulttimeout says.
            theirs.setblocking(True)
            arguments = [str(theirs.fileno()), str(os.getpid()), *_import_path()]
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
            )
            return process, Connection(ours.detach())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _send(connection: Connection, task: WorkerTask, buffers: list[int]) -> None:
    """The task goes in a file: through the socket, a large one would wait for a frozen worker."""
    with (
        open(anonymous_file()[0], "wb") as file,
        socket.socket(fileno=os.dup(connection.fileno())) as tasks,
    ):
        tasks.setblocking(True)
        pickle.dump(task, file)
        file.flush()
        socket.send_fds(tasks, [b"!"], [file.fileno(), *buffers])


def _await_reply(
    process: subprocess.Popen[bytes],
    connection: Connection,
    timeout: float,
    cancelled: Callable[[], bool],
    *,
    extend: bool,
) -> Reply:
    deadline = clock.now() + timeout
    while not cancelled():
        if connection.poll(_POLL_SECONDS):
            reply: Reply | None = connection.recv()
            if reply is not None:
                return reply
            if extend:  # It was a heartbeat.
                deadline = clock.now() + timeout
        elif process.poll() is not None:
            raise EOFError  # A process that was forked may be keeping the worker's end open.
        if clock.now() > deadline:
            raise CheckpointTimeoutError(f"The worker process gave no result for {timeout:g} s")
    raise CheckpointingException("The work was cancelled")
