"""What a Trainer's checkpoint holds, and the files beside it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer import TRAINING_ARGS_NAME

from ..adapters.modules import NameTable
from .saving import config_files, files_in


def training_objects(trainer: Any) -> dict[str, Any]:
    """Those beside the model and the generators."""
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    objects = {
        "optimizer": optimizer,
        "lr_scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
    }
    return {key: value for key, value in objects.items() if value is not None}


def bare_model(trainer: Any) -> Any:
    return getattr(trainer.model, "_orig_mod", trainer.model)


def adapter_names(model: Any) -> list[str] | None:
    """With PEFT: what it would save, and whatever else training changes. Otherwise None."""
    if not getattr(model, "peft_config", None):
        return None
    from peft import get_peft_model_state_dict

    table, state = NameTable(model, ()), model.state_dict()
    saved = [get_peft_model_state_dict(model, state, adapter) for adapter in model.peft_config]
    kept = {id(tensor) for own in saved for tensor in own.values()}
    # A quantized model's buffers are its frozen weights.
    buffers = () if getattr(model, "hf_quantizer", None) else model.named_buffers()
    changing = trainable_names(model) | {table.clean(name) for name, _ in buffers}
    names = {table.clean(name): tensor for name, tensor in state.items()}
    return [name for name, tensor in names.items() if name in changing or id(tensor) in kept]


def trainable_names(model: nn.Module) -> set[str]:
    return {name for name, own in NameTable(model, ()).parameters.items() if own.requires_grad}


@contextmanager
def limited_to(model: nn.Module, names: Collection[str] | None) -> Iterator[None]:
    """Within it, the model's state dict has only these names. None stands for all."""
    if names is None:
        yield
        return
    table, wanted = NameTable(model, ()), set(names)

    def drop(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        for name in [name for name in state if table.clean(name) not in wanted]:
            del state[name]

    with model.register_state_dict_post_hook(drop):
        yield


def side_files(trainer: Any) -> dict[str, bytes]:
    """The config, the tokenizer and the arguments, as the stock Trainer writes them."""
    model = bare_model(trainer)
    with tempfile.TemporaryDirectory() as folder:
        for name, config in (adapters := getattr(model, "peft_config", None) or {}).items():
            config.save_pretrained(folder if name == "default" else os.path.join(folder, name))
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(trainer.args, os.path.join(folder, TRAINING_ARGS_NAME))
        has_config = isinstance(model, PreTrainedModel) and not adapters
        return files_in(folder) | (config_files(model) if has_config else {})
