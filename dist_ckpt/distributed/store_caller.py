"""Calls to the group's store that can be given up on.

The store's client waits for a reply without a deadline. If the link is cut or the server is frozen,
nothing closes the connection, and the call blocks for a quarter of an hour or for ever.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from .. import clock
from ..errors import CheckpointingException, CheckpointTimeoutError

_LOOK_SECONDS = 0.1


class _Request:
    def __init__(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._call = [method, *arguments]
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = threading.Lock()  # Several times faster than an Event.
        self.done.acquire()

    def run(self) -> None:
        try:
            self.value = self._call[0](*self._call[1:])
        except BaseException as error:
            self.error = error
        self._call.clear()  # An idle thread must not keep the store, and its port, in use.


class StoreCaller:
    """Makes the calls in order, on a daemon thread, which may stay stuck while the process ends."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._busy_since: float | None = None
        self._owner = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="dist_ckpt store", daemon=True)
        self._thread.start()

    def call(self, timeout: float, method: Callable[..., Any], *arguments: Any) -> Any:
        """Raises once the store has been silent for `timeout`, counting earlier calls too."""
        request = _Request(method, arguments)
        if self._can_serve():
            self._check_silence(timeout)
            self._requests.put(request)
            while not request.done.acquire(timeout=_LOOK_SECONDS):
                self._check_silence(timeout)
        else:
            request.run()
        if isinstance(request.error, RuntimeError):
            raise CheckpointingException(
                "Lost contact with the process group's store, so the other ranks cannot be "
                "reached. Its host, usually rank 0, may have died "
                f"({str(request.error).splitlines()[0]})"
            ) from request.error
        if request.error is not None:
            raise request.error
        return request.value

    def close(self) -> None:
        self._requests.put(None)

    def _can_serve(self) -> bool:
        # The garbage collector may end a dropped save on any thread, this class's own included.
        is_running = os.getpid() == self._owner and not sys.is_finalizing()
        return is_running and threading.get_ident() != self._thread.ident

    def _check_silence(self, timeout: float) -> None:
        since = self._busy_since
        if since is not None and clock.now() - since > timeout:
            raise CheckpointTimeoutError(
                f"The process group's store did not answer for {timeout:g} s, so the other ranks "
                "cannot be reached. The link to its host, usually that of rank 0, may be down; "
                "if it is only slow, pass a longer timeout"
            )

    def _serve(self) -> None:
        while request := self._requests.get():
            self._busy_since = clock.now()
            request.run()
            self._busy_since = None
            request.done.release()
            del request
