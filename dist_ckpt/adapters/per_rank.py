"""State that differs from rank to rank."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from ..errors import CheckpointingException, CheckpointLayoutError
from ..planning.layout import parse_object_name
from ..state.kinds import ABSENT, Expansion
from ..state.leaves import ShardedObject
from .load_context import LoadContext


class PerRank:
    """Stores each rank's own value, such as its data loader's position.

    Args:
        value: A plain value, a `torch.Generator`, or anything with `state_dict` and
            `load_state_dict`. Loading replaces the first, and restores the others in place.
        on_resize: What loading does at another world size. "error" raises; "keep" leaves the value
            as it is, with a warning; a function gets the list of all saved ranks' states and
            returns this rank's.
    """

    def __init__(
        self,
        value: Any,
        *,
        on_resize: Literal["error", "keep"] | Callable[[list[Any]], Any] = "error",
    ) -> None:
        if on_resize not in ("error", "keep") and not callable(on_resize):
            raise CheckpointingException(
                f'on_resize must be "error", "keep" or a function, not {on_resize!r}'
            )
        self.value = value
        self.on_resize = on_resize

    def state_dict(self) -> Any:
        if isinstance(self.value, torch.Generator):
            return self.value.get_state()
        return self.value.state_dict() if hasattr(self.value, "load_state_dict") else self.value

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self.value, torch.Generator):
            self.value.set_state(state)
        elif hasattr(self.value, "load_state_dict"):
            self.value.load_state_dict(state)
        else:
            self.value = state


class RandomState:
    """The global generators of Python, numpy and torch, and that of the current CUDA device."""

    def state_dict(self) -> dict[str, Any]:
        name, keys, *rest = np.random.get_state()
        state = {
            "python": random.getstate(),
            "numpy": (name, np.asarray(keys).tolist(), *rest),
            "torch": torch.get_rng_state(),
        }
        return (
            state | {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else state
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])


def expand_per_rank(
    wrapper: PerRank, key: str, rank: int, size: int, stored: LoadContext | None
) -> Expansion:
    def restore(state: Any) -> PerRank:
        if state is not ABSENT:
            wrapper.load_state_dict(state)
        return wrapper

    if stored is None:
        return Expansion(ShardedObject(key, wrapper.state_dict(), (size,), (rank,)), restore)
    names = (name for name in stored.source.object_keys if name.startswith(f"{key}/shard_"))
    shapes = (parsed[2] for name in names if (parsed := parse_object_name(name)))
    saved = next((shape[0] for shape in shapes if len(shape) == 1), size)
    if saved == size:
        return Expansion(ShardedObject(key, None, (size,), (rank,)), restore)
    change = f"{key!r} is per-rank state of {saved} ranks, and {size} are loading"
    if callable(choose := wrapper.on_resize):
        everyone = [ShardedObject(key, None, (saved,), (n,), rank) for n in range(saved)]
        return Expansion(everyone, lambda states: restore(choose(states)))
    if wrapper.on_resize == "error":
        raise CheckpointLayoutError(
            f'{change}. Give PerRank on_resize="keep" to go on without it, or a function that '
            "makes this rank's state from all saved ones"
        )
    stored.warnings.append(f"{change}, so it is not restored")
    return Expansion(None, lambda _: wrapper)
