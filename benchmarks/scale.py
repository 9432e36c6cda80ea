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
from harness import read_mb, resident_mb
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint import planner as dcp_planner
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

import dist_ckpt
from dist_ckpt import Box, SaveSummary, ShardedTensor, TensorInfo
from dist_ckpt.commit.record import DCP_METADATA, Format, new_folder_name
from dist_ckpt.commit.rename import RenameTransaction, write_common
from dist_ckpt.loading.discover import Checkpoint, locate
from dist_ckpt.memory import dtype_named
from dist_ckpt.planning.layout import Layout, ShardSpec
from dist_ckpt.planning.plan import PlanOptions, plan_save
from dist_ckpt.planning.table import ShardTable, TensorName, pack_layout
from dist_ckpt.planning.validation import merge_layouts
from dist_ckpt.planning.writers import Assignment
from dist_ckpt.serialization.packing import write_archive
from dist_ckpt.state.shards import LocalShards
from dist_ckpt.strategies.torch_dist import TorchDistSaveShardedStrategy
from dist_ckpt.strategies.torch_dist.framing import frame_for
from dist_ckpt.strategies.torch_dist.index import PAGES
from dist_ckpt.strategies.torch_dist.receipts import DataFile, Item, block_size

MODEL_PARALLEL = 64
REPLACED_BYTES = 100_000_000
STAGES = {"dense": 8, "experts": 4, "fsdp": 1}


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


def fsdp_layout(rank: int, size: int) -> Layout:
    """900 tensors, as 100 layers. Each rank has rows of each, for as long as there are any."""
    shapes = {"q": (16384, 4096), "k": (4096, 4096), "v": (4096, 4096), "o": (4096, 16384)}
    shapes |= {"gate": (32768, 4096), "up": (32768, 4096), "down": (4096, 32768)}
    forms = {}
    for key, shape in (shapes | {"norm1": (4096,), "norm2": (4096,)}).items():
        rows = -(-shape[0] // size)
        box = Box((rank * rows, 0)[: len(shape)], (min(rows, shape[0] - rank * rows), *shape[1:]))
        forms[key] = ("bfloat16", 2, shape, box if box.sizes[0] > 0 else None, True)
    return [
        ShardSpec(f"model.layers.{layer}.{key}.weight", *form)
        for layer in range(100)
        for key, form in forms.items()
    ]


def layout_of(model: str, rank: int, size: int) -> Layout:
    """bf16 weights on every data-parallel rank, and a ZeRO range of three fp32 states on each."""
    if model == "fsdp":
        return fsdp_layout(rank, size)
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


def least_load(model: str, table: ShardTable[TensorName], loads: list[int]) -> float:
    """No plan can give the busiest rank less than what it alone holds, or its stage's mean."""
    alone, stages = [0] * len(loads), [0] * STAGES[model]
    for sharding in merge_layouts(table).shardings:
        itemsizes = sum(table.names[name][2] for name in sharding.names)
        for box, [(rank, _)] in sharding.mains.items():
            alone[rank] += 0 if box in sharding.replicas else box.volume * itemsizes
    for rank, load in enumerate(loads):
        stages[rank % MODEL_PARALLEL * len(stages) // MODEL_PARALLEL] += load
    return max(*alone, max(stages) * len(stages) / len(loads))


def measure_ours(model: str, size: int) -> dict[str, float]:
    sent = [pickle.dumps(pack_layout(layout_of(model, rank, size))) for rank in range(size)]
    strategy, before = TorchDistSaveShardedStrategy(), resident_mb()
    table, receiving = timed(lambda: ShardTable([pickle.loads(own) for own in sent]))
    options = PlanOptions(exact=True, spread=True, compare=False)
    replies, planning = timed(
        lambda: [*map(pickle.dumps, plan_save(table, options, strategy.plan))]
    )
    memory = resident_mb("VmHWM") - before
    loads, receipts = [], []
    for rank, reply in enumerate(replies):  # What the other ranks do.
        layout = layout_of(model, rank, size)
        writes = pickle.loads(reply).unpack(layout).writes
        loads.append(sum(box.volume * layout[at].itemsize for at, box in writes))
        halves = writes[: len(writes) // 2], writes[len(writes) // 2 :]
        files = [describe_file(f"__{rank}_{n}.distcp", layout, own) for n, own in enumerate(halves)]
        receipts.append(pickle.dumps(files))
    figures = {
        "shards": len(table.name),
        "receive (s)": receiving,
        "plan (s)": planning,
        "memory (MB)": memory,
        "above the mean (%)": 100 * (max(loads) * size / sum(loads) - 1),
        "above the least possible (%)": 100 * (max(loads) / least_load(model, table, loads) - 1),
    }
    tensors = pickle.loads(replies[0]).tensors
    return figures | commit_and_open(tensors, receipts, layout, strategy)


def commit_and_open(
    tensors: dict[str, TensorInfo],
    receipts: list[bytes],
    last_layout: Layout,
    strategy: TorchDistSaveShardedStrategy,
) -> dict[str, float]:
    """Writes the real metadata, for data files that are only described."""
    with tempfile.TemporaryDirectory() as root:
        store = dist_ckpt.open_store(root)
        transaction = RenameTransaction(store, new_folder_name(), overwrite=True, metrics={})
        # As most saves do, this one replaces a large `.metadata`.
        store.write_bytes(DCP_METADATA, bytes(REPLACED_BYTES))
        transaction.claim()
        folder = store.child(transaction.folder)
        common = write_common(folder, lambda file: write_archive(file, {}), 0)

        def prepare() -> None:
            received = [pickle.loads(own) for own in receipts]
            summary = SaveSummary(folder, transaction.folder, tensors, received)
            saved, index = Format(strategy.backend, strategy.version), strategy.build_index(summary)
            transaction.prepare(saved, index, common, strategy.build_dcp_metadata(summary), list)

        _, preparing = timed(prepare)
        start = time.perf_counter()
        transaction.publish()
        publishing = time.perf_counter() - start
        transaction.clean_up()
        located = locate(store, verify=True)  # Only the first rank does this.

        def open_on_a_rank() -> None:
            checkpoint = Checkpoint(store, located)
            strict = dist_ckpt.StrictHandling.RAISE_UNEXPECTED
            found = zip(last_layout, checkpoint.matcher.match(last_layout, strict)[0], strict=True)
            chunks = [(spec.key, chunk) for spec, own in found for chunk, _ in own.regions]
            checkpoint.reader._index.find(chunks, [])

        before = read_mb()
        _, opening = timed(open_on_a_rank)
        return {
            "prepare (s)": preparing,
            "publish (ms)": 1000 * publishing,
            "read by a rank (MB)": read_mb() - before,
            "index (MB)": (folder.existing_size("index") + (folder.size(PAGES) or 0)) / 1e6,
            ".metadata (MB)": (Path(root) / ".metadata").stat().st_size / 1e6,
            "open (s)": opening,
        }


def describe_file(name: str, layout: Layout, writes: list[Assignment]) -> DataFile:
    items, crcs = [], 0
    for at, box in writes:
        frame = frame_for(layout[at].dtype, box.sizes, box.volume * layout[at].itemsize)
        items.append(Item(layout[at].key, box, frame.length, len(frame.head)))
        crcs -= -frame.length // block_size(frame.length)
    return DataFile.of(name, items, bytes(4 * crcs), {})


def give_up(*_: object) -> None:
    raise TimeoutError


def measure_dcp(model: str, size: int, patience: int) -> dict[str, float]:
    """The same boxes, as the plans that DCP's ranks send."""
    gc.disable()
    sent = []
    for rank in range(size):
        items = []
        for key, dtype, _, shape, box, *_ in layout_of(model, rank, size):
            if box is None:
                continue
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
    parser.add_argument("--models", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--patience", type=int, default=120, help="seconds to allow DCP's planner")
    parser.add_argument("--alone", action="store_true", help="without DCP")
    parser.add_argument("--rounds", type=int, default=3, help="figures are their medians")
    arguments = parser.parse_args()
    for model in arguments.models:
        patient = partial(measure_dcp, patience=arguments.patience)
        contenders: dict[str, Measure] = {"dist_ckpt": measure_ours}
        contenders |= {} if arguments.alone else {"DCP": patient}
        for size in arguments.ranks:
            compare(contenders, model, size, arguments.rounds)


if __name__ == "__main__":
    main()
