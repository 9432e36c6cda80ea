"""Tells with certainty that a process on this host has ended, or says nothing."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class ProcessId(NamedTuple):
    host: str  # Process ids mean the same only within one boot and one pid namespace.
    pid: int


def this_process() -> ProcessId | None:
    """None where there is no usable /proc; deadlines then catch a death instead."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return ProcessId(f"{boot} {os.readlink('/proc/self/ns/pid')}", os.getpid())
    except OSError:
        return None


def has_ended(process: ProcessId | None) -> bool:
    here = this_process()
    if process is None or here is None or process.host != here.host:
        return False
    try:
        os.kill(process.pid, 0)
        state = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0]
    except ProcessLookupError:
        return True
    except OSError:
        return False  # Another user's process, or one that is ending now: ask again later.
    return state == "Z"
