"""One pipeline stage of a small GPT."""

import torch
from parallel import (
    INIT_STD,
    ColumnParallelLinear,
    Layout,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from torch import Tensor, nn
from torch.nn import functional as F

# The vocabulary and the heads divide among 1, 2, 3 or 6 ranks; the layers among 1, 2 or 4 stages.
VOCABULARY = 24
HEADS = 6
LAYERS = 4
WIDTH = 48
CONTEXT = 16


class Block(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = ColumnParallelLinear(WIDTH, 3 * WIDTH, layout)
        self.attention_out = RowParallelLinear(WIDTH, WIDTH, layout)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp_in = ColumnParallelLinear(WIDTH, 4 * WIDTH, layout)
        self.mlp_out = RowParallelLinear(4 * WIDTH, WIDTH, layout)

    def forward(self, x: Tensor) -> Tensor:
        # The fused output is this rank's heads of Q, then of K, then of V.
        q, k, v = (
            part.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        )
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class Stage(nn.Module):
    """The first stage takes tokens and the last returns logits; hidden states pass in between."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        if layout.is_first_stage:
            self.embedding = VocabParallelEmbedding(VOCABULARY, WIDTH, layout)
            self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * INIT_STD)
        count = LAYERS // layout.pp
        numbers = range(layout.pp_rank * count, (layout.pp_rank + 1) * count)
        self.layers = nn.ModuleDict({str(number): Block(layout) for number in numbers})
        if layout.is_last_stage:
            self.final_norm = nn.LayerNorm(WIDTH)
            self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x: Tensor) -> Tensor:
        if self.layout.is_first_stage:
            x = self.embedding(x) + self.positions
        for block in self.layers.values():
            x = block(x)
        return self.head(self.final_norm(x)) if self.layout.is_last_stage else x
