"""What `dist_ckpt.megatron.install()` adds to our own calls, on the same leaves of Megatron's.

It changes Megatron for the rest of the process, so it must come after the other parts.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import asynchronous
import synchronous
import torch.distributed as dist
from contenders import Contender, IsDone, megatron_leaves
from harness import State

import dist_ckpt
import dist_ckpt.megatron

OWN, DOOR = "dist_ckpt", "behind install()"


class Caller(Contender):
    def __init__(self, api: Any, queue: Any, saver: object = None, loader: object = None) -> None:
        self._api, self._queue, self._saver, self._loader = api, queue, saver, loader
        self._leaves = cache(megatron_leaves)

    def save(self, state: State, folder: Path) -> None:
        self._api.save(self._leaves(state), folder, self._saver)

    def start(self, state: State, folder: Path) -> IsDone:
        request = self._api.save(self._leaves(state), folder, self._saver, async_sharded_save=True)
        self._queue.schedule_async_request(request)
        return lambda: bool(self._queue.maybe_finalize_async_calls())

    def load(self, state: State, folder: Path) -> None:
        self._api.load(self._leaves(state), folder, self._loader)

    def close(self) -> None:
        self._queue.close()


def as_the_trainer_calls() -> Caller:
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import async_utils, fully_parallel, torch

    dist_ckpt.megatron.install()
    saver = torch.TorchDistSaveShardedStrategy("torch_dist", 1)
    return Caller(
        dist_checkpointing,
        async_utils.AsyncCallsQueue(persistent=True),
        fully_parallel.FullyParallelSaveStrategyWrapper(saver, dist.group.WORLD),
        torch.TorchDistLoadShardedStrategy(),
    )


def compare(title: str, rows: State, columns: State, root: Path, rounds: int) -> None:
    own = Caller(dist_ckpt, dist_ckpt.AsyncCallsQueue(persistent=True))
    callers: dict[str, Contender] = {OWN: own, DOOR: as_the_trainer_calls()}
    for results in (
        synchronous.measure(callers, rows, columns, root, rounds),
        asynchronous.measure(callers, rows, root, rounds),
    ):
        results.print(f"{title}, megatron")
        results.print_overhead(DOOR, OWN)
