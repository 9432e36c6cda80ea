"""Rewrites a checkpoint in another format, with other names or in another dtype."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dist_ckpt import Box, CheckpointingException

from .contents import ConversionPlan, float_dtype
from .destination import Destination
from .locations import Location, StorageOptions, refuse_nesting, resolve
from .safetensors_output import SUFFIX, write_safetensors
from .selection import Filter, Patterns
from .sharded_output import FORMATS as SHARDED_FORMATS
from .sharded_output import write_sharded
from .source import DEFAULT_MEMORY, Progress, Size, Source, memory_limit, piece_size, size_argument
from .team import Team
from .torch_output import write_torch
from .wording import counted, some_of

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

FORMATS = (*SHARDED_FORMATS, "safetensors", "torch")
_BY_SUFFIX = {SUFFIX: "safetensors", ".zarr": "zarr"} | dict.fromkeys(
    (".pt", ".pth", ".bin"), "torch"
)
# A chunk has one writer, so larger ones would keep ranks and threads from sharing a tensor.
_LARGEST_CHUNK_BYTES = 256 << 20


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
    team = Team(process_group)
    suffix = os.path.splitext(os.fspath(destination).rstrip("/"))[1].lower()
    target = format_argument(to or _BY_SUFFIX.get(suffix, FORMATS[0]), FORMATS)
    shard_bytes = size_argument("--shard-size", shard_size, 1)
    cast_to = None if dtype is None else float_dtype(dtype)
    resolved, notes = team.on_first(lambda: resolve(source, storage_options))

    def prepare() -> tuple[ConversionPlan, Destination]:
        place = Destination(
            destination,
            is_file=target == "torch" or (target == "safetensors" and suffix == SUFFIX),
            overwrite=overwrite,
            memory=memory_limit(memory),
            storage_options=storage_options,
        )
        refuse_nesting(source, place.path, storage_options)
        opened = Source(resolved, piece_size(memory, resolved), storage_options)
        contents = ConversionPlan(opened, Filter(include, exclude), rename or {}, cast_to)
        _refuse_empty(contents, target)
        return contents, place

    contents, place = team.each(prepare)
    if target == "safetensors":
        left_out = write_safetensors(contents, place, shard_bytes, team, progress)
    elif target == "torch":
        left_out = team.on_first(lambda: write_torch(contents, place, progress))
    else:
        keys = contents.sharded_keys
        boxes = team.each(lambda: {key: _boxes(contents, key, target) for key in keys})
        left_out = write_sharded(contents, boxes, target, place, team, progress, timeout)

    if skipped := len(contents.source.shapes) - len(contents.keys):
        notes.append(f"The filters leave out {counted(skipped, 'tensor')}")
    overflowed = team.on_all(lambda: list(contents.overflowed))
    notes += contents.cast_notes(key for keys in overflowed for key in keys)
    nbytes = sum(map(contents.nbytes, contents.keys))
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
    way_out = f"; --to torch keeps its other values, {some_of(rest, 3)}" if rest else ""
    raise CheckpointingException(f"The result would be empty: {cause}{way_out}")


def _boxes(contents: ConversionPlan, key: str, target: str) -> list[Box]:
    """The source's cuts suit the job that wrote it, so they stay. Zarr's are too fine for that."""
    source = contents.source
    keep = target == "torch_dist" and source.checkpoint.backend != "zarr"
    boxes = source.stored_boxes(key) if keep else [source.whole(key).box]
    limit = _LARGEST_CHUNK_BYTES // contents.dtypes[key].itemsize
    return [part for box in sorted(boxes) for part in box.split(limit)]
