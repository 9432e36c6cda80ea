"""The way from a checkpoint to its arrays, for other Zarr libraries."""

from __future__ import annotations

from dist_ckpt.plugins.toolkit import (
    CheckpointingException,
    Location,
    StorageOptions,
)


def array_paths(
    checkpoint_dir: Location, *, storage_options: StorageOptions = None
) -> dict[str, str]:
    """The path or URL of each tensor's array, by key. It holds until the next save there."""
    # Imported late: they need torch, which a process that only writes does not.
    from dist_ckpt import open_checkpoint

    from .megatron import MegatronZarrReader
    from .reader import ZarrReader

    checkpoint = open_checkpoint(checkpoint_dir, storage_options=storage_options)
    if not isinstance(checkpoint._reader, ZarrReader | MegatronZarrReader):
        raise CheckpointingException(
            f"{checkpoint.store.path()} is a {checkpoint.backend} checkpoint, which has "
            "no Zarr arrays; convert it to zarr first"
        )
    return checkpoint._reader.array_paths()
