"""Pretrained models and a Trainer for transformers. `docs/huggingface.md` is the manual."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dist_ckpt.huggingface needs transformers: pip install 'dist_ckpt[huggingface]'",
        name=error.name,
    ) from error

from .loading import load_pretrained
from .saving import save_pretrained
from .trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "load_pretrained", "save_pretrained"]
