"""The folder in which a host's processes share their compiled kernels. Looking at it needs no numba."""

import os
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..protocol import kernels
from .system import private_temporary_folder, user_cache_folder

_SOURCES = Path(kernels.__file__).parent


class KernelCache(NamedTuple):
    """A note that a kernel is here is only a hint: numba may find it damaged, or made for another CPU."""

    folder: Path

    @property
    def anchor(self) -> Path:
        return self.folder / "anchor"

    @property
    def lock(self) -> Path:
        """Held by the process whose turn it is to compile."""
        return self.folder / "lock"

    def has(self, name: str, dtype: str) -> bool:
        return os.path.exists(self.folder / f"{name}-{dtype}")

    def note(self, name: str, dtype: str) -> None:
        (self.folder / f"{name}-{dtype}").touch()


def find_cache() -> KernelCache | None:
    """The first place that can be written. numba unpickles what it finds, so none is open to other users."""
    places: list[Callable[[], Path]] = [
        lambda: _SOURCES / "__pycache__",
        lambda: user_cache_folder() / "syncline",
        lambda: private_temporary_folder("syncline-kernels"),
    ]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        places.insert(0, Path(chosen).absolute)
    name = f"kernels-{_edition():08x}"
    for place in places:
        with suppress(OSError, RuntimeError):  # the latter is for a user with no home
            cache = KernelCache(place() / name)
            cache.folder.mkdir(parents=True, exist_ok=True)
            cache.anchor.open("ab").close()  # a new time of change would outdate the cache
            return cache
    return None


def _edition() -> int:
    """Differs between installations that would keep overwriting each other's kernels."""
    numba = find_spec("numba")
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.py"))]
    return zlib.crc32(ascii([sys.version, numba and numba.origin]).encode() + b"".join(sources))
