"""Rewrites a checkpoint in another format, with other names or in another dtype."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.distributed import ProcessGroup

from dist_ckpt import Box, CheckpointingException
from dist_ckpt.planning.writers import MAX_CHUNK_BYTES
from dist_ckpt.storage.location import Location, Storage, StorageOptions

from .conversion_plan import ConversionPlan, float_dtype
from .destination import Destination
from .ranks import call_on
from .safetensors_output import write_safetensors
from .selection import Filter, Patterns
from .sharded_output import FORMATS as SHARDED_FORMATS
from .sharded_output import write_sharded
from .source import DEFAULT_MEMORY, Progress, Size, Source, piece_size, size_argument
from .torch_output import write_torch
from .wording import abridge, counted

FORMATS = (*SHARDED_FORMATS, "safetensors", "torch")
_BY_SUFFIX = {".safetensors": "safetensors", ".zarr": "zarr"} | dict.fromkeys(
    (".pt", ".pth", ".bin"), "torch"
)


@dataclass(frozen=True)
class Conversion:
    path: str
    format: str
    tensors: int
    nbytes: int  # Of the tensors, as written.
    left_out: list[str]  # What the target cannot hold.
    notes: list[str]


def convert(
    source: Location,
    destination: Location,
    to: str | None = None,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Mapping[str, str] | None = None,
    dtype: str | torch.dtype | None = None,
    shard_size: Size = "5GB",
    overwrite: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: Progress = None,
    process_group: ProcessGroup | None = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> Conversion:
    """Write `source` as "torch_dist", "zarr", "safetensors" or "torch".

    By default the destination's suffix tells the format, and without one it is "torch_dist".
    In a process group all ranks must call it, and share the work.
    """
    storage = Storage(storage_options, timeout)
    suffix = os.path.splitext(os.fspath(destination).rstrip("/"))[1].lower()
    target = format_argument(to or _BY_SUFFIX.get(suffix, FORMATS[0]), FORMATS)
    shard_bytes = size_argument("--shard-size", shard_size, 1)
    cast_to = None if dtype is None else float_dtype(dtype)

    def prepare() -> tuple[ConversionPlan, Destination]:
        is_file = target == "torch" or target == _BY_SUFFIX.get(suffix) == "safetensors"
        place = Destination(destination, source, overwrite, memory, storage, is_file)
        opened = Source(resolved, piece_size(memory, resolved), storage)
        contents = ConversionPlan(opened, Filter(include, exclude), rename or {}, cast_to)
        _refuse_empty(contents, target)
        return contents, place

    with call_on(source, storage, process_group, "convert") as (call, resolved, notes):
        contents, place = call.run_on_all("opening the checkpoint", prepare)
        if target == "safetensors":
            left_out = write_safetensors(contents, place, shard_bytes, call, progress)
        elif target == "torch":
            left_out = call.run_on_first("writing", lambda: write_torch(contents, place, progress))
        else:
            boxes = partial(_boxes, contents, target)
            left_out = write_sharded(contents, boxes, target, place, call, progress, process_group)
        overflowed = call.gather("finishing", lambda: list(contents.overflowed))

    if skipped := len(contents.source.shapes) - len(contents.keys):
        notes.append(f"The filters leave out {counted(skipped, 'tensor')}")
    notes += contents.cast_notes(key for keys in overflowed for key in keys)
    if target not in SHARDED_FORMATS:
        notes += contents.notes.ties_lost(contents.names)
    nbytes = contents.nbytes(*contents.keys)
    return Conversion(place.path, target, len(contents.keys), nbytes, left_out, notes)


def format_argument(given: str, formats: tuple[str, ...]) -> str:
    name = given.strip().lower().replace("-", "_")
    if name not in formats:
        raise CheckpointingException(f"--to must be one of {', '.join(formats)}, not {given!r}")
    return name


def _refuse_empty(contents: ConversionPlan, target: str) -> None:
    rest = [*contents.common, *contents.object_keys]
    if contents.keys or (rest and target != "safetensors"):
        return
    source = contents.source
    if source.shapes or source.unsupported:
        cause = f"the filters leave no tensor of {source.path}"
    else:
        cause = f"{source.path} holds no tensor under a key"
    way_out = f"; --to torch keeps its other values, {abridge(rest, 3)}" if rest else ""
    raise CheckpointingException(f"The result would be empty: {cause}{way_out}")


def _boxes(contents: ConversionPlan, target: str, key: str) -> list[Box]:
    """The source's cuts suit the job that wrote it, so they stay. Zarr's are too fine for that."""
    source = contents.source
    keep = target == "torch_dist" and source.checkpoint.backend != "zarr"
    boxes = source.stored_boxes(key) if keep else [source.whole(key).box]
    # A chunk has one writer, so larger ones would keep ranks and threads from sharing a tensor.
    limit = MAX_CHUNK_BYTES // contents.dtypes[key].itemsize
    return [part for box in sorted(boxes) for part in box.split(limit)]
