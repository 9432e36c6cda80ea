"""One run of the command: its exit code, its one line of error, and its ranks under torchrun."""

from __future__ import annotations

import atexit
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from enum import IntEnum
from typing import NoReturn

import typer

from ..ops import PATIENCE, errors
from ..ops.wording import message_of, printable


class Exit(IntEnum):
    OK = 0
    FOUND = 1  # A difference, or a fault.
    BAD_REQUEST = 2
    NO_CHECKPOINT = 3
    DAMAGED = 4
    STORAGE = 5
    BUG = 70
    BROKEN_PIPE = 128 + signal.SIGPIPE


class _Signalled(BaseException):
    """Unwinds the stack, so that drafts are deleted."""


def say(text: str, label: str = "") -> None:
    """One line for people, which stays out of what scripts read."""
    line = printable(" ".join(part.strip() for part in text.splitlines()))
    print(f"{label}: {line}" if label else line, file=sys.stderr)


def is_first_rank() -> bool:
    return not _under_torchrun() or os.environ.get("RANK", "0") == "0"


def _under_torchrun() -> bool:
    """Not told by WORLD_SIZE, which clusters also set in the shell of a single person."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


@contextmanager
def reporting() -> Iterator[None]:
    """Turn the library's errors and warnings into lines, and an error into an exit code."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", errors.CheckpointWarning)
        warnings.showwarning = lambda message, *_, **__: say(str(message), "warning")
        try:
            yield
        except errors.CheckpointingException as error:
            say(message_of(error), "error")
            raise typer.Exit(_exit_code(error)) from error


def _exit_code(error: Exception) -> Exit:
    codes = {
        errors.CheckpointNotFoundError: Exit.NO_CHECKPOINT,
        errors.CheckpointCorruptError: Exit.DAMAGED,
        errors.CheckpointExistsError: Exit.BAD_REQUEST,
        errors.CheckpointStorageError: Exit.STORAGE,
        errors.CheckpointTimeoutError: Exit.STORAGE,
    }
    return next((code for kind, code in codes.items() if isinstance(error, kind)), Exit.BAD_REQUEST)


def run(app: Callable[[], object]) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_signals():
            code = _run_on_ranks(app) if _under_torchrun() else _run(app)
    except _Signalled as signalled:
        try:
            if is_first_rank():
                say("interrupted", "error")
        finally:  # Threads may still be inside torch, which would abort an orderly exit.
            os._exit(128 + signalled.args[0])
    except Exception:
        sys.excepthook(*sys.exc_info())
        code = Exit.BUG  # Python's own 1 would pass for a difference.
    sys.exit(code)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        raise _Signalled(number)

    ending = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heeded = [n for n in ending if signal.getsignal(n) is not signal.SIG_IGN]  # Think of nohup.
    for number in heeded:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in heeded:
            signal.signal(number, signal.SIG_DFL)


def _run(app: Callable[[], object]) -> int:
    try:
        app()
    except SystemExit as ended:
        return int(ended.code or 0)
    return Exit.OK


def _run_on_ranks(app: Callable[[], object]) -> int:
    import torch.distributed as dist

    from ..ops.ranks import worst_of_all

    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=PATIENCE)
        atexit.register(dist.destroy_process_group)
    if is_first_rank():
        code = _run(app)
        sys.stdout.flush()
    else:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            code = _run(app)
    # torchrun kills all ranks when one fails, so none may leave before the first has spoken.
    try:
        return worst_of_all(code)
    except errors.CheckpointingException:
        return code or Exit.STORAGE  # A rank has died, which torchrun reports.
