"""Writes a sharded transformers model as a model folder.

A safetensors file holds whole tensors, and each is written by one rank. What that rank does not
hold, all ranks first save as a hidden checkpoint, from which it reads piece by piece. So no
weights travel between ranks, and no two hosts write to one file.
"""

from __future__ import annotations

import copy
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import CONFIG_NAME
from transformers.utils.hub import convert_file_size_to_int

# In a checkout, mypy knows that package only as `strategies`.
from dist_ckpt.strategies.safetensors import model_folder, writer  # type: ignore[import-not-found]

from ..adapters.modules import without_wrapper_attributes
from ..adapters.placed import place
from ..api.opened import open_checkpoint
from ..api.save import save
from ..clock import DEFAULT_TIMEOUT
from ..commit.files import DRAFT_PREFIX, draft_file
from ..commit.record import DCP_METADATA, MEGATRON_JSON
from ..distributed.rounds import CollectiveCall
from ..errors import (
    CheckpointExistsError,
    CheckpointingException,
    CheckpointLayoutError,
    abridge,
    checked_int,
)
from ..geometry import Box
from ..memory import ShardMemory, copy_values, dtype_name, stage, wait_for_devices
from ..planning.layout import Copies, TensorInfo
from ..storage.location import Location, Storage, StorageOptions
from ..storage.store import Bytes, Store
from ..storage.urls import redact_url, url_below
from ..subclasses import plain_view
from .conversion import to_files
from .models import ties_of, unwrapped, weights_of, without_fsdp_classes
from .tracing import Computer, Traced

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_PIECE_BYTES = 32 << 20
_SMALLEST_SHARE = 100_000_000  # Below this, a file for each rank is not worth having.


def save_pretrained(
    model: torch.nn.Module,
    folder: Location,
    *,
    max_shard_size: int | str = "5GB",
    process_group: ProcessGroup | None = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> None:
    """Write a folder that `from_pretrained` opens, or replace its model. All ranks must call it.

    Args:
        model: A transformers model, sharded or not.
        folder: A path or a URL. Other files there, such as a tokenizer's, stay.
        max_shard_size: The most bytes in a file, unless one tensor is larger.
        process_group, timeout, storage_options: As in `dist_ckpt.save`.
    """
    storage = Storage(storage_options, timeout)
    label, export = f"save the model {redact_url(folder)}", _Export(folder, storage)
    with ExitStack() as tidy:
        with CollectiveCall(process_group, label, timeout) as call:
            plan = call.gather_and_decide(
                "planning the model's files",
                lambda: export.describe(unwrapped(model)),
                lambda reports: export.begin(reports, max_shard_size, tidy),
            )
        # Even if it is empty, since it shows that all ranks see one folder.
        draft = url_below(export.address, plan.draft)
        save(export.leaves(plan.drafted), draft, process_group=process_group, **storage.keywords)
        with CollectiveCall(process_group, f"{label}, second part", timeout) as call:
            call.run_on_all("writing the model's files", lambda: export.write(plan, call.rank))
            call.run_on_first("publishing", lambda: export.publish(plan, tidy))


class _Report(NamedTuple):
    address: str
    tensors: dict[str, TensorInfo]  # By their keys in the files.
    whole: set[str]  # The weights of which this rank has all.


class _File(NamedTuple):
    name: str
    rank: int
    keys: list[str]


class _Plan(NamedTuple):
    files: list[_File]
    draft: str
    drafted: set[str]


class _Export:
    """One rank's part in it. `begin` and `publish` are the first rank's."""

    def __init__(self, folder: Location, storage: Storage) -> None:
        self._folder, self._storage = folder, storage

    def describe(self, model: PreTrainedModel) -> _Report:
        self._store = self._storage.open(self._folder)
        self._model, self.address = model, self._store.address()
        own, copies = weights_of(model), set(model._keys_to_ignore_on_save or ())
        for names in ties_of(model):
            # transformers ties these again. It knows of no other tie, so those stay as copies.
            copies |= {name for name in names if model.all_tied_weights_keys.get(name) in names}
        own = {name: tensor for name, tensor in own.items() if name not in copies}
        self._placed = {name: place(name, tensor, Copies.EQUAL) for name, tensor in own.items()}
        self._buffers = own.keys() - {
            without_wrapper_attributes(name)
            for name, _ in model.named_parameters(remove_duplicate=False)
        }
        if odd := [n for n, placed in self._placed.items() if plain_view(placed.local) is None]:
            raise CheckpointLayoutError(
                f"safetensors cannot hold the tensor subclasses {abridge(odd)}; convert them first"
            )
        self._traced = to_files(model, own)
        self._infos = {
            key: TensorInfo(dtype_name(traced.dtype), tuple(traced.shape))
            for key, traced in self._traced.items()
        }
        if refused := [key for key, info in self._infos.items() if not writer.can_hold(key, info)]:
            raise CheckpointLayoutError(f"safetensors cannot hold {abridge(refused)}")
        wait_for_devices(placed.local for placed in self._placed.values())
        whole = {name for name, placed in self._placed.items() if placed.is_whole}
        return _Report(self._store.path(), self._infos, whole)

    def begin(self, reports: list[_Report], max_shard_size: int | str, tidy: ExitStack) -> _Plan:
        for rank, report in enumerate(reports):
            if report.address != reports[0].address:
                raise CheckpointingException(f"Ranks 0 and {rank} passed different folders")
            if report.tensors != self._infos:
                raise CheckpointLayoutError(
                    f"Ranks 0 and {rank} have different weights, as the stages of a pipeline do; "
                    "save a checkpoint, and use `dist-ckpt export`"
                )
        limit = checked_int("max_shard_size", convert_file_size_to_int(max_shard_size))
        sizes = {key: traced.nbytes for key, traced in self._traced.items()}
        share = max(_SMALLEST_SHARE, sum(sizes.values()) / len(reports))
        groups, store = writer.divide(sizes, limit, share), self._store
        self._configs = config_files(self._model)
        if any(store.size(name) is not None for name in (DCP_METADATA, MEGATRON_JSON)):
            raise CheckpointExistsError(
                f"{store.path()} holds a checkpoint, which would hide the model; choose another "
                "folder"
            )
        model_folder.clear(store)
        names, files, drafted = model_folder.shard_names(store, len(groups)), [], set()
        self._replacement = model_folder.Replacement(store, names, tidy)
        for number, (name, keys) in enumerate(zip(names, groups, strict=True)):
            rank = number % len(reports)
            files.append(_File(name, rank, keys))
            needed = set().union(*(self._traced[key].inputs for key in keys))
            # Buffers may differ between replicas, and the first rank's count.
            drafted |= needed - (reports[rank].whole - (self._buffers if rank else set()))
        return _Plan(files, f"{DRAFT_PREFIX}{uuid.uuid4().hex[:12]}-", drafted)

    def leaves(self, names: set[str]) -> dict[str, Any]:
        copies = dict.fromkeys(names, Copies.EQUAL) | dict.fromkeys(self._buffers, Copies.FIRST)
        return {
            name: placed._replace(copies=copies[name]).leaves(name)
            for name, placed in self._placed.items()
            if name in names
        }

    def write(self, plan: _Plan, rank: int) -> None:
        self._drafted = plan.drafted
        self._draft = open_checkpoint(url_below(self.address, plan.draft), **self._storage.keywords)
        for name, _, keys in (file for file in plan.files if file.rank == rank):
            tensors = {key: self._infos[key] for key in keys}
            publish = partial(writer.publish_tensors, self._store, name, tensors, self._bytes, {})
            self._store.run(publish)

    def publish(self, plan: _Plan, tidy: ExitStack) -> None:
        """The index switches the weights. A config never stands beside weights of another model."""
        store = self._store
        weight_map = {key: file.name for file in plan.files for key in file.keys}
        total_size = sum(traced.nbytes for traced in self._traced.values())
        changed = [name for name, data in self._configs.items() if not holds(store, name, data)]
        changed.sort(key=lambda name: name == CONFIG_NAME)
        with ExitStack() as drafts:
            ready = [
                drafts.enter_context(draft_file(store, name, self._configs[name]))
                for name in changed
            ]
            if CONFIG_NAME in changed:
                store.delete_file(CONFIG_NAME)
            self._replacement.publish_index(weight_map, total_size)
            for publish in ready:
                publish()
        tidy.close()

    def _bytes(self, keys: list[str]) -> Iterator[Bytes]:
        compute = Computer(self._read_whole)
        for key in keys:
            traced, whole = self._traced[key], Box.whole(self._infos[key].shape)
            if not whole.volume:
                continue
            if traced.parts is None:
                yield from ShardMemory(compute(traced), whole).staged(whole, _PIECE_BYTES)
            else:
                yield from stage(partial(self._copy, traced), traced.dtype, whole, _PIECE_BYTES)

    def _copy(self, traced: Traced, region: Box, out: torch.Tensor) -> None:
        for part in traced.parts_within(region):
            view = part.as_input(out, region)
            self._read(part.key, Box(part.start, tuple(view.shape)), view)

    def _read_whole(self, name: str) -> torch.Tensor:
        placed = self._placed[name]
        values = torch.empty(placed.shape, dtype=placed.local.dtype, device="cpu")
        self._read(name, Box.whole(placed.shape), values)
        return values

    def _read(self, name: str, box: Box, out: torch.Tensor) -> None:
        if name in self._drafted:
            self._draft.read_tensor(name, box, out)
        else:
            placed = self._placed[name]
            copy_values(out, ShardMemory(placed.local, Box.whole(placed.shape)).view(box))


def config_files(model: PreTrainedModel) -> dict[str, bytes]:
    """What transformers writes beside the weights."""
    config = copy.deepcopy(model.config)
    with without_fsdp_classes(model), tempfile.TemporaryDirectory() as folder:
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, folder, config=cast(Any, config))
        config.save_pretrained(folder)
        if model.can_generate() and model.generation_config:
            model.generation_config.save_pretrained(folder)
        return files_in(folder)


def files_in(folder: str) -> dict[str, bytes]:
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def holds(store: Store, name: str, data: bytes) -> bool:
    return store.size(name) == len(data) and store.read_bytes(name) == data
