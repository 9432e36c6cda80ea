"""DCP's `load`."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader

from ..adapters.destinations import request
from ..adapters.load_context import LoadContext, Unread
from ..adapters.placed import is_sharded, local_part
from ..api.load import load as load_request
from ..compat import group_devices, spread_like
from ..errors import CheckpointingException, CheckpointLayoutError, abridge
from ..planning.layout import Copies
from ..serialization.nesting import placeholders_within
from ..state.kinds import LEAVES, Deferred, Expansion, is_dtensor, is_keyed, key_of
from ..state.notes import STAGES, is_part_of
from ..subclasses import PLAIN_TYPES
from . import arguments
from .keys import ATOMS, Entry, map_entries, stored_values
from .strategy import DcpLoadStrategy

if TYPE_CHECKING:
    from torch.distributed.checkpoint.planner import LoadPlanner
    from torch.distributed.checkpoint.storage import StorageReader


@arguments.with_older_order
def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_reader: StorageReader | None = None,
    planner: LoadPlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """As `torch.distributed.checkpoint.load`, from its checkpoints and from ours.

    Tensors are filled in place, and other values are replaced in their dicts and lists. Nothing is
    changed unless the requests of all ranks fit.
    """
    given = locals().copy()
    beyond_us = {
        "storage_reader": not _reads_as_we_do(storage_reader),
        "planner": not arguments.flattens(planner, DefaultLoadPlanner),
    }
    arguments.serve(partial(_load, given), state_dict_loader.load, given, beyond_us)


def _load(given: Mapping[str, Any]) -> None:
    state_dict, planner = given["state_dict"], given["planner"]
    location = arguments.location_of(given["checkpoint_id"], given["storage_reader"])
    group = arguments.torch_group(given["process_group"], given["no_dist"])
    wanted = _Request(getattr(planner, "allow_partial_load", False), group)
    states: dict[Any, Any] = {}

    def describe() -> dict[Any, Any]:
        arguments.check_is_dict(state_dict)
        for key in sorted(state_dict, key=str):  # An object's methods may hold collectives.
            value = state_dict[key]
            states[key] = value.state_dict() if arguments.is_stateful(value) else value
        map_entries(states, torch.Tensor, wanted.entries.append)
        return {LEAVES: Deferred(wanted.expand)}

    rank = group.rank() if isinstance(group, dist.ProcessGroup) else 0
    options = arguments.rank_options(group) | {"strategy": DcpLoadStrategy(rank)}
    load_request(
        arguments.or_failure(describe), location, validate_access_integrity=False, **options
    )
    for entry, value in wanted.replacements:
        entry.holder[entry.step] = value
    for key, loaded in states.items():
        if arguments.is_stateful(state_dict[key]):
            state_dict[key].load_state_dict(loaded)
        elif state_dict[key] is not loaded:
            state_dict[key] = loaded


def _reads_as_we_do(reader: Any) -> bool:
    if reader is None or not arguments.uses_plain_files(reader, FileSystemReader):
        return reader is None
    registry, default = (
        own.transforms.extension_registry for own in (reader, FileSystemReader(reader.path))
    )
    return arguments.is_ordinary(registry, type(default)) and vars(registry) == vars(default)


class _Request:
    """Fits a rank's entries to the checkpoint, before any rank has changed anything."""

    def __init__(self, is_partial: bool, group: Any) -> None:
        self.entries: list[Entry] = []
        self.replacements: list[tuple[Entry, Any]] = []
        self._is_partial, self._group = is_partial, group

    def expand(self, adapters: Any, _: object) -> Expansion:
        self._stored: LoadContext = adapters.stored
        stored, leaves, absent = self._stored, [], []
        for entry in self.entries:
            key = entry.key
            if stored.info(key) or key in stored.source.unsupported:
                leaves += request(stored, key, self._destination(entry), Copies.FIRST)
            elif key in self._values:
                self._replace(entry, self._value(key))
            else:
                absent.append(repr(key))
        if absent and not self._is_partial:
            raise CheckpointLayoutError(
                f"Missing key in checkpoint: {abridge(absent)}. "
                "planner=DefaultLoadPlanner(allow_partial_load=True) skips such keys"
            )
        # No placeholder is handed out, so those among the other values need no warning.
        stored.before_restoring.append(adapters.stored.source.decoder.unknown.clear)
        return Expansion(leaves)

    @cached_property
    def _values(self) -> Mapping[str, Any]:
        paths = (entry.path for entry in self.entries)
        lists = {key_of(own[:at]) for own in paths for at, x in enumerate(own) if type(x) is int}
        found = stored_values(self._stored.outline, self._stored.source.tensors, Unread, lists)
        return {entry.key: entry.value for entry in found}

    @cached_property
    def _of_stages(self) -> set[str]:
        return set(map(key_of, self._stored.notes.get(STAGES, ())))

    def _value(self, key: str) -> Any:
        if self._of_stages and is_part_of(self._of_stages, key):
            raise CheckpointLayoutError(
                f"{key!r} is stored once for each pipeline stage, which DCP's keys cannot tell "
                "apart; pass the optimizer and its scheduler to dist_ckpt.load"
            )
        value = self._values[key]
        if type(value) in ATOMS:
            return value
        if unknown := placeholders_within(value):
            raise CheckpointingException(
                f"{key!r} needs {abridge(sorted(unknown))}, which loading does not allow; call "
                "torch.serialization.add_safe_globals with it first"
            )
        return self._stored.read_now(value)  # A tuple may hold tensors.

    def _destination(self, entry: Entry) -> Any:
        tensor = entry.value
        if not (isinstance(tensor, torch.Tensor) or is_keyed(tensor)):
            raise CheckpointLayoutError(
                f"{entry.key!r} is stored as a tensor, so it cannot be loaded into a "
                f"{type(tensor).__name__}; put a tensor of its shape there"
            )
        local = local_part(tensor)
        is_subclass = type(local) not in PLAIN_TYPES
        if is_subclass and self._stored.source.is_foreign and not is_sharded(local):
            raise CheckpointingException(
                f"{entry.key!r} is a subclass, and {arguments.NEEDS_STOCK}"
            )
        if not is_subclass and tensor.is_meta:
            local = torch.empty_like(local, device=self._device_for(tensor))
            tensor = spread_like(tensor, local) if is_dtensor(tensor) else local
            self._replace(entry, tensor)
        return tensor

    def _device_for(self, meta: Any) -> str:
        if is_dtensor(meta):
            return str(meta.device_mesh.device_type)
        kinds = [device.type for device in group_devices(self._group)] if self._group else []
        return "cpu" if "cpu" in kinds or not kinds else kinds[0]

    def _replace(self, entry: Entry, value: Any) -> None:
        if not isinstance(entry.holder, MutableMapping | list):
            raise CheckpointingException(
                f"Cannot put {entry.key!r} into a {type(entry.holder).__name__}; use a dict"
            )
        self.replacements.append((entry, value))
