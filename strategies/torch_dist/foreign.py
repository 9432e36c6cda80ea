"""Reads the torch_dist checkpoints that Megatron-Core and PyTorch DCP write."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dist_ckpt.plugins.toolkit import (
    COMMON_ITEM,
    COMMON_PT,
    DCP_METADATA,
    DEFAULT_MEMORY_BUDGET,
    INTEGRITY,
    MAX_LIST_GAPS,
    MAX_PICKLE_BYTES,
    MEGATRON_JSON,
    OWNER_MEMBER,
    Archive,
    BlobReader,
    Box,
    CheckpointCorruptError,
    Decoder,
    ForeignReader,
    ReadJob,
    Store,
    TensorRead,
    View,
    Wanted,
    abridge,
    check_manifest,
    digest,
    dtype_named,
    fill_from_memory,
    name_ranks,
    open_range,
    parse_object_name,
    parsing,
    read_limited,
    row_major_strides,
)

from .dcp_metadata import DcpMetadata, ForeignChunk, parse_metadata
from .items import ItemReader, TensorItem, Values

_RANKS_FILE = re.compile(r"__(\d+)(?:(\.metadata)|_\d+\.distcp)")


class DcpReader(ForeignReader):
    def __init__(self, store: Store, thread_count: int, rank: int | None = None) -> None:
        """If each rank saved by itself, the values of `rank` count before those of the lowest."""
        self._store = store
        self._blobs = BlobReader(store, thread_count)
        self._items = ItemReader(store, self._blobs)
        self._metadata_files = _metadata_files(store)
        self._outline = outline = _read_metadata(store, self._metadata_files, rank)
        self._boxes = {key: [c.box for c in chunks] for key, chunks in outline.chunks.items()}
        names = [name for name in outline.byte_items if name != COMMON_ITEM]
        items = (
            (key, chunk.place, chunk.item, dtype_named(outline.tensors[key].dtype))
            for key, chunks in outline.chunks.items()
            for chunk in chunks
        )
        job = ReadJob([], [], True, DEFAULT_MEMORY_BUDGET)
        self.unsupported = self._items.find_unsupported(items, job)
        for key in self.unsupported:
            del outline.tensors[key], outline.chunks[key]
        super().__init__(outline.tensors, dict.fromkeys(filter(parse_object_name, names)))
        self._is_marked = store.size(MEGATRON_JSON) is not None
        if not self._is_marked:  # Megatron's paths are only its keys.
            self.key_paths = {k: path for k, path in outline.paths.items() if k in outline.tensors}

    def chunks(self, key: str) -> Sequence[Box]:
        return self._boxes[key]

    def files(self) -> Mapping[str, int]:
        optional = [
            n for n in (COMMON_PT, MEGATRON_JSON, INTEGRITY) if self._store.size(n) is not None
        ]
        if self._is_marked and COMMON_ITEM not in self._outline.byte_items:
            optional.append(COMMON_PT)
        return {**dict.fromkeys([*self._metadata_files, *optional], 0), **self._outline.files}

    def can_be_rewritten(self) -> bool:
        is_megatrons = self._has_own_common_file() or COMMON_ITEM in self._outline.byte_items
        return is_megatrons and self._is_marked

    def data_files(self) -> Collection[str]:
        data = (name for name in self._outline.files if name.endswith(".distcp"))
        return [*(name for name in data if "/" not in name), INTEGRITY]

    def read(self, job: ReadJob) -> None:
        by_item: dict[TensorItem, list[tuple[ForeignChunk, TensorRead]]] = defaultdict(list)
        for read in job.tensors:
            chunk = self._outline.chunks[read.key][read.chunk_index]
            by_item[TensorItem(read.key, chunk.place, *chunk.item, read.dtype)].append(
                (chunk, read)
            )
        wanted: list[Wanted] = []

        def use(item: TensorItem, values: Values) -> None:
            for chunk, read in by_item[item]:
                if values.data is None:
                    wanted.append((values.blob, _view_of(chunk, values.view), read))
                else:
                    fill_from_memory(values.data, _view_of(chunk, values.view), read)

        self._items.find(by_item, job, use)
        self._blobs.read(wanted, job)
        places = [(read.key, self._outline.byte_items[read.key]) for read in job.objects]
        archives = self._items.read_bytes(places, job)
        for wanted_object, (_, place), archive in zip(job.objects, places, archives, strict=True):
            wanted_object.fill(archive, self._store.path(place.file))

    def read_common(self, decoder: Decoder) -> dict[Any, Any]:
        common: Any = {}
        items = self._outline.byte_items
        if self._has_own_common_file():
            common = decoder.decode(open_range(self._store, COMMON_PT), self._store.path(COMMON_PT))
        elif COMMON_ITEM in items:
            with parsing(self._items.describe(COMMON_ITEM, items[COMMON_ITEM])):
                [[common]] = self._decode_items([COMMON_ITEM], decoder)
        elif self._is_marked and self._store.size(COMMON_PT) is None:
            raise CheckpointCorruptError(f"{self._store.path(COMMON_PT)} is missing")
        plain = [key for key in items if key not in self.object_keys and key != COMMON_ITEM]
        paths = [self._outline.paths.get(key, (key,)) for key in plain]
        with parsing(self._store.path(self._metadata_files[0])):
            _set_nested(common, zip(paths, self._decode_items(plain, decoder), strict=True))
        result: dict[Any, Any] = common
        return result

    def audit(self) -> list[str]:
        store, outline = self._store, self._outline
        self._items.check_places([*outline.byte_items.items(), *outline.copies])
        unchecked: set[str] = set()
        stored = {
            TensorItem(key, chunk.place, *chunk.item, dtype_named(outline.tensors[key].dtype))
            for key, chunks in outline.chunks.items()
            for chunk in chunks
        }

        def use(item: TensorItem, values: Values) -> None:
            # Data can have a checksum of zero by chance, but a writer leaves out all or none.
            (checked if values.blob.crc else unchecked).add(item.place.file)

        checked: set[str] = set()
        self._items.find(stored, ReadJob([], [], True, DEFAULT_MEMORY_BUDGET), use)
        if store.size(INTEGRITY) is not None:
            notes = check_manifest(store, self.files())
        else:
            notes = [
                f"{abridge(self._metadata_files, 3)} has no checksum, as there is no {INTEGRITY}"
            ]
            if bare := sorted(unchecked - checked):
                notes.append(
                    f"{abridge(bare)} was saved without checksums, so altered values cannot be "
                    "detected"
                )
        differing = {
            repr(key): None
            for (key, copy), first in outline.copies.items()
            if digest(store, *copy[:3]) != digest(store, *first[:3])
        }
        if differing:
            notes.append(f"Ranks saved different {abridge(differing)}; the lowest rank's is read")
        return notes

    def _has_own_common_file(self) -> bool:
        """A writer that keeps no such file leaves behind that of the save which it overwrites."""
        if self._store.size(COMMON_PT) is None:
            return False
        with parsing(self._store.path(COMMON_PT)):
            archive = Archive(open_range(self._store, COMMON_PT), verify=True)
            folder = archive.read(OWNER_MEMBER).decode() if OWNER_MEMBER in archive else None
        if folder is None:
            return COMMON_ITEM not in self._outline.byte_items
        if not self._outline.files:
            return self._outline.save_id == folder
        return all(name.startswith(f"{folder}/") for name in self._outline.files)

    def _decode_items(self, keys: Sequence[str], decoder: Decoder) -> Iterator[Any]:
        places = [(key, self._outline.byte_items[key]) for key in keys]
        job = ReadJob([], [], decoder.verify, DEFAULT_MEMORY_BUDGET)
        for named, archive in zip(places, self._items.read_bytes(places, job), strict=True):
            yield decoder.decode(io.BytesIO(archive), self._items.describe(*named))


def _metadata_files(store: Store) -> list[str]:
    """With `use_collectives=False` each rank describes its own chunks."""
    if store.size(DCP_METADATA) is not None:
        return [DCP_METADATA]
    matches = list(filter(None, map(_RANKS_FILE.fullmatch, store.list())))
    finished = {int(match[1]) for match in matches if match[2]}
    if not finished:
        return [DCP_METADATA]
    if absent := {*range(len(finished)), *(int(match[1]) for match in matches)} - finished:
        raise CheckpointCorruptError(
            f"{store.path()} has no __<rank>.metadata for {name_ranks(absent)}: the save never "
            "finished, or files were left out when it was copied"
        )
    return [f"__{rank}{DCP_METADATA}" for rank in sorted(finished)]


def _read_metadata(store: Store, names: Sequence[str], rank: int | None) -> DcpMetadata:
    whole, own = None, f"__{rank}{DCP_METADATA}"
    has_own = own in names
    for name in sorted(names, key=own.__ne__):
        with parsing(store.path(name)):
            part = parse_metadata(read_limited(store, name, MAX_PICKLE_BYTES))
            whole = part if whole is None else whole.merge(part, may_disagree=has_own)
    return whole or DcpMetadata()


def _view_of(chunk: ForeignChunk, item: View) -> View:
    """A flattened range is one row of its item, and holds its chunks one after another."""
    if len(chunk.box.sizes) == len(chunk.item.sizes):
        return item
    step = item.strides[-1] if item.strides else 1
    strides = tuple(stride * step for stride in row_major_strides(chunk.box.sizes))
    return item._replace(offset=item.offset + chunk.start * step, strides=strides)


def _set_nested(root: Any, entries: Iterable[tuple[Sequence[Any], Any]]) -> None:
    """DCP's paths have an int where the state dict had a list."""
    gaps = 0
    for path, value in entries:
        node = root
        for step, following in zip(path, (*path[1:], None), strict=True):
            if isinstance(node, list) and isinstance(step, int):
                if (gaps := gaps + max(0, step - len(node))) > MAX_LIST_GAPS:
                    raise ValueError(f"its lists have more than {MAX_LIST_GAPS} gaps")
                node += [None] * (step + 1 - len(node))
            if following is None:
                node[step] = value
            elif (node[step] if isinstance(node, list) else node.get(step)) is None:
                node[step] = [] if isinstance(following, int) else {}
            node = node[step]
