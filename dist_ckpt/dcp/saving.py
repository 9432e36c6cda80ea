"""DCP's `save` and `async_save`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import staging, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from ..adapters.placed import local_part, own_shards, place
from ..api.arguments import finalize_saves_to
from ..api.save import start_save
from ..api.unattended import RunningFuture, UnattendedSaves
from ..compat import stages_in_background
from ..errors import CheckpointingException, CheckpointStorageError, CheckpointTimeoutError
from ..planning.layout import Copies
from ..reporting import log
from ..runtime import runtime
from ..saving.job import SaveJob
from ..state.kinds import Kind, is_keyed, kinds_in
from ..state.leaves import InferredShard, LocalNonpersistentObject
from ..subclasses import PLAIN_TYPES, is_composite
from . import arguments
from .keys import ATOMS, DcpPath, Entry, map_entries
from .metadata_file import LazyMetadata
from .strategy import DcpSaveStrategy

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import Metadata
    from torch.distributed.checkpoint.planner import SavePlanner
    from torch.distributed.checkpoint.storage import StorageWriter


@arguments.with_older_order
def save(
    state_dict: Mapping[Any, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Metadata:
    """As `torch.distributed.checkpoint.save`, but atomic, durable and checksummed."""
    given = locals().copy()
    return arguments.serve(partial(_save, given), state_dict_saver.save, given, _beyond_us(given))


def async_save(
    state_dict: Mapping[Any, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: staging.AsyncStager | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[Metadata] | state_dict_saver.AsyncSaveResponse:
    """As `torch.distributed.checkpoint.async_save`. The future ends with no further call.

    A state that cannot be saved raises at once. A failure of the storage is in the future.
    """
    given = locals().copy()
    ours = partial(_async_save, given)
    return arguments.serve(ours, state_dict_saver.async_save, given, _beyond_us(given))


def _save(given: Mapping[str, Any]) -> Metadata:
    state, location, options = _translate(given)
    with runtime.uninterrupted():
        return LazyMetadata(start_save(state, location, **options))


def _async_save(given: Mapping[str, Any]) -> Future[Any] | state_dict_saver.AsyncSaveResponse:
    overlaps = stages_in_background(given["async_stager"])
    ended: Future[Any]
    try:
        with arguments.dcp_errors():
            state, location, options = _translate(given)
            # Those of our other interfaces, which only this thread may finalize.
            finalize_saves_to(location, None, options["process_group"])
            staged, ended = runtime.part(UnattendedSaves).save(
                state,
                location,
                options | {"overlap_staging": overlaps},
                _outcome,
                persistent=given["async_checkpointer_type"] is AsyncCheckpointerType.PROCESS,
            )
    except (CheckpointStorageError, CheckpointTimeoutError) as error:
        log.error("The save could not start: %s", error)
        staged, ended = RunningFuture(), RunningFuture()
        staged.set_result(None)
        ended.set_exception(error)
    return state_dict_saver.AsyncSaveResponse(staged, ended) if overlaps else ended


def _outcome(job: SaveJob, wait: Callable[[], None]) -> Metadata:
    with arguments.dcp_errors():
        wait()
    return LazyMetadata(job)


def _beyond_us(given: Mapping[str, Any]) -> dict[str, bool]:
    """By argument, whether it asks for something that only stock DCP does."""
    writer = given["storage_writer"]
    is_ours = arguments.uses_plain_files(writer, FileSystemWriter)
    if is_ours and writer is not None:
        layout = getattr(writer, "serialization_format", None)
        is_ours = writer.single_file_per_rank and not writer.transforms.extensions
        is_ours &= layout is None or layout.name == "TORCH_SAVE"
    stagers = staging.BlockingAsyncStager, getattr(staging, "DefaultStager", type(None))
    return {
        "storage_writer": not is_ours,
        "planner": not arguments.flattens(given["planner"], DefaultSavePlanner),
        "async_stager": not arguments.is_ordinary(given.get("async_stager"), *stagers),
        "use_collectives": not given["use_collectives"],
    }


def _translate(given: Mapping[str, Any]) -> tuple[dict[Any, Any], Any, dict[str, Any]]:
    """The state, the location and the options for our own `save`."""
    writer, planner, state = given["storage_writer"], given["planner"], given["state_dict"]
    location = arguments.location_of(given["checkpoint_id"], writer)
    group = arguments.torch_group(given["process_group"], given["no_dist"])
    is_part = dist.is_initialized() and (
        not isinstance(group, dist.ProcessGroup) or group.size() < dist.get_world_size()
    )
    options = arguments.rank_options(group) | {"overwrite": writer is None or writer.overwrite}

    def describe() -> dict[Any, Any]:
        arguments.check_is_dict(state)
        options["strategy"] = strategy = DcpSaveStrategy(**_tuning(writer, planner))
        plain = {k: v.state_dict() if arguments.is_stateful(v) else v for k, v in state.items()}
        return dict(map_entries(plain, torch.Tensor, partial(_stored, strategy.paths, is_part)))

    return arguments.or_failure(describe), location, options


def _tuning(writer: Any, planner: Any) -> dict[str, Any]:
    tuning: dict[str, Any] = {}
    if planner is not None:
        tuning["spread_replicas"] = not planner.dedup_save_to_lowest_rank
    if writer is not None and writer.thread_count != 1:  # DCP's default leaves the choice to us.
        tuning["thread_count"] = writer.thread_count
    if writer is not None and writer.per_thread_copy_ahead:
        tuning["per_thread_copy_ahead"] = writer.per_thread_copy_ahead
    return tuning


def _stored(paths: dict[str, DcpPath], is_part: bool, entry: Entry) -> Any:
    """What the engine is to see in the entry's place."""
    key, value = entry.key, entry.value
    if type(value) in ATOMS:
        return value
    if type(value) in PLAIN_TYPES:
        paths[key] = entry.path
        return InferredShard.of(key, value, tuple(value.shape), (0,) * value.ndim, 0, Copies.FIRST)
    if is_keyed(value):
        paths[key] = entry.path
        leaves = _leaves(key, value)
        for leaf in leaves if is_part else ():  # With HSDP, any one group of shards may save.
            leaf.replica_id, leaf.copies = 0, Copies.FIRST
        return leaves[0] if len(leaves) == 1 else leaves or LocalNonpersistentObject(None)
    if kinds_in(value) - {Kind.PLAIN, Kind.BARE}:
        raise CheckpointingException(
            f"Cannot save {key!r}: DCP would pickle this {type(value).__name__} whole. Put "
            "stateful objects at the top level or pass their state_dict(), and keep sharded "
            "tensors in dicts and lists. Our own classes are for dist_ckpt.save"
        )
    return value


def _leaves(key: str, tensor: Any) -> list[InferredShard]:
    if type(local := local_part(tensor)) not in PLAIN_TYPES:
        if (own := own_shards(key, tensor)) is not None:
            return own
        if is_composite(local):
            raise CheckpointingException(f"{key!r} is quantized, and {arguments.NEEDS_STOCK}")
    return place(key, tensor, Copies.FIRST).leaves(key)
