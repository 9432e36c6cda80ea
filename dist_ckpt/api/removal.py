"""Removes keys from a checkpoint by saving what remains in its place."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..background.pending import pending
from ..commit.record import OWNER_MEMBER, new_folder_name
from ..distributed.groups import ALONE
from ..errors import CheckpointingException
from ..geometry import Box, split_by_volume
from ..loading.discover import open_checkpoint
from ..loading.fill import DEFAULT_MEMORY_BUDGET
from ..memory import ShardMemory, allocate, dtype_named
from ..planning.writers import MAX_CHUNK_BYTES
from ..plugins.reading import CheckpointReader, ForeignReader, ObjectRead, ReadJob
from ..plugins.registry import StrategyAction, get_default_strategy
from ..plugins.tensor_read import TensorRead
from ..plugins.writing import Chunk, TensorChunk
from ..reporting import issue_warnings
from ..saving.local_state import notes_member
from ..saving.publisher import Publisher
from ..saving.rank_write import RankWrite
from ..serialization.decoding import Decoder
from ..serialization.encoding import encode_as_loaded
from ..state.notes import without_keys
from ..storage.location import Location, StorageOptions
from .arguments import finalize_saves_to
from .local import guard_location


def remove_sharded_tensors(
    checkpoint_dir: Location, key_prefix: str, *, storage_options: StorageOptions = None
) -> None:
    """Atomically drop the tensors and objects whose keys begin with `key_prefix`.

    The rest is copied, one chunk at a time, so it needs room for that copy until it ends.
    """
    guard = guard_location(checkpoint_dir, storage_options)
    finalize_saves_to(checkpoint_dir, storage_options, ALONE)
    if pending().at(guard.store.path()):
        raise CheckpointingException(
            f"A save to {guard.store.path()} is pending, and this rank cannot finalize it alone; "
            "finalize it on all ranks first"
        )
    checkpoint = open_checkpoint(guard)
    if folder := checkpoint.located.folder:
        inner = f"{guard.store.address().rstrip('/')}/{folder}"
        remove_sharded_tensors(inner, key_prefix, storage_options=storage_options)
        return
    reader = checkpoint.reader
    if isinstance(reader, ForeignReader) and not reader.can_be_rewritten():
        raise CheckpointingException(
            f"{guard.store.path()} is neither ours nor Megatron's torch_dist, and rewriting would "
            "change how its writer reads it; load it and save what you need to another directory"
        )
    tensors = {key: info for key, info in reader.tensors.items() if not key.startswith(key_prefix)}
    objects = [ObjectRead(key) for key in reader.object_keys if not key.startswith(key_prefix)]
    if (len(tensors), len(objects)) == (len(reader.tensors), len(reader.object_keys)):
        message = f"No key in {guard.store.path()} begins with {key_prefix!r}; nothing was removed"
        issue_warnings([message])
        return

    common = encode_as_loaded(guard.run(partial(checkpoint.read_common, Decoder(verify=True))))
    kept = without_keys(guard.run(lambda: checkpoint.notes), key_prefix)
    notes = notes_member(kept, encode_as_loaded)
    guard.run(partial(reader.read, ReadJob([], objects, True, DEFAULT_MEMORY_BUDGET)))
    object_chunks = [Chunk(read.key, len(data := read.take()), [data]) for read in objects]
    tensor_chunks = []
    for key, info in tensors.items():
        itemsize = dtype_named(info.dtype).itemsize
        for index, chunk in enumerate(reader.chunks(key)):
            for box in split_by_volume(chunk, MAX_CHUNK_BYTES // itemsize):
                content = partial(_read_box, reader, key, index, box)
                tensor_chunks.append(TensorChunk(key, box.volume * itemsize, content, info, box))
    strategy = get_default_strategy(StrategyAction.SAVE_SHARDED, checkpoint.located.format.backend)
    [note] = strategy.plan(tensors, [[(chunk.key, chunk.box) for chunk in tensor_chunks]])
    record = checkpoint.located.record
    folder, metrics = new_folder_name(), record.metrics if record else {}
    publisher = Publisher(guard, strategy, folder, overwrite=True, metrics=metrics)
    try:
        publisher.claim()
        members = common.members({OWNER_MEMBER: folder.encode()} | notes)
        share = RankWrite(strategy, folder, 0, tensor_chunks, object_chunks, members, note)
        publisher.prepare(tensors, [share.write(guard)])
        publisher.publish()
    finally:
        publisher.clean_up()
    issue_warnings(publisher.warnings)


def _read_box(
    reader: CheckpointReader, key: str, index: int, box: Box, copy_ahead: int
) -> Iterator[memoryview]:
    # Whole, whatever `copy_ahead` is: another library's chunk has only one checksum.
    dtype = dtype_named(reader.tensors[key].dtype)
    buffer, memory = allocate(box.volume * dtype.itemsize)
    read = TensorRead(
        key, index, reader.chunks(key)[index], box, dtype, ShardMemory(buffer.view(dtype), box)
    )
    reader.read(ReadJob([read], [], True, DEFAULT_MEMORY_BUDGET))
    read.check_filled()
    yield memory
