"""Brings the first rank the plain values of layers that only other pipeline stages have."""

from __future__ import annotations

import io
from typing import Any

from ..ranks.operation import Operation
from ..serialization.decoding import Decoder
from ..serialization.encoding import encode
from ..state.tree import Path
from .contents import Contents

_PHASE = "collecting the plain values of all stages"


def collect_layer_values(operation: Operation, contents: Contents) -> list[Path]:
    """Returns, on the first rank, the paths that were added to its common state."""
    own, adopted = contents.layer_values(), list[Path]()

    def choose_senders(paths_by_rank: list[list[Path]]) -> list[list[Path]]:
        seen: set[Path] = set()
        orders = []
        for paths in paths_by_rank:
            orders.append([p for p in paths if p not in seen and contents.can_adopt(p)])
            seen.update(paths)
        return orders

    def send() -> bytes:
        values = {path: own[path] for path in wanted}
        return b"".join(encode(values, "state").archive()) if values else b""

    def adopt(archives: list[bytes]) -> None:
        values: dict[Path, Any] = {}
        for archive in filter(None, archives):
            values |= Decoder(verify=False).decode(io.BytesIO(archive), "Another rank's state")
        contents.adopt(values)
        adopted.extend(values)

    wanted = operation.scatter(_PHASE, lambda: list(own), choose_senders)
    operation.exchange(_PHASE, send, adopt)
    return adopted
