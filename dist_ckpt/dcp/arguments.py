"""What DCP's arguments mean for our engine, and which calls only stock DCP can serve."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, wraps
from traceback import extract_tb
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.stateful import Stateful

from ..adapters.per_rank import PerRank
from ..api.unattended import UnattendedSaves
from ..compat import group_timeout
from ..distributed.groups import ALONE
from ..errors import CheckpointingException, public_type
from ..reporting import log
from ..runtime import runtime
from ..state.kinds import LEAVES, Deferred
from ..storage.location import open_store

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A rank raises this to have all ranks hand the call over, since only its message reaches them.
NEEDS_STOCK = "only stock DCP stores it as it is, by pickling its class"


def with_older_order(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """DCP still takes the writer or reader as a second positional argument."""
    keyword = "storage_reader" if function.__name__ == "load" else "storage_writer"
    untyped: Any = function

    @wraps(function)
    def either(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if len(args) != 2:
            return function(*args, **kwargs)
        warnings.warn(f"Pass {keyword} as a keyword", stacklevel=2)
        result: Result = untyped(args[0], **{keyword: args[1]}, **kwargs)
        return result

    return either


def is_ordinary(value: Any, *kinds: type) -> bool:
    """Whether it is None, or of exactly such a class and without a method of its own."""
    return value is None or (
        type(value) in kinds
        and not any(callable(getattr(type(value), name, None)) for name in vars(value))
    )


def flattens(planner: Any, kind: type) -> bool:
    """Whether it is the default planner, and gives the keys that it gives by default."""
    return planner is None or (
        is_ordinary(planner, kind)
        and planner.flatten_state_dict
        and planner.flatten_sharded_tensors
    )


def uses_plain_files(storage: Any, kind: type) -> bool:
    return storage is None or (
        is_ordinary(storage, kind) and is_ordinary(storage.fs, filesystem.FileSystem)
    )


def serve(
    ours: Callable[[], Result], stock: Any, given: dict[str, Any], beyond_us: Mapping[str, bool]
) -> Result:
    """Call `ours`, unless a tensor or an argument that is `beyond_us` needs `stock`."""
    reason = ", ".join(f"{name}={given[name]!r}" for name, own in beyond_us.items() if own)
    if not reason:
        try:
            with dcp_errors():
                return ours()
        except CheckpointingException as error:
            if NEEDS_STOCK not in (reason := str(error)):
                raise
    log.info("Stock DCP does this %s: %s", stock.__name__, reason)
    # There is no telling which files it will use.
    runtime.part(UnattendedSaves).wait()
    # An older torch lacks some of the arguments.
    defaults = {"use_collectives": True, "no_dist": False}
    keywords = {name: own for name, own in given.items() if own is not defaults.get(name)}
    result: Result = stock(keywords.pop("state_dict"), **keywords)
    return result


def location_of(checkpoint_id: Any, storage: Any) -> Any:
    """Once the earlier saves there have ended. As in DCP, `checkpoint_id` redirects `storage`."""
    location = checkpoint_id
    if storage is not None:
        if checkpoint_id is not None:
            storage.reset(checkpoint_id)
        location = checkpoint_id or storage.path
    with suppress(CheckpointingException):  # The operation itself raises this, on all ranks.
        runtime.part(UnattendedSaves).wait(open_store(location).path())
    return location


def torch_group(process_group: Any, no_dist: bool) -> Any:
    """None if this process is by itself."""
    if no_dist or not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.group.WORLD if process_group is None else process_group


def rank_options(group: Any) -> dict[str, Any]:
    """DCP waits for other ranks for as long as their group does."""
    timeout = group_timeout(group) if isinstance(group, dist.ProcessGroup) else None
    return {"process_group": ALONE if group is None else group, "timeout": timeout}


def is_stateful(value: object) -> bool:
    """`PerRank` has both methods, but would lose its meaning if it were unwrapped."""
    return not isinstance(value, (torch.Tensor, PerRank)) and isinstance(value, Stateful)


def check_is_dict(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise CheckpointingException(f"state_dict is a {type(state_dict).__name__}, not a dict")


def or_failure(describe: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
    """The state for the engine. If making it fails, a state that raises that on all ranks."""
    try:
        return describe()
    except Exception as error:
        caught = error

    def fail(*_: object) -> Any:
        raise caught

    return {LEAVES: Deferred(fail)}


@contextmanager
def dcp_errors() -> Iterator[None]:
    """Programs catch DCP's class, so each of our errors becomes one of those as well."""
    try:
        yield
    except CheckpointingException as error:
        both = _dcp_error(public_type(error), str(error))
        raise both.with_traceback(error.__traceback__) from error.__cause__


def _dcp_error(kind: type, message: str) -> BaseException:
    error: BaseException = _also_dcps(kind)(message)
    return error


@cache
def _also_dcps(kind: type) -> type:
    def failures(error: Any) -> dict[int, Any]:
        """All ranks have this same error, and its message names those where it arose."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return {rank: (error.__cause__ or kind(str(error)), extract_tb(error.__traceback__))}

    members = {
        "__module__": kind.__module__,
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda error: (_dcp_error, (kind, str(error))),
        "failures": property(failures),
    }
    return type(kind.__name__, (kind, CheckpointException), members)
