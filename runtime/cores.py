"""How many cores this process can keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path

from .cgroups import cgroups


def visible_cores() -> int:
    """Those that it may run on. Numeric libraries start a thread for each."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """A container sees all of its host's cores, and is throttled when it uses more than its quota."""
    return max(1, int(min([visible_cores(), *map(_quota, cgroups("cpu"))])))


def _quota(group: Path) -> float:
    """In cores. Version 2 writes "max" for no quota, and version 1 writes -1."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            allowed, period = (int(word) for name in files for word in (group / name).read_text().split())
            if allowed > 0:
                return allowed / period
    return math.inf
