"""The way from a checkpoint to its arrays, for other Zarr libraries."""

from __future__ import annotations

from dist_ckpt.plugins.toolkit import CheckpointingException, Location, StorageOptions


def array_paths(
    checkpoint_dir: Location, *, storage_options: StorageOptions = None
) -> dict[str, str]:
    """The path or URL of each tensor's array, by key. It holds until the next save there."""
    # Imported late: they need torch, which a process that only writes does not.
    from dist_ckpt.plugins.toolkit import guard_location, open_checkpoint

    from .megatron import MegatronZarrReader
    from .reader import ZarrReader

    guard = guard_location(checkpoint_dir, storage_options)
    checkpoint = open_checkpoint(guard)
    if not isinstance(checkpoint.reader, ZarrReader | MegatronZarrReader):
        raise CheckpointingException(
            f"{guard.store.path()} is a {checkpoint.located.format.backend} checkpoint, which has "
            "no Zarr arrays; convert it to zarr first"
        )
    return checkpoint.reader.array_paths()
