"""Staging buffers: shared memory that is reused from save to save."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import clock
from ..concurrency import Task
from ..errors import CheckpointingException, CheckpointTimeoutError
from ..reporting import log

_GRANULE = 1 << 20  # Slack, so that plain values can grow a little without a new buffer.
_GROWTH_BYTES = 64 << 20
POPULATE = getattr(mmap, "MAP_POPULATE", 0)


class Buffer:
    """Memory without a name, so the system frees it whenever its last user dies.

    It can grow in place up to `room`, which takes only addresses.
    """

    def __init__(self, nbytes: int, room: int = 0) -> None:
        self.capacity = 0
        self.room = _with_slack(max(nbytes, room))
        self.users = 1
        self.scheduled = False  # Whether it will become free without the caller's help.
        self.pins: Any = None  # Released with it.
        self.descriptor, self.is_memory = anonymous_file()
        try:
            with _allocating(nbytes):
                if room:
                    os.ftruncate(self.descriptor, self.room)
                else:
                    self._reserve(self.room)
                flags = mmap.MAP_SHARED | (0 if room else POPULATE)
                self._pages = mmap.mmap(self.descriptor, self.room, flags)
                os.ftruncate(self.descriptor, self.capacity)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
            self.grow(nbytes)
        except BaseException:
            os.close(self.descriptor)
            raise

    def grow(self, nbytes: int) -> None:
        if nbytes > self.capacity:
            with _allocating(nbytes):
                self._reserve(min(self.room, _with_slack(nbytes)))
        self.memory = memoryview(self._pages)[: self.capacity]

    def free(self) -> None:
        if self.pins is not None:
            self.pins.release()
        if self.is_memory and self.capacity:
            # A forked data loader may have inherited the mapping, and must not keep the pages.
            with suppress(OSError):  # Some sandboxes cannot; the pages then go with that child.
                self._pages.madvise(mmap.MADV_REMOVE, 0, self.capacity)
        os.close(self.descriptor)
        del self.memory, self._pages  # Unmapped once no view of it is left.

    def _reserve(self, capacity: int) -> None:
        """Reserving the pages now turns a shortage into an error, not a SIGBUS later."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, self.capacity, capacity - self.capacity)
        else:
            os.ftruncate(self.descriptor, capacity)
        self.capacity = capacity


def _with_slack(nbytes: int) -> int:
    return nbytes + _GRANULE - nbytes % -_GRANULE


@contextmanager
def _allocating(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointingException(
            f"Cannot allocate {_with_slack(nbytes)} bytes for the snapshot ({error}); lower "
            "max_in_flight, or save synchronously"
        ) from error


def anonymous_file() -> tuple[int, bool]:
    """A descriptor, and whether its file is in memory."""
    try:
        return os.memfd_create("dist_ckpt"), True  # Not limited by the size of /dev/shm.
    except (AttributeError, OSError):
        with tempfile.TemporaryFile(prefix="dist_ckpt") as file:
            return os.dup(file.fileno()), False


class BufferPool:
    """A writer's own. Requests share one, since they take a snapshot before they have a queue."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._changed = threading.Condition()
        self._limit = 0
        self._growing: tuple[Task[None], threading.Event] | None = None

    def prepare(self, nbytes: int, room: int, finish: Callable[[Buffer], object]) -> None:
        """Have a thread make the first buffer, until it is needed. `finish` follows each growth."""
        self._stop_growing()
        stop = threading.Event()

        def grow() -> None:
            try:
                if self._buffers and self._buffers[0].room < nbytes:
                    self._buffers.pop().free()
                if not self._buffers:
                    self._buffers.append(Buffer(0, room))
                    self._buffers[0].users = 0
                [buffer] = self._buffers
                while (start := buffer.capacity) < nbytes and not stop.is_set():
                    buffer.grow(min(nbytes, start + _GROWTH_BYTES))
                    ctypes.memset(buffer.address + start, 0, buffer.capacity - start)
                    finish(buffer)
            except Exception as error:
                log.info("The first save will make its own buffer: %s", error)

        if len(self._buffers) <= 1 and not any(buffer.users for buffer in self._buffers):
            self._growing = (task := Task(grow), stop)
            task.start()

    def _stop_growing(self) -> None:
        if growing := self._growing:
            growing[1].set()
            growing[0].join()
            self._growing = None

    def acquire(self, nbytes: int, limit: int, timeout: float) -> Buffer:
        """A buffer, once fewer than `limit` are in use.

        It does not wait for requests that nobody has scheduled, as that would be for ever.
        """

        def has_room() -> bool:
            busy = [buffer for buffer in self._buffers if buffer.users]
            return len(busy) < limit or not any(buffer.scheduled for buffer in busy)

        self._stop_growing()
        with self._changed:
            self._limit = limit
            deadline = clock.now() + timeout
            while not self._changed.wait_for(has_room, 0.05):
                if clock.now() > deadline:
                    raise CheckpointTimeoutError(
                        f"Timed out after {timeout:g} s waiting for an earlier save to be written"
                    )
            for buffer in sorted(self._buffers, key=lambda buffer: buffer.room):
                if not buffer.users and buffer.room >= nbytes:
                    buffer.grow(nbytes)
                    buffer.users = 1
                    return buffer
            self.free_idle()
            self._buffers.append(Buffer(nbytes))
            return self._buffers[-1]

    def share(self, buffer: Buffer) -> Buffer:
        with self._changed:
            buffer.users += 1
        return buffer

    def release(self, buffer: Buffer) -> None:
        with self._changed:
            buffer.users -= 1
            if buffer.users:
                return
            buffer.scheduled = False
            if len(self._buffers) > self._limit:
                self._buffers.remove(buffer)
                buffer.free()
            self._changed.notify_all()

    def keep_none(self) -> None:
        """Free each buffer as soon as it is idle."""
        with self._changed:
            self._limit = 0
            self.free_idle()

    def free_idle(self) -> None:
        self._stop_growing()
        with self._changed:
            for buffer in [buffer for buffer in self._buffers if not buffer.users]:
                self._buffers.remove(buffer)
                buffer.free()
