"""Writes safetensors files, named and indexed as transformers expects.

The safetensors library writes only tensors that are in memory, so the header is made here.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from itertools import chain
from typing import Any

from dist_ckpt import CheckpointingException, CheckpointLayoutError, Store

from .contents import ConversionPlan
from .destination import Destination
from .selection import array_key
from .sidecars import SidecarFiles
from .source import Meter, Progress, name_of
from .staging import Staging
from .team import Team
from .wording import some_of

SUFFIX = ".safetensors"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_METADATA, _CONTENT_METADATA = "__metadata__", "content_metadata"
_PACKED = "float4_e2m1fn_x2"  # The header counts its values, of which a torch element has two.
_CODES = {
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    _PACKED: "F4",
}


def write_safetensors(
    contents: ConversionPlan,
    destination: Destination,
    shard_bytes: int,
    team: Team,
    progress: Progress,
) -> list[str]:
    """Returns what was left out."""
    _check_storable(contents)
    store, source = destination.store, contents.source
    groups = [contents.keys] if destination.file else _group(contents, shard_bytes)
    staging = Staging(store, destination.file, lambda: _in_use(store))
    sidecars = team.each(lambda: SidecarFiles(source, contents.cast_to))
    metadata = _metadata(contents)

    def prepare() -> tuple[list[str], list[str]]:
        destination.check(["safetensors"], staging.leftovers())
        staging.clear()
        if destination.file:
            names, replaced = [destination.file], []
        else:
            names, replaced = _file_names(store, len(groups)), [*_indexed(store), _SINGLE]
        destination.spare(source, names + replaced)
        return names, replaced

    def write() -> None:
        files = list(zip(names, groups, strict=True))
        own = team.share(files, lambda file: sum(map(contents.nbytes, file[1])))
        meter = Meter(progress, sum(contents.nbytes(key) for _, keys in own for key in keys))
        for name, keys in own:
            # Larger elements go first, so that every tensor is aligned without padding.
            ordered = sorted(keys, key=lambda key: -contents.dtypes[key].itemsize)
            header = memoryview(_header(contents, ordered, metadata))
            pieces = chain([header], contents.stream(ordered, meter))
            staging.write(name, pieces, sum(map(contents.nbytes, keys)), large=True)

    def publish() -> None:
        if len(names) > 1:
            index = _index(contents, names, groups)
            staging.write(_INDEX, [index], len(index))
        if not destination.file:
            sidecars.publish(staging)
        for name in names:
            staging.publish(name, large=True)
        if len(names) > 1:
            staging.publish(_INDEX)
            store.delete_file(_SINGLE)  # Until now, readers preferred it to the index.

    names, replaced = team.on_first(prepare)
    with staging.running(team, [] if destination.file else [*names, *replaced, _INDEX]):
        team.on_first(lambda: None if destination.file else sidecars.draft(staging))
        team.on_all(write)
        team.on_first(publish)
    return _left_out(contents, metadata) + sidecars.left_out(travel=not destination.file)


def _check_storable(contents: ConversionPlan) -> None:
    refused = [
        f"{key!r} ({name_of(dtype)})"
        for key, dtype in contents.dtypes.items()
        if name_of(dtype) not in _CODES
        or contents.names[key] == _METADATA
        or (name_of(dtype) == _PACKED and not contents.source.shapes[key])
    ]
    if refused:
        raise CheckpointLayoutError(
            f"safetensors cannot hold {some_of(refused)}; use --exclude, or another format"
        )


def _group(contents: ConversionPlan, shard_bytes: int) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    used = 0
    for key in contents.keys:
        if groups[-1] and used + contents.nbytes(key) > shard_bytes:
            groups.append([])
            used = 0
        groups[-1].append(key)
        used += contents.nbytes(key)
    return groups


def _file_names(store: Store, count: int) -> list[str]:
    """No shard replaces a file, so an index that is there stays true until it is replaced."""
    if count == 1:
        return [_SINGLE]
    taken, tag = {*store.list(), *_indexed(store)}, ""
    while True:
        names = [f"model{tag}-{n + 1:05d}-of-{count:05d}{SUFFIX}" for n in range(count)]
        if taken.isdisjoint(names):
            return names
        tag = f"-{uuid.uuid4().hex[:8]}"


def _indexed(store: Store) -> list[str]:
    """The shards that the index names. One that cannot be read vouches for none."""
    if store.size(_INDEX) is None:
        return []
    try:
        names = set(json.loads(store.read_bytes(_INDEX))["weight_map"].values())
        return sorted(name for name in names if name.endswith(SUFFIX) and "/" not in name)
    except CheckpointingException:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _in_use(store: Store) -> list[str]:
    return [_SINGLE] if store.size(_SINGLE) is not None else [_INDEX, *_indexed(store)]


def _metadata(contents: ConversionPlan) -> dict[str, str]:
    """The content metadata, if it is all text."""
    stored = contents.common.get(_CONTENT_METADATA)
    fits = isinstance(stored, dict) and all(type(x) is str for pair in stored.items() for x in pair)
    return dict(stored or {}) if fits else {}


def _header(contents: ConversionPlan, keys: Sequence[str], metadata: dict[str, str]) -> bytes:
    entries: dict[str, Any] = {_METADATA: {"format": "pt", **metadata}}
    end = 0
    for key in keys:
        dtype, shape = name_of(contents.dtypes[key]), list(contents.source.shapes[key])
        if dtype == _PACKED:
            shape[-1] *= 2
        start, end = end, end + contents.nbytes(key)
        entry = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
        entries[contents.names[key]] = entry
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _index(
    contents: ConversionPlan, names: Sequence[str], groups: Sequence[Sequence[str]]
) -> bytes:
    pairs = zip(names, groups, strict=True)
    index = {
        "metadata": {"total_size": sum(map(contents.nbytes, contents.keys))},
        "weight_map": {contents.names[key]: name for name, keys in pairs for key in keys},
    }
    return json.dumps(index, indent=2).encode() + b"\n"


def _left_out(contents: ConversionPlan, metadata: dict[str, str]) -> list[str]:
    common = [key for key in contents.common if not (metadata and key == _CONTENT_METADATA)]
    objects = dict.fromkeys(map(array_key, contents.object_keys))
    return [
        *([f"The common state: {some_of(common)}"] if common else []),
        *([f"The objects: {some_of(objects)}"] if objects else []),
        *contents.nesting_lost(contents.keys),
        *contents.records_lost(),
    ]
