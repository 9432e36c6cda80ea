"""Rewrites a checkpoint's chunks so that each rank of a future job reads only its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch.distributed import ProcessGroup

from dist_ckpt import Box, CheckpointingException, CheckpointLayoutError
from dist_ckpt.geometry import cut
from dist_ckpt.storage.location import Location, Storage, StorageOptions

from .conversion import format_argument
from .conversion_plan import ConversionPlan
from .destination import Destination
from .ranks import call_on
from .selection import Filter
from .sharded_output import FORMATS, check_destination, write_sharded
from .source import DEFAULT_MEMORY, Progress, Size, Source, piece_size
from .target_layout import Layout, parse_layout, read_layout
from .wording import abridge, counted

MAX_CHUNKS = 10_000_000


@dataclass(frozen=True)
class Resharding:
    path: str | None  # None after a dry run.
    sizes: dict[str, int]
    rank_bytes: list[int]  # What each rank will read. The last of `sizes` varies fastest.
    tensors: int
    chunks: int
    left_out: list[str]
    notes: list[str]


class _Cuts(NamedTuple):
    """How one shape is cut: for each axis, the parallel sizes that do so, outermost first."""

    shape: tuple[int, ...]
    names: tuple[tuple[str, ...], ...]

    def lengths(self, sizes: Mapping[str, int]) -> Iterator[np.ndarray]:
        """Of each axis, every rank's part, as torch.chunk cuts. They broadcast to the mesh."""
        coordinates = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True), strict=True))
        for length, names in zip(self.shape, self.names, strict=True):
            lengths = np.array(length, np.int64)
            for name in names:
                step = -(-lengths // sizes[name])
                lengths = np.clip(lengths - coordinates[name] * step, 0, step)
            yield lengths

    def boxes(self, sizes: Mapping[str, int]) -> list[Box]:
        """The parts that are not empty."""
        boxes = [] if 0 in self.shape else [Box.whole(self.shape)]
        for axis, names in enumerate(self.names):
            for count in (sizes[name] for name in names):
                boxes = [
                    own for box in boxes for own in cut(box, axis, -(-box.sizes[axis] // count))
                ]
        return boxes


def reshard(
    source: Location,
    destination: Location | None = None,
    *,
    shards: int | None = None,
    axis: int | None = None,
    layout: Location | Mapping[str, Any] | None = None,
    to: str = "torch_dist",
    dry_run: bool = False,
    overwrite: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: Progress = None,
    process_group: ProcessGroup | None = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> Resharding:
    """Cut every tensor into `shards` along `axis`, or as a layout file or its dict says.

    In a process group all ranks must call it, and share the work.
    """
    storage = Storage(storage_options, timeout)
    target = format_argument(to, FORMATS)
    if (shards is None) == (layout is None) or (shards is None and axis is not None):
        raise CheckpointingException("Give either --shards, perhaps with --axis, or --layout")
    if destination is None and not dry_run:
        raise CheckpointingException("Give a destination, or --dry-run")

    def prepare() -> tuple[Layout, ConversionPlan, dict[str, _Cuts], Destination | None]:
        place = None
        if destination is not None:
            place = Destination(destination, source, overwrite, memory, storage)
        if layout is None:
            simple = {"parallel": {"shards": shards}, "axes": {"*": {"shards": axis or 0}}}
            wanted = parse_layout(simple, "--shards")
        elif isinstance(layout, Mapping):
            wanted = parse_layout(layout, "The layout")
        else:
            wanted = read_layout(layout, storage)
        opened = Source(resolved, piece_size(memory, resolved), storage)
        contents = ConversionPlan(opened, Filter((), ()), {}, None)
        return wanted, contents, _plan(wanted, opened, lenient=layout is None), place

    with call_on(source, storage, process_group, "reshard") as (call, resolved, notes):
        wanted, contents, plan, place = call.run_on_all("opening the checkpoint", prepare)
        counts, irregular = {}, set()
        for cuts in set(plan.values()):
            lengths = list(cuts.lengths(wanted.sizes))
            counts[cuts] = prod(int(np.count_nonzero(own)) for own in lengths)
            irregular |= {cuts for own in lengths if np.ptp(own)}
        chunks = sum(counts[cuts] for cuts in plan.values())
        if chunks > MAX_CHUNKS:
            raise CheckpointLayoutError(
                f"{wanted.origin}: that makes {chunks:,} chunks, and the limit is {MAX_CHUNKS:,}"
            )
        path, left_out = None, []
        if place is not None and dry_run:
            call.run_on_first(
                "checking the destination", lambda: check_destination(contents, place)
            )
        elif place is not None:
            boxes = {cuts: cuts.boxes(wanted.sizes) for cuts in counts}
            left_out = write_sharded(
                contents,
                lambda key: boxes[plan[key]],
                target,
                place,
                call,
                progress,
                process_group,
            )
            path = place.path

    if whole := [key for key, cuts in plan.items() if not any(cuts.names)]:
        notes.append(
            f"Every rank reads all of {counted(len(whole), 'tensor')}: {abridge(whole, 3)}"
        )
    if plain := contents.source.plain:
        notes.append(f"Plain tensors stay whole, in the common state: {abridge(plain, 3)}")
    if uneven := [key for key, cuts in plan.items() if cuts in irregular]:
        notes.append(f"Cut unevenly, as torch.chunk does: {abridge(uneven, 3)}")
    rank_bytes = _rank_bytes(wanted.sizes, plan, contents.source)
    return Resharding(path, wanted.sizes, rank_bytes, len(plan), chunks, left_out, notes)


def _plan(layout: Layout, source: Source, *, lenient: bool) -> dict[str, _Cuts]:
    """A scalar stays whole. So does, if `lenient`, any tensor that lacks the axis."""
    shapes = {key: shape for key, shape in source.shapes.items() if key not in source.plain}
    rules, plan = layout.assign(shapes), {}
    for key, shape in shapes.items():
        names: list[tuple[str, ...]] = [()] * len(shape)
        for name, axis in rules[key].axes.items() if key in rules and shape else ():
            if -len(shape) <= axis < len(shape):
                names[axis] += (name,)
            elif not lenient:
                raise CheckpointLayoutError(
                    f"{layout.origin}: {rules[key].pattern!r} cuts axis {axis} of {key!r}, whose "
                    f"shape is {list(shape)}; give that key a pattern of its own, further up"
                )
        plan[key] = _Cuts(shape, tuple(names))
    if lenient and any(shapes.values()) and not any(any(c.names) for c in plan.values()):
        raise CheckpointLayoutError(f"No tensor has an axis {layout.rules[0].axes['shards']}")
    return plan


def _rank_bytes(sizes: dict[str, int], plan: Mapping[str, _Cuts], source: Source) -> list[int]:
    itemsizes = Counter[_Cuts]()
    for key, cuts in plan.items():
        itemsizes[cuts] += source.dtypes[key].itemsize
    total = np.zeros(tuple(sizes.values()), np.int64)
    for cuts, itemsize in itemsizes.items():
        total += prod(cuts.lengths(sizes), start=np.array(itemsize))
    return list(total.ravel().tolist())
