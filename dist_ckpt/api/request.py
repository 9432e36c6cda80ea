"""Megatron's description of work for the background."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..background.job import Call, Finalizer, FunctionCall, SaveCall
from ..background.lifecycle import deferring_termination
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException


class FrozenRequestError(CheckpointingException, RuntimeError):
    """A RuntimeError too, as Megatron's callers expect."""


class AsyncRequest(NamedTuple):
    """A function to run in the background on every rank, and what to do once all have.

    Attributes:
        async_fn: The function; None on a rank with nothing to do.
        async_fn_args: Its arguments.
        finalize_fns: Called in order, once, in the trainer, after it succeeded on all ranks.
        async_fn_kwargs: Its keyword arguments.
        preload_fn: Called in the trainer when the request is scheduled. Its result takes the
            place of `async_fn_args[1]`.
        is_frozen: Whether `add_finalize_fn` is refused.
        call_idx: Unused; a queue numbers its calls itself.
    """

    async_fn: Callable[..., object] | None
    async_fn_args: Sequence[Any]
    finalize_fns: list[Finalizer]
    async_fn_kwargs: Mapping[str, Any] = {}
    preload_fn: Callable[[], Any] | None = None
    is_frozen: bool = False
    call_idx: int = 0

    def add_finalize_fn(self, fn: Finalizer) -> None:
        """Have `fn` called after the finalizers that are there."""
        if self.is_frozen:
            raise FrozenRequestError("A frozen AsyncRequest takes no more finalizers")
        self.finalize_fns.append(fn)

    def execute_sync(self) -> None:
        """Run and finalize the request now. All ranks must call it."""
        with deferring_termination():
            call = call_for(self, lambda: CollectiveCall(None, "call", None), pack=False)
            call.run()
            call.finalize(self.finalize_fns)

    def freeze(self) -> AsyncRequest:
        """A copy that takes no more finalizers."""
        return self._replace(is_frozen=True)

    def wait_staged(self) -> None:
        """After a save with `overlap_staging`: wait until the saved tensors may change again."""
        if call := save_call_of(self):
            call.snapshot.wait()


def request_for(call: SaveCall) -> AsyncRequest:
    return AsyncRequest(_SaveFunction(call), (), [call.finalize])


@dataclass(frozen=True)
class _SaveFunction:
    """A save's `async_fn`. Queues see through it, but a caller may also just call it."""

    call: SaveCall

    def __call__(self) -> None:
        self.call.take()
        self.call.run()


def save_call_of(request: AsyncRequest) -> SaveCall | None:
    return request.async_fn.call if isinstance(request.async_fn, _SaveFunction) else None


def call_for(request: AsyncRequest, begin: Callable[[], CollectiveCall], *, pack: bool) -> Call:
    """Take up a request; `begin` starts the operation for one that is not a save."""
    call = save_call_of(request) or FunctionCall(begin(), partial(_bind, request), pack=pack)
    call.take()
    return call


def _bind(request: AsyncRequest) -> Callable[[], object] | None:
    args = list(request.async_fn_args)
    if request.preload_fn is not None:
        if len(args) < 2:
            raise CheckpointingException("preload_fn replaces async_fn_args[1], which is not there")
        args[1] = request.preload_fn()
    return request.async_fn and partial(request.async_fn, *args, **request.async_fn_kwargs)
