"""What one rank brings to a save. It refers to the caller's tensors, and copies none."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from ..adapters.dispatch import SaveAdapters
from ..adapters.recording import Recording, Revisions, check_distinct_keys
from ..commit.record import OWNER_MEMBER
from ..device.downloads import CudaBytes
from ..errors import CheckpointingException, CheckpointLayoutError
from ..geometry import Box
from ..memory import ShardMemory, dtype_name, raw_memory, stage
from ..planning.layout import OBJECT, ShardSpec, TensorInfo
from ..planning.writers import Assignment
from ..plugins.writing import Chunk, Content, TensorChunk
from ..runtime import runtime
from ..serialization.encoding import (
    Encoded,
    MemberData,
    StoredObject,
    TensorBytes,
    encode,
    encode_as_loaded,
)
from ..serialization.fingerprint import digest, fingerprint
from ..serialization.packing import Members
from ..state.kinds import Kind, Path, entries, key_of, kind_of
from ..state.leaves import StateDict, StreamedTensor
from ..state.notes import CONTENT_METADATA, NOTES, Notes
from ..state.shards import LocalShards
from ..state.tree import StateTree
from ..subclasses import PLAIN_TYPES, check_reachable, plain_view
from .finite import FiniteCheck

_DEEPEST = 16  # A plain value may contain itself.

_info = lru_cache(maxsize=4096)(TensorInfo)  # Most tensors share theirs with many others.


class TensorPart(NamedTuple):
    spec: ShardSpec
    shard: ShardMemory
    box: Box


class LocalState:
    """The constructor raises for anything that cannot be saved."""

    def __init__(
        self,
        state: Mapping[Any, Any],
        content_metadata: Mapping[Any, Any] | None,
        *,
        rank: int,
        size: int,
        replicas_may_write: bool,
        keep_placeholders: bool = False,
        blocking_copies: bool = False,
        revisions: Revisions | None = None,
    ) -> None:
        self.recording = Recording(revisions or Revisions())
        self._tree = tree = StateTree(state, SaveAdapters(state, rank, size, self.recording))
        self._keep_placeholders, self._blocking_copies = keep_placeholders, blocking_copies
        self._shards = LocalShards(tree.leaves)
        self.layout, self.flat_cells = self._shards.layout, self._shards.flat_cells
        self.tensors: list[torch.Tensor] = []
        self.streamed: dict[int, StreamedTensor] = {}
        self._objects: dict[int, Encoded | StoredObject] = {}

        reachable: set[type] = set(PLAIN_TYPES)
        leaves = map(tree.leaves.__getitem__, self._shards.leaf_at)
        for position, (spec, leaf) in enumerate(zip(self.layout, leaves, strict=True)):
            data = leaf.data
            if spec.dtype == OBJECT:
                if type(data) is StoredObject:
                    self._objects[position] = data
                elif spec.is_main or replicas_may_write:
                    what = f"the object {spec.key!r}"
                    self._objects[position] = self._encode(data, what, listed=True)
            elif isinstance(leaf, StreamedTensor):
                self.streamed[position] = leaf
            elif spec.box is not None:
                if data is None or data.is_meta:
                    raise CheckpointLayoutError(f"ShardedTensor {spec.key!r} has no data to save")
                if type(data) not in reachable and plain_view(data) is None:
                    check_reachable(spec.key, data)
                    reachable.add(type(data))
                self.tensors.append(data)
        check_distinct_keys(self._shards)
        self.common = _with_content_metadata(tree.common(), content_metadata)
        if NOTES in self.common:  # Those of the checkpoint that is being converted.
            self.common = copy.copy(self.common)
            self._add_notes(self.common.pop(NOTES))
        self._encoded_common: Encoded | None = None
        self._notes: dict[str, bytes] = {}
        if rank == 0:
            self.adopt(self.common, {})

    def containers(self) -> set[Path]:
        return self._tree.containers()

    def adopt(self, common: StateDict, notes: Notes) -> None:
        """On the first rank: store this common state, and these notes too."""
        self._add_notes(notes)
        self._stored_common, self._encoded_common = common, self._encode(common, "state")
        notes = {section: own for section, own in self.recording.notes.items() if own}
        self._notes = {NOTES: b"".join(self._encode(notes, "the notes").archive())} if notes else {}
        self.tensors += self._encoded_common.staged_tensors()

    def tensor_parts(self, assignments: Sequence[Assignment]) -> Iterator[TensorPart]:
        for position, box in assignments:
            spec = self.layout[position]
            if spec.dtype != OBJECT and position not in self.streamed:
                data = self._shards.leaf(position).data
                yield TensorPart(spec, self._shards.memory(position, data, spec.box or box), box)

    def on_cuda(self) -> bytes:
        """For each position, whether its data is on a CUDA device. Empty if none is."""
        if not any(tensor.is_cuda for tensor in self.tensors):
            return b""
        data = [leaf.data for leaf in self._shards.leaves]
        by_leaf = [isinstance(own, torch.Tensor) and own.is_cuda for own in data]
        return bytes(map(by_leaf.__getitem__, self._shards.leaf_at))

    def whole_data(self, assignments: Iterable[Assignment]) -> list[torch.Tensor | None]:
        return self._shards.whole_data(assignments)

    def tensor_chunks(self, assignments: Sequence[Assignment]) -> list[TensorChunk]:
        chunks = []
        with runtime.pausing_collector(self._shards.are_plain):
            for write, whole in zip(assignments, self.whole_data(assignments), strict=True):
                spec = self.layout[write.position]
                if spec.dtype != OBJECT:
                    nbytes, info = write.box.volume * spec.itemsize, _info(spec.dtype, spec.shape)
                    memory = None if whole is None else raw_memory(whole)
                    content = (
                        (memory,) if memory and len(memory) == nbytes else self._content(write)
                    )
                    chunks.append(TensorChunk(spec.key, nbytes, content, info, write.box))
        return chunks

    def object_chunks(self, assignments: Sequence[Assignment]) -> list[Chunk]:
        archives = {
            self.layout[position].object_name: self._objects[position].archive()
            for position, _ in assignments
            if position in self._objects
        }
        return [Chunk(name, sum(map(len, archive)), archive) for name, archive in archives.items()]

    def common_members(self, folder: str) -> dict[str, MemberData]:
        """OWNER_MEMBER must stay the first: `common_name` looks for it in the file's head."""
        encoded = self._encoded_common
        return encoded.members({OWNER_MEMBER: folder.encode()} | self._notes) if encoded else {}

    def streamed_members(self, folder: str) -> Members:
        """`common_members` for a save that takes no snapshot."""
        return {
            name: CudaBytes(data.tensor)
            if isinstance(data, TensorBytes) and data.tensor.is_cuda and not self._blocking_copies
            else data
            for name, data in self.common_members(folder).items()
        }

    def finite_check(self) -> FiniteCheck:
        """Of what has a key and is no buffer, and of plain tensors that are clearly trained."""
        plain = {}
        if (encoded := self._encoded_common) and encoded.storages:
            keys = {own.data_ptr(): key_of(path) for path, own in _trained(self._stored_common, ())}
            plain = {
                name: (keys[data.tensor.data_ptr()], dtype_name(data.tensor.dtype))
                for name, data in encoded.members().items()
                if isinstance(data, TensorBytes) and data.nbytes and data.tensor.data_ptr() in keys
            }
        return FiniteCheck(self.recording.buffers, plain)

    def digests(self, assignments: Sequence[Assignment]) -> list[tuple[str, Box, bytes]]:
        tensors = self.tensor_chunks(assignments)
        return [(chunk.key, chunk.box, digest(chunk.pieces())) for chunk in tensors] + [
            (self.layout[position].key, box, fingerprint(self._shards.leaf(position).data))
            for position, box in assignments
            if self.layout[position].dtype == OBJECT
        ]

    def _content(self, write: Assignment) -> Content:
        """Of a chunk that is not simply all of a tensor's memory."""
        if leaf := self.streamed.get(write.position):
            return partial(stage, leaf.fill, leaf.dtype, write.box)
        [(_, shard, box)] = self.tensor_parts([write])
        if (memory := shard.memory(box)) is not None:
            return (memory,)
        if not self._blocking_copies and (view := shard.on_cuda(box)) is not None:
            return CudaBytes(view)
        return partial(shard.staged, box)

    def _add_notes(self, notes: Notes) -> None:
        for section, own in notes.items():
            self.recording.notes[section].update(own)

    def _encode(self, value: Any, what: str, *, listed: bool = False) -> Encoded:
        if self._keep_placeholders:
            return encode_as_loaded([value] if listed else value)
        return encode(value, what, listed=listed)


def _trained(value: Any, path: Path, is_state: bool = False) -> Iterator[tuple[Path, torch.Tensor]]:
    """Parameters, and the tensors in an optimizer's state dict."""
    if isinstance(value, torch.nn.Parameter) or (is_state and isinstance(value, torch.Tensor)):
        yield path, value
    elif kind_of(value) is Kind.CONTAINER and len(path) < _DEEPEST:
        is_optimizers = isinstance(value, dict) and "param_groups" in value
        for key, inner in entries(value):
            if isinstance(inner, torch.Tensor | dict | list | tuple):
                yield from _trained(
                    inner, (*path, key), is_state or (is_optimizers and key == "state")
                )


def _with_content_metadata(common: StateDict, metadata: Mapping[Any, Any] | None) -> StateDict:
    if metadata is None:
        return common
    if not isinstance(metadata, Mapping):
        raise CheckpointingException(f"content_metadata must be a dict, not {metadata!r}")
    # Megatron-LM passes a process group under this name, for Megatron-Core to drop.
    stored = {key: value for key, value in metadata.items() if key != "dp_cp_group"}
    return common | {CONTENT_METADATA: stored}
