"""Lets a writer take many tensors from a device in one stream. It needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from ..concurrency import NO_TURN, Turn

DEFAULT_COPY_AHEAD = 10_000_000


class DeviceBytes(ABC):
    """Values on a device. Each of their pieces is valid only until the next is taken."""

    @abstractmethod
    def __len__(self) -> int: ...

    @staticmethod
    @abstractmethod
    def stream(
        contents: Sequence[Any], copy_ahead: int, turn: Turn
    ) -> Generator[list[memoryview], None, None]:
        """The pieces of all, in order, and one slab's at a time. None has bytes of two."""

    def pieces(self, copy_ahead: int = DEFAULT_COPY_AHEAD) -> Iterator[memoryview]:
        with streaming([self], copy_ahead) as take:
            yield from take(self)

    __call__ = pieces

    def memory(self) -> None:  # noqa: B027
        """They have none on the host."""


@contextmanager
def streaming(
    contents: Iterable[object],
    copy_ahead: int = DEFAULT_COPY_AHEAD,
    turn: Turn = NO_TURN,
    flush: Callable[[], object] = bool,
) -> Iterator[Callable[[DeviceBytes], Iterator[memoryview]]]:
    """Gives what replaces `pieces` for those that are `DeviceBytes`. Take all of each, in order.

    The pieces stay valid until `flush` is called.
    """
    wanted = [content for content in contents if isinstance(content, DeviceBytes)]

    def everything() -> Generator[memoryview, None, None]:
        with closing(wanted[0].stream(wanted, copy_ahead, turn)) as slabs:
            for pieces in slabs:
                yield from pieces
                flush()

    def take(content: DeviceBytes) -> Iterator[memoryview]:
        left = len(content)
        while left:
            piece = next(stream)
            left -= len(piece)
            yield piece

    with closing(everything()) as stream:
        yield take
