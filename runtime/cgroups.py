"""The control groups whose limits bind this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_HIERARCHIES = Path("/sys/fs/cgroup")


def cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups, of either version, and of all above them."""
    with suppress(OSError, ValueError):  # only Linux has them
        for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).removesuffix("\n").split("\n"):
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            top = _HIERARCHIES / controller if controllers else _HIERARCHIES
            names = [name for name in path.split("/") if name not in ("", "..")]
            # A container may have only the lower part of the path mounted.
            while names and not top.joinpath(*names).is_dir():
                del names[0]
            yield from (top.joinpath(*names[:depth]) for depth in range(len(names) + 1))
