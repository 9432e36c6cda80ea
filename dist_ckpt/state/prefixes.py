"""Renames the checkpoint keys of a state dict's leaves, in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import CheckpointLayoutError
from .kinds import sharded_leaves
from .leaves import StateDict


def add_prefix_for_sharding(sharded_state_dict: StateDict, prefix: str) -> None:
    """Put `prefix` before every key."""
    apply_prefix_mapping(sharded_state_dict, {"": prefix})


def replace_prefix_for_sharding(
    sharded_state_dict: StateDict, old_prefix: str, new_prefix: str
) -> None:
    """Exchange a prefix that every key has. If one lacks it, raise and change nothing."""
    for leaf in sharded_leaves(sharded_state_dict):
        if not leaf.key.startswith(old_prefix):
            raise CheckpointLayoutError(f"The key {leaf.key!r} does not begin with {old_prefix!r}")
    apply_prefix_mapping(sharded_state_dict, {old_prefix: new_prefix})


def apply_prefix_mapping(sharded_state_dict: StateDict, prefix_map: Mapping[str, str]) -> None:
    """Exchange the first prefix of the map that a key has. Other keys stay."""
    # A leaf that stands in two places, as tied weights do, is renamed once.
    leaves: dict[int, Any] = {id(leaf): leaf for leaf in sharded_leaves(sharded_state_dict)}
    for leaf in leaves.values():
        old = next((old for old in prefix_map if leaf.key.startswith(old)), None)
        if old is not None:
            leaf.key = prefix_map[old] + leaf.key.removeprefix(old)
