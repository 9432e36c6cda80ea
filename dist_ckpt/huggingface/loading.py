"""Fills a sharded transformers model from a model folder."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ..adapters.modules import without_wrapper_attributes
from ..adapters.placed import place
from ..api.load import load
from ..api.opened import open_checkpoint
from ..clock import DEFAULT_TIMEOUT
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointLayoutError, abridge, parsing
from ..geometry import Box
from ..memory import copy_values, dtype_named
from ..planning.layout import Copies
from ..reporting import issue_warnings
from ..serialization.limits import MAX_JSON_BYTES, parse_json, read_limited
from ..state.leaves import ShardedTensor
from ..storage.location import Location, Storage, StorageOptions
from ..storage.urls import redact_url
from .conversion import from_files
from .hub import download, is_hub_name
from .models import initial_values, materialize, tensors_of, ties_of, unwrapped, weights_of
from .tracing import Computer, Traced

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Buffers that earlier releases of transformers stored, and that it now computes.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
_STATE_PREFIX = "model."  # Of a model in a training checkpoint.


def load_pretrained(
    model: torch.nn.Module,
    folder: Location,
    *,
    device: torch.device | str | None = None,
    strict: bool = True,
    revision: str | None = None,
    process_group: ProcessGroup | None = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
    **options: Any,
) -> None:
    """Fill a transformers model in place. All ranks must call it, and each reads its own part.

    Args:
        model: It may be on the meta device, sharded, and of another dtype than the files.
        folder: A model folder or its URL, a name on the Hub, or a checkpoint with a "model".
        device: Where meta tensors go; by default the device of their mesh.
        strict: Whether to raise for a weight that the files lack, such as a new head. Otherwise
            the model initializes it, with a warning.
        revision: The branch, tag or commit of a name on the Hub.
        process_group, timeout, storage_options, options: As in `dist_ckpt.load`.
    """
    storage = Storage(storage_options, timeout)
    with CollectiveCall(process_group, f"load the model {redact_url(folder)}", timeout) as call:
        # The first rank settles the commit, since a branch may move, and the seed of new weights.
        commit, seed = call.run_on_first(
            "finding the model",
            lambda: (
                download(str(folder), revision).name if is_hub_name(folder) else None,
                torch.initial_seed(),
            ),
        )
        plan = _Plan(storage)

        def prepare() -> tuple[set[str], set[str]]:
            location = download(str(folder), commit) if commit else folder
            return plan.prepare(unwrapped(model), location, strict, seed)

        unused = call.gather_and_decide(
            "matching the model's weights",
            prepare,
            # A stage of a pipeline uses only some.
            lambda keys: sorted(keys[0][0].difference(*(used for _, used in keys))),
        )
        call.run_on_all("allocating the model", lambda: plan.allocate(device))
    options = {"process_group": process_group, **storage.keywords, **options}
    load({"leaves": plan.leaves}, plan.location, validate_access_integrity=False, **options)
    with CollectiveCall(process_group, f"finish loading {redact_url(folder)}", timeout) as call:
        call.run_on_all("converting weights", plan.finish)
    if unused:
        plan.warnings.append(f"The model has no place for the stored tensors {abridge(unused)}")
    issue_warnings(plan.warnings)


class _Plan:
    """One rank's part in a load. `prepare` makes all checks, and changes nothing."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.leaves: list[ShardedTensor] = []
        self.warnings: list[str] = []

    def prepare(
        self, model: PreTrainedModel, location: Location, strict: bool, seed: int
    ) -> tuple[set[str], set[str]]:
        """Returns the stored keys that should be used, and those that this rank uses."""
        self._model, self.location, own = model, location, weights_of(model)
        self._checkpoint = open_checkpoint(location, **self._storage.keywords)
        self._generation = self._read_json(GENERATION_CONFIG_NAME)
        if self._read_json(CONFIG_NAME).get("quantization_config"):
            raise CheckpointLayoutError(
                f"{redact_url(location)} holds a quantized model; load it with from_pretrained"
            )
        keys = self._match(own)
        used = {key for traced in self._sources.values() for key in traced.inputs}
        self._follow_ties(own)
        tensors = {without_wrapper_attributes(n): t for n, t in tensors_of(model).items()}
        filled = {id(tensors[name]) for name in self._sources if name in tensors}
        absent = [n for n in own if n not in self._sources and id(tensors.get(n)) not in filled]
        missing = _without(absent, model._keys_to_ignore_on_load_missing)
        if missing and (strict or not self._sources):
            raise CheckpointLayoutError(
                f"{redact_url(location)} lacks the weights {abridge(missing)}. If they are new, "
                "pass strict=False to have the model initialize them"
            )
        if missing:
            self.warnings.append(f"The weights {abridge(missing)} are not stored, and so are new")
        unstored = {*absent, *(tensors.keys() - own.keys())}
        self._initial = initial_values(model, unstored, seed)
        if blank := [n for n in sorted(unstored - self._initial.keys()) if tensors[n].is_meta]:
            raise CheckpointLayoutError(
                f"Neither the files nor the model's _init_weights give values to {abridge(blank)}; "
                "fill them before loading"
            )
        ignored = (*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ()))
        return set(_without(keys, ignored)), used

    def allocate(self, device: torch.device | str | None) -> None:
        materialize(self._model, device)
        self._own = weights_of(self._model)
        for name, traced in self._sources.items():
            for shard in place(name, self._own[name], Copies.EQUAL).leaves(name):
                box, data = Box(shard.global_offset, shard.local_shape), cast(Any, shard.data)
                for part in traced.parts_within(box):
                    view, shape = part.as_input(data, box), self._checkpoint.tensors[part.key].shape
                    self.leaves.append(
                        ShardedTensor(
                            part.key, view, view.dtype, tuple(view.shape), shape, part.start, None
                        )
                    )

    def finish(self) -> None:
        model, compute = self._model, Computer(self._checkpoint.read_tensor)
        for name, traced in self._sources.items():
            if traced.parts is None:
                _fill(name, self._own[name], compute(traced))
        for name, values in self._initial.items():
            _fill(name, model.get_parameter_or_buffer(name), values)
        if self._rules is not None:
            cast(Any, model)._weight_conversions = self._rules
        if self._generation and model.can_generate():
            model.generation_config = GenerationConfig.from_dict(self._generation)

    def _match(self, own: Mapping[str, torch.Tensor]) -> list[str]:
        """Finds the source of each weight that has one. Returns the stored keys of the model."""
        stored = self._checkpoint.tensors
        self._rules: list[Any] | None = None
        if self._checkpoint.backend in ("safetensors", "torch_save"):
            made, self._rules = from_files(self._model, own, stored)
            keys = list(stored)
        else:  # A training checkpoint has the tensors as they are in memory.
            keys = [key for key in stored if key.startswith(_STATE_PREFIX)]
            names = {key.removeprefix(_STATE_PREFIX): key for key in keys}
            made = {
                name: Traced.of_input(key, stored[key].shape, dtype_named(stored[key].dtype))
                for name, key in names.items()
            }
        self._sources = {name: traced for name, traced in made.items() if name in own}
        if misfits := [
            f"{name} is {tuple(own[name].shape)} here and {tuple(traced.shape)} there"
            for name, traced in self._sources.items()
            if own[name].shape != traced.shape
        ]:
            raise CheckpointLayoutError(
                f"The model does not fit {redact_url(self.location)}: {abridge(misfits, 5, '; ')}"
            )
        return keys

    def _follow_ties(self, own: Mapping[str, torch.Tensor]) -> None:
        """Files have one name of a tied weight. A layout may have made two tensors of it."""
        sources, ties = self._sources, ties_of(self._model)
        for pair in self._model.all_tied_weights_keys.items():
            if not (set(pair) <= own.keys() and set(pair) & sources.keys()):
                continue
            if not any(set(pair) <= set(names) for names in ties):
                self.warnings.append(
                    f"The config ties {pair[0]} to {pair[1]}, but they are two tensors in this "
                    "model, so training will make them differ"
                )
                for name, other in (pair, pair[::-1]):
                    if name not in sources:
                        sources[name] = sources[other]

    def _read_json(self, name: str) -> dict[str, Any]:
        store = self._storage.open(self.location)
        if store.size(name) is None:
            return {}
        with parsing(store.path(name)):
            return parse_json(read_limited(store, name, MAX_JSON_BYTES))


def _fill(name: str, tensor: torch.Tensor, whole: torch.Tensor) -> None:
    placed = place(name, tensor, Copies.EQUAL)
    for box, local in placed.pieces:
        copy_values(placed.local.detach()[local], whole[box.slices_in(Box.whole(placed.shape))])


def _without(names: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    return [name for name in names if not any(re.search(own, name) for own in patterns or ())]
