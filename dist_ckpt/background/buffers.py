"""Staging buffers: shared memory that is reused from save to save."""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

from .. import clock
from ..errors import CheckpointingException, CheckpointTimeoutError

_GRANULE = 1 << 20  # Slack, so that plain values can grow a little without a new buffer.
POPULATE = getattr(mmap, "MAP_POPULATE", 0)


class Buffer:
    """Memory without a name, so the system frees it whenever its last user dies."""

    def __init__(self, nbytes: int) -> None:
        self.capacity = nbytes + _GRANULE - nbytes % -_GRANULE
        self.in_use = True
        self.scheduled = False  # Whether it will become free without the caller's help.
        self.unpin: Callable[[], object] | None = None
        self.descriptor, self.is_memory = anonymous_file()
        try:
            # Reserving the pages now turns a shortage into an error, not a SIGBUS later.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, 0, self.capacity)
            else:
                os.ftruncate(self.descriptor, self.capacity)
            self._pages = mmap.mmap(self.descriptor, self.capacity, mmap.MAP_SHARED | POPULATE)
        except BaseException as error:
            os.close(self.descriptor)
            if not isinstance(error, OSError):
                raise
            raise CheckpointingException(
                f"Cannot allocate {self.capacity} bytes for the snapshot ({error}); lower "
                "max_in_flight, or save synchronously"
            ) from error
        self.memory = memoryview(self._pages)

    def free(self) -> None:
        if self.unpin is not None:
            self.unpin()
        if self.is_memory:
            # A forked data loader may have inherited the mapping, and must not keep the pages.
            with suppress(OSError):  # Some sandboxes cannot; the pages then go with that child.
                self._pages.madvise(mmap.MADV_REMOVE)
        os.close(self.descriptor)
        del self.memory, self._pages  # Unmapped once no view of it is left.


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

    def acquire(self, nbytes: int, limit: int, timeout: float) -> Buffer:
        """A buffer, once fewer than `limit` are in use.

        It does not wait for requests that nobody has scheduled, as that would be for ever.
        """

        def has_room() -> bool:
            busy = [buffer for buffer in self._buffers if buffer.in_use]
            return len(busy) < limit or not any(buffer.scheduled for buffer in busy)

        with self._changed:
            self._limit = limit
            deadline = clock.now() + timeout
            while not self._changed.wait_for(has_room, 0.05):
                if clock.now() > deadline:
                    raise CheckpointTimeoutError(
                        f"Timed out after {timeout:g} s waiting for an earlier save to be written"
                    )
            for buffer in sorted(self._buffers, key=lambda buffer: buffer.capacity):
                if not buffer.in_use and buffer.capacity >= nbytes:
                    buffer.in_use = True
                    return buffer
            self.free_idle()
            self._buffers.append(Buffer(nbytes))
            return self._buffers[-1]

    def release(self, buffer: Buffer) -> None:
        with self._changed:
            buffer.in_use = buffer.scheduled = False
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
        with self._changed:
            for buffer in [buffer for buffer in self._buffers if not buffer.in_use]:
                self._buffers.remove(buffer)
                buffer.free()
