"""Which machine this is, and how many cores and how much memory it has for us."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from .liveness import this_process

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def host_name() -> str:
    process = this_process()
    return process.host.split()[0] if process else socket.gethostname()


def own_cores(ranks_on_host: int) -> int:
    """This rank's share of the host's or the container's, unless it is bound to fewer."""
    total = os.cpu_count() or 1
    quota, _, period = _read(_CGROUPS / "cpu.max").strip().partition(" ")
    if quota.isdigit():
        total = min(total, int(quota) // int(period))
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    return min(bound, total // ranks_on_host)


def free_memory() -> int:
    """The bytes that can be allocated before the system, or any enclosing cgroup, runs out."""
    machine = _fields(_PROC / "meminfo").get("MemAvailable:")
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total // 2 if machine is None else machine * 1024, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names, prefix = _CGROUPS, ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            root, prefix = _CGROUPS / "memory", "total_"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        # In a container the mount's root is its own group, whatever the path says.
        for group in (Path(path), *Path(path).parents):
            folder = root / group.relative_to("/")
            limit, used = (_read(folder / name).strip() for name in names)
            if limit.isdigit() and used.isdigit():
                counts = _fields(folder / "memory.stat")
                cache = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield max(0, int(limit) - int(used) + cache)


def _fields(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(file).splitlines())}


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""  # Not Linux, or no such limit.
