"""Pieces of pickles, written directly: far faster than `pickle`, and without importing torch."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Sequence

import numpy as np

START = pickle.PROTO + b"\x02"

# Bytes, or a column with a number for each row.
Piece = bytes | memoryview | np.ndarray


def integer(value: int) -> bytes:
    if value < 1 << 31:
        return pickle.BININT + value.to_bytes(4, "little")
    return wide_integer(value)


def wide_integer(value: int) -> bytes:
    return pickle.LONG1 + b"\x08" + value.to_bytes(8, "little")


def integer_column(values: np.ndarray) -> list[Piece]:
    if values.max(initial=0) < 1 << 31:
        return [pickle.BININT, values.astype("<i4", copy=False)]
    return [pickle.LONG1 + b"\x08", values.astype("<i8", copy=False)]


def rows(pieces: Sequence[Piece]) -> memoryview:
    """The pieces once for each row of their columns."""
    line, columns = bytearray(), {}
    for piece in pieces:
        if isinstance(piece, np.ndarray):
            columns[len(line)] = piece
            piece = bytes(piece.itemsize)
        line += piece
    count = max(map(len, columns.values()))
    data = line * count
    for start, column in columns.items() if count else ():
        np.ndarray(count, column.dtype, data, start, (len(line),))[:] = column
    return memoryview(data)


def remember(value: bytes, slot: int) -> bytes:
    return value + pickle.LONG_BINPUT + slot.to_bytes(4, "little") + pickle.POP


def recall(slot: int) -> bytes:
    if slot < 256:
        return pickle.BINGET + bytes([slot])
    return pickle.LONG_BINGET + slot.to_bytes(4, "little")


def string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def plain(value: object) -> bytes:
    """Text and numbers in containers, without a cycle. It leaves the memo alone."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=2)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[len(START) : -len(pickle.STOP)]


def named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def tuple_of(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def integers(values: Iterable[int]) -> bytes:
    return tuple_of(map(integer, values))


def dict_of(keys_and_values: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(keys_and_values) + pickle.SETITEMS


def call(function: bytes, *args: bytes) -> bytes:
    return function + tuple_of(args) + pickle.REDUCE


def instance(cls: bytes, state: bytes) -> bytes:
    return cls + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD
