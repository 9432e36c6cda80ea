"""Save the pretrained GPT-2 as TP2 x PP2, then load it as TP3 and in one plain process.

Run it as `python examples/reshard_gpt2.py`; it starts its own ranks. It needs transformers, which
downloads the model, and 1 GB of temporary space. Any mismatch gives a non-zero exit status.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from dist_ckpt import ShardedTensor, ShardedTensorFactory, dist_checkpointing

MODEL = "openai-community/gpt2"
PROMPT = "The Eiffel Tower stands in the city of"
LAYERS, HEAD_WIDTH, VOCABULARY = 12, 64, 50257
# Three ranks add in another order than one does. The logits are near 100 in magnitude.
TOLERANCE = 1e-3

EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"
# The axis that tensor parallelism cuts; the rest is replicated. GPT-2's matrices are (in, out).
TP_AXIS = {
    EMBEDDING: 0,
    "layers.attn.c_attn.weight": 1,
    "layers.attn.c_attn.bias": 0,
    "layers.attn.c_proj.weight": 0,
    "layers.mlp.c_fc.weight": 1,
    "layers.mlp.c_fc.bias": 0,
    "layers.mlp.c_proj.weight": 0,
}

Weights = dict[str, Tensor]


def key_and_layer(name: str) -> tuple[str, int | None]:
    """All layers share a key, and so do the two tied embeddings."""
    if name.startswith("transformer.h."):
        _, _, layer, rest = name.split(".", 3)
        return f"layers.{rest}", int(layer)
    return EMBEDDING if name == HEAD else name, None


@dataclass(frozen=True)
class Layout:
    """A rank's place among `pp` pipeline stages of `tp` ranks. The default holds everything."""

    tp: int = 1
    pp: int = 1
    tp_rank: int = 0
    pp_rank: int = 0

    def holds(self, name: str) -> bool:
        _, layer = key_and_layer(name)
        if layer is None:
            layer = 0 if name in (EMBEDDING, "transformer.wpe.weight") else LAYERS - 1
        return layer * self.pp // LAYERS == self.pp_rank

    def cut(self, name: str, whole: Tensor) -> Tensor:
        """The part of a weight that this rank would hold in training."""
        key, _ = key_and_layer(name)
        if key not in TP_AXIS:
            return whole
        if key == EMBEDDING:
            whole = F.pad(whole, (0, 0, 0, -VOCABULARY % (128 * self.tp)))
        axis = TP_AXIS[key]
        parts = whole.chunk(3 if ".c_attn." in key else 1, axis)  # Its heads of each of Q, K and V.
        return torch.cat([part.chunk(self.tp, axis)[self.tp_rank] for part in parts], axis)

    def describe(self, name: str, local: Tensor) -> ShardedTensor | ShardedTensorFactory:
        """Say where one of this rank's tensors lies in the whole model."""
        key, layer = key_and_layer(name)
        axis = TP_AXIS.get(key)
        offsets = [] if layer is None else [(0, layer, LAYERS)]
        prepended = len(offsets)
        if axis is not None:
            offsets.append((prepended + axis, self.tp_rank, self.tp))
        # The output embedding is a copy of the input's, and an uncut tensor a copy of TP rank 0's.
        replica_id = (int(name == HEAD), self.tp_rank if axis is None else 0)

        def shard(key: str, data: Tensor, replica_id: tuple[int, ...]) -> ShardedTensor:
            return ShardedTensor.from_rank_offsets(
                key,
                data,
                *offsets,
                replica_id=replica_id,
                prepend_axis_num=prepended,
                allow_shape_mismatch=key == EMBEDDING,  # Its padding depends on the layout.
            )

        def split_qkv(
            key: str, data: Tensor, replica_id: tuple[int, ...], _: slice | None
        ) -> list[ShardedTensor]:
            parts = zip("qkv", data.chunk(3, axis), strict=True)
            return [shard(f"{key}.{letter}", part, replica_id) for letter, part in parts]

        if ".c_attn." in key:
            # Stored fused, the order of the columns would depend on the number of ranks.
            return ShardedTensorFactory(
                key, local, split_qkv, lambda parts: torch.cat(parts, axis), replica_id
            )
        return shard(key, local, replica_id)

    def sharded_state(self, weights: Weights) -> dict[str, ShardedTensor | ShardedTensorFactory]:
        return {name: self.describe(name, local) for name, local in weights.items()}


def require_identical(found: Weights, expected: Weights, where: str) -> None:
    for name, tensor in expected.items():
        if not torch.equal(found[name].view(torch.int32), tensor.view(torch.int32)):
            sys.exit(f"FAILED: {name} differs from the original {where}")


def tensor_parallel_logits(weights: Weights, tokens: Tensor) -> Tensor:
    """GPT-2's forward pass, from each rank's shards alone."""

    def summed(x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def column(x: Tensor, name: str) -> Tensor:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def row(x: Tensor, name: str) -> Tensor:
        return summed(x @ weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    rows = tokens - dist.get_rank() * len(weights[EMBEDDING])
    mine = (rows >= 0) & (rows < len(weights[EMBEDDING]))
    x = summed(weights[EMBEDDING][rows * mine] * mine[:, None])
    x = x + weights["transformer.wpe.weight"][: len(tokens)]
    for block in (f"transformer.h.{layer}" for layer in range(LAYERS)):
        fused = column(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = fused.view(len(tokens), 3, -1, HEAD_WIDTH).permute(1, 2, 0, 3)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + row(heads.transpose(0, 1).flatten(1), f"{block}.attn.c_proj")
        hidden = column(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        x = x + row(F.gelu(hidden, approximate="tanh"), f"{block}.mlp.c_proj")
    local = norm(x, "transformer.ln_f") @ weights[HEAD].T
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, local)
    return torch.cat(parts, dim=1)[:, :VOCABULARY]


def report(message: str) -> None:
    dist.barrier()  # Not before every rank has passed its checks.
    if dist.get_rank() == 0:
        print(message, flush=True)


def run_rank(action: str, tp: int, folder: Path) -> None:
    """What each process under torchrun does."""
    dist.init_process_group("gloo")
    pp_rank, tp_rank = divmod(dist.get_rank(), tp)
    layout = Layout(tp, dist.get_world_size() // tp, tp_rank, pp_rank)
    label = f"TP{tp} x PP{layout.pp}"
    original = torch.load(folder / "original.pt", mmap=True)
    shards = {n: layout.cut(n, w) for n, w in original["weights"].items() if layout.holds(n)}

    if action == "save":
        state = layout.sharded_state(shards)
        dist_checkpointing.save(state, folder / "checkpoint", check_replicas=True)
        padded = tp * len(shards[EMBEDDING if pp_rank == 0 else HEAD])
        report(f"{label}: saved, with the vocabulary padded to {padded}")
    else:
        # NaN exposes any element that the load leaves out, in the padding too.
        loaded = {name: torch.full_like(shard, torch.nan) for name, shard in shards.items()}
        dist_checkpointing.load(layout.sharded_state(loaded), folder / "checkpoint")
        require_identical(loaded, shards, f"on rank {dist.get_rank()} of {label}")
        padded = tp * len(loaded[EMBEDDING])
        report(f"{label}: all shards are bit-identical, with zeros padding to {padded}")

        gap = (tensor_parallel_logits(loaded, original["tokens"]) - original["logits"]).abs().max()
        if not gap <= TOLERANCE:
            sys.exit(f"FAILED: the logits of {label} are off by {gap:.1e}")
        report(f"{label}: logits match (largest difference {gap:.1e}, tolerance {TOLERANCE:.0e})")
    dist.destroy_process_group()


def launch(action: str, folder: Path, *, tp: int, pp: int) -> None:
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={tp * pp}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        f"--log-dir={folder / 'logs'}",
        *(__file__, action, str(tp), str(folder)),
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    if subprocess.run(command, env=environment).returncode:
        sys.exit(f"FAILED: the {action} as TP{tp} x PP{pp} stopped with the error above")


@torch.no_grad()
def main() -> None:
    import transformers  # Imported here because it is slow, and the ranks do not need it.

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    pretrained = transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()
    for parameter in pretrained.parameters():
        # They are mapped from a file, unaligned, and BLAS may round differently on such memory.
        parameter.data = parameter.data.clone()
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    weights, logits = pretrained.state_dict(), pretrained(tokens).logits[0]
    print(f"{MODEL}: {pretrained.num_parameters():,} parameters", flush=True)

    with tempfile.TemporaryDirectory(prefix="dist_ckpt-gpt2-") as name:
        folder = Path(name)
        original = {"weights": weights, "tokens": tokens[0], "logits": logits}
        torch.save(original, folder / "original.pt")
        launch("save", folder, tp=2, pp=2)
        launch("load", folder, tp=3, pp=1)

        # No process group and no padding: the checkpoint goes straight into a stock model.
        fresh = transformers.GPT2LMHeadModel(pretrained.config).eval()
        dist_checkpointing.load(Layout().sharded_state(fresh.state_dict()), folder / "checkpoint")

    require_identical(fresh.state_dict(), weights, "in one process")
    fresh_logits = fresh(tokens).logits[0]
    require_identical({"logits": fresh_logits}, {"logits": logits}, "in one process")
    print(f"One process: all {len(weights)} tensors and the logits are bit-identical")
    print(f"OK: {PROMPT!r} -> {tokenizer.decode(fresh_logits[-1].argmax())!r}")


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        run_rank(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
    else:
        main()
