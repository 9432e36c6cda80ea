"""The part of the toolkit that needs torch."""

# mypy: implicit-reexport
# ruff: noqa: F401

from ..compat import rebuild_tensor_v2, rebuild_tensor_v3
from ..memory import allocate, dtype_name, dtype_named
from ..serialization.allowlist import STORAGE_TYPES, SUBCLASS_BUILDER
from ..serialization.decoding import Decoder, unpickle, unpickle_skeleton
from ..serialization.encoding import RestoringPickler, encode_as_loaded
from ..serialization.fingerprint import fingerprints_by_key
from ..serialization.inert import Record, unpickle_inert
from ..serialization.nesting import (
    Path,
    as_dict,
    find_values,
    placeholders_within,
    storages_within,
    without_tensors,
)
from ..serialization.references import StorageRef, TensorRef
from ..state.notes import CONTENT_METADATA
from .blobs import Blob, BlobReader, Wanted, fill_from_memory
from .tensor_read import TensorRead
from .views import View
