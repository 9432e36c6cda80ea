"""Short runs of transformers' Trainer and of ours."""

import os
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import transformers
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig

from dist_ckpt import huggingface
from tests.support.helpers import warnings_of
from tests.support.pretrained import gathered, weights

BATCH = 12
_ROWS = torch.randint(61, (5 * BATCH, 8), generator=torch.Generator().manual_seed(0)).tolist()
DATA = [{"input_ids": row, "labels": row} for row in _ROWS]


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def as_under_torchrun(rank):
    size = str(world_size())
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": size}
    os.environ |= {"LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def arguments(output, kind=TrainingArguments, **settings):
    """Five steps make an epoch."""
    defaults = {
        "max_steps": 8,
        "save_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": BATCH // 2 // world_size(),
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(str(output), **defaults | settings)


def build(source, output, mode="plain", *, stock=False, callbacks=(), **settings):
    """`mode` may name "fsdp" (that of transformers), "accelerate" (its FSDP2) and "lora"."""
    AcceleratorState._reset_state(reset_partial_state=True)
    args = arguments(output, **settings)
    layout = {"distributed_config": DistributedConfig(fsdp_size=world_size())}
    model = AutoModelForCausalLM.from_pretrained(source, **layout if "fsdp" in mode else {})
    if "lora" in mode:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1))
    kind = transformers.Trainer if stock else huggingface.Trainer
    trainer = kind(model, args, train_dataset=DATA, eval_dataset=DATA[:4], callbacks=[*callbacks])
    if "accelerate" in mode:
        _switch_on_fsdp(trainer)
    return trainer


def _switch_on_fsdp(trainer):
    """What accelerate does itself only if it finds GPUs."""
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    state.device = PartialState().device = torch.device("cpu")


def snapshot(model, optimizer, scheduler):
    names = {parameter: name for name, parameter in model.named_parameters()}
    moments = {
        f"{names[parameter]}/{kind}": gathered(value)
        for parameter, own in optimizer.state.items()
        for kind, value in own.items()
    }
    return weights(model) | moments | {"lr": torch.tensor(scheduler.get_last_lr())}


class Recorder(TrainerCallback):
    """Keeps the whole state as it was at each step, and at the start."""

    def __init__(self):
        self.states = {}

    def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
        self.states[state.global_step] = snapshot(model, optimizer, lr_scheduler)

    on_train_begin = on_step_end


def run(rank, source, output, mode="plain", resume=None, **settings):
    """The states by step, and our warnings."""
    if rank is not None:
        as_under_torchrun(rank)
    recorder = Recorder()
    trainer = build(source, output, mode, callbacks=[recorder], **settings)
    _, messages = warnings_of(trainer.train, resume)
    return (recorder.states, messages) if not rank else None


def folders(output):
    return sorted(int(path.name.split("-")[1]) for path in output.glob("checkpoint-*"))


class KillWriter(TrainerCallback):
    """Stops the process that writes before a step's save, and kills it when training goes on."""

    def __init__(self, step, then=lambda: None):
        self.step, self.then = step, then
        self.older = psutil.Process().children()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            _await_rotation(Path(args.output_dir), self.step - state.save_steps)
            new = (own for own in psutil.Process().children() if own not in self.older)
            [self.worker] = [own for own in new if "dist_ckpt" in " ".join(own.cmdline())]
            self.worker.suspend()

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.worker.kill()
            self.then()


def _await_rotation(output, step):
    deadline = time.monotonic() + 60
    while folders(output) != [step] or not list(output.glob("*/training_args.bin")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
