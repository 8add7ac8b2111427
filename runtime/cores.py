"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_HIERARCHIES = Path("/sys/fs/cgroup")


def visible_cores() -> int:
    """Those that it may run on. Numeric libraries start a thread for each."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """A container sees all of its host's cores, and is throttled when it uses more than its quota."""
    return max(1, int(min([visible_cores(), *map(_quota, _groups())])))


def _groups() -> Iterator[Path]:
    """This process's cgroups of either version and those above them, since each one's quota binds."""
    with suppress(OSError, ValueError):  # only Linux has them
        for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).removesuffix("\n").split("\n"):
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            top = _HIERARCHIES / "cpu" if controllers else _HIERARCHIES
            names = [name for name in path.split("/") if name not in ("", "..")]
            # A container may have only the lower part of the path mounted.
            while names and not top.joinpath(*names).is_dir():
                del names[0]
            yield from (top.joinpath(*names[:depth]) for depth in range(len(names) + 1))


def _quota(group: Path) -> float:
    """In cores. Version 2 writes "max" for no quota, and version 1 writes -1."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            allowed, period = (int(word) for name in files for word in (group / name).read_text().split())
            if allowed > 0:
                return allowed / period
    return math.inf
