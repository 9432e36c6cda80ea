"""Finds each weight of a config in a checkpoint, and accounts for all that is left over."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import prod

import torch

from dist_ckpt import CheckpointLayoutError
from dist_ckpt.adapters.modules import without_wrapper_attributes
from dist_ckpt.geometry import replace_item
from dist_ckpt.state.notes import TIES

from ..selection import Filter, capture
from ..sidecars import MODEL_DTYPES
from ..source import Piece, Source, dtype_name
from ..wording import abridge, counted
from .config import Config
from .rearranged import Move, Rearranged
from .weights import Place, Weight, expected_weights, spelled

# Optimizers name their state after the weights, as in optimizer.state.exp_avg.<key>.
_OPTIMIZER = re.compile(r"(^|[._])(optim|optimizers?)[._]")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class StoredModel:
    """`places` has the stored place of each of `weights`, by name. It reads only metadata."""

    def __init__(self, source: Source, config: Config, prefix: str | None, chosen: Filter) -> None:
        self.source, self.config = source, config
        self.weights, tied = expected_weights(config)
        self.notes: list[str] = []
        keys = {source.name(key): key for key in (*source.shapes, *source.unsupported)}
        ties = source.read_notes().get(TIES, {})
        keys |= {alias: key for alias, key in ties.items() if key in source.shapes}
        keys = {without_wrapper_attributes(n): key for n, key in keys.items() if chosen.accepts(n)}
        chosen.require_all_used()
        anchors = _anchors([*self.weights, *tied])
        prefixes = _prefixes(keys, anchors)
        self._prefix = self._choose(prefixes, prefix, anchors, keys)
        inner_models = tuple(own for own in prefixes if len(own) > len(self._prefix))
        # The keys of the model's tensors, by their names within it.
        self._keys = {
            name.removeprefix(self._prefix): key
            for name, key in keys.items()
            if name.startswith(self._prefix) and not name.startswith(inner_models)
        }
        self._found = {own.name: self._places_of(own) for own in self.weights}
        for weight in tied:
            self._tie(weight)
        self._refuse_faults()
        self.places = {name: places[0] for name, places in self._found.items()}
        self.is_megatron = any(
            name in self._keys for own in self.weights for name in own.rule.megatron
        )

    def check_copies(self) -> None:
        """Of a weight that is stored twice only one copy is written, so they must be equal."""
        for weight in self.weights:
            first, *others = self._found[weight.name]
            for other in others:
                if not self._are_equal(weight, first, other):
                    raise CheckpointLayoutError(
                        f"{first.key} and {other.key} differ in {self.source.path}, but by "
                        f"{self.config.path} both are {weight.name}. If they are not tied, set "
                        "tie_word_embeddings to false; or else --exclude one of them"
                    )

    def left_out(self) -> list[str]:
        """All other tensors, with one entry for those that begin alike."""
        source = self.source
        used = {place.key for places in self._found.values() for place in places}
        rest = [source.name(k) for k in (*source.shapes, *source.unsupported) if k not in used]
        groups = defaultdict(list)
        for name in rest:
            head = self._prefix if name.startswith(self._prefix) else ""
            groups[head + name.removeprefix(head).partition(".")[0]].append(name)
        entries = [
            f"{head}.* ({len(names):,})" if _OPTIMIZER.search(f"{head}.") else _summary(names, 3)
            for head, names in groups.items()
        ]
        return [f"Tensors that are not in the model: {', '.join(entries)}"] if rest else []

    def _choose(
        self, prefixes: list[str], given: str | None, anchors: list[str], keys: Iterable[str]
    ) -> str:
        found = [own for own in prefixes if not _OPTIMIZER.search(own)]
        listed, path = abridge([repr(own.rstrip(".")) for own in found]), self.source.path
        if given is not None:
            prefix = without_wrapper_attributes(f"{given.strip('.')}.").lstrip(".")
            if prefix in prefixes:
                return prefix
            others = f", but under {listed}" if found else ""
            raise CheckpointLayoutError(f"{path} holds no model under {given!r}{others}")
        if len(found) > 1:
            raise CheckpointLayoutError(
                f"{path} holds several models; choose one of {listed} with --prefix"
            )
        if not found:
            held = [key for key in keys if not _OPTIMIZER.search(key)]
            raise CheckpointLayoutError(
                f"{path} holds no {self.config.family.name} model: no key ends in "
                f"{abridge(anchors, 2)}. It has {_summary(held, 3) or 'no weights'}{_advice(held)}"
            )
        return found[0]

    def _places_of(self, weight: Weight) -> list[Place]:
        places = (own._replace(key=self._keys[own.key]) for own in weight.places_among(self._keys))
        return list(dict.fromkeys(places))

    def _tie(self, weight: Weight) -> None:
        name = spelled(weight.rule.tied_to or "", weight.positions)
        if not any(own.name == name and own.shape == weight.shape for own in self.weights):
            raise CheckpointLayoutError(
                f"The rules tie {weight.name} to {name}, which is no weight of the same shape"
            )
        self._found[name] = list(dict.fromkeys(self._found[name] + self._places_of(weight)))

    def _refuse_faults(self) -> None:
        """All at once, since a wrong config shows as several."""
        missing = [name for name, places in self._found.items() if not places]
        unfit, unused = self._unfit(), self._unused()
        faults = [abridge(unfit, 3)] if unfit else []
        if missing:
            faults.append(f"It lacks {counted(len(missing), 'weight')}: {_summary(missing)}")
        if unused:
            faults.append(
                f"No rule takes {counted(len(unused), 'tensor')}: {_summary(unused)}"
                f"{_advice(unused) or '; --rules adds rules, and --exclude leaves tensors out'}"
            )
        if faults:
            raise CheckpointLayoutError(
                f"{self.source.path} is not the {self.config.family.name} model of "
                f"{self.config.path}. {'. '.join(faults)}"
            )

    def _unfit(self) -> list[str]:
        source, faults, padded = self.source, {}, {}
        for weight in self.weights:
            for key, shape, stacked, *_ in self._found[weight.name]:
                if key in source.unsupported:
                    faults[key] = f"{key} cannot be read: {source.unsupported[key]}"
                    continue
                stored, axis = source.shapes[key], len(stacked)
                is_vocabulary = weight.rule.padded and len(stored) == len(shape)
                in_rows = is_vocabulary and replace_item(stored, axis, shape[axis]) == shape
                if source.dtypes[key] not in MODEL_DTYPES:
                    dtype = dtype_name(source.dtypes[key])
                    faults[key] = f"{key} is {dtype}, and the rules cover no quantized weights"
                elif in_rows and stored[axis] > shape[axis]:
                    padded[key] = f"rows {shape[axis]:,} to {stored[axis] - 1:,} of {key}"
                elif stored != shape:
                    field = weight.rule.rows[0].text
                    cure = f" (if that is its vocabulary, set {field} to {stored[axis]})" * in_rows
                    faults[key] = f"{key} has the shape {list(stored)}, not {list(shape)}{cure}"
        if padded:
            self.notes.append(
                f"Dropped as padding, beyond the config's vocabulary: {abridge(padded.values())}"
            )
        return list(faults.values())

    def _unused(self) -> list[str]:
        """What looks like a part of the model, and of which not every element is taken."""
        taken, needed = Counter[str](), {}
        for weight in self.weights:
            for place in self._found[weight.name]:
                taken[place.key] += prod(weight.shape)
                needed[place.key] = prod(place.shape)
        family = self.config.family
        names = (name for rule in family.rules for name in (*rule.parts, *rule.megatron))
        roots = tuple({f"{name.partition('.')[0]}." for name in names})
        return [
            self._prefix + name
            for name, key in self._keys.items()
            if taken[key] < needed.get(key, 1)
            and (name.startswith(roots) or name.endswith((".weight", ".bias")))
            and not _OPTIMIZER.search(name)
            and all(capture(pattern, name) is None for pattern in family.ignore)
        ]

    def _are_equal(self, weight: Weight, first: Place, second: Place) -> bool:
        places = {"first": first, "second": second}
        moves = [Move(own, weight.alone(key), weight.shape[0]) for key, own in places.items()]
        both = Rearranged(self.source, moves)
        both.require_cover(places)
        both.dtypes = dict.fromkeys(places, torch.promote_types(*both.dtypes.values()))
        buffers = {key: both.new_buffer() for key in places}
        for _, box in both.split(both.whole("first")):
            [a], [b] = (both.read([Piece(key, box)], buffers[key]) for key in places)
            if not torch.equal(a.view(torch.uint8), b.view(torch.uint8)):
                return False
        return True


def _anchors(weights: Iterable[Weight]) -> list[str]:
    """All names of the weights that lie outside the layers."""
    once = (own for own in weights if not own.positions)
    return [name for own in once for name in (own.name, *own.rule.megatron, *own.rule.also)]


def _prefixes(keys: Iterable[str], anchors: Sequence[str]) -> list[str]:
    """What stands before an anchor is where a trainer has put a model."""
    ends = ((key, name) for key in keys for name in anchors if f".{key}".endswith(f".{name}"))
    return list(dict.fromkeys(key.removesuffix(name) for key, name in ends))


def _summary(names: Iterable[str], limit: int = 8) -> str:
    """Names that differ only in their numbers share an entry, so that every kind is shown."""
    kinds = defaultdict(list)
    for name in names:
        kinds[_NUMBER.sub("*", name)].append(name)
    entries = [f"{kind} ({len(own):,})" if own[1:] else own[0] for kind, own in kinds.items()]
    return abridge(entries, limit)


def _advice(names: Iterable[str]) -> str:
    has_adapters = any(re.search(r"\.(lora_[AB]|adapter)\.", name) for name in names)
    return "; merge the adapters into the weights first" if has_adapters else ""
