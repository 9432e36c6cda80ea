"""Megatron's description of work for the background."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..background.job import Finalizer, FunctionJob, Job
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointingException
from ..runtime import runtime
from ..saving.job import SaveJob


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
        with runtime.deferring_termination():
            job = job_for(self, lambda: CollectiveCall(None, "call", None), pack=False)
            job.take()
            job.run()
            job.finalize(self.finalize_fns)

    def freeze(self) -> AsyncRequest:
        """A copy that takes no more finalizers."""
        return self._replace(is_frozen=True)

    def wait_staged(self) -> None:
        """After a save with `overlap_staging`: wait until the saved tensors may change again."""
        if isinstance(self.async_fn, _Ticket):
            self.async_fn.job.wait_staged()


def _replace(request: AsyncRequest, /, **changes: Any) -> AsyncRequest:
    # Megatron's queues make this copy for another process, where it would fail unheard or hang.
    if changes.keys() == {"call_idx", "finalize_fns"}:
        raise CheckpointingException(
            "Megatron's queue cannot run a request of dist_ckpt. Schedule it on "
            "dist_ckpt.AsyncCallsQueue, or call dist_ckpt.megatron.install() first"
        )
    return AsyncRequest(**request._asdict() | changes)


# The body of a NamedTuple may not define it.
AsyncRequest._replace = _replace  # type: ignore[method-assign, assignment]


def is_ours(request: Any) -> bool:
    """Also a save whose fields were copied into a request of another class."""
    return isinstance(request, AsyncRequest) or isinstance(request.async_fn, _Ticket)


def request_for(job: SaveJob) -> AsyncRequest:
    ticket = _Ticket(job)
    return AsyncRequest(ticket, (), [ticket.finalize])


class _Ticket:
    """A save's `async_fn`. Queues see through it, but a caller may also just call it.

    Once nobody has it, nobody can finalize the save, which is then dropped.
    """

    def __init__(self, job: SaveJob) -> None:
        self.job = job
        runtime.when_collected(self, partial(_drop, weakref.ref(job)))

    def __call__(self) -> None:
        self.job.take()
        self.job.run()

    def finalize(self) -> None:
        self.job.finalize()
        # Megatron-LM moves the finalizers to a later request. The next ones announce the save.
        if self.job.error is not None:
            raise CheckpointingException(f"Cannot announce {self.job.title}: {self.job.error}")


def _drop(reference: weakref.ref[SaveJob]) -> None:
    if (job := reference()) and not job.finalize_in_turn:
        job.abort("its request was never scheduled and finalized")


def job_for(request: AsyncRequest, begin: Callable[[], CollectiveCall], *, pack: bool) -> Job:
    """`begin` starts the call for a request that is not a save."""
    if isinstance(request.async_fn, _Ticket):
        return request.async_fn.job
    return FunctionJob(begin(), partial(_bind, request), pack=pack)


def _bind(request: AsyncRequest) -> Callable[[], object] | None:
    args = list(request.async_fn_args)
    if request.preload_fn is not None:
        if len(args) < 2:
            raise CheckpointingException("preload_fn replaces async_fn_args[1], which is not there")
        args[1] = request.preload_fn()
    return request.async_fn and partial(request.async_fn, *args, **request.async_fn_kwargs)
