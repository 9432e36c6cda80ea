"""Converts to one safetensors file, or to a folder of them that transformers can load."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import starmap
from typing import Any

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.memory import dtype_name
from dist_ckpt.planning.layout import TensorInfo
from dist_ckpt.serialization.limits import MAX_JSON_BYTES
from dist_ckpt.state.notes import CONTENT_METADATA

# In a checkout, mypy knows that package only as `strategies`.
from dist_ckpt.strategies.safetensors import model_folder, writer  # type: ignore[import-not-found]

from .conversion_plan import ConversionPlan
from .destination import Destination
from .ranks import ToolCall, own_share
from .selection import array_key
from .source import Meter, Progress
from .wording import abridge, format_size


def write_safetensors(
    contents: ConversionPlan,
    destination: Destination,
    shard_bytes: int,
    call: ToolCall,
    progress: Progress,
) -> list[str]:
    """Returns what was left out."""
    metadata = _metadata(contents)
    infos = _storable(contents, metadata)
    store, only_file, source = destination.store, destination.file, contents.source
    sizes = {key: contents.nbytes(key) for key in contents.keys}
    groups = [contents.keys] if only_file else writer.divide(sizes, shard_bytes)
    sidecars = contents.sidecars

    replacement: Any = None  # On the first rank.

    def begin() -> list[str]:
        nonlocal replacement
        if only_file:
            return destination.claim_file(source)
        destination.check(["safetensors"], model_folder.leftovers(store))
        model_folder.clear(store)
        names: list[str] = model_folder.new_names(store, len(groups))
        destination.spare(source, names + model_folder.old_names(store))
        replacement = model_folder.Replacement(store, names, stack)
        sidecars.draft(store, stack)
        return names

    def write() -> None:
        own = own_share(call, files, lambda file: contents.nbytes(*file[1]))
        meter = Meter(progress, sum(contents.nbytes(*keys) for _, keys in own))
        key_of = {contents.names[key]: key for key in contents.keys}

        def pieces(names: list[str]) -> Iterator[memoryview]:
            return contents.stream([key_of[name] for name in names], meter)

        for name, keys in own:
            tensors = {contents.names[key]: infos[key] for key in keys}
            writer.publish_tensors(store, name, tensors, pieces, metadata, only_file)

    def publish() -> None:
        sidecars.publish()
        if len(files) > 1:
            weight_map = {contents.names[key]: name for name, keys in files for key in keys}
            replacement.publish_index(weight_map, contents.nbytes(*contents.keys))

    with ExitStack() as stack:
        files = list(zip(call.run_on_first("checking the destination", begin), groups, strict=True))
        call.gather("writing", write)
        call.run_on_first("publishing", publish)
    return _left_out(contents, metadata) + sidecars.left_out(travel=not only_file)


def _storable(contents: ConversionPlan, metadata: dict[str, str]) -> dict[str, TensorInfo]:
    shapes = contents.source.shapes
    infos = {key: TensorInfo(dtype_name(own), shapes[key]) for key, own in contents.dtypes.items()}
    refused = [
        f"{key!r} ({info.dtype})"
        for key, info in infos.items()
        if not writer.can_hold(contents.names[key], info)
    ]
    if refused:
        raise CheckpointLayoutError(
            f"safetensors cannot hold {abridge(refused)}; use --exclude, or another format"
        )
    # An index of several files is no longer than the header of one.
    named = {contents.names[key]: info for key, info in infos.items()}
    if len(writer.encode_header(named, metadata)) > MAX_JSON_BYTES:
        raise CheckpointLayoutError(
            f"safetensors cannot hold over {format_size(MAX_JSON_BYTES)} of metadata and keys, the "
            f"longest of which begins {max(named, key=len)[:60]!r}; use another format"
        )
    return infos


def _metadata(contents: ConversionPlan) -> dict[str, str]:
    """The content metadata, if all of it is text that safetensors can hold."""
    stored = contents.common.get(CONTENT_METADATA)
    fits = isinstance(stored, dict) and all(starmap(writer.can_hold_metadata, stored.items()))
    return dict(stored or {}) if fits else {}


def _left_out(contents: ConversionPlan, metadata: dict[str, str]) -> list[str]:
    common = [key for key in contents.common if not (metadata and key == CONTENT_METADATA)]
    objects = dict.fromkeys(map(array_key, contents.object_keys))
    return [
        *([f"The common state: {abridge(common)}"] if common else []),
        *([f"The objects: {abridge(objects)}"] if objects else []),
        *contents.nesting_lost(contents.keys),
        *contents.records_lost(),
    ]
