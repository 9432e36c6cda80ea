"""Plans saves of thousands of ranks in one process, beside DCP's planner. No tensor is allocated.

Times are CPU seconds of the first rank, which does all of this work in a real save. Only
"publish", for which training waits, is elapsed time.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import pickle
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import resident_mb
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint import planner as dcp_planner
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

import dist_ckpt
from dist_ckpt import SaveSummary, ShardedTensor
from dist_ckpt.commit.record import DCP_METADATA, Format, new_folder_name
from dist_ckpt.commit.rename import RenameTransaction, write_common
from dist_ckpt.loading.discover import open_checkpoint
from dist_ckpt.memory import dtype_named
from dist_ckpt.planning.layout import Layout
from dist_ckpt.planning.plan import PlanOptions, RankPlan, plan_save
from dist_ckpt.planning.transport import pack_layout, unpack_layouts
from dist_ckpt.planning.validation import merge_layouts
from dist_ckpt.serialization.packing import write_archive
from dist_ckpt.state.shards import LocalShards
from dist_ckpt.storage.guard import StallGuard
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.strategies.torch_dist.framing import frame_for
from dist_ckpt.strategies.torch_dist.index import DataFile, Item, block_size

MODEL_PARALLEL = 64
REPLACED_BYTES = 100_000_000
STAGES = {"dense": 8, "experts": 4}


class Parameter(NamedTuple):
    key: str
    leading: tuple[tuple[int, int], ...]  # Index and length of the layer and expert axes.
    shape: tuple[int, ...]
    cut: tuple[int, int, int] = (0, 0, 1)  # Axis, part, parts.
    is_copy: bool = False  # Within the model-parallel ranks.


def dense(rank: int) -> Iterator[Parameter]:
    """70B parameters, as TP8 x PP8."""
    stage, part = divmod(rank, 8)
    if stage in (0, 7):
        yield Parameter("head" if stage else "embedding", (), (128256, 8192), (0, part, 8))
    for layer in range(10 * stage, 10 * stage + 10):
        at = ((layer, 80),)
        for key, rows in {"qkv": 10240, "gate": 28672, "up": 28672}.items():
            yield Parameter(key, at, (rows, 8192), (0, part, 8))
        for key, columns in {"proj": 8192, "down": 28672}.items():
            yield Parameter(key, at, (8192, columns), (1, part, 8))
        for key in ("norm1", "norm2"):
            yield Parameter(key, at, (8192,), is_copy=part > 0)


def experts(rank: int) -> Iterator[Parameter]:
    """120B parameters in 48 layers of 128 experts, as EP16 x PP4."""
    stage, part = divmod(rank, 16)
    if stage in (0, 3):
        yield Parameter("head" if stage else "embedding", (), (151936, 4096), is_copy=part > 0)
    shared = {"qkv": (9216, 4096), "proj": (4096, 8192), "router": (128, 4096), "norm": (4096,)}
    for layer in range(12 * stage, 12 * stage + 12):
        for key, shape in shared.items():
            yield Parameter(key, ((layer, 48),), shape, is_copy=part > 0)
        for expert in range(8 * part, 8 * part + 8):
            for key, shape in {"fc1": (3072, 4096), "fc2": (4096, 1536)}.items():
                yield Parameter(key, ((layer, 48), (expert, 128)), shape)


MODELS: dict[str, Callable[[int], Iterator[Parameter]]] = {"dense": dense, "experts": experts}


def layout_of(model: str, rank: int, size: int) -> Layout:
    """bf16 weights on every data-parallel rank, and a ZeRO range of three fp32 states on each."""
    replica, place = divmod(rank, MODEL_PARALLEL)
    parameters = list(MODELS[model](place))
    total = sum(prod(p.shape) // p.cut[2] for p in parameters)
    low, high = (total * n * MODEL_PARALLEL // size for n in (replica, replica + 1))
    leaves = []
    for key, leading, shape, (axis, part, parts), is_copy in parameters:
        local = tuple(n // parts if at == axis else n for at, n in enumerate(shape))
        offsets = tuple(part * n if at == axis else 0 for at, n in enumerate(local))
        whole = (*(n for _, n in leading), *shape)
        where = (local, whole, (*(index for index, _ in leading), *offsets), None)
        leaves.append(
            ShardedTensor(key, None, torch.bfloat16, *where, (replica, is_copy), len(leading))
        )
        if (own := slice(max(low, 0), min(high, prod(local)))).start < own.stop:
            fields = (*where, int(is_copy), len(leading), False, own)
            leaves += [ShardedTensor(f"{n}.{key}", None, torch.float32, *fields) for n in "wmv"]
        low, high = low - prod(local), high - prod(local)
    return LocalShards(leaves).layout


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def least_load(model: str, layouts: list[Layout], loads: list[int]) -> float:
    """No plan can give the busiest rank less than what it alone holds, or its stage's mean."""
    alone, stages = [0] * len(layouts), [0] * STAGES[model]
    for entry in merge_layouts(layouts).values():
        for box, [(rank, _)] in entry.mains.items():
            alone[rank] += 0 if box in entry.replicas else box.volume * entry.spec.itemsize
    for rank, load in enumerate(loads):
        stages[rank % MODEL_PARALLEL * len(stages) // MODEL_PARALLEL] += load
    return max(*alone, max(stages) * len(stages) / len(layouts))


def measure_ours(model: str, size: int) -> dict[str, float]:
    gc.disable()  # As during a save.
    sent = [pickle.dumps(pack_layout(layout_of(model, n, size), n), 5) for n in range(size)]
    strategy, before = TorchDistSaveShardedStrategy(), resident_mb()
    layouts, receiving = timed(lambda: unpack_layouts(map(pickle.loads, sent)))
    options = PlanOptions(exact=True, spread=True, compare=False)
    plans, planning = timed(lambda: plan_save(layouts, options, strategy.plan))
    loads = [
        sum(box.volume * layout[at].itemsize for at, box in plan.writes)
        for layout, plan in zip(layouts, plans, strict=True)
    ]
    memory = resident_mb("VmHWM") - before
    return {
        "shards": sum(map(len, layouts)),
        "receive (s)": receiving,
        "plan (s)": planning,
        "memory (MB)": memory,
        "above the mean (%)": 100 * (max(loads) * size / sum(loads) - 1),
        "above the least possible (%)": 100 * (max(loads) / least_load(model, layouts, loads) - 1),
        **commit_and_open(layouts, plans, strategy),
    }


def commit_and_open(
    layouts: list[Layout], plans: list[RankPlan], strategy: TorchDistSaveShardedStrategy
) -> dict[str, float]:
    """Writes the real metadata, for data files that are only described."""
    receipts = [
        [describe_file(f"__{rank}_{n}.distcp", layout, plan.writes[n::2]) for n in range(2)]
        for rank, (layout, plan) in enumerate(zip(layouts, plans, strict=True))
    ]
    with tempfile.TemporaryDirectory() as root:
        guard = StallGuard(dist_ckpt.open_store(root), 600)
        transaction = RenameTransaction(guard.store, new_folder_name(), overwrite=True, metrics={})
        # As most saves do, this one replaces a large `.metadata`.
        guard.store.write_bytes(DCP_METADATA, bytes(REPLACED_BYTES))
        transaction.claim()
        folder = guard.store.child(transaction.folder)
        summary = SaveSummary(folder, transaction.folder, plans[0].tensors, receipts)
        common = write_common(folder, lambda file: write_archive(file, {}), 0)
        _, preparing = timed(
            lambda: transaction.prepare(
                Format(strategy.backend, strategy.version),
                strategy.build_index(summary),
                common,
                strategy.build_dcp_metadata(summary),
                list,
            )
        )
        start = time.perf_counter()
        transaction.publish()
        publishing = time.perf_counter() - start
        transaction.clean_up()
        strict = dist_ckpt.StrictHandling.RAISE_UNEXPECTED
        _, opening = timed(lambda: open_checkpoint(guard).matcher.match(layouts[-1], strict))
        return {
            "prepare (s)": preparing,
            "publish (ms)": 1000 * publishing,
            "files": sum(map(len, receipts)),
            "index (MB)": folder.existing_size("index") / 1e6,
            ".metadata (MB)": (Path(root) / ".metadata").stat().st_size / 1e6,
            "open (s)": opening,
        }


def describe_file(name: str, layout: Layout, writes: list[Any]) -> DataFile:
    items, end, crcs = [], 0, 0
    for at, box in writes:
        frame = frame_for(layout[at].dtype, box.sizes, box.volume * layout[at].itemsize)
        items.append(Item(layout[at].key, box, end, frame.length, len(frame.head), crcs))
        end += frame.length
        crcs -= -frame.length // block_size(frame.length)
    return DataFile(name, end, items, bytes(4 * crcs))


def give_up(*_: object) -> None:
    raise TimeoutError


def measure_dcp(model: str, size: int, patience: int) -> dict[str, float]:
    """The same boxes, as the plans that DCP's ranks send."""
    gc.disable()
    sent = []
    for rank in range(size):
        items = []
        for key, dtype, _, shape, box, *_ in layout_of(model, rank, size):
            chunk = dcp_metadata.ChunkStorageMetadata(*map(torch.Size, box))
            properties = dcp_metadata.TensorProperties(dtype_named(dtype))
            data = dcp_planner.TensorWriteData(chunk, properties, torch.Size(shape))
            index = dcp_metadata.MetadataIndex(key, chunk.offsets)
            items.append(dcp_planner.WriteItem(index, dcp_planner.WriteItemType.SHARD, None, data))
        sent.append(pickle.dumps(dcp_planner.SavePlan(items)))
    planner, before = DefaultSavePlanner(flatten_state_dict=False), resident_mb()
    plans, receiving = timed(lambda: [pickle.loads(data) for data in sent])
    planner.set_up_planner({}, is_coordinator=True)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(patience)
    _, planning = timed(lambda: planner.create_global_plan(plans))
    added = resident_mb("VmHWM") - before
    return {"receive (s)": receiving, "plan (s)": planning, "memory (MB)": added}


Measure = Callable[[str, int], dict[str, float]]


def compare(contenders: dict[str, Measure], model: str, size: int, rounds: int) -> None:
    """They take turns, as the machine's speed drifts. One that runs out of time is removed."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in list(contenders.items()):
            # A process for each, so that peak memory is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                try:
                    runs[name].append(process.submit(measure, model, size).result())
                except TimeoutError:
                    print(f"{model}, {size} ranks, {name}: not finished; not tried on more ranks")
                    del contenders[name]
    for name in contenders:
        rows = {row: [run[row] for run in runs[name]] for row in runs[name][0]}
        cells = ", ".join(f"{row} {statistics.median(own):.4g}" for row, own in rows.items())
        spread = f"plan from {min(rows['plan (s)']):.3g} to {max(rows['plan (s)']):.3g}"
        print(f"{model}, {size} ranks, {name}: {cells}; {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 512, 4096])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--patience", type=int, default=120, help="seconds to allow DCP's planner")
    parser.add_argument("--rounds", type=int, default=3, help="figures are their medians")
    arguments = parser.parse_args()
    for model in arguments.models:
        patient = partial(measure_dcp, patience=arguments.patience)
        contenders: dict[str, Measure] = {"dist_ckpt": measure_ours, "DCP": patient}
        for size in arguments.ranks:
            compare(contenders, model, size, arguments.rounds)


if __name__ == "__main__":
    main()
