"""The steps of one collective save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..errors import (
    CheckpointingException,
    CheckpointLayoutError,
    CheckpointStorageError,
    abridge,
    name_ranks,
)
from ..geometry import Box
from ..memory import ShardMemory, wait_for_devices
from ..planning.layout import OBJECT, TensorInfo
from ..planning.plan import PlanCache, PlanOptions, RankPlan, agreed_plan, plan_save
from ..plugins.writing import DEFAULT_COPY_AHEAD, Chunk, SaveShardedStrategy, TensorChunk
from ..ranks.operation import Operation
from ..serialization.encoding import Encoded, encode
from ..serialization.fingerprint import digest, fingerprint, fingerprints_by_key
from ..state.leaves import StateDict
from ..state.shards import LocalShards
from ..state.tree import StateTree
from ..storage.record import CLAIM, OWNER_MEMBER
from ..storage.store import MissingFileError, Store
from ..storage.watch import Watch
from .arguments import CONTENT_METADATA
from .publishing import Publisher
from .share import Share, Written

_plans = PlanCache()


@dataclass(frozen=True)
class SaveArguments:
    state: Mapping[Any, Any]
    store: Store
    strategy: SaveShardedStrategy
    validate: bool
    check_replicas: bool
    overwrite: bool
    content_metadata: Mapping[Any, Any] | None
    preprocess_common: Callable[[StateDict], Any] | None


class _Report(NamedTuple):
    settings: dict[str, object]
    plan_ids: list[str]
    common_digest: bytes


class Save:
    """Call `prepare`, write the share that it returns inside `commit`, and always `end`."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._warnings: list[str] = []
        self._publisher: Publisher | None = None

    @property
    def warnings(self) -> list[str]:
        return self._warnings + (self._publisher.warnings if self._publisher else [])

    def prepare(self, arguments: Callable[[], SaveArguments]) -> Share:
        """Validate and plan, then claim the location. No data is written yet."""
        operation = self.operation
        plan_id, common_differs = operation.exchange(
            "preparing to save", lambda: self._describe(arguments()), _compare_reports
        )
        self._plan = self._offers[plan_id] if plan_id else self._make_plan()
        if common_differs:
            operation.exchange("comparing plain values", lambda: self._fingerprints, self._warn)
        if self._options.compare:
            operation.exchange("comparing replicas", self._replica_digests, _compare_replicas)
        folder = operation.exchange("creating the directory", lambda: None, lambda _: self._begin())
        operation.run("checking the directory", partial(self._build_share, folder))
        return self._share

    def commit(self, write: Callable[[], Written]) -> None:
        def publish(written: list[Written]) -> None:
            if self._publisher:
                self._publisher.commit(self._plan.tensors, written)

        self.operation.exchange("writing", write, publish)

    def end(self, error: BaseException | None = None) -> None:
        try:
            self.operation.close(error)
        finally:
            if self._publisher:
                self._publisher.end()

    def _describe(self, arguments: SaveArguments) -> _Report:
        self._arguments = arguments
        operation, strategy = self.operation, arguments.strategy
        self.watch = Watch(arguments.store, operation.timeout, patient=operation.size > 1)
        tree = StateTree(arguments.state)
        self._shards = shards = LocalShards(tree.leaves)
        self._objects: dict[int, Encoded] = {}
        tensors = []
        for position, spec in enumerate(shards.layout):
            data = shards.leaf(position).data
            if spec.dtype == OBJECT:
                if spec.is_main or not arguments.validate:
                    self._objects[position] = encode(data, f"the object {spec.key!r}", listed=True)
            elif spec.box is not None:
                if data is None or data.is_meta:
                    raise CheckpointLayoutError(f"ShardedTensor {spec.key!r} has no data to save")
                tensors.append(data)
        wait_for_devices(tensors)

        common = _with_content_metadata(tree.common(), arguments.content_metadata)
        self._common = encode(common, "state") if operation.rank == 0 else None
        self._fingerprints: dict[str, bytes] = {}
        if arguments.validate and operation.size > 1:
            preprocess = arguments.preprocess_common
            self._fingerprints = fingerprints_by_key(preprocess(common) if preprocess else common)

        self._options = PlanOptions(
            arguments.validate, strategy.spread_replicas, arguments.check_replicas
        )
        self._context = (self._options, operation.rank, operation.size)
        self._offers = _plans.offers(self._context, shards.layout)
        settings: dict[str, object] = {
            "strategy": (strategy.backend, strategy.version),
            "spread_replicas": strategy.spread_replicas,
            "validate_access_integrity": arguments.validate,
            "check_replicas": arguments.check_replicas,
            "overwrite": arguments.overwrite,
        }
        return _Report(settings, list(self._offers), fingerprint(self._fingerprints))

    def _make_plan(self) -> RankPlan:
        plan = self.operation.scatter(
            "planning", lambda: self._shards.layout, partial(plan_save, options=self._options)
        )
        _plans.remember(self._context, self._shards.layout, plan)
        return plan

    def _warn(self, fingerprints: list[dict[str, bytes]]) -> None:
        first = fingerprints[0]
        ranks_by_key = defaultdict(list)
        for rank, own in enumerate(fingerprints):
            for key in first | own:
                if first.get(key) != own.get(key):
                    ranks_by_key[key].append(rank)
        keys = [f"state{key} ({name_ranks(ranks)})" for key, ranks in ranks_by_key.items()]
        self._warnings.append(
            f"Plain values differ from rank 0's, which alone are stored: {abridge(keys, 30)}. "
            "Wrap per-rank values in ShardedObject"
        )

    def _replica_digests(self) -> list[tuple[str, Box, bytes]]:
        digests = []
        for position, region in self._plan.comparisons:
            spec = self._shards.layout[position]
            if spec.dtype == OBJECT:
                value = fingerprint(self._shards.leaf(position).data)
            else:
                value = digest(self._tensor_chunk(position, region).pieces(DEFAULT_COPY_AHEAD))
            digests.append((spec.key, region, value))
        return digests

    def _begin(self) -> str:
        arguments = self._arguments
        self._publisher = Publisher(self.watch, arguments.strategy, overwrite=arguments.overwrite)
        return self._publisher.begin()

    def _build_share(self, folder: str) -> None:
        try:
            self.watch.run(partial(self.watch.store.within(folder).existing_size, CLAIM))
        except MissingFileError:
            raise CheckpointStorageError(
                f"This rank does not see {self.watch.store.path(folder)}, which rank 0 created. "
                "All ranks must save to one shared directory, not to node-local disks, and no "
                "other job may be saving there"
            ) from None
        tensors, objects = [], []
        for position, box in self._plan.writes:
            if position in self._objects:
                archive = self._objects[position].archive()
                name = self._shards.layout[position].object_name
                objects.append(Chunk(name, sum(map(len, archive)), archive))
            else:
                tensors.append(self._tensor_chunk(position, box))
        common = self._common.archive({OWNER_MEMBER: folder.encode()}) if self._common else []
        self._share = Share(
            self._arguments.strategy, folder, self.operation.rank, tensors, objects, common
        )

    def _tensor_chunk(self, position: int, box: Box) -> TensorChunk:
        spec = self._shards.layout[position]
        shard: ShardMemory = self._shards.memory(
            position, self._shards.leaf(position).data, spec.box or box
        )
        memory = shard.memory(box)
        content = partial(shard.staged, box) if memory is None else (memory,)
        info = TensorInfo(spec.dtype, spec.shape)
        return TensorChunk(spec.key, box.volume * spec.itemsize, content, info, box)


def _with_content_metadata(common: StateDict, metadata: Mapping[Any, Any] | None) -> StateDict:
    if metadata is None:
        return common
    if not isinstance(metadata, Mapping):
        raise CheckpointingException(f"content_metadata must be a dict, not {metadata!r}")
    # Megatron-LM passes a process group under this name, for Megatron-Core to drop.
    stored = {key: value for key, value in metadata.items() if key != "dp_cp_group"}
    return common | {CONTENT_METADATA: stored}


def _compare_reports(reports: list[_Report]) -> tuple[str | None, bool]:
    """The plan that all ranks have cached, if any, and whether their plain values differ."""
    first = reports[0]
    for rank, report in enumerate(reports):
        for name, value in report.settings.items():
            if value != first.settings[name]:
                raise CheckpointingException(
                    f"All ranks must save with the same {name}, but rank 0 has "
                    f"{first.settings[name]!r} and rank {rank} has {value!r}"
                )
    differs = any(report.common_digest != first.common_digest for report in reports)
    return agreed_plan([report.plan_ids for report in reports]), differs


def _compare_replicas(digests: list[list[tuple[str, Box, bytes]]]) -> None:
    versions: dict[tuple[str, Box], dict[bytes, list[int]]] = defaultdict(dict)
    for rank, own in enumerate(digests):
        for key, region, value in own:
            versions[key, region].setdefault(value, []).append(rank)
    differing = [
        f"{key!r}, region {region}: {' against '.join(map(name_ranks, ranks.values()))}"
        for (key, region), ranks in versions.items()
        if len(ranks) > 1
    ]
    if differing:
        raise CheckpointLayoutError(
            "Replicas hold different data; check replica_id, and that tied weights are in step:\n  "
            + abridge(differing, separator="\n  ")
        )
