"""Cuts a stream of buffers into equal parts, and sends them concurrently without joining them."""

from __future__ import annotations

import io
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from ..store import Bytes

MOST_PARTS = 10_000
_USUAL_PART, _LARGEST_PART = 8 << 20, 5 << 30


def part_size(size_hint: int) -> int:
    """Whole MiB, with room for a file that is a tenth larger than its hint."""
    mebibytes = -(-size_hint * 11 // (10 * MOST_PARTS << 20))
    return min(_LARGEST_PART, max(_USUAL_PART, mebibytes << 20))


class Body:
    """Buffers as one seekable file, for an HTTP client to read."""

    def __init__(self, buffers: Sequence[Bytes]) -> None:
        self._buffers = [memoryview(buffer) for buffer in buffers]
        self._starts = [0, *accumulate(map(len, buffers))]
        self._position = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int | None = -1) -> Bytes:
        end = len(self) if size is None or size < 0 else min(len(self), self._position + size)
        pieces = []
        while self._position < end:
            index = bisect_right(self._starts, self._position) - 1
            start = self._starts[index]
            pieces.append(self._buffers[index][self._position - start : end - start])
            self._position += len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)


class PartWriter:
    """Calls `begin` once a file outgrows one part, then `send(number, buffers)` on threads.

    Each part in flight holds one of the `slots`, which bounds the memory of copied buffers.
    """

    def __init__(
        self,
        part_bytes: int,
        slots: threading.Semaphore,
        begin: Callable[[], None],
        send: Callable[[int, Sequence[Bytes]], None],
    ) -> None:
        self.size = 0
        self.count = 0
        self.unsent: list[Bytes] = []
        self._part_bytes, self._slots, self._begin, self._send = part_bytes, slots, begin, send
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    def write(self, buffers: Sequence[Bytes], *, stable: bool = False) -> None:
        for buffer in buffers:
            rest = memoryview(buffer)
            while rest:
                room = (self.count + 1) * self._part_bytes - self.size
                if not room:
                    self._dispatch()
                    continue
                piece, rest = rest[:room], rest[room:]
                self.unsent.append(piece if stable or isinstance(buffer, bytes) else bytes(piece))
                self.size += len(piece)

    def finish(self) -> None:
        """Send the last part, and raise unless all have arrived."""
        self._dispatch()
        self.wait()
        if self._errors:
            raise self._errors[0]

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _dispatch(self) -> None:
        if not self.count:
            self._begin()
        self._slots.acquire()
        try:
            if self._errors:
                raise self._errors[0]
            arguments = (self.count + 1, self.unsent)
            thread = threading.Thread(None, self._run, "dist_ckpt", arguments, daemon=True)
            thread.start()
        except BaseException:
            self._slots.release()
            raise
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self.count, self.unsent = self.count + 1, []

    def _run(self, number: int, buffers: list[Bytes]) -> None:
        try:
            self._send(number, buffers)
        except BaseException as error:
            self._errors.append(error)
        finally:
            buffers.clear()
            self._slots.release()
