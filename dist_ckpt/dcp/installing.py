"""For trainers that call DCP themselves, such as torchtitan."""

from __future__ import annotations

import torch.distributed.checkpoint as stock

from ..reporting import log
from .loading import load
from .saving import async_save, save


def install() -> None:
    """Make `torch.distributed.checkpoint.save`, `async_save` and `load` ours, in this process.

    A name that `from torch.distributed.checkpoint import save` has bound earlier stays PyTorch's.
    """
    if stock.save is not save:  # type: ignore[attr-defined]
        vars(stock).update(save=save, async_save=async_save, load=load)
        log.info("dist_ckpt now serves save, async_save and load of torch.distributed.checkpoint")
