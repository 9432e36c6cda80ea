"""Which set-ups the Trainer can serve, and which callbacks must find a finished folder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import transformers
from transformers import TrainerCallback
from transformers.trainer_utils import HubStrategy
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from ..errors import CheckpointingException

# The methods whose work we do instead, without passing the call on.
_REPLACED = (
    "_load_best_model",
    "_load_from_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_save_scaler",
    "save_model",
)
# For each logger of transformers that has `on_save`, whether that uploads the folder.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "ClearMLCallback": lambda own: own._log_model,
    "DVCLiveCallback": lambda own: own._log_model == "all",
    "MLflowCallback": lambda own: getattr(own, "_log_artifacts", False),
    "NeptuneCallback": lambda own: own._should_upload_checkpoint,
    "SwanLabCallback": lambda own: False,
    "TrackioCallback": lambda own: False,
    "WandbCallback": lambda own: own._log_model == "checkpoint",
}


def check_arguments(trainer: Any, mixin: type) -> None:
    args, classes = trainer.args, type(trainer).__mro__
    _refuse(
        {
            "DeepSpeed": args.deepspeed,
            "XLA": is_torch_xla_available(),
            "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
        }
    )
    if args.save_on_each_node:
        raise CheckpointingException(
            "save_on_each_node cannot be served: all ranks must reach one output_dir"
        )
    if args.push_to_hub and args.hub_strategy != HubStrategy.END:
        raise CheckpointingException(
            'A checkpoint is no model that the Hub could serve; set hub_strategy="end"'
        )
    for below in classes[classes.index(mixin) + 1 : classes.index(transformers.Trainer)]:
        if skipped := [name for name in _REPLACED if name in vars(below)]:
            raise CheckpointingException(
                f"{below.__name__}.{skipped[0]} would be skipped; list {mixin.__name__} last "
                f"among the bases of {type(trainer).__name__}"
            )


def check_accelerator(trainer: Any) -> None:
    """For what `accelerate launch` may have chosen."""
    state = trainer.accelerator.state
    _refuse(
        {
            "DeepSpeed": trainer.is_deepspeed_enabled,
            "FSDP version 1": trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2,
            "accelerate's Megatron-LM plug-in": state.distributed_type == "MEGATRON_LM",
        }
    )


def needs_checkpoint(callback: Any) -> bool:
    """Whether its `on_save` may read the folder."""
    if hasattr(callback, "needs_checkpoint"):
        return bool(callback.needs_checkpoint)
    owner = next((own for own in type(callback).__mro__ if "on_save" in vars(own)), TrainerCallback)
    if owner.__module__.startswith("transformers.") and owner.__name__ in _UPLOADS:
        return bool(_UPLOADS[owner.__name__](callback))
    return owner is not TrainerCallback


def _refuse(uses: dict[str, object]) -> None:
    for name in filter(uses.get, uses):
        raise CheckpointingException(
            f"dist_ckpt cannot save a run with {name}; use DDP or FSDP2, or transformers.Trainer"
        )
