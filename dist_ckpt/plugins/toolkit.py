"""All that a strategy takes from the core. Only the names that `dist_ckpt` exports are promised.

What needs torch is imported on first use, so that a process that only writes never loads it.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING

from .. import clock
from ..commit.files import DRAFT_PREFIX, clean_up, delete_drafts, leftover_drafts, publish_file
from ..commit.record import (
    COMMON_ITEM,
    COMMON_ITEM_FILE,
    COMMON_PT,
    DCP_METADATA,
    INDEX,
    INTEGRITY,
    MEGATRON_JSON,
    OWNER_MEMBER,
    Format,
    read_marker,
    save_folders,
)
from ..concurrency import NO_TURN, Turn, run_parallel
from ..errors import (
    CheckpointCorruptError,
    CheckpointingException,
    CheckpointLayoutError,
    CheckpointNotFoundError,
    CheckpointStorageError,
    abridge,
    checked_int,
    name_ranks,
    parsing,
)
from ..geometry import (
    Box,
    Shape,
    find_cover_fault,
    flat_range_boxes,
    flat_span,
    row_major_strides,
    within_bounds,
)
from ..planning.layout import TensorInfo, object_name, parse_object_name
from ..planning.placements import Cut, local_pieces
from ..planning.table import NO_BOX, PackedShards, ShardTable, numbering, pack_shards, unpack_box
from ..reporting import log
from ..runtime import runtime
from ..serialization.archive import HEADER_BYTES, MAGIC, PICKLE, Archive
from ..serialization.limits import (
    MAX_INFLATED_BYTES,
    MAX_JSON_BYTES,
    MAX_LIST_GAPS,
    MAX_NESTING,
    MAX_PICKLE_BYTES,
    check_chunk,
    checked_numbers,
    checked_shape,
    parse_json,
    read_limited,
)
from ..serialization.manifest import check_manifest, digest
from ..serialization.packing import (
    CRC_FOLLOWS_DATA,
    FIXED_MEMBERS,
    Members,
    Source,
    aligned_header,
    descriptor,
    directory_entry,
    end_records,
    whole_member,
)
from ..serialization.placeholder import Placeholder
from ..storage.fields import check_fields, encode_json
from ..storage.location import Location, StorageOptions
from ..storage.ranged import Extent, RangeReader, Slab
from ..storage.store import (
    Bytes,
    Checksum,
    FileRange,
    FileWriter,
    MissingFileError,
    Store,
    checked_name,
    open_range,
)
from .files import FileLoadStrategy
from .reading import (
    DEFAULT_MEMORY_BUDGET,
    CheckpointReader,
    ForeignReader,
    LoadShardedStrategy,
    ObjectRead,
    ReadJob,
    size_of,
)
from .registry import StrategyAction, register_default_strategy
from .streams import DEFLATE, PIECE_BYTES, ZSTD, Layer, open_stream, read_some, skip
from .writing import (
    DEFAULT_COPY_AHEAD,
    Chunk,
    EarlierSave,
    SaveShardedStrategy,
    SaveSummary,
    TensorChunk,
    WriteJob,
    in_turn,
)

if TYPE_CHECKING:
    from .torch_toolkit import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_"):  # Such as `__path__`, for which every import asks.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".torch_toolkit", __package__), name)
