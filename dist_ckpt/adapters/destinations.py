"""The leaves that fill a tensor from the checkpoint, and new tensors to be filled."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..compat import spread_like
from ..errors import CheckpointLayoutError, abridge, describe
from ..geometry import row_major_strides
from ..memory import dtype_name, dtype_named, dtype_on
from ..planning.layout import Copies
from ..serialization.allowlist import resolve
from ..state.kinds import Deferred, Expansion, Path, is_dtensor, key_of, mapped
from ..state.leaves import InferredShard
from ..state.values import with_values
from ..subclasses import DERIVED, PLAIN_TYPES, flatten, is_composite, plain_view, settings_of
from .blocks import inner_part, shard_key
from .contexts import stored_context
from .load_context import LoadContext, Unread
from .placed import Placed, own_shards, place

_SAME_LAYOUT = "load it under the layout that saved it"
_SAME_QUANTIZATION = "quantize the destination as it was for saving"


def request(
    stored: LoadContext, key: str, tensor: Any, copies: Copies = Copies.EQUAL
) -> list[InferredShard]:
    """The leaves that fill `tensor` in place. Raises if they could not give it the stored value."""
    stored.taken.add(key)
    if (own := own_shards(key, tensor)) is not None:
        return own
    placed = place(key, tensor, copies)
    if type(placed.local) in PLAIN_TYPES and key in stored.source.tensors:
        return placed.leaves(key)
    stored.has_subclasses |= type(placed.local) not in PLAIN_TYPES
    return _request(stored, *_own_shard(stored, key, placed))


def allocate(
    stored: LoadContext, key: str, like: Any = None, dtype: torch.dtype | None = None
) -> Any:
    """A new tensor of the stored kind. It is laid out as `like`, or else whole on the CPU."""
    info = stored.unread(key).info
    if like is None and not info.dtype:
        raise _cannot_reshard(stored, key)
    if like is None:
        like = torch.empty((), device="cpu").expand(info.shape)
    own_key, placed = _own_shard(stored, key, place(key, like, Copies.EQUAL))
    is_ordinary = plain_view(placed.local) is not None
    if own_key == key and is_ordinary and not stored.form(key):
        dtype = dtype_on(like.device, dtype or dtype_named(info.dtype))
        order = torch.contiguous_format if 0 in like.stride() else torch.preserve_format
        return torch.empty_like(like, dtype=dtype, requires_grad=False, memory_format=order)
    local = _new(stored, own_key, placed, dtype)
    return spread_like(like, local) if is_dtensor(like) else local


def with_foreign_tensors(stored: LoadContext, path: Path, value: Any) -> Any:
    """A fresh object's state, with leaves for the tensors that it lacks or has in another size.

    Ours come with the common state, but other libraries store each tensor under a key.
    """
    found: dict[Path, Unread] = {}
    if (key := key_of(path)) in stored.source.tensors:
        found[()] = stored.unread(key)
    for key, (where, info) in stored.placed.items() if stored.source.is_foreign else ():
        if where[: len(path)] == path:
            found[where[len(path) :]] = Unread(key, info)
    present: dict[str, Any] = {}
    if found:
        mapped(value, lambda part, where: present.setdefault(key_of(where), part))
    new = {}
    for where, unread in found.items():
        current = present.get(key_of(where))
        is_plain = type(current) in PLAIN_TYPES
        has_place = isinstance(current, torch.Tensor) and (
            not is_plain or current.shape == unread.info.shape
        )
        # What was saved in shards is not wanted whole.
        if not has_place and len(stored.source.chunks(unread.key)) <= 1:
            new[where] = Deferred(partial(_expand_new, stored, unread.key))
    return with_values(value, new)


def _expand_new(stored: LoadContext, key: str, *_: Any) -> Expansion:
    tensor = allocate(stored, key)
    return Expansion(request(stored, key, tensor, Copies.FIRST), lambda _: tensor)


def _own_shard(stored: LoadContext, key: str, placed: Placed) -> tuple[str, Placed]:
    """This rank's shard as a tensor by itself, if it is stored so."""
    if key not in stored.shards_apart or stored.unread(key).info.dtype:
        return key, placed
    if placed.pieces and not stored.info(shard_key(key, placed)):
        raise _cannot_reshard(stored, key)
    return shard_key(key, placed), placed.alone()


def _request(stored: LoadContext, key: str, placed: Placed) -> list[InferredShard]:
    local, form = placed.local, stored.composite(key)
    if not placed.pieces and key not in stored.source.tensors:
        return []
    if hasattr(local, DERIVED):
        stored.before_restoring.append(lambda: setattr(local, DERIVED, None))
    if form is None:
        if is_composite(local) and stored.info(key):
            _check_takes_plain_values(key, local)
        return placed.leaves(key)
    kind = type(local)
    inner = flatten(local)[0] if kind.__qualname__ == form["class"] else None
    if inner is None or list(inner) != form["inner"]:
        raise CheckpointLayoutError(
            f"{key!r} is stored as a {form['class']} of {abridge(form['inner'])}, which a "
            f"{kind.__qualname__} cannot hold; quantize or convert the destination as it was "
            "for saving"
        )
    leaves = []
    for name, tensor in inner.items():
        part = _inner_part(stored, key, form, name, placed, kind)
        if tensor.shape != part.local.shape:
            raise CheckpointLayoutError(
                f"{key!r} is stored with other blocks: its {name} needs the shape "
                f"{tuple(part.local.shape)}, not {tuple(tensor.shape)}; {_SAME_QUANTIZATION}"
            )
        dtype = stored.unread(f"{key}.{name}").info.dtype
        if tensor.itemsize == 1 and dtype not in ("", dtype_name(tensor.dtype)):
            raise CheckpointLayoutError(
                f"{key!r} has its {name} stored as {dtype}, and a cast to {tensor.dtype} would "
                f"not keep the values; {_SAME_QUANTIZATION}"
            )
        leaves += _request(stored, f"{key}.{name}", part._replace(local=tensor))
    _match_settings(stored, key, form, local)
    return leaves


def _inner_part(
    stored: LoadContext, key: str, form: dict[str, Any], name: str, placed: Placed, kind: type
) -> Placed:
    if placed.shape != form["shape"]:
        raise CheckpointLayoutError(
            f"{key!r} has global shape {form['shape']}, but {placed.shape} is requested"
        )
    if part := inner_part(kind, placed, name, stored.unread(f"{key}.{name}").info.shape):
        return part
    raise CheckpointLayoutError(
        f"{key!r} is a {form['class']}, whose blocks cannot be cut into the shard "
        f"{abridge([piece.box for piece in placed.pieces])}; {_SAME_LAYOUT}, or in one process"
    )


def _match_settings(stored: LoadContext, key: str, form: dict[str, Any], local: Any) -> None:
    """A context may hold values too, such as a scale."""
    inner, context = flatten(local)
    is_same_shard = tuple(local.shape) == form["local_shape"]
    differing = [
        name
        for name, value in settings_of(context).items()
        if name in form["settings"] and repr(form["settings"][name]) != repr(value)
        if is_same_shard or type(value) is not int  # Many count the shard's rows or blocks.
    ]
    if not differing:
        return
    if not is_same_shard or "context" not in form:
        raise CheckpointLayoutError(
            f"{key!r} was saved with another {abridge(differing)}; give the destination the "
            "settings that it had for saving"
        )
    context = stored_context(type(local), form, tuple(local.shape), local.device)
    rebuilt = type(local).__tensor_unflatten__(inner, context, local.shape, local.stride())
    stored.before_restoring.append(lambda: vars(local).update(vars(rebuilt)))


def _new(
    stored: LoadContext, key: str, placed: Placed, dtype: torch.dtype | None = None
) -> torch.Tensor:
    like, form = placed.local, stored.composite(key)
    sizes = tuple(like.shape)
    if form is None or not placed.pieces:
        info = stored.info(key)
        dtype = dtype or (dtype_named(info.dtype) if info and info.dtype else like.dtype)
        return torch.empty(sizes, dtype=dtype_on(like.device, dtype), device=like.device)
    kind: Any = type(like)
    if kind.__qualname__ != form["class"]:
        kind = resolve(form["module"], form["class"])
    is_allowed = isinstance(kind, type) and issubclass(kind, torch.Tensor)
    if not is_allowed or "context" not in form:
        allow = "import that class and pass it to torch.serialization.add_safe_globals, or "
        raise CheckpointLayoutError(
            f"{key!r} is stored as a {form['module']}.{form['class']}, and there is none to load "
            f"it into; {allow if 'context' in form else ''}put one in the request, as an "
            "optimizer's first step does"
        )
    inner = {}
    for name in form["inner"]:
        part = _inner_part(stored, key, form, name, placed, kind)
        inner[name] = _new(stored, f"{key}.{name}", part)
    context = stored_context(kind, form, sizes, like.device)
    made: torch.Tensor = kind.__tensor_unflatten__(inner, context, sizes, row_major_strides(sizes))
    return made


def _check_takes_plain_values(key: str, local: Any) -> None:
    """Tried on a copy, since many quantized classes take only their own kind."""
    inner, context = flatten(local)
    try:
        with torch.no_grad():
            parts = {name: part.clone() for name, part in inner.items()}
            spare = type(local).__tensor_unflatten__(parts, context, local.shape, local.stride())
            spare.copy_(torch.ones(local.shape, device=local.device).to(local.dtype))
    except Exception as error:
        raise CheckpointLayoutError(
            f"{key!r} is stored as plain values, which a {type(local).__name__} does not take "
            f"({describe(error)[:200]}); load first, and quantize afterwards"
        ) from error


def _cannot_reshard(stored: LoadContext, key: str) -> CheckpointLayoutError:
    return CheckpointLayoutError(
        f"{key!r} is stored in shards that cannot be cut or joined, such as "
        f"{stored.shards_apart[key]!r}; {_SAME_LAYOUT}"
    )
