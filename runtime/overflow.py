"""Temporary files for what a worker keeps of a large state besides its base. They need no POSIX."""

import shutil
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from io import FileIO
from itertools import count

import numpy as np

from ..protocol.scratch import Array
from .lane import MOST_THREADS
from .loan import Recall, in_memory

_RESERVE_BYTES = 2 << 30  # or a tenth of a smaller disk: a journal that finds no room ends its broker


class _Stripe:
    """One nameless file. A place in it is used again once its `Recall` has been dropped."""

    def __init__(self) -> None:
        self._file: FileIO | None = None
        self._size = 0
        self._free: defaultdict[int, deque[int]] = defaultdict(deque)  # offsets, by size
        self._lock = threading.Lock()

    def put(self, data: Array) -> Recall:
        size = len(data)
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close).atexit = False  # a script may sync as it exits
            file = self._file
            free = self._free[size]
            offset = free.pop() if free else self._grow(size)
            file.seek(offset)
            if file.write(data.data) != size:
                raise OSError("the disk is full")

        def recall() -> Array:
            found = np.empty(size, np.uint8)
            with self._lock:
                file.seek(offset)
                if file.readinto(found.data) != size:
                    raise OSError("a temporary file was cut short")
            return found

        weakref.finalize(recall, free.append, offset).atexit = False
        return recall

    def _grow(self, size: int) -> int:
        disk = shutil.disk_usage(tempfile.gettempdir())
        if disk.free - size < min(_RESERVE_BYTES, disk.total // 10):
            raise OSError("the disk is nearly full")
        self._size += size
        return self._size - size


class Overflow:
    """A `SetAside` for any thread. What the disk does not take stays in memory."""

    def __init__(self) -> None:
        self._stripes = [_Stripe() for _ in range(MOST_THREADS)]  # so that threads seldom wait
        self._turns = count()

    def __call__(self, data: Array) -> Recall:
        with suppress(OSError):
            return self._stripes[next(self._turns) % len(self._stripes)].put(data)
        return in_memory(data)
