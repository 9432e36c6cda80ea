"""The whole public API, under the name that Megatron-Core gives its own."""

from .adapters.loaders import resize_loader
from .adapters.per_rank import PerRank, RandomState
from .api.load import load
from .api.local import (
    check_is_distributed_checkpoint,
    load_common_state_dict,
    load_content_metadata,
    load_plain_tensors,
    load_sharded_metadata,
    load_tensors_metadata,
    validate_against_checkpoint,
    validate_sharding_integrity,
)
from .api.megatron_names import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
    ShardedBase,
    ShardedStateDict,
    dict_list_map_inplace,
    dict_list_map_outplace,
    extract_matching_values,
    get_default_load_sharded_strategy,
    get_default_save_sharded_strategy,
    nested_values,
    parse_strict_flag,
)
from .api.opened import OpenCheckpoint, StoredFile, open_checkpoint
from .api.queue import AsyncCallsQueue
from .api.removal import remove_sharded_tensors
from .api.request import AsyncRequest
from .api.save import save
from .api.writer import AsyncSaveHandle, FileSystemAsyncWriter, async_save
from .errors import (
    CheckpointCorruptError,
    CheckpointExistsError,
    CheckpointingException,
    CheckpointLayoutError,
    CheckpointNotFoundError,
    CheckpointStorageError,
    CheckpointTimeoutError,
    CheckpointWarning,
)
from .geometry import Box
from .planning.layout import TensorInfo
from .planning.matching import StrictHandling
from .plugins.reading import (
    CheckpointReader,
    ForeignReader,
    LoadShardedStrategy,
    ObjectRead,
    ReadJob,
)
from .plugins.registry import StrategyAction, get_default_strategy, register_default_strategy
from .plugins.tensor_read import TensorRead
from .plugins.writing import Chunk, SaveShardedStrategy, SaveSummary, TensorChunk, WriteJob
from .reporting import CheckpointStats
from .serialization.placeholder import Placeholder
from .state.leaves import (
    LocalNonpersistentObject,
    ReplicaId,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    StateDict,
    StreamedTensor,
    is_main_replica,
)
from .state.optimizer import (
    get_optim_param_to_id_map,
    get_param_id_to_sharded_param_map,
    make_sharded_optimizer_tensor,
    optim_state_to_sharding_state,
)
from .state.prefixes import (
    add_prefix_for_sharding,
    apply_prefix_mapping,
    replace_prefix_for_sharding,
)
from .storage.location import open_store
from .storage.store import Store
from .training.manager import CheckpointManager
from .training.retention import Retention
from .training.run_folder import RunFolder
from .training.steps import SavedStep
from .training.triggers import Preempted

__all__ = [
    "AsyncCallsQueue",
    "AsyncRequest",
    "AsyncSaveHandle",
    "Box",
    "CheckpointCorruptError",
    "CheckpointExistsError",
    "CheckpointLayoutError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointReader",
    "CheckpointStats",
    "CheckpointStorageError",
    "CheckpointTimeoutError",
    "CheckpointWarning",
    "CheckpointingException",
    "Chunk",
    "FileSystemAsyncWriter",
    "ForeignReader",
    "FullyParallelLoadStrategyWrapper",
    "FullyParallelSaveStrategyWrapper",
    "LoadShardedStrategy",
    "LocalNonpersistentObject",
    "ObjectRead",
    "OpenCheckpoint",
    "PerRank",
    "Placeholder",
    "Preempted",
    "RandomState",
    "ReadJob",
    "ReplicaId",
    "Retention",
    "RunFolder",
    "SaveShardedStrategy",
    "SaveSummary",
    "SavedStep",
    "ShardedBase",
    "ShardedObject",
    "ShardedStateDict",
    "ShardedTensor",
    "ShardedTensorFactory",
    "StateDict",
    "Store",
    "StoredFile",
    "StrategyAction",
    "StreamedTensor",
    "StrictHandling",
    "TensorChunk",
    "TensorInfo",
    "TensorRead",
    "WriteJob",
    "add_prefix_for_sharding",
    "apply_prefix_mapping",
    "async_save",
    "check_is_distributed_checkpoint",
    "dict_list_map_inplace",
    "dict_list_map_outplace",
    "extract_matching_values",
    "get_default_load_sharded_strategy",
    "get_default_save_sharded_strategy",
    "get_default_strategy",
    "get_optim_param_to_id_map",
    "get_param_id_to_sharded_param_map",
    "is_main_replica",
    "load",
    "load_common_state_dict",
    "load_content_metadata",
    "load_plain_tensors",
    "load_sharded_metadata",
    "load_tensors_metadata",
    "make_sharded_optimizer_tensor",
    "nested_values",
    "open_checkpoint",
    "open_store",
    "optim_state_to_sharding_state",
    "parse_strict_flag",
    "register_default_strategy",
    "remove_sharded_tensors",
    "replace_prefix_for_sharding",
    "resize_loader",
    "save",
    "validate_against_checkpoint",
    "validate_sharding_integrity",
]
