"""Exports a Megatron checkpoint within a memory limit, against a durable copy of its files.

    python benchmarks/export.py [--gigabytes 4] [--memory 256MB] [--rounds 3] [--dir DIR]

It needs Linux, and three times the checkpoint's size on the disk. Megatron's own `save` writes the
source, as two tensor-parallel ranks cut it. Each run has a new process, as in convert.py.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from convert import copy_durably, measure, print_against_copy, remove

from dist_ckpt.tools import diff, export_model, import_model

TP = 2
HIDDEN, FFN, VOCABULARY, HEADS, GROUPS, HEAD = 2048, 8192, 128_256, 32, 8, 64
# Of Llama 3.2 1B: each shape, the axis that tensor parallelism cuts, and into how many parts.
IN_A_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": ((HIDDEN,), 0, 1),
    "self_attention.linear_qkv.weight": (((HEADS + 2 * GROUPS) * HEAD, HIDDEN), 0, TP),
    "self_attention.linear_proj.weight": ((HIDDEN, HEADS * HEAD), 1, TP),
    "mlp.linear_fc1.layer_norm_weight": ((HIDDEN,), 0, 1),
    "mlp.linear_fc1.weight": ((2 * FFN, HIDDEN), 0, 2 * TP),
    "mlp.linear_fc2.weight": ((HIDDEN, FFN), 1, TP),
}
OUTSIDE = {
    "embedding.word_embeddings.weight": ((VOCABULARY, HIDDEN), 0, TP),
    "decoder.final_layernorm.weight": ((HIDDEN,), 0, 1),
    "output_layer.weight": ((VOCABULARY, HIDDEN), 0, TP),
}


def bf16_bytes(tensors: dict[str, Any]) -> int:
    return sum(2 * torch.Size(shape).numel() for shape, _, _ in tensors.values())


def save_with_megatron(path: Path, layers: int) -> None:
    warnings.simplefilter("ignore")
    torch.cuda.synchronize, torch.cuda.current_device = (lambda: None), (lambda: "cpu")
    from megatron.core.dist_checkpointing import ShardedTensor, save

    def shards(key: str, cut: Any, *stacked: tuple[int, int, int]) -> list[Any]:
        shape, axis, parts = cut
        local = [size // parts if own == axis else size for own, size in enumerate(shape)]
        return [
            ShardedTensor.from_rank_offsets(
                key,
                torch.empty(local, dtype=torch.int16).random_().view(torch.bfloat16),
                *stacked,
                (axis + len(stacked), part, parts),
                prepend_axis_num=len(stacked),
            )
            for part in range(parts)
        ]

    state = {key: shards(key, cut) for key, cut in OUTSIDE.items()}
    for layer in range(layers):
        for key, cut in IN_A_LAYER.items():
            state[f"{layer}.{key}"] = shards(f"decoder.layers.{key}", cut, (0, layer, layers))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    path.mkdir()
    save(state, str(path))
    dist.destroy_process_group()


def write_config(folder: Path, layers: int) -> None:
    fields = {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    fields |= {"hidden_size": HIDDEN, "intermediate_size": FFN}
    fields |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS}
    (folder / "config.json").write_text(json.dumps(fields))


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(root: Path, rounds: int, gigabytes: float = 4.0, memory: str = "256MB") -> None:
    source, copy, model, back = (root / name for name in ("megatron", "copy", "model", "back"))
    layers = max(1, -int((bf16_bytes(OUTSIDE) - gigabytes * 1e9) // bf16_bytes(IN_A_LAYER)))
    in_new_process(save_with_megatron, source, layers)
    write_config(root, layers)
    os.sync()
    cases = {
        "durable copy": partial(copy_durably, source, copy),
        "export": partial(export_model, source, model, config_from=root, memory=memory),
        "import": partial(import_model, model, back, memory=memory),
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    # Each run follows the deletion of as many bytes, since that affects its time.
    for _ in range(rounds):
        for name, made in {"durable copy": copy, "export": model}.items():
            results[name].append(in_new_process(measure, cases[name]))
            remove(made)
    cases["export"]()
    for number in range(rounds):
        results["import"].append(in_new_process(measure, cases["import"]))
        if number == 0 and not diff(source, back, include="*weight").equal:
            raise RuntimeError("Export followed by import changed the values")
        remove(back)
    remove(model)

    nbytes = sum(file.stat().st_size for file in source.iterdir())
    remove(source)
    print(f"\nA Llama of {nbytes / 1e9:.2f} GB at TP {TP}, --memory {memory}, {rounds} rounds")
    print_against_copy(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--memory", default="256MB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", help="a folder on the disk to be measured")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        compare(Path(folder), arguments.rounds, arguments.gigabytes, arguments.memory)


if __name__ == "__main__":
    main()
