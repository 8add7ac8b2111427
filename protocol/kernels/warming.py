"""Fills numba's cache once for a machine, in a process of its own. A compile would hold a worker's GIL."""

import fcntl
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from .compiler import compile_kernels

_POLL_SECONDS = 0.1
_NICENESS = 5


def warm(marker: Path, dtype: str, give_up: threading.Event) -> None:
    """Returns once the cache is full, or could not be filled: the caller then compiles for itself."""
    with suppress(OSError), marker.with_suffix(".lock").open("w") as lock:
        while not (marker.exists() or give_up.is_set()):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                give_up.wait(_POLL_SECONDS)
                continue
            try:
                if not marker.exists() and _compile_apart(dtype, give_up):
                    marker.touch()
                return
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would leave it to any forked child


def _compile_apart(dtype: str, give_up: threading.Event) -> bool:
    nothing = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", __name__, dtype]
    with subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing) as child:
        while child.poll() is None:
            if give_up.wait(_POLL_SECONDS):
                child.kill()  # the kernels that it has finished stay in the cache
        return child.returncode == 0


if __name__ == "__main__":
    os.nice(_NICENESS)
    list(compile_kernels(sys.argv[1]))
