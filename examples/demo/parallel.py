"""Tensor-parallel layers, and a rank's place among the others. Nothing here is about saving."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

INIT_STD = 0.05


@dataclass(frozen=True)
class Layout:
    """`pp` pipeline stages, each of `tp` consecutive ranks."""

    tp: int
    pp: int
    tp_rank: int
    pp_rank: int
    tp_group: dist.ProcessGroup

    @classmethod
    def create(cls, tp: int) -> "Layout":
        tp_group, _ = dist.new_subgroups(tp)
        pp_rank, tp_rank = divmod(dist.get_rank(), tp)
        return cls(tp, dist.get_world_size() // tp, tp_rank, pp_rank, tp_group)

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp - 1

    def random_shard(self, rows: int, columns: int, axis: int) -> nn.Parameter:
        # Drawing the whole matrix keeps the generators of a stage's ranks in step.
        whole = torch.randn(rows, columns) * INIT_STD
        return nn.Parameter(whole.chunk(self.tp, axis)[self.tp_rank].contiguous())


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _SumGradients(torch.autograd.Function):
    """Every rank uses the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, ctx.group), None


class _SumOutputs(torch.autograd.Function):
    """Every rank holds one term of the output, so each gets the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class ColumnParallelLinear(nn.Module):
    """Each rank computes some of the outputs."""

    def __init__(self, inputs: int, outputs: int, layout: Layout) -> None:
        super().__init__()
        self.group = layout.tp_group
        self.weight = layout.random_shard(outputs, inputs, axis=0)
        self.bias = nn.Parameter(torch.zeros(outputs // layout.tp))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_SumGradients.apply(x, self.group), self.weight, self.bias)


class RowParallelLinear(nn.Module):
    """Each rank takes some of the inputs. The bias is added once, so it is replicated."""

    def __init__(self, inputs: int, outputs: int, layout: Layout) -> None:
        super().__init__()
        self.group = layout.tp_group
        self.weight = layout.random_shard(outputs, inputs, axis=1)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return _SumOutputs.apply(F.linear(x, self.weight), self.group) + self.bias


class VocabParallelEmbedding(nn.Module):
    """Each rank holds a range of the tokens."""

    def __init__(self, vocabulary: int, width: int, layout: Layout) -> None:
        super().__init__()
        self.group = layout.tp_group
        self.weight = layout.random_shard(vocabulary, width, axis=0)
        self.first_token = layout.tp_rank * len(self.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens - self.first_token
        mine = (rows >= 0) & (rows < len(self.weight))
        return _SumOutputs.apply(
            F.embedding(rows * mine, self.weight) * mine[..., None], self.group
        )
