"""What the adapters of one save make of tensors, and what they note beside them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointingException, CheckpointLayoutError
from ..memory import same_bits
from ..planning.layout import Copies
from ..serialization.encoding import encode
from ..serialization.fingerprint import fingerprint
from ..state.kinds import Path
from ..state.leaves import InferredShard
from ..state.notes import SUBCLASSES, TIES, Notes
from ..state.shards import LocalShards
from ..subclasses import flatten, has_inner_tensors, plain_view, settings_of
from .blocks import inner_part, shard_key, whole_shape
from .contexts import packed_context
from .placed import Placed, own_shards, place

Label = str | int  # A parameter's name, or else its number in its optimizer.
Stage = tuple[tuple[Label, ...], ...]  # An optimizer's parameters, by group.


def stage_id(stage: Stage) -> str:
    return fingerprint(stage).hex()


class OptimizerFacts(NamedTuple):
    """What other ranks must know of an optimizer, to store its state once and whole."""

    stage: Stage
    labels: frozenset[Label]  # Those under which the parameters' state is stored.
    held: frozenset[Label]  # The parameters that have state on this rank.
    untouched: frozenset[Label]  # Those whose state is still as a load left it.
    may_be_named: bool  # It is stored by number, although its parameters have names.


class Revisions(NamedTuple):
    """How a rank must describe its state again, now that the other ranks' are known."""

    apart: Collection[str] = ()  # Tensors whose shards are to be stored each by itself.
    named: Collection[str] = ()  # Optimizers whose numbers mean other parameters on other ranks.
    stale: Mapping[str, Collection[Label]] = {}  # By optimizer: another rank has newer state.


@dataclass
class Recording:
    revisions: Revisions = field(default_factory=Revisions)
    notes: Notes = field(default_factory=lambda: defaultdict(dict))
    stages: dict[Path, Stage] = field(default_factory=dict)  # Plain values that belong to one.
    scopes: dict[Path, Stage] = field(default_factory=dict)  # Objects whose values may.
    optimizers: dict[str, OptimizerFacts] = field(default_factory=dict)
    # How a shard is stored, by key, where another rank might decide otherwise.
    forms: dict[str, str] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)  # The keys of modules' buffers.
    _storable: dict[str, bool] = field(default_factory=dict)

    def leaves(self, key: str, tensor: Any, copies: Copies = Copies.EQUAL) -> list[InferredShard]:
        if (own := own_shards(key, tensor)) is not None:
            return own
        placed = place(key, tensor, copies)
        if key in self.revisions.apart:
            return self._apart(key, placed)
        return self._leaves(key, placed)

    def tie(self, alias: str, key: str, leaves: list[InferredShard]) -> None:
        """Note that `alias` is another name for the tensor `key`, which has these leaves."""
        for name in {key, *(leaf.key for leaf in leaves)}:
            self.notes[TIES][alias + name[len(key) :]] = name
            while len(name) >= len(key):
                if form := self.notes.get(SUBCLASSES, {}).get(name):
                    self.notes[SUBCLASSES][alias + name[len(key) :]] = form
                name = name.rpartition(".")[0]

    def _leaves(self, key: str, placed: Placed) -> list[InferredShard]:
        local, kind = placed.local, type(placed.local)
        if plain_view(local) is not None:
            # torchao quantizes a shard of its state or not, by the shard's size.
            if not placed.is_whole:
                self.forms[key] = "plain"
            return placed.leaves(key)
        form: dict[str, Any] = {"module": kind.__module__, "class": kind.__qualname__}
        if not has_inner_tensors(local):
            self.notes[SUBCLASSES][key] = form
            return placed.leaves(key)
        if not placed.pieces:
            return []
        inner, context = flatten(local)
        parts = {}
        for name, tensor in inner.items():
            shape = whole_shape(placed, name, tuple(tensor.shape))
            if shape is None or (part := inner_part(kind, placed, name, shape)) is None:
                return self._apart(key, placed)
            parts[name] = part._replace(local=tensor)
        settings, context = settings_of(context), packed_context(kind, context)
        self.forms[key] = f"joined {[part.shape for part in parts.values()]}"
        self.notes[SUBCLASSES][key] = form | {
            "shape": placed.shape,
            "dtype": local.dtype,
            "inner": list(inner),
            "local_shape": tuple(local.shape),
            "settings": settings,
            **({"context": context} if self._can_store(f"{kind}{settings}", context) else {}),
        }
        return [leaf for n, part in parts.items() for leaf in self._leaves(f"{key}.{n}", part)]

    def _apart(self, key: str, placed: Placed) -> list[InferredShard]:
        self.forms[key] = "apart"
        return self._leaves(shard_key(key, placed), placed.alone()) if placed.pieces else []

    def _can_store(self, name: str, context: Any) -> bool:
        """If not, a load needs a destination with the same settings, and says so."""
        if name not in self._storable:
            try:
                encode(context, name)
            except CheckpointingException:
                self._storable[name] = False
        return self._storable.setdefault(name, True)


def check_distinct_keys(shards: LocalShards) -> None:
    """Two places can give one dotted key, and the second tensor would pass for a replica."""
    if len({spec.key for spec in shards.layout}) == len(shards.layout):
        return
    firsts: dict[object, int] = {}
    for position, spec in enumerate(shards.layout):
        first = firsts.setdefault((spec.key, spec.box), position)
        if spec.box is None or first == position:
            continue
        is_inferred = spec.copies or shards.layout[first].copies
        pair = shards.leaf(first).data, shards.leaf(position).data
        if is_inferred and all(map(torch.is_tensor, pair)) and not same_bits(*pair):
            raise CheckpointLayoutError(
                f"Two different tensors of this rank get the key {spec.key!r}, which is their "
                "path joined with dots; rename one of the entries that hold them"
            )
