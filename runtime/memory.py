"""How much memory this process can have, by the tightest of the limits that bind it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..protocol.messages import MemoryForStates
from .cgroups import cgroups

if sys.platform != "win32":
    import resource
_PROC = Path("/proc")
# What numba takes, here and in the helper that compiles. Most of its libraries are mapped but never read.
_KERNELS_RESIDENT_BYTES = 150 << 20
_KERNELS_MAPPED_BYTES = 300 << 20
_UNTOUCHED_BYTES = 64 << 20  # address space for threads' stacks, and for what malloc maps ahead


class _Bound(NamedTuple):
    name: str
    limit: int
    used: int
    kernel_bytes: int = _KERNELS_RESIDENT_BYTES

    def room(self, held: int) -> int:
        return max(0, self.limit - max(0, self.used - held))


def room_for_states(held: int) -> MemoryForStates | None:
    """What is free, and the `held` bytes that states have already. None where the system does not say."""
    rooms = (MemoryForStates(bound.room(held), bound.name) for bound in _bounds())
    return min(rooms, key=lambda room: room.bytes, default=None)


def kernels_fit(held: int, peak: int) -> bool:
    """Whether numba can be loaded beside states that hold so much now, and will need `peak`."""
    return "numba" in sys.modules or all(bound.room(held) - bound.kernel_bytes >= peak for bound in _bounds())


def _bounds() -> Iterator[_Bound]:
    own = _sizes(_PROC / "self/status")
    machine = _sizes(_PROC / "meminfo")
    swap = machine.get("SwapTotal", 0)
    if "MemTotal" in machine:
        # Other programs are not counted, since they may end or be swapped out.
        yield _Bound("the machine's memory", machine["MemTotal"] + swap, own.get("RssAnon", 0))
    if _number(_PROC / "sys/vm/overcommit_memory") == 2 and "CommitLimit" in machine:
        yield _Bound("the machine's commit limit", machine["CommitLimit"], machine["Committed_AS"])
    for name, kind, field in [
        ("its limit on address space (ulimit -v)", resource.RLIMIT_AS, "VmSize"),
        ("its limit on data (ulimit -d)", resource.RLIMIT_DATA, "VmData"),
    ]:
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY and field in own:
            yield _Bound(name, allowed - _UNTOUCHED_BYTES, own[field], _KERNELS_MAPPED_BYTES)
    for group in cgroups("memory"):
        if (limit := _cgroup_limit(group, swap)) is not None:
            # Cached files count towards the limit too, but they make way.
            used = _sizes(group / "memory.stat")
            yield _Bound("its cgroup's memory limit", limit, used.get("anon", used.get("total_rss", 0)))


def _cgroup_limit(group: Path, swap: int) -> int | None:
    """With the swap that it may use. Version 2 limits that apart, and version 1 the sum."""
    if (limit := _number(group / "memory.max")) is not None:
        allowed_swap = _number(group / "memory.swap.max")
        return limit + (swap if allowed_swap is None else min(swap, allowed_swap))
    if (limit := _number(group / "memory.limit_in_bytes")) is not None:
        return min(limit + swap, _number(group / "memory.memsw.limit_in_bytes") or sys.maxsize)
    return None


def _number(path: Path) -> int | None:
    with suppress(OSError, ValueError):  # "max" is no limit
        return int(path.read_bytes())
    return None


def _sizes(path: Path) -> dict[str, int]:
    """The bytes of each line such as `VmSize: 12 kB` or `anon 12288`."""
    try:
        lines = [line.split() for line in path.read_text("latin-1").splitlines()]
    except OSError:
        return {}
    return {
        words[0].rstrip(":"): int(words[1]) * (1024 if words[-1] == "kB" else 1)
        for words in lines
        if len(words) > 1 and words[1].isdecimal()
    }
