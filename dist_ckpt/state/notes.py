"""What a checkpoint records about its state, beside the values. `docs/state.md` has the sections.

Notes are plain data, by section and then by key. A state that needs none has none.
"""

from __future__ import annotations

from typing import Any

Notes = dict[str, dict[Any, Any]]

# Their member of common.pt, and the key of a state that carries another checkpoint's notes.
NOTES = "dist_ckpt.notes"

# By tensor key. A subclass's inner tensors have the keys "<key>.<name>". If its shards cannot be
# joined, each counts as a tensor "<key>@<box>".
TIES = "ties"  # The key under which a tied parameter is stored.
SUBCLASSES = "subclasses"  # The class, and what it needs beside its inner tensors.
BUFFERS = "buffers"  # A digest of a buffer that is not stored.

# By the key of an optimizer.
NAMES = "names"  # Its parameters' names, by group, if its state is stored by number.
OWNERS = "owners"  # The world size, and the ranks that hold the state which not all hold.

# By path in the common state.
STAGES = "stages"  # Each pipeline stage's value, with the names of its parameters by group.
HOLDERS = "holders"  # The world size, and the ranks that have the entry, if not all have it.

SHARD_MARK = "@"
