"""Converts to one `torch.save` file, with the source's nesting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from dist_ckpt.commit.files import publish_file
from dist_ckpt.serialization.packing import rough_size, write_archive

# In a checkout, mypy knows that package only as `strategies`.
from dist_ckpt.strategies.torch_save import writer  # type: ignore[import-not-found]

from .conversion_plan import ConversionPlan
from .destination import Destination
from .nested_paths import put
from .simplifier import Simplifier
from .source import Meter, Progress
from .wording import abridge


def write_torch(
    contents: ConversionPlan, destination: Destination, progress: Progress
) -> list[str]:
    """Returns what was left out, or stored as something else."""
    total, shapes = contents.nbytes(*contents.keys), contents.source.shapes
    stream = contents.stream(contents.keys, Meter(progress, total))
    tensors = {k: writer.Deferred(contents.dtypes[k], shapes[k], stream) for k in contents.keys}
    state, changed = _nested_state(contents, tensors)
    members = writer.archive_members(state, list(tensors.values()))
    write = partial(write_archive, members=members)
    [name] = destination.claim_file(contents.source)
    publish_file(destination.store, name, write, rough_size(members), owner=name)

    by_type = defaultdict(list)
    for name, kind in changed.items():
        by_type[kind].append(name)
    lost = contents.records_lost() + contents.sidecars.left_out(travel=False)
    return [
        f"The type {kind}, which torch.load refuses; stored as plain data at {abridge(names, 3)}"
        for kind, names in by_type.items()
    ] + lost


def _nested_state(
    contents: ConversionPlan, tensors: Mapping[str, object]
) -> tuple[dict[Any, Any], dict[str, str]]:
    simplifier = Simplifier(contents.source.path)
    state = simplifier.simplify(contents.common)
    for name, value in contents.source.read_objects(contents.object_keys).items():
        new_name = contents.object_name(name)
        put(state, {}, (new_name,), simplifier.simplify(value, new_name), new_name)
    for key, tensor in tensors.items():
        put(state, contents.stored_common, contents.path(key), tensor, key)
    return state, simplifier.changed
