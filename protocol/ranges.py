"""Reading and writing a range of an array's elements in C order, whatever its memory order and byte order."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .layout import Array
from .scratch import scratch


def is_plain(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether `read` gives a view, so that nothing has to be written back."""
    return array.flags.c_contiguous and array.dtype == dtype


def read(array: Array, start: int, stop: int, dtype: np.dtype[Any]) -> Array:
    """A view if possible, else a copy that lasts until this thread's next call."""
    if is_plain(array, dtype):
        return array.reshape(-1)[start:stop]
    out = scratch("range", stop - start, dtype)
    offset = 0
    for block in _blocks(array, start, stop):
        np.copyto(out[offset : offset + block.size].reshape(block.shape), block, casting="unsafe")
        offset += block.size
    return out


def write(array: Array, start: int, values: Array) -> None:
    if is_plain(array, values.dtype):
        array.reshape(-1)[start : start + len(values)] = values
        return
    offset = 0
    for block in _blocks(array, start, start + len(values)):
        np.copyto(block, values[offset : offset + block.size].reshape(block.shape), casting="unsafe")
        offset += block.size


def _blocks(array: Array, start: int, stop: int) -> Iterator[Array]:
    """A few views that together are the range."""
    if start == stop:
        return
    if array.ndim <= 1 or array.flags.c_contiguous:
        yield array.reshape(-1)[start:stop]
        return
    width = array.size // len(array)
    low = -(-start // width)
    high = stop // width
    if low > high:
        yield from _blocks(array[high], start % width, stop % width)
        return
    if start % width:
        yield from _blocks(array[low - 1], start % width, width)
    yield array[low:high]
    if stop % width:
        yield from _blocks(array[high], 0, stop % width)
