"""The exceptions and the warning that dist_ckpt raises."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Integral


class _Replaceable(Exception):
    """`dist_ckpt.megatron` puts Megatron's class here. Python refuses that for a built-in base."""


class CheckpointingException(_Replaceable):
    """Root of every error that dist_ckpt raises."""


class CheckpointLayoutError(CheckpointingException, ValueError):
    """Shards do not form their global tensors, or do not match the checkpoint."""


class CheckpointCorruptError(CheckpointingException):
    """A checkpoint's file is missing, cut short, altered or malformed."""


class CheckpointNotFoundError(CheckpointingException, FileNotFoundError):
    """The location holds no committed checkpoint."""


class CheckpointTimeoutError(CheckpointingException, TimeoutError):
    """A rank or the storage did not answer before the deadline."""


class CheckpointStorageError(CheckpointingException, OSError):
    """The storage refused or failed an operation."""


class CheckpointExistsError(CheckpointStorageError, FileExistsError):
    """The location holds a checkpoint, and `overwrite=False` was given."""


class AccessDeniedError(CheckpointStorageError):
    """A file cannot be reached for a lasting reason of its own, such as its permissions."""


class NotFiniteError(CheckpointingException):
    """`require_finite` has refused a save."""


class CheckpointWarning(UserWarning):
    """An operation succeeded, but a value is not what the caller may assume."""


PUBLIC_ERRORS: tuple[type[CheckpointingException], ...] = (
    CheckpointLayoutError,
    CheckpointCorruptError,
    CheckpointNotFoundError,
    CheckpointTimeoutError,
    CheckpointExistsError,
    AccessDeniedError,
    NotFiniteError,
    CheckpointStorageError,
    CheckpointingException,
)


def public_type(error: BaseException) -> type[CheckpointingException]:
    """The most specific of our classes that stands for `error` in another process."""
    return next((kind for kind in PUBLIC_ERRORS if isinstance(error, kind)), CheckpointingException)


def describe(error: BaseException) -> str:
    """The error's message, with its class where that is not one of ours."""
    if isinstance(error, CheckpointingException):
        return str(error)
    return f"{type(error).__name__}: {error}"


def text_of(key: object) -> str:
    """`str`, which by itself refuses whatever holds an int of over 4,300 digits."""
    try:
        return str(key)
    except ValueError:
        return hex(key) if isinstance(key, int) else f"<{type(key).__name__}>"


def abridge(items: Collection[object], limit: int = 10, separator: str = ", ") -> str:
    """Join the first items for a message, and count the rest."""
    text = separator.join(map(text_of, islice(items, limit)))
    return text if len(items) <= limit else f"{text}{separator}and {len(items) - limit} more"


def name_ranks(ranks: Collection[int]) -> str:
    distinct = sorted(set(ranks))
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {abridge(distinct)}"


def checked_int(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        kind = "a positive int" if least == 1 else f"an int of at least {least}"
        raise CheckpointingException(f"{name} must be {kind}, not {value!r}")
    return int(value)


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Report any failure to interpret stored bytes as damage to `what`."""
    try:
        yield
    except CheckpointingException:
        raise
    except Exception as error:
        raise CheckpointCorruptError(f"{what} is damaged ({describe(error)})") from error
