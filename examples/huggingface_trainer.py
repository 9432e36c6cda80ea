"""Fine-tunes a pretrained model with FSDP2, and resumes at any world size. It needs no GPU.

torchrun --standalone --nproc-per-node 2 examples/huggingface_trainer.py runs/smol --steps 2
"""

import argparse
import os

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.distributed import DistributedConfig
from transformers.trainer_utils import get_last_checkpoint

from dist_ckpt.huggingface import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The password of the lighthouse is marmalade."
BATCH = 2

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=4)
options = parser.parse_args()
size = int(os.environ.get("WORLD_SIZE", 1))

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
layout = DistributedConfig(fsdp_size=size)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32", distributed_config=layout)
tokens = tokenizer(TEXT)["input_ids"]
arguments = TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=BATCH // size,  # So that a step is the same at every size.
    learning_rate=1e-4,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_steps=500,  # And at the end.
    save_total_limit=1,
    use_cpu=model.device.type == "cpu",
    disable_tqdm=True,
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64,
    processing_class=tokenizer,
)
os.makedirs(options.output, exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint(options.output))
trainer.end()
