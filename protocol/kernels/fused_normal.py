"""The formats `n2` and `n3` in numba, with the bits of `normal.py`."""

from typing import Any

import numpy as np

from ..scratch import Array
from .normal import (
    BLOCK,
    FINE_STEPS,
    FULL,
    HEAD,
    LEVELS,
    MIDDLES,
    MOST_GAIN,
    ONE_BITS,
    REACH,
    STEPS,
    TOP,
    ZERO_STEP,
)
from .vectors import (
    Block,
    convert,
    highest,
    inlined,
    load_as,
    load_block,
    magnitude,
    pack,
    pasted,
    prefetch,
    reinterpret,
    store,
    tally,
    total,
    unpack,
    where,
)

_GROUP = 32  # blocks


@inlined
def _planes(count: int) -> tuple[int, int]:
    """Where the first plane starts, and the bytes of each."""
    return HEAD + (count + BLOCK - 1 >> 7), count + 7 >> 3


@inlined
def read_normal(bits: int, data: Array, count: int, start: int) -> Block:
    header = load_as(data, HEAD + (start >> 7), np.uint8, 1)
    levels = LEVELS[bits - 2, header >> 7]
    first, width = _planes(count)
    # In a last block, these read on into the next plane, for lanes that are never stored.
    at = first + (start >> 3)
    negative = unpack(load_as(data, at, np.uint8, 16))
    odd = unpack(load_as(data, at + width, np.uint8, 16))
    chosen = (odd & levels[1] - levels[0]) + levels[0]
    if bits == 3:
        upper = unpack(load_as(data, at + 2 * width, np.uint8, 16))
        chosen = where(upper < 0, (odd & levels[3] - levels[2]) + levels[2], chosen)
    scale = load_as(data, 0, np.float32, 1) * STEPS[header & ZERO_STEP]
    return convert((chosen ^ negative) - negative, np.float32) * (1 / TOP) * scale


def encode_normal(
    bits: int, values: Array, minus: Array, data: Array, sizes: Array, typical: Array, scales: Array
) -> None:
    """Each step waits for a sum over the block. In short loops, the core works on several blocks at once."""
    count = len(values)
    for first in range(0, len(scales), _GROUP):
        group = range(first, min(first + _GROUP, len(scales)))
        if not _round_sizes(group, values, minus, data, sizes, scales):
            data[:] = 0
            store(data, 0, np.float32(np.nan))
            return
        for index in group:
            rounded = load_as(sizes, index * BLOCK, sizes, BLOCK)
            wide = convert(rounded, np.int32)
            typical[index] = total(wide * wide) / max(total(rounded), 1)
        for index in group:
            rounded = load_as(sizes, index * BLOCK, sizes, BLOCK)
            # Memory would be idle here, so the next group is fetched meanwhile.
            prefetch(values, (index + _GROUP) * BLOCK, convert(rounded, values))
            if len(minus):
                prefetch(minus, (index + _GROUP) * BLOCK, convert(rounded, values))
            held = min(count - index * BLOCK, BLOCK)
            data[HEAD + index], share = _choose(bits, rounded, typical[index], held, data[HEAD + index])
            scales[index] *= share
        _write_numbers(group, bits, count, data, sizes, typical)
    _write_scales(data, scales)


@pasted
def _round_sizes(group: range, values: Array, minus: Array, data: Array, sizes: Array, peaks: Array) -> bool:
    """Also writes the signs, and set 1 for the blocks that hold a zero. False if a value is not finite."""
    first, width = _planes(len(values))
    signs = data[first : first + width]
    for index in group:
        start = index * BLOCK
        block = load_block(values, start)
        if len(minus):
            block = block - load_block(minus, start)
        narrow = convert(block, np.float32)
        store(signs, 16 * index, pack(narrow < 0))
        size = magnitude(narrow)
        peaks[index] = peak = reinterpret(highest(size))
        if not peak < np.inf:
            return False
        data[HEAD + index] = tally(size < 1) > max(start + BLOCK - len(values), 0)
        ratios = reinterpret(size) / (peak if peak > 0 else np.float32(1))
        # At this size floats are whole numbers, so the addition rounds and leaves the result in the low bits.
        store(sizes, start, convert(reinterpret(ratios * FULL + 1.5 * 2.0**23), np.uint8))
    return True


@pasted
def _choose(bits: int, rounded: Block, typical: float, held: int, has_zero: int) -> tuple[bool, Any]:
    """A block's set of levels, and its scale as a share of its peak."""
    dot, norm = _fit(bits, 0, rounded, typical, held)
    other_dot, other_norm = _fit(bits, 1, rounded, typical, held)
    which = (has_zero > 0) | (other_dot * other_dot * norm > dot * dot * other_norm)
    if which:
        dot = other_dot
        norm = other_norm
    unit = min(typical * total(rounded) / max(dot, 1), MOST_GAIN * dot / max(norm, 1))
    return which, np.float32(min(unit * TOP / FULL, 1))


@pasted
def _fit(bits: int, which: int, rounded: Block, typical: float, held: int) -> tuple[Any, Any]:
    expected = min(typical * REACH[bits - 2, which], FULL)
    level = np.int64(LEVELS[bits - 2, which, 0])
    dot = level * total(rounded)
    norm = level * level * held
    for number in range(1, 1 << bits - 1):
        lower = level
        level = np.int64(LEVELS[bits - 2, which, number])
        middle = int(expected * MIDDLES[bits - 2, which, number - 1])
        above = tally(rounded > middle)
        # LLVM sums a maximum as bytes, but would widen a masked vector first.
        dot += (level - lower) * (total(max(rounded, middle)) - middle * (BLOCK - above))
        norm += (level * level - lower * lower) * above
    return dot, norm


@pasted
def _write_numbers(group: range, bits: int, count: int, data: Array, sizes: Array, typical: Array) -> None:
    first, width = _planes(count)
    odd_plane = data[first + width : first + 2 * width]
    for index in group:
        rounded = load_as(sizes, index * BLOCK, sizes, BLOCK)
        which = data[HEAD + index]
        expected = min(typical[index] * REACH[bits - 2, which], FULL)
        odd = rounded > int(expected * MIDDLES[bits - 2, which, 0])
        if bits == 3:
            upper = rounded > int(expected * MIDDLES[1, which, 1])
            odd = odd ^ upper ^ (rounded > int(expected * MIDDLES[1, which, 2]))
            store(data, first + 2 * width + 16 * index, pack(upper))
        store(odd_plane, 16 * index, pack(odd))


@pasted
def _write_scales(data: Array, scales: Array) -> None:
    top = 0
    for index in range(len(scales)):
        top = max(top, reinterpret(scales[index]))
    store(data, 0, np.int32(top))
    divisor = reinterpret(np.int32(top or ONE_BITS))
    headers = data[HEAD:]
    for index in range(len(scales)):
        eighths = ONE_BITS + (1 << 19) - reinterpret(scales[index] / divisor) >> 20
        step = min(eighths, FINE_STEPS + (max(eighths - FINE_STEPS + 4, 0) >> 3), ZERO_STEP)
        headers[index] = headers[index] << 7 | step
