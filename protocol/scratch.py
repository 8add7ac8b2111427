"""Per-thread work arrays. A fresh chunk-sized allocation costs more in page faults than the sums in it."""

from threading import local
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_CACHE_LINE = 64


class _Buffers(local):
    def __init__(self) -> None:
        self.held: dict[tuple[str, DTypeLike], Array] = {}


_buffers = _Buffers()


def scratch(purpose: str, count: int, dtype: DTypeLike) -> Array:
    """An uninitialised array that is this thread's until it asks for the same purpose again."""
    held = _buffers.held.get((purpose, dtype))
    if held is None or len(held) < count:
        size = count * np.dtype(dtype).itemsize
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        held = _buffers.held[purpose, dtype] = memory[start : start + size].view(dtype)
    return held[:count]
