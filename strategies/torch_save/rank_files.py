"""Knows the folders with one `torch.save` file for each rank, by the names of those files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dist_ckpt.plugins.toolkit import CheckpointNotFoundError, Store, abridge

EXTRA_STATE = "extra_state"

_RANK = r"(?P<rank>\d{1,6})"
_VERL = re.compile(rf"(model|optim|extra_state)_world_size_(?P<size>\d{{1,6}})_rank_{_RANK}\.pt")
_ACCELERATE = re.compile(rf"(pytorch_model_fsdp|optimizer)(?:_(?P<number>\d+))?_rank{_RANK}\.bin")
_OTHER = re.compile(rf"(.*?)[_.-]?rank[_-]?{_RANK}\.(?:pt|pth|bin)")
_SECTIONS = {"pytorch_model_fsdp": "model", "optim": "optimizer"}
# The pickle comes first in a file, and names each class in full once.
_DISTRIBUTED = re.compile(rb"torch\.distributed\.[\w.]+.{1,4}(?:DTensor|ShardedTensor)", re.DOTALL)
_START_BYTES = 1 << 20


class RankSet(NamedTuple):
    """The files in which all ranks saved one thing."""

    section: str  # What their keys begin with. Empty for the model.
    names: dict[int, str]  # By rank.
    missing: list[str]


class _Series(NamedTuple):
    section: str
    before: str  # The name, up to the rank.
    after: str
    size: int  # Of the world; 0 if the name does not say.


def holds_model(store: Store, names: Sequence[str]) -> bool:
    return any(series.section == "model" for series in _series(store, names))


def find_sets(store: Store) -> list[RankSet]:
    """The model's files first."""
    found = _series(store, store.list())
    by_section = defaultdict(list)
    for series, names in found.items():
        by_section[series.section].append(names[min(names)])
    if "model" not in by_section:
        raise CheckpointNotFoundError(f"{store.path()} holds no files of a model's ranks")
    for firsts in by_section.values():
        if len(firsts) > 1:
            raise CheckpointNotFoundError(
                f"{store.path()} holds the files of several saves, such as {abridge(firsts)}; "
                "give each save a folder of its own"
            )
    most = 1 + max(max(names) for names in found.values())
    sets = []
    for (section, before, after, size), names in found.items():
        missing = [f"{before}{rank}{after}" for rank in range(size or most) if rank not in names]
        sets.append(RankSet("" if section == "model" else section, names, missing))
    return sorted(sets, key=lambda files: files.section)


def _series(store: Store, names: Sequence[str]) -> dict[_Series, dict[int, str]]:
    for pattern in (_VERL, _ACCELERATE):
        if found := _matching(pattern, names):
            return found
    # Anything may have a rank in its name, so only sharded tensors tell that the files are one.
    found = _matching(_OTHER, names)
    sharded = [series for series, files in found.items() if _is_sharded(store, files[min(files)])]
    if len(sharded) == 1:
        return {sharded[0]._replace(section="model"): found[sharded[0]]}
    return {series: found[series] for series in sharded}


def _matching(pattern: re.Pattern[str], names: Sequence[str]) -> dict[_Series, dict[int, str]]:
    found: dict[_Series, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(pattern.fullmatch, sorted(names))):
        name, fields, (start, end) = match[0], match.groupdict(), match.span("rank")
        section = _SECTIONS.get(match[1], match[1])
        if number := int(fields.get("number") or 0):
            section += f"_{number}"
        series = _Series(section, name[:start], name[end:], int(fields.get("size", 0)))
        found[series][int(fields["rank"])] = name
    return {series: dict(sorted(files.items())) for series, files in found.items()}


def _is_sharded(store: Store, name: str) -> bool:
    size = store.size(name)
    return bool(size and _DISTRIBUTED.search(store.read_bytes(name, 0, min(size, _START_BYTES))))
