"""Finds the non-persistent buffers that `to_empty` left unfilled, since no checkpoint fills them.

Nothing marks such memory. So a save notes a digest of each, and a load looks at whether the
model's parameters were ever written.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ..compat import write_count
from ..errors import abridge
from ..memory import dtype_name, tensor_bytes, why_not_dense
from ..serialization.fingerprint import digest
from ..state.notes import BUFFERS
from ..subclasses import PLAIN_TYPES
from .load_context import LoadContext
from .placed import local_part
from .recording import Recording

_SAMPLES = 251  # A prime, so that they do not all fall in one column.


def note_unstored_buffers(recording: Recording, buffers: Mapping[str, torch.Tensor]) -> None:
    for key, buffer in buffers.items():
        if (sample := _sample(buffer)) is not None:
            is_constant = not _was_written(buffer)
            recording.notes[BUFFERS][key] = (_form(buffer), _digest(sample), is_constant)


def warn_of_unfilled_buffers(
    stored: LoadContext, buffers: Mapping[str, torch.Tensor], members: Iterable[nn.Module]
) -> None:
    if not buffers:
        return
    # Layers fill their parameters in place, so only `to_empty` and copying leave one unwritten.
    is_bare = any(
        not _was_written(parameter)
        for member in members
        if hasattr(member, "reset_parameters")
        for parameter in member.parameters(recurse=False)
    )
    saved = stored.notes.get(BUFFERS, {})
    if keys := [k for k, own in buffers.items() if _is_unfilled(own, saved.get(k), is_bare)]:
        stored.warnings.append(
            f"Nothing seems to have filled the buffers {abridge(keys)}, which are non-persistent "
            "and so in no checkpoint. If the model was built on the meta device, compute them "
            "after to_empty() and before loading"
        )


def _is_unfilled(buffer: torch.Tensor, saved: tuple[str, str, bool] | None, is_bare: bool) -> bool:
    sample = _sample(buffer)
    if sample is None:
        return buffer.is_meta
    sizes = sample.double().abs() if sample.is_floating_point() else sample.new_ones(1).double()
    has_nan, is_untouched = bool(sizes.isnan().any()), not _was_written(buffer)
    if saved is None or saved[0] != _form(buffer):
        return has_nan or (is_bare and is_untouched)
    if saved[1] == _digest(sample):
        return False
    is_blank = not any(tensor_bytes(sample))
    is_junk = is_blank or bool(((sizes > 1e20) | ((sizes > 0) & (sizes < 1e-30))).any())
    return has_nan or is_bare or (is_untouched and saved[2] and is_junk)


def _sample(buffer: torch.Tensor) -> torch.Tensor | None:
    local = local_part(buffer)
    if type(local) not in PLAIN_TYPES or local.is_meta or why_not_dense(local):
        return None
    flat: torch.Tensor = local.detach().reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLES)].cpu() if len(flat) else None


def _was_written(tensor: torch.Tensor) -> bool:
    local = local_part(tensor)
    if type(local) not in PLAIN_TYPES or local.is_inference() or not local.numel():
        return True
    return bool(write_count(local) or write_count(tensor))


def _form(buffer: torch.Tensor) -> str:
    return f"{dtype_name(buffer.dtype)} {tuple(buffer.shape)} {tuple(local_part(buffer).shape)}"


def _digest(sample: torch.Tensor) -> str:
    return digest([tensor_bytes(sample)]).hex()
