"""`export` and `import`: a conversion of the source's weights, rearranged by a family's rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.distributed import ProcessGroup

from dist_ckpt import Box, CheckpointExistsError, CheckpointingException
from dist_ckpt.commit.files import delete_drafts, leftover_drafts, publish_file
from dist_ckpt.geometry import cut
from dist_ckpt.planning.writers import MAX_CHUNK_BYTES
from dist_ckpt.storage.location import Location, Storage, StorageOptions
from dist_ckpt.storage.store import Store
from dist_ckpt.storage.urls import url_below

from ..conversion import Conversion
from ..conversion_plan import ConversionPlan, float_dtype
from ..destination import Destination
from ..locations import RELEASE, TRACKER, tracked_text
from ..ranks import call_on
from ..safetensors_output import write_safetensors
from ..selection import Filter, Patterns
from ..sharded_output import write_sharded
from ..sidecars import CONFIG, MODEL_DTYPES, TOKENIZER, VERL_FOLDER, config_and_tokenizer
from ..source import DEFAULT_MEMORY, Progress, Size, Source, dtype_name, piece_size, size_argument
from ..wording import abridge
from .config import Config
from .families import read_families
from .matching import StoredModel
from .megatron import as_megatron, check_args, flags_for
from .rearranged import Move, Rearranged


@dataclass(frozen=True)
class ModelImport(Conversion):
    megatron_flags: list[str]  # With which Megatron-LM builds this model.


def export_model(
    source: Location,
    destination: Location,
    *,
    config_from: Location | None = None,
    rules: Location | None = None,
    prefix: str | None = None,
    exclude: Patterns = (),
    dtype: str | torch.dtype | None = None,
    shard_size: Size = "5GB",
    overwrite: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: Progress = None,
    process_group: ProcessGroup | None = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> Conversion:
    """Write the model in `source` as a folder that transformers' `from_pretrained` opens.

    `config_from` is a folder with the model's config.json and tokenizer; by default the source's
    own. `rules` is a TOML file of further rules. `prefix` chooses among several models in `source`.
    In a process group all ranks must call it, and share the work.
    """
    storage = Storage(storage_options, timeout)
    shard_bytes = size_argument("--shard-size", shard_size, 1)
    cast_to = None if dtype is None else float_dtype(dtype)
    if cast_to not in (None, *MODEL_DTYPES):
        names = abridge(list(map(dtype_name, MODEL_DTYPES)))
        raise CheckpointingException(f"--dtype must be one of {names}, not {dtype!r}")

    def prepare() -> tuple[StoredModel, ConversionPlan, Destination, list[str]]:
        place = Destination(destination, source, overwrite, memory, storage)
        families = read_families(rules, storage)
        opened = Source(resolved, piece_size(memory, resolved), storage)
        store, folder = _config_folder(opened, config_from, storage)
        config = Config(store, folder + CONFIG, families)
        if config_from is not None and (own := _own_config_folder(opened)) is not None:
            config.check_against(Config(opened.store, own + CONFIG, families))
        model = StoredModel(opened, config, prefix, Filter((), exclude))
        remarks = model.notes + (check_args(model) if model.is_megatron else [])
        moves = (Move(model.places[w.name], w.alone(w.name), w.shape[0]) for w in model.weights)
        weights = Rearranged(opened, moves)
        main_dtype = cast_to or _main_dtype(weights)
        files = config_and_tokenizer(store, folder, main_dtype)
        if cast_to is None:
            remarks += _dtype_notes(config.fields, main_dtype)
        if not any(map(TOKENIZER.fullmatch, files.names)):
            remarks.append(f"No tokenizer files lie beside {config.path}, so none are written")
        return model, ConversionPlan(weights, Filter((), ()), {}, cast_to, files), place, remarks

    with call_on(source, storage, process_group, "export") as (call, resolved, notes):
        model, contents, place, remarks = call.run_on_all("opening the checkpoint", prepare)
        call.run_on_first("comparing tied weights", model.check_copies)
        left_out = write_safetensors(contents, place, shard_bytes, call, progress)
        overflowed = call.gather("finishing", lambda: list(contents.overflowed))

    notes += remarks + contents.cast_notes(key for keys in overflowed for key in keys)
    count, nbytes = len(contents.keys), contents.nbytes(*contents.keys)
    return Conversion(place.path, "safetensors", count, nbytes, model.left_out() + left_out, notes)


def import_model(
    source: Location,
    destination: Location,
    *,
    rules: Location | None = None,
    exclude: Patterns = (),
    per_layer: bool = False,
    overwrite: bool = False,
    memory: Size = DEFAULT_MEMORY,
    progress: Progress = None,
    process_group: ProcessGroup | None = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> ModelImport:
    """Write a Hugging Face model folder as a run folder for Megatron's `--load`, under any layout.

    `per_layer` gives each layer keys of its own, even if the layers could be stacked.
    In a process group all ranks must call it, and share the work.
    """
    storage = Storage(storage_options, timeout)

    def prepare() -> tuple[StoredModel, Rearranged, ConversionPlan, Destination, list[str]]:
        run = Destination(destination, source, overwrite, memory, storage)
        families = read_families(rules, storage)
        opened = Source(resolved, piece_size(memory, resolved), storage)
        if (folder := _own_config_folder(opened)) is None:
            raise CheckpointingException(f"{opened.path} is no model folder: it has no {CONFIG}")
        config = Config(opened.store, folder + CONFIG, families)
        flags = flags_for(config)
        model = StoredModel(opened, config, None, Filter((), exclude))
        files = config_and_tokenizer(opened.store, folder, None)
        weights = as_megatron(model, per_layer)
        return model, weights, ConversionPlan(weights, Filter((), ()), {}, None, files), run, flags

    with call_on(source, storage, process_group, "import") as (call, resolved, notes):
        model, weights, contents, run, flags = call.run_on_all("opening the model", prepare)
        call.run_on_first("checking the destination", lambda: _check_run_folder(run))
        call.run_on_first("comparing tied weights", model.check_copies)
        place = Destination(url_below(run.address, RELEASE), source, overwrite, memory, storage)
        boxes = partial(_chunks, weights)
        left_out = write_sharded(
            contents, boxes, "torch_dist", place, call, progress, process_group
        )
        call.run_on_first("publishing", lambda: _publish_tracker(run.store))

    count, nbytes = len(contents.keys), contents.nbytes(*contents.keys)
    left_out, notes = model.left_out() + left_out, notes + model.notes
    return ModelImport(run.path, "torch_dist", count, nbytes, left_out, notes, flags)


def _own_config_folder(source: Source) -> str | None:
    folders = ("", f"{VERL_FOLDER}/")
    return next((own for own in folders if source.store.size(own + CONFIG) is not None), None)


def _config_folder(source: Source, given: Location | None, storage: Storage) -> tuple[Store, str]:
    if given is None:
        if (folder := _own_config_folder(source)) is None:
            raise CheckpointingException(
                f"{source.path} has no {CONFIG}; give the model's folder with --config-from"
            )
        return source.store, folder
    store = storage.open(given)
    if store.size(CONFIG) is None:
        raise CheckpointingException(
            f"There is no {store.path(CONFIG)}; --config-from takes the folder that holds it, or "
            "hf://OWNER/NAME for a model on the Hub"
        )
    return store, ""


def _main_dtype(weights: Source) -> torch.dtype:
    elements = Counter[torch.dtype]()
    for key, dtype in weights.dtypes.items():
        elements[dtype] += weights.whole(key).box.volume
    return elements.most_common(1)[0][0]


def _dtype_notes(fields: Mapping[str, object], dtype: torch.dtype) -> list[str]:
    stated, name = fields.get("dtype") or fields.get("torch_dtype"), dtype_name(dtype)
    if stated in (None, name):
        return []
    return [f"The weights are {name}, and {CONFIG} now says so; --dtype {stated} casts them"]


def _chunks(weights: Rearranged, key: str) -> list[Box]:
    """One for each layer and expert, since ranks divide those among them."""
    boxes = [weights.whole(key).box]
    for axis in range(weights.stacked_axes[key]):
        boxes = [part for box in boxes for part in cut(box, axis, 1)]
    limit = MAX_CHUNK_BYTES // weights.dtypes[key].itemsize
    return [part for box in boxes for part in box.split(limit)]


def _check_run_folder(run: Destination) -> None:
    store = run.store
    if store.size(TRACKER) is not None and (text := tracked_text(store)) != RELEASE:
        raise CheckpointExistsError(
            f"{run.path} is a run at iteration {text}, which would then start anew; choose another "
            "place"
        )
    run.check((), [RELEASE, *leftover_drafts(store)])


def _publish_tracker(store: Store) -> None:
    """Last, since Megatron takes a folder without it for one without a checkpoint."""
    delete_drafts(store)
    publish_file(store, TRACKER, RELEASE.encode())
