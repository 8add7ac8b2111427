"""The kernels as fused numba loops, with the bits of the numpy form.

Each makes one pass over memory, a block of 128 values at a time. The format is an argument and not a
specialisation: a branch per block costs little, and there is a seventh as much to compile.
"""

from typing import Any

import numpy as np

from ..scratch import Array
from .fused_normal import encode_normal as encode_normal
from .fused_normal import read_normal
from .plain import BF16, BLOCK, F16_MAX, NORMAL, PATCH_MAX, RAW, SPARSE_BLOCK
from .vectors import (
    Block,
    as_bits,
    convert,
    halves,
    highest,
    inlined,
    itemsize,
    join,
    load_as,
    load_block,
    lowest_bit,
    magnitude,
    prefetch,
    reinterpret,
    sqrt,
    store,
    tally,
    where,
)


@inlined
def _read(kind: int, data: Array, like: Array, start: int) -> Block:
    if kind == RAW:
        block = load_as(data, start * itemsize(like), like, BLOCK)
        prefetch(data, start * itemsize(like), block)
        return block
    if kind < 0:
        half = convert(load_as(data, 2 * start, np.uint16, BLOCK), np.int32)
        if kind == BF16:
            return convert(reinterpret(half << 16), like)
        size = half & 0x7FFF
        small = reinterpret(convert(size, np.float32) * 2.0**-24)
        wide = where(size < 0x400, small, (size << 13) + (112 << 23))
        return convert(reinterpret(wide | (half >> 15 << 31)), like)
    if kind > NORMAL:
        return convert(read_normal(kind - NORMAL, data, len(like), start), like)
    at = _codes_at(kind, len(like), start)
    if kind == 4:
        pairs = convert(load_as(data, at, np.int8, 64), np.int32)
        codes = join(pairs << 28 >> 28, pairs >> 4)
    elif kind == 2:
        fours = convert(load_as(data, at, np.int8, 32), np.int32)
        codes = join(join(fours << 30, fours << 28), join(fours << 26, fours << 24)) >> 30
    elif kind == 8:
        codes = convert(load_as(data, at, np.int8, BLOCK), np.int32)
    else:
        codes = convert(load_as(data, at, np.int16, BLOCK), np.int32)
    levels = (1 << kind - 1) - 1
    scale = load_as(data, start >> 5, np.float32, 1)
    return convert(max(codes, -levels), like) * (1 / levels) * scale


@inlined
def _codes_at(bits: int, count: int, start: int) -> int:
    return 4 * (count + BLOCK - 1 >> 7) + (start * bits >> 3)


@inlined
def _write(kind: int, values: Block, data: Array, like: Array, start: int) -> None:
    if kind == RAW:
        store(data, start * itemsize(like), values)
        return
    if kind < 0:
        if kind == BF16:
            narrow = convert(values, np.float32)
            bits = reinterpret(narrow)
            half = where(magnitude(narrow) < 0x7F800001, bits + (bits >> 16 & 1) + 0x7FFF >> 16, 0x7FC0)
        else:
            narrow = convert(max(min(values, F16_MAX), -F16_MAX), np.float32)
            size = magnitude(narrow)
            small = reinterpret(reinterpret(size) + 0.5) - 0x3F000000
            normal = size + (size >> 13 & 1) + (0xFFF - (112 << 23)) >> 13
            half = where(size < 113 << 23, small, normal) | reinterpret(narrow) >> 16 & 0x8000
            half = where(reinterpret(magnitude(values)) < np.inf, half, 0x7E00)
        store(data, 2 * start, convert(half, np.int16))
        return
    scale = _scale(highest(magnitude(values)))
    codes = _quantize(values, scale, (1 << kind - 1) - 1)
    store(data, start >> 5, scale)
    at = _codes_at(kind, len(like), start)
    if kind == 4:
        low, high = halves(codes)
        store(data, at, convert(low & 15 | high << 4, np.int8))
    elif kind == 2:
        low, high = halves(codes & 3)
        low, high = halves(low | high << 4)
        store(data, at, convert(low | high << 2, np.int8))
    elif kind == 8:
        store(data, at, convert(codes, np.int8))
    else:
        store(data, at, convert(codes, np.int16))


@inlined
def _scale(top: int) -> Any:
    scale = np.float32(reinterpret(top))
    return scale if scale < np.inf else np.float32(np.nan)


@inlined
def _quantize(values: Block, scale: float, levels: int) -> Block:
    """Integers whose low 16 bits are the codes."""
    if not scale > 0:
        return convert(magnitude(values) & 0, np.int32)
    ratios = values / scale
    if itemsize(values) == 8:
        ratios = max(min(ratios, 1), -1)
    # At this size floats are whole numbers, so the addition rounds and leaves the result in the low bits.
    whole = 1.5 * (2.0**52 if itemsize(values) == 8 else 2.0**23)
    return convert(reinterpret(ratios * levels + whole), np.int32)


def encode(kind: int, values: Array, minus: Array, data: Array) -> None:
    for start in range(0, len(values), BLOCK):
        block = load_block(values, start)
        if len(minus):
            block = block - load_block(minus, start)
        _write(kind, block, data, values, start)


def decode(kind: int, data: Array, out: Array, factor: float) -> None:
    for start in range(0, len(out), BLOCK):
        store(out, start, _read(kind, data, out, start) * factor)


def add(kind: int, data: Array, out: Array, factor: float) -> None:
    for start in range(0, len(out), BLOCK):
        store(out, start, _read(kind, data, out, start) * factor + load_block(out, start))


def add_sum(kind: int, datas: Any, factors: Any, count: int, out: Array, lr: float) -> None:
    """Of the tuples `datas` and `factors`, the first `count` are terms."""
    for start in range(0, len(out), BLOCK):
        total = _read(kind, datas[0], out, start) * factors[0]
        for term in range(1, count):
            total = _read(kind, datas[term], out, start) * factors[term] + total
        store(out, start, total * lr + load_block(out, start))


def emit(kind: int, change: Array, data: Array, values: Array) -> None:
    for start in range(0, len(change), BLOCK):
        _write(kind, max(min(load_block(change, start), PATCH_MAX), -PATCH_MAX), data, change, start)
        decoded = _read(kind, data, change, start)
        store(change, start, load_as(change, start, change, BLOCK) - decoded)
        store(values, start, load_block(values, start) + decoded)


def follow(patch_kind: int, patch: Array, sent_kind: int, sent: Array, base: Array, local: Array) -> None:
    for start in range(0, len(base), BLOCK):
        step = _read(patch_kind, patch, base, start)
        store(base, start, load_block(base, start) + step)
        step = step - _read(sent_kind, sent, base, start)
        store(local, start, load_block(local, start) + step)


def largest(values: Array) -> Any:
    top = magnitude(load_as(values, 0, values, 32))
    for start in range(32, len(values), 32):
        block = load_as(values, start, values, 32)
        prefetch(values, start, block)
        top = max(top, magnitude(block))
    return reinterpret(highest(top))


@inlined
def _count_above(part: Array, bits: int) -> int:
    count = 0
    for start in range(0, len(part), BLOCK):
        count += tally(magnitude(load_as(part, start, part, BLOCK)) > bits)
    return count


@inlined
def _threshold(part: Array, least: int, most: int) -> int:
    """The bits of a magnitude that `least` to `most` values reach, or more if there are ties."""
    threshold = 0
    for bit in range(8 * itemsize(part) - 2, -1, -1):
        reaching = _count_above(part, (threshold | 1 << bit) - 1)
        if reaching >= least:
            threshold |= 1 << bit
            if reaching <= most:
                break
    return threshold


@inlined
def _shortlist(part: Array, wanted: int, kept: Array, places: Array) -> int:
    """Gather the largest values and their places: `wanted` of them, and seldom over twice that."""
    threshold = _threshold(part, wanted, 2 * wanted)
    found = 0
    for start in range(0, len(part), 64):
        hits = as_bits(magnitude(load_as(part, start, part, 64)) > threshold - 1)
        while hits and start + lowest_bit(hits) < len(part):
            places[found] = place = start + lowest_bit(hits)
            kept[found] = part[place]
            found += 1
            hits &= hits - 1
    return found


def select(
    values: Array, keep: int, scales: Array, indices: Array, codes: Array, kept: Array, places: Array
) -> None:
    for block in range(len(scales)):
        first = block * keep
        wanted = min(keep, len(codes) - first)
        listed = _shortlist(values[block * SPARSE_BLOCK : (block + 1) * SPARSE_BLOCK], wanted, kept, places)
        threshold = _threshold(kept[:listed], wanted, wanted)
        ties = wanted - _count_above(kept[:listed], threshold)
        found = 0
        top = reinterpret(abs(kept[0]))
        for entry in range(listed):
            size = reinterpret(abs(kept[entry]))
            top = max(top, size)
            # Writing first and then deciding to keep it avoids a branch that cannot be predicted.
            kept[found] = kept[entry]
            places[found] = places[entry]
            tied = (size == threshold) & (ties > 0)
            found += (size > threshold) | tied
            ties -= tied
        scales[block] = scale = _scale(top)
        for entry in range(wanted):
            indices[first + entry] = places[entry]
        slots = codes[first : first + wanted]
        for start in range(0, wanted, BLOCK):
            store(slots, start, convert(_quantize(load_block(kept, start), scale, 127), np.int8))


def scatter(scales: Array, indices: Array, codes: Array, keep: int, out: Array) -> None:
    exact = out.dtype.type
    out[:] = 0
    for block in range(len(scales)):
        for slot in range(block * keep, min((block + 1) * keep, len(codes))):
            index = min(block * SPARSE_BLOCK + indices[slot], len(out) - 1)
            out[index] = exact(max(codes[slot], -127)) * exact(1 / 127) * exact(scales[block])


def nesterov(mean: Array, velocity: Array, change: Array, lr: float, momentum: float) -> None:
    for start in range(0, len(change), BLOCK):
        gradient = load_block(mean, start)
        moving = load_block(velocity, start) * momentum + gradient
        store(velocity, start, moving)
        store(change, start, (moving * momentum + gradient) * lr + load_block(change, start))


def adam(
    mean: Array, first: Array, second: Array, change: Array, lr: float, beta1: float, beta2: float, tau: float
) -> None:
    for start in range(0, len(change), BLOCK):
        gradient = load_block(mean, start)
        moving = load_block(first, start) * beta1 + gradient * (1 - beta1)
        spread = load_block(second, start) * beta2 + gradient * gradient * (1 - beta2)
        store(first, start, moving)
        store(second, start, spread)
        store(change, start, moving / (sqrt(spread) + tau) * lr + load_block(change, start))


def add_middle(table: Array, drop: int, change: Array, pairs: Array, work: Array) -> None:
    rows = len(table)
    for start in range(0, len(change), BLOCK):
        # A table's rows are a power of two apart, and would evict one another from the cache.
        for row in range(rows):
            store(work, row * BLOCK, load_block(table[row], start))
        for pair in range(len(pairs)):
            low = pairs[pair, 0] * BLOCK
            high = pairs[pair, 1] * BLOCK
            for lane in range(0, BLOCK, 32):
                left = load_as(work, low + lane, work, 32)
                right = load_as(work, high + lane, work, 32)
                store(work, low + lane, min(left, right))
                store(work, high + lane, max(left, right))
        total = load_block(work, drop * BLOCK) + 0.0
        for row in range(drop + 1, rows - drop):
            total = total + load_block(work, row * BLOCK)
        store(change, start, total / (rows - 2 * drop) + load_block(change, start))
