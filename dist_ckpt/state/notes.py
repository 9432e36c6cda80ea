"""What a checkpoint records about its state, beside the values. `docs/format.md` has the sections.

Notes are plain data, by section and then by key. A state that needs none has none.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

Notes = dict[str, dict[Any, Any]]

# Their member of common.pt, and the key of a state that carries another checkpoint's notes.
CONTENT_METADATA = "content_metadata"  # The entry of the common state that `save` adds.
NOTES = "dist_ckpt.notes"

# By tensor key. A subclass's inner tensors have the keys "<key>.<name>". If its shards cannot be
# joined, each counts as a tensor "<key>@<box>".
TIES = "ties"  # The key under which a tied parameter is stored.
SUBCLASSES = "subclasses"  # The class, and what it needs beside its inner tensors.
PLACES = "places"  # The path of a whole subclass that stood among plain values.
STRIDES = "strides"  # Of optimizer state that lies in memory in an order of its own.
PLACEMENTS = "placements"  # The axes that cut optimizer state, if not those of its parameter.
SHARED = "shared"  # A label, alike for optimizer state that is one tensor under several keys.
BUFFERS = "buffers"  # A digest of a buffer that is not stored.

VERSIONS = "versions"  # By the name of a submodule, the `_metadata` of Lightning's state dict.

# By the key of an optimizer.
NAMES = "names"  # Its parameters' names, by group, if its state is stored by number.
OWNERS = "owners"  # Each rank's stage, and the ranks that hold the state which not all hold.

# By path in the common state.
STAGES = "stages"  # Each pipeline stage's value, with the names of its parameters by group.

HOLDERS = "holders"  # The world "size", and by path the "ranks" that have what not all have.

BY_TENSOR = (TIES, SUBCLASSES, PLACES, STRIDES, PLACEMENTS, SHARED, BUFFERS)
SHARD_MARK = "@"


def is_part_of(tensors: Container[str], key: str) -> bool:
    """Whether a key is one of these, or that of an inner tensor of one."""
    while key and key not in tensors:
        key = key.rpartition(".")[0]
    return bool(key)


def without_keys(notes: Notes, prefix: str) -> Notes:
    """The notes of a checkpoint from which the tensors whose keys begin so are removed."""
    return {
        section: {key: note for key, note in own.items() if not key.startswith(prefix)}
        if section in BY_TENSOR
        else own
        for section, own in notes.items()
    }
