"""How long a save stops transformers' Trainer and ours, under DDP.

    make bench ARGS="--parts trainer"

The model has the shape of SmolLM2-135M, in fp32 with AdamW: 1.6 GB a checkpoint. A stall runs from
the end of a step to `on_save`, with the rotation to two checkpoints. Between saves the run idles
until the last one is on disk, as a run that saves every few minutes does.
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from harness import Results, remove

from dist_ckpt import huggingface

TRAINERS = {"transformers": transformers.Trainer, "dist_ckpt": huggingface.Trainer}
CONFIG = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)


class Timer(transformers.TrainerCallback):
    needs_checkpoint = False

    def __init__(self, results: Results, name: str) -> None:
        self._results, self._name = results, name

    def on_step_end(self, *_: Any, **__: Any) -> None:
        dist.barrier()
        self._start = time.perf_counter()

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        stall = (time.perf_counter() - self._start) * 1000
        self._results.add("stall (ms)", self._name, stall)
        if state.global_step == 1:
            self._results.add("stall of the first save (ms)", self._name, stall)
        # Both write this file after the weights.
        while not Path(
            args.output_dir, f"checkpoint-{state.global_step}/training_args.bin"
        ).exists():
            time.sleep(0.02)
        os.sync()


def compare(root: Path, rounds: int, device: str) -> None:
    rank, size, results = str(dist.get_rank()), str(dist.get_world_size()), Results()
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    for name, kind in TRAINERS.items():
        arguments = transformers.TrainingArguments(
            str(root / "trainer"),
            max_steps=rounds + 1,
            save_steps=1,
            save_total_limit=2,
            per_device_train_batch_size=1,
            use_cpu=device == "cpu",
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        transformers.logging.disable_progress_bar()
        data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (64, 4))]
        model = transformers.LlamaForCausalLM(CONFIG)
        trainer = kind(model, arguments, train_dataset=data, callbacks=[Timer(results, name)])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        del model, trainer
        remove(root / "trainer")
    results.print("transformers' Trainer, 1.6 GB")
    if dist.get_rank() == 0:
        stalls = results.summary()["stall (ms)"]
        ratio = stalls["transformers"] / stalls["dist_ckpt"]
        print(f"  {'stall, times shorter (the aim is 5)':38}{ratio:.1f}", flush=True)
