"""Compares two checkpoints by value, whatever their formats and layouts."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from dist_ckpt import CheckpointingException
from dist_ckpt.memory import dtype_name, same_bits
from dist_ckpt.state.kinds import key_of
from dist_ckpt.state.notes import STAGES
from dist_ckpt.storage.location import Location, Storage, StorageOptions

from .locations import resolve
from .selection import Filter, Patterns
from .simplifier import Simplifier
from .source import DEFAULT_MEMORY, Meter, Piece, Progress, Size, Source, is_numeric, piece_size

Status = Literal["equal", "close", "different", "only in A", "only in B", "unsupported"]

_ELEMENTS_AT_ONCE = 1 << 16  # Comparing takes a dozen temporaries of eight bytes an element.


@dataclass(frozen=True)
class KeyComparison:
    status: Status
    largest: float | None = None  # The largest absolute difference, where numbers were compared.
    detail: str = ""


@dataclass(frozen=True)
class Comparison:
    keys: dict[str, KeyComparison]
    notes: list[str]

    @property
    def equal(self) -> bool:
        """Whether both hold the same keys, with values within the tolerances."""
        return all(entry.status in ("equal", "close") for entry in self.keys.values())

    @property
    def differs(self) -> bool:
        """Whether a difference was found. With unsupported keys, neither verdict need hold."""
        return any(e.status not in ("equal", "close", "unsupported") for e in self.keys.values())


class _Unsupported(NamedTuple):
    reason: str


class _Stored(NamedTuple):
    """A tensor that is still in its checkpoint."""

    dtype: torch.dtype
    shape: tuple[int, ...]


def diff(
    a: Location,
    b: Location,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    include: Patterns = (),
    exclude: Patterns = (),
    memory: Size = DEFAULT_MEMORY,
    progress: Progress = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> Comparison:
    """Compare tensors, objects and common state.

    Floats are close if `|a - b| <= atol + rtol * |b|`. NaN equals NaN, and nothing else.
    """
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise CheckpointingException("--rtol and --atol must be finite, and not negative")
    storage = Storage(storage_options, timeout)
    (path_a, notes_a), (path_b, notes_b) = (resolve(path, storage) for path in (a, b))
    piece_bytes = piece_size(memory, path_a, path_b)
    sources = [Source(path, piece_bytes, storage) for path in (path_a, path_b)]
    chosen = Filter(include, exclude)
    left, right = (_values(source, chosen) for source in sources)
    chosen.require_all_used()

    results: dict[str, KeyComparison] = {}
    tallies: dict[str, _Tally] = {}
    for key in left | right:
        sides = {"A": left.get(key), "B": right.get(key)}
        if unread := {n: v.reason for n, v in sides.items() if isinstance(v, _Unsupported)}:
            side, reason = next(iter(unread.items()))
            results[key] = KeyComparison("unsupported", None, f"in {side} {reason}")
        elif key not in left or key not in right:
            results[key] = KeyComparison("only in A" if key in left else "only in B")
        elif not all(isinstance(side[key], _Stored | torch.Tensor) for side in (left, right)):
            results[key] = _compare_plain(left[key], right[key], rtol, atol)
        elif left[key].shape != right[key].shape:
            shapes = f"shape {list(left[key].shape)} against {list(right[key].shape)}"
            results[key] = KeyComparison("different", None, shapes)
        else:
            tallies[key] = _Tally(left[key].dtype, right[key].dtype, rtol, atol)

    pieces: list[Piece] = []
    for key in tallies:
        itemsize = max(left[key].dtype.itemsize, right[key].dtype.itemsize)
        if isinstance(left[key], _Stored) or isinstance(right[key], _Stored):
            holder = sources[0] if isinstance(left[key], _Stored) else sources[1]
            pieces += holder.split(holder.whole(key), itemsize)
        else:
            tallies[key].add(left[key], right[key])
    meter = Meter(progress, sum(box.volume * left[key].dtype.itemsize for key, box in pieces))
    streams = _stream(sources[0], left, pieces), _stream(sources[1], right, pieces)
    for piece, values_a, values_b in zip(pieces, *streams, strict=True):
        tallies[piece.key].add(values_a, values_b)
        meter.advance(values_a.nbytes)
    results |= {key: tally.result() for key, tally in tallies.items()}
    return Comparison({key: results[key] for key in left | right}, notes_a + notes_b)


def _values(source: Source, chosen: Filter) -> dict[str, Any]:
    """All values by dotted name, since formats disagree on what is a tensor, object or common."""
    values: dict[str, Any] = {
        key: _Stored(source.dtypes[key], shape) for key, shape in source.shapes.items()
    }
    values |= {key: _Unsupported(reason) for key, reason in source.unsupported.items()}
    holders = {holder for key in values for holder in _holders(key)}
    objects = source.read_objects(source.checkpoint.object_keys)
    stages = {
        f"{key_of(path)}/stages": own for path, own in source.read_notes().get(STAGES, {}).items()
    }
    for state in (objects, source.read_common(), stages):
        for key, value in _flatten(Simplifier(source.path).simplify(state), ""):
            if key in holders and (value is None or (isinstance(value, dict | list) and not value)):
                continue  # Only the gap that a tensor left.
            if source.unsupported and not source.unsupported.keys().isdisjoint(_holders(key)):
                continue  # The inert remains of such a value.
            while key in values:
                key += " (again)"
            values[key] = value
    values = {key: value for key, value in values.items() if chosen.accepts(source.name(key))}
    source.require_cover(values)
    return values


def _holders(key: str) -> Iterator[str]:
    """The key, and the names of all that lies above it."""
    return (key[:end] for end, char in enumerate(key + ".") if char == ".")


def _flatten(container: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        nested = isinstance(value, list | tuple) and any(
            item is None or isinstance(item, dict | list | tuple | torch.Tensor) for item in value
        )
        if nested or (isinstance(value, dict) and value):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def _stream(source: Source, values: dict[str, Any], pieces: list[Piece]) -> Iterator[torch.Tensor]:
    stored = source.stream(piece for piece in pieces if isinstance(values[piece.key], _Stored))
    for key, box in pieces:
        if isinstance(values[key], _Stored):
            yield next(stored)[1]
        else:
            yield values[key][box.slices_in(box.whole(values[key].shape))]


class _Tally:
    """The differences between two tensors of one shape, gathered piece by piece."""

    def __init__(self, a: torch.dtype, b: torch.dtype, rtol: float, atol: float) -> None:
        self._dtypes = (a, b)
        self._rtol, self._atol = rtol, atol
        self._largest = 0.0
        self._elements = self._unequal = self._beyond = self._lone_nans = 0

    def add(self, a: torch.Tensor, b: torch.Tensor) -> None:
        a, b = (t.detach().resolve_conj().resolve_neg().contiguous().view(-1) for t in (a, b))
        self._elements += len(a)
        if not len(a) or same_bits(a, b):
            return
        for parts in zip(a.split(_ELEMENTS_AT_ONCE), b.split(_ELEMENTS_AT_ONCE), strict=True):
            if all(map(is_numeric, self._dtypes)):
                self._add_numbers(*parts)
            else:
                self._beyond += 1

    def _add_numbers(self, a: torch.Tensor, b: torch.Tensor) -> None:
        wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
        x, y = a.to(wide), b.to(wide)
        distance = (x - y).abs().nan_to_num(math.inf, math.inf)
        unequal = (x != y) & ~(x.isnan() & y.isnan())
        if any(dtype.is_floating_point or dtype.is_complex for dtype in self._dtypes):
            close = (distance <= self._atol + self._rtol * y.abs()) & distance.isfinite()
            beyond = unequal & ~close
        else:  # float64 rounds large integers.
            beyond = unequal = unequal | (a.long() != b.long())
            distance = torch.where(distance < 2**52, (a.long() - b.long()).abs(), distance)
        self._largest = max(self._largest, float(torch.where(unequal, distance, 0).max()))
        self._unequal += int(unequal.sum())
        self._beyond += int(beyond.sum())
        self._lone_nans += int((x.isnan() != y.isnan()).sum())

    def result(self) -> KeyComparison:
        a, b = map(dtype_name, self._dtypes)
        details = [f"{a} against {b}"] if a != b else []
        if self._beyond and not self._unequal:
            return KeyComparison("different", None, "; ".join([*details, "the bytes differ"]))
        if self._unequal:
            verb = "differ" if self._beyond in (0, self._unequal) else "exceed the tolerance"
            details.append(f"{self._beyond or self._unequal:,} of {self._elements:,} {verb}")
        if self._lone_nans:
            details.append(f"{self._lone_nans:,} NaN on one side only")
        status: Status = "different" if self._beyond else "close" if self._unequal else "equal"
        return KeyComparison(status, self._largest, "; ".join(details))


def _compare_plain(a: Any, b: Any, rtol: float, atol: float) -> KeyComparison:
    detail = f"{_show(a)} against {_show(b)}"
    lists = isinstance(a, list) and isinstance(b, list) and len(a) == len(b)
    pairs = zip(a, b, strict=True) if lists else [(a, b)]
    status: Status = "equal"
    largest = None
    for x, y in pairs:
        if any(isinstance(side, _Stored | torch.Tensor) for side in (x, y)):
            return KeyComparison("different", None, detail)
        if x == y or (x != x and y != y):
            continue
        if not all(_is_number(side) for side in (x, y)):
            return KeyComparison("different", None, detail)
        distance = math.inf if math.isnan(_length(x - y)) else _length(x - y)
        exact = isinstance(x, int) and isinstance(y, int)
        close = not exact and distance < math.inf and distance <= atol + rtol * _length(y)
        status = "close" if close and status != "different" else "different"
        largest = max(largest or 0.0, distance)
    return KeyComparison(status, largest, "" if status == "equal" else detail)


def _length(number: complex) -> float:
    return math.hypot(number.real, number.imag)  # `abs` raises if that overflows.


def _is_number(value: object) -> bool:
    return isinstance(value, float | complex) or (isinstance(value, int) and abs(value) < 1e300)


def _show(value: Any) -> str:
    return "a tensor" if isinstance(value, _Stored | torch.Tensor) else reprlib.repr(value)
