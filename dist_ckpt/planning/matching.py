"""Checks a request against what a checkpoint holds, and finds the chunks that serve it."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum
from functools import cache
from itertools import islice
from typing import NamedTuple

from ..errors import CheckpointingException, CheckpointLayoutError, abridge
from ..geometry import Box, BoxIndex, CoverFault, Shape, find_cover_fault
from .layout import OBJECT, Layout, ShardSpec, TensorInfo, parse_object_name


class StrictHandling(Enum):
    """What `load` does about keys that only one side has.

    *Unexpected* keys are requested but not in the checkpoint. *Missing* keys are in the checkpoint
    but requested by no rank; only the `*_ALL` modes look at them.
    """

    ASSUME_OK_UNEXPECTED = "assume_ok_unexpected"
    LOG_UNEXPECTED = "log_unexpected"
    LOG_ALL = "log_all"
    RAISE_UNEXPECTED = "raise_unexpected"
    RAISE_ALL = "raise_all"
    RETURN_UNEXPECTED = "return_unexpected"
    RETURN_ALL = "return_all"
    IGNORE_ALL = "ignore_all"


RAISING = (
    StrictHandling.ASSUME_OK_UNEXPECTED,
    StrictHandling.RAISE_UNEXPECTED,
    StrictHandling.RAISE_ALL,
)
LOGGING = (StrictHandling.LOG_UNEXPECTED, StrictHandling.LOG_ALL)
RETURNING = (StrictHandling.RETURN_UNEXPECTED, StrictHandling.RETURN_ALL)
MINDING_MISSING = (StrictHandling.LOG_ALL, StrictHandling.RAISE_ALL, StrictHandling.RETURN_ALL)


def parse_strict(strict: StrictHandling | str | bool) -> StrictHandling:
    if isinstance(strict, bool):
        return StrictHandling.RAISE_UNEXPECTED if strict else StrictHandling.LOG_UNEXPECTED
    try:
        # Megatron's enum has the same values.
        return StrictHandling(strict.value if isinstance(strict, Enum) else strict)
    except ValueError:
        modes = ", ".join(mode.value for mode in StrictHandling)
        raise CheckpointingException(f"strict={strict!r} is not one of {modes}") from None


class Sources(NamedTuple):
    """The stored chunks that fill a shard, by position, each with the region it provides."""

    regions: tuple[tuple[int, Box], ...]
    padded: bool  # The shard reaches beyond the stored tensor.
    fault: CoverFault | None = None


_NO_SOURCES = Sources((), padded=False)
_Finder = Callable[[Box], Sources]


class Match(NamedTuple):
    sources: list[Sources | None]  # One for each shard; None where the key is unexpected.
    unexpected: set[str]


class Matcher:
    """Matches layouts against one checkpoint."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        chunks: Callable[[str], Sequence[Box]],
        object_names: Collection[str],
        unsupported: Mapping[str, str],
    ) -> None:
        self._tensors = tensors
        self._chunks = cache(chunks)
        self._unsupported = unsupported
        self._object_names = object_names
        parsed = filter(None, map(parse_object_name, object_names))
        self._object_shapes = {key: shape for key, _, shape in parsed}
        # Most tensors of a model are cut in one of a few ways, so each way is worked out once.
        self._finders: dict[tuple[Shape, tuple[Box, ...]], _Finder] = {}
        # Spares comparing thousands of boxes, where a reader gives the very same list again.
        self._by_id: dict[tuple[Shape, int], tuple[_Finder, Sequence[Box]]] = {}

    def match(self, layout: Layout, strict: StrictHandling) -> Match:
        """Raise unless the checkpoint can fill every shard that `strict` does not excuse."""
        sources: list[Sources | None] = []
        absent: dict[str, ShardSpec] = {}
        problems: dict[str, str] = {}
        for spec in layout:
            found: Sources | str | None
            if spec.dtype == OBJECT:
                found = _NO_SOURCES if spec.object_name in self._object_names else None
            else:
                found = self._match_tensor(spec)
            if isinstance(found, str):
                problems.setdefault(spec.key, found)
                continue
            if found is None:
                absent.setdefault(spec.key, spec)
            sources.append(found)
        if strict in RAISING:
            explained = {key: self._explain_shard(absent[key]) for key in islice(absent, 10)}
            problems |= dict.fromkeys(absent, "is not in the checkpoint") | explained
        if problems:
            lines = [f"{key!r} {problem}" for key, problem in problems.items()]
            way_out = '\nstrict="log_unexpected" skips absent keys.' * bool(absent)
            raise CheckpointLayoutError(
                "The request does not match the checkpoint:\n  "
                + abridge(lines, separator="\n  ")
                + (way_out if strict in RAISING else "")
            )
        return Match(sources, set(absent))

    def missing_keys(self, requested: Iterable[str], strict: StrictHandling) -> set[str]:
        """The stored keys that are not asked for, if `strict` minds them."""
        if strict not in MINDING_MISSING:
            return set()
        missing = {*self._tensors, *self._object_shapes, *self._unsupported}.difference(requested)
        if missing and strict is StrictHandling.RAISE_ALL:
            raise CheckpointLayoutError(
                f"Missing keys, which the checkpoint holds but no rank requests: "
                f'{abridge(sorted(missing))}. strict="raise_unexpected" allows them.'
            )
        return missing

    def _match_tensor(self, spec: ShardSpec) -> Sources | str | None:
        stored = self._tensors.get(spec.key)
        if stored is None:
            return self.explain_absence(spec.key) if spec.key in self._unsupported else None
        if stored.shape != spec.shape:
            mismatch = f"has global shape {stored.shape}, but {spec.shape} is requested"
            if len(stored.shape) != len(spec.shape):
                return mismatch
            if spec.copies:  # A tensor of a module, say, which has no such option.
                return f"{mismatch}; give the destination the stored shape"
            if not spec.allow_shape_mismatch:
                return f"{mismatch}; set allow_shape_mismatch=True if the difference is padding"
        if spec.box is None:
            return _NO_SOURCES
        sources = self._finder(stored.shape, self._chunks(spec.key))(spec.box)
        if sources.fault is None:
            return sources
        fault = "overlapping chunks" if sources.fault.holders else "no stored chunk"
        return f"has {fault} for region {sources.fault.region}"

    def _finder(self, shape: Shape, chunks: Sequence[Box]) -> _Finder:
        if (known := self._by_id.get((shape, id(chunks)))) is None:
            if (cuts := (shape, tuple(chunks))) not in self._finders:
                self._finders[cuts] = _source_finder(*cuts)
            known = self._by_id[shape, id(chunks)] = self._finders[cuts], chunks
        return known[0]

    def _explain_shard(self, spec: ShardSpec) -> str:
        stored_shape = self._object_shapes.get(spec.key)
        if spec.dtype == OBJECT and stored_shape == spec.shape:
            return f"lacks the object {spec.object_name!r}"
        if spec.dtype == OBJECT and stored_shape is not None:
            return (
                f"was saved as objects of global shape {stored_shape}, but {spec.shape} is "
                "requested, and objects cannot be resharded. Leave the key out to skip it, or "
                "request the entries of load_sharded_metadata() to read them all"
            )
        return self.explain_absence(spec.key)

    def explain_absence(self, key: str) -> str:
        if key in self._unsupported:
            return f"is unsupported: {self._unsupported[key]}"
        if key in self._object_shapes or key in self._tensors:
            return f"is stored as {'a tensor' if key in self._tensors else 'a ShardedObject'}"
        nearest = difflib.get_close_matches(key, [*self._tensors, *self._object_shapes])
        hint = f" (nearest: {', '.join(map(repr, nearest))})" if nearest else ""
        return f"is not in the checkpoint{hint}"


def _source_finder(shape: Shape, chunks: Sequence[Box]) -> _Finder:
    index = BoxIndex(chunks)

    @cache
    def find(box: Box) -> Sources:
        stored = box.intersect(Box.whole(shape))
        if stored is None:
            return Sources((), padded=True)
        regions = tuple(index.meeting(stored))
        fault = find_cover_fault(stored, [region for _, region in regions])
        return Sources(regions, stored != box, fault)

    return find
