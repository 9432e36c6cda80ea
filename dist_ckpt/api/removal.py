"""Removes keys from a checkpoint by saving what remains in its place."""

from __future__ import annotations

from functools import partial

import torch

from ..background.pending import pending
from ..commit.record import COMMON_PT, INTEGRITY
from ..distributed.groups import ALONE
from ..errors import CheckpointingException
from ..geometry import Box
from ..loading.discover import open_checkpoint
from ..memory import ShardMemory, dtype_named
from ..plugins.reading import DEFAULT_MEMORY_BUDGET, ForeignReader, ObjectRead, ReadJob
from ..plugins.registry import resolve_save_strategy
from ..plugins.tensor_read import TensorRead
from ..reporting import issue_warnings
from ..serialization.decoding import Decoder
from ..serialization.encoding import StoredObject
from ..serialization.manifest import require_manifest
from ..state.leaves import StreamedTensor
from ..state.notes import without_keys
from ..storage.location import Location, StorageOptions, open_store
from ..storage.urls import url_below
from .arguments import finalize_saves_to
from .rewrite import rewrite


def remove_sharded_tensors(
    checkpoint_dir: Location, key_prefix: str, *, storage_options: StorageOptions = None
) -> None:
    """Atomically drop the tensors and objects whose keys begin with `key_prefix`.

    The rest is copied, piece by piece, so it needs room for that copy until it ends.
    """
    store = open_store(checkpoint_dir, storage_options)
    finalize_saves_to(checkpoint_dir, storage_options, ALONE)
    if pending().at(store.path()):
        raise CheckpointingException(
            f"A save to {store.path()} is pending, and this rank cannot finalize it alone; "
            "finalize it on all ranks first"
        )
    checkpoint = open_checkpoint(store)
    if folder := checkpoint.located.folder:
        inner = url_below(store.address(), folder)
        remove_sharded_tensors(inner, key_prefix, storage_options=storage_options)
        return
    reader = checkpoint.reader
    if isinstance(reader, ForeignReader) and not reader.can_be_rewritten():
        raise CheckpointingException(
            f"{store.path()} is neither ours nor Megatron's torch_dist, and rewriting would "
            "change how its writer reads it; load it and save what you need to another directory"
        )
    tensors = {key: info for key, info in reader.tensors.items() if not key.startswith(key_prefix)}
    objects = [ObjectRead(key) for key in reader.object_keys if not key.startswith(key_prefix)]
    if (len(tensors), len(objects)) == (len(reader.tensors), len(reader.object_keys)):
        message = f"No key in {store.path()} begins with {key_prefix!r}; nothing was removed"
        issue_warnings([message])
        return

    def fill(key: str, index: int, chunk: Box, part: Box, out: torch.Tensor) -> None:
        read = TensorRead(key, index, chunk, part, out.dtype, ShardMemory(out, part))
        store.run(partial(reader.read, ReadJob([read], [], True, DEFAULT_MEMORY_BUDGET)))
        read.check_filled()

    if has_manifest := store.size(INTEGRITY) is not None:
        store.run(partial(require_manifest, store))  # The new one must not vouch for damage.
    store.run(partial(reader.read, ReadJob([], objects, True, DEFAULT_MEMORY_BUDGET)))
    record = checkpoint.located.record
    # Megatron's own have no such file from 0.19 on.
    as_item = bool(record.common_item) if record else store.size(COMMON_PT) is None
    rewrite(
        checkpoint_dir,
        resolve_save_strategy(checkpoint.located.format.backend),
        tensors=(
            StreamedTensor(key, dtype_named(dtype), shape, chunk, partial(fill, key, index, chunk))
            for key, (dtype, shape) in tensors.items()
            for index, chunk in enumerate(reader.chunks(key) or [Box.whole(shape)])
        ),
        objects={read.key: StoredObject(read.take()) for read in objects},
        common=store.run(partial(checkpoint.read_common, Decoder(verify=True))),
        notes=without_keys(checkpoint.notes, key_prefix),
        common_as_item=as_item,
        verify_integrity=has_manifest,
        metrics=record.metrics if record else None,
        validate_access_integrity=False,  # What was saved with gaps keeps them.
        process_group=ALONE,
        storage_options=storage_options,
    )
