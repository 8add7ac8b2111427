"""What differs between operating systems for a worker. docs/platforms.md says what runs where.

All that a command or a public name imports must load on Windows. What needs POSIX calls `require_posix`.
"""

import _thread
import os
import signal
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..protocol.errors import UsageError

if sys.platform == "win32":
    import msvcrt

IS_WINDOWS = sys.platform == "win32"

# Before Python 3.13, Windows' own ticks every 16 ms, which is longer than many a step or round trip.
monotonic = time.perf_counter if IS_WINDOWS else time.monotonic

# The longest that the main thread may wait at a time: on Windows, Ctrl-C does not end a wait for a lock.
DEAF_SECONDS = 0.1 if IS_WINDOWS else None

JOIN_INSTEAD = "Start it on Linux, and set SYNCLINE_BROKER here to what `syncline invite` prints there."
ASK_INSTEAD = "Do this on Linux, or name a live broker: give --broker the file that `syncline invite` writes."

_HELD_SECONDS = 2.0


def require_posix(what: str, remedy: str) -> None:
    if IS_WINDOWS:
        raise UsageError(f"{what} does not work on Windows. {remedy}")


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def signals_named(*names: str) -> tuple[signal.Signals, ...]:
    """Those that this system has."""
    return tuple(signal.Signals[name] for name in names if hasattr(signal, name))


def signal_main_thread(number: signal.Signals) -> None:
    """Run the signal's handler, which must be one of Python's."""
    if sys.platform == "win32":
        _thread.interrupt_main(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)  # this also ends a wait


def try_lock(descriptor: int) -> bool:
    """Keep other processes from an empty file until it is closed, or this one dies. False if another does.

    Where the file system has no locks, all succeed. Threads of one process need a lock of their own.
    """
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(descriptor, os.F_TLOCK, 0)  # unlike flock, a forked child does not inherit it
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def replace_file(new: Path, path: Path) -> None:
    """Windows refuses while anyone has either open, as virus scanners do for a moment."""
    deadline = monotonic() + _HELD_SECONDS
    while IS_WINDOWS and monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(new, path)
        time.sleep(0.02)
    new.replace(path)


def is_shared(path: str | os.PathLike[str]) -> bool:
    """Whether its mode lets other users in. On Windows the mode says nothing, and its folder decides."""
    return not IS_WINDOWS and bool(os.stat(path).st_mode & 0o077)


def private_temporary_folder(name: str) -> Path:
    """The same for all of this user's processes. Raises OSError if another user may have written to it."""
    if sys.platform == "win32":  # each user has a temporary folder of their own
        return Path(tempfile.gettempdir(), name)
    folder = Path(tempfile.gettempdir(), f"{name}-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder


def user_cache_folder() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home())
    usual = "Library/Caches" if sys.platform == "darwin" else ".cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / usual)
