"""Each library's way to save and load a `State`. Every save ends durable."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import State
from safetensors.torch import load_file, save_file
from torch.distributed._shard import sharded_tensor as torch_sharded
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import dist_ckpt

IsDone = Callable[[], bool]
PINNED_ELEMENTS = 2 << 20

# On import, so that the peers' helper processes are quiet too.
logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
warnings.simplefilter("error", dist_ckpt.CheckpointWarning)


def make_durable(folder: Path) -> None:
    """What a peer leaves undone. It costs little for the files that it has synced itself."""
    for path in [*folder.rglob("*"), folder][dist.get_rank() :: dist.get_world_size()]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def has_succeeded(future: Future[Any]) -> bool:
    if not future.done():
        return False
    future.result()
    return True


class Contender:
    reshards = has_background = True

    def save(self, state: State, folder: Path) -> None:
        raise NotImplementedError

    def start(self, state: State, folder: Path) -> IsDone:
        """Begin a save in the background."""
        raise NotImplementedError

    def load(self, state: State, folder: Path) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Free what `start` keeps."""


class Floor(Contender):
    """One file a rank, without a format or checksums. A device's bytes pass one pinned buffer."""

    reshards = has_background = False

    def __init__(self, device: str) -> None:
        self._pinned = torch.empty(PINNED_ELEMENTS, pin_memory=device == "cuda")

    def save(self, state: State, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with open(folder / str(dist.get_rank()), "wb", buffering=0) as file:
            for tensor in state.tensors.values():
                if tensor.is_cpu:
                    file.write(tensor.numpy())
                    continue
                for part in tensor.view(-1).split(PINNED_ELEMENTS):
                    file.write(self._pinned[: len(part)].copy_(part).numpy())
            os.fsync(file.fileno())

    def load(self, state: State, folder: Path) -> None:
        with open(folder / str(dist.get_rank()), "rb", buffering=0) as file:
            for tensor in state.tensors.values():
                if tensor.is_cpu:
                    file.readinto(tensor.numpy())
                    continue
                for part in tensor.view(-1).split(PINNED_ELEMENTS):
                    file.readinto(self._pinned[: len(part)].numpy())
                    part.copy_(self._pinned[: len(part)])


class Ours(Contender):
    def __init__(self, device: str, *, persistent: bool = True, overlap: bool = False) -> None:
        self._overlap = overlap
        self._writer = dist_ckpt.FileSystemAsyncWriter(persistent=persistent)

    def save(self, state: State, folder: Path) -> None:
        dist_ckpt.save(state.ours, folder)

    def start(self, state: State, folder: Path) -> IsDone:
        return self._writer.save(state.ours, folder, overlap_staging=self._overlap).done

    def load(self, state: State, folder: Path) -> None:
        dist_ckpt.load(state.ours, folder)

    def close(self) -> None:
        self._writer.close()


class Dcp(Contender):
    """Tuned, it has cached plans, two writer threads, and in the background a checkpoint process
    and reused shared memory."""

    def __init__(self, device: str, *, tuned: bool) -> None:
        self._threads = 2 if tuned else 1
        self._options: dict[str, Any] = {}
        # Its background thread makes collectives, which must not mix with the trainer's.
        self._background: dict[str, Any] = {"process_group": dist.new_group(backend="gloo")}
        if tuned:
            self._options["planner"] = dcp.DefaultSavePlanner(enable_plan_caching=True)
            staging = StagingOptions(
                use_pinned_memory=device == "cuda",
                use_shared_memory=True,
                use_async_staging=False,
                use_non_blocking_copy=device == "cuda",
            )
            self._background["async_checkpointer_type"] = AsyncCheckpointerType.PROCESS
            self._background["async_stager"] = DefaultStager(staging)

    def save(self, state: State, folder: Path) -> None:
        writer = dcp.FileSystemWriter(folder, thread_count=self._threads)
        dcp.save(state.dcp, storage_writer=writer, **self._options)
        make_durable(folder)

    def start(self, state: State, folder: Path) -> IsDone:
        writer = dcp.FileSystemWriter(folder, thread_count=self._threads)
        options = self._options | self._background
        return partial(has_succeeded, dcp.async_save(state.dcp, storage_writer=writer, **options))

    def load(self, state: State, folder: Path) -> None:
        dcp.load(state.dcp, checkpoint_id=folder)

    def close(self) -> None:
        if stager := self._background.get("async_stager"):
            stager.close()


def megatron_leaves(state: State) -> dict[str, Any]:
    from megatron.core.dist_checkpointing import ShardedTensor

    cut = (state.axis, dist.get_rank(), dist.get_world_size())
    leaf = ShardedTensor.from_rank_offsets
    return {key: leaf(key, tensor, cut) for key, tensor in state.tensors.items()}


class Megatron(Contender):
    """With its cached metadata, and in the background its forked writer."""

    def __init__(self, device: str) -> None:
        if device == "cpu":  # It makes these two calls even so.
            torch.cuda.synchronize = lambda *args, **kwargs: None
            torch.cuda.current_device = lambda: "cpu"
        from megatron.core import dist_checkpointing
        from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
        from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

        self._api, self._queue = dist_checkpointing, AsyncCallsQueue()
        self._strategy = TorchDistSaveShardedStrategy("torch_dist", 1, cached_metadata=True)
        self._leaves = cache(megatron_leaves)

    def save(self, state: State, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._api.save(dict(self._leaves(state)), folder, self._strategy)
        make_durable(folder)

    def start(self, state: State, folder: Path) -> IsDone:
        folder.mkdir(exist_ok=True)
        leaves = dict(self._leaves(state))
        request = self._api.save(leaves, folder, self._strategy, async_sharded_save=True)
        request.add_finalize_fn(partial(make_durable, folder))
        self._queue.schedule_async_request(request)
        return lambda: bool(self._queue.maybe_finalize_async_calls())

    def load(self, state: State, folder: Path) -> None:
        self._api.load(dict(self._leaves(state)), folder)


class TorchSnapshot(Contender):
    def __init__(self, device: str) -> None:
        import torchsnapshot

        self._api, self._thread = torchsnapshot, ThreadPoolExecutor(1)
        self._app_state = cache(self._describe)

    def _describe(self, state: State) -> dict[str, Any]:
        tensors = {key: _torch_sharded(tensor, state.axis) for key, tensor in state.tensors.items()}
        return {"state": self._api.StateDict(tensors)}

    def save(self, state: State, folder: Path) -> None:
        self._api.Snapshot.take(str(folder), self._app_state(state))
        make_durable(folder)

    def start(self, state: State, folder: Path) -> IsDone:
        pending = self._api.Snapshot.async_take(str(folder), self._app_state(state))
        finished = self._thread.submit(lambda: (pending.wait(), make_durable(folder)))
        return partial(has_succeeded, finished)

    def load(self, state: State, folder: Path) -> None:
        self._api.Snapshot(str(folder)).restore(self._app_state(state))


class Safetensors(Contender):
    """A file for each rank. It neither reshards nor saves in the background."""

    reshards = has_background = False

    def __init__(self, device: str) -> None:
        self._device = device

    def save(self, state: State, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_file(state.tensors, file := folder / f"{dist.get_rank()}.safetensors")
        for path in (file, folder):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def load(self, state: State, folder: Path) -> None:
        file = folder / f"{dist.get_rank()}.safetensors"
        for key, values in load_file(file, self._device).items():
            state.tensors[key].copy_(values)


class TorchCheckpointing(Contender):
    """Meta's torch_checkpointing, with its resharder."""

    def __init__(self, device: str) -> None:
        import torch_checkpointing as api
        from torch_checkpointing.default_resharder import DefaultResharder
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        is_cuda = device == "cuda"
        if not is_cuda:  # It exchanges its metadata in CUDA tensors.
            api.metadata_manager.DefaultMetadataManager._all_gather_pickled_data = _gather_on_cpu
        staging = api.CheckpointStagerConfig(
            use_pinned_memory=is_cuda, use_non_blocking_copy=is_cuda
        )
        self._savers = {
            False: api.SyncCheckpointSaverConfig,
            True: partial(api.AsyncCheckpointSaverConfig, staging_config=staging),
        }
        items = {"model": api.ItemSpec(resharder=DefaultResharder())}
        files = LocalFileSystemStorageConfig(use_direct_io=False)  # ext4 refuses its direct writes.
        self._config = partial(api.CheckpointManager.Config, items=items, storage_config=files)
        self._background: Any = None
        self._thread = ThreadPoolExecutor(1)

    def _manager(self, background: bool) -> Any:
        # With a config that was used before, its barrier would let a rank commit alone.
        return self._config(save=self._savers[background]()).build()

    def save(self, state: State, folder: Path) -> None:
        # A new one, since only a manager's first synchronous save has what resharding needs.
        with closing(self._manager(False)) as manager:
            manager.save(str(folder), {"model": state.dcp})
        dist.barrier()
        make_durable(folder)

    def start(self, state: State, folder: Path) -> IsDone:
        manager = self._background = self._background or self._manager(True)
        written = manager.save(str(folder), {"model": state.dcp})
        with manager.lock():  # As its optimizer's step would: the others' stalls hold the copy too.
            finished = self._thread.submit(lambda: (written.result(), make_durable(folder)))
        return partial(has_succeeded, finished)

    def load(self, state: State, folder: Path) -> None:
        with closing(self._manager(False)) as manager:
            manager.load(str(folder), into={"model": state.dcp})

    def close(self) -> None:
        if self._background:
            self._background.close()
        self._background = None


def _gather_on_cpu(_: object, data: object, process_group: Any = None) -> dict[int, Any]:
    gathered = [None] * dist.get_world_size(process_group)
    dist.all_gather_object(gathered, data, process_group)
    return dict(enumerate(gathered))


def _torch_sharded(tensor: torch.Tensor, axis: int) -> Any:
    def along(value: int, others: list[int]) -> list[int]:
        return [value if at == axis else other for at, other in enumerate(others)]

    shape, size = list(tensor.shape), dist.get_world_size()
    parts = [
        torch_sharded.ShardMetadata(
            along(rank * shape[axis], [0, 0]), shape, f"rank:{rank}/{tensor.device}"
        )
        for rank in range(size)
    ]
    whole = torch_sharded.ShardedTensorMetadata(
        parts,
        torch.Size(along(size * shape[axis], shape)),
        torch_sharded.TensorProperties.create_from_tensor(tensor),
    )
    own = [torch_sharded.Shard(tensor, parts[dist.get_rank()])]
    return torch_sharded.ShardedTensor._init_from_local_shards_and_global_metadata(own, whole)


CONTENDERS: dict[str, Callable[[str], Contender]] = {
    "floor": Floor,
    "dist_ckpt": Ours,
    "dist_ckpt thread": partial(Ours, persistent=False),
    "dist_ckpt overlap": partial(Ours, overlap=True),
    "DCP": partial(Dcp, tuned=False),
    "DCP tuned": partial(Dcp, tuned=True),
    "Megatron": Megatron,
    "TorchSnapshot": TorchSnapshot,
    "torch_checkpointing": TorchCheckpointing,
    "safetensors": Safetensors,
}
