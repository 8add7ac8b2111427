"""The kernels in numpy. This form defines the bits; the numba form must give the same."""

import math
from functools import lru_cache

import numpy as np

from ..scratch import Array, scratch
from .normal import BLOCK as BLOCK
from .normal import encode_normal as encode_normal
from .normal import read_normal

# A dense format's `kind` is one of these, or a quantizer's bits.
RAW, BF16, F16 = 0, -1, -2
NORMAL = 32  # plus its bits. `encode` and `emit` do not take these kinds: a chunk needs two passes

SPARSE_BLOCK = 4096
TERMS = 4  # the most that the numba form sums in one pass
F16_MAX = 65504.0
# Under half the gap between the largest float32s, so adding it to a finite number gives a finite one.
PATCH_MAX = 2.0**100

_LARGEST_NETWORK = 32  # rows; numpy's own sort is quicker above


def encode(kind: int, values: Array, minus: Array | None, data: Array) -> None:
    if kind == RAW and minus is None:
        data.view(values.dtype)[:] = values
    else:
        _encode(kind, values, minus, data)


@np.errstate(all="ignore")
def _encode(kind: int, values: Array, minus: Array | None, data: Array) -> None:
    if minus is not None:
        if kind == RAW:
            np.subtract(values, minus, data.view(values.dtype))
            return
        values = np.subtract(values, minus, scratch("difference", len(values), values.dtype))
    if kind == BF16:
        _write_bf16(values, data)
    elif kind == F16:
        _write_f16(values, data)
    else:
        _write_codes(kind, values, data)


def decode(kind: int, data: Array, out: Array, factor: float) -> None:
    np.multiply(_read(kind, data, out, "decoded"), factor, out)


def add(kind: int, data: Array, out: Array, factor: float) -> None:
    add_scaled(_read(kind, data, out, "decoded"), out, factor)


def add_scaled(values: Array, out: Array, factor: float) -> None:
    if factor != 1.0:
        values = np.multiply(values, factor, scratch("decoded", len(out), out.dtype))
    np.add(out, values, out)


def emit(kind: int, change: Array, data: Array, values: Array) -> None:
    encode(
        kind, change.clip(-PATCH_MAX, PATCH_MAX, scratch("decoded", len(change), change.dtype)), None, data
    )
    decoded = _read(kind, data, change, "decoded")
    change -= decoded
    values += decoded


def follow(patch_kind: int, patch: Array, sent_kind: int, sent: Array, base: Array, local: Array) -> None:
    decoded = _read(patch_kind, patch, base, "decoded")
    base += decoded
    local += np.subtract(
        decoded, _read(sent_kind, sent, base, "difference"), scratch("difference", len(base), base.dtype)
    )


def largest(values: Array) -> float:
    """The largest magnitude, or NaN if there is one."""
    magnitudes = np.abs(values, scratch("magnitudes", len(values), values.dtype))
    return float(magnitudes.item(magnitudes.argmax()))


def _read(kind: int, data: Array, like: Array, purpose: str) -> Array:
    if kind == RAW:
        return data.view(like.dtype)
    count = len(like)
    if kind > 0:
        out = scratch(purpose, count + -count % BLOCK, like.dtype)
        if kind > NORMAL:
            return read_normal(kind - NORMAL, data, count, out)
        return _read_codes(kind, data, count, out)
    out = scratch(purpose, count, like.dtype)
    if kind == F16:
        out[:] = data.view(np.float16)
    else:
        bits = scratch("bits", count, np.uint32)
        out[:] = np.left_shift(data.view(np.uint16), 16, bits, dtype=np.uint32).view(np.float32)
    return out


def _write_bf16(values: Array, data: Array) -> None:
    narrow = scratch("narrow", len(values), np.float32)
    narrow[:] = values
    if math.isnan(narrow.max()):
        narrow[np.isnan(narrow)] = np.nan  # rounding would carry some NaNs over into zero
    bits = narrow.view(np.uint32)
    odd = np.right_shift(bits, 16, scratch("bits", len(values), np.uint32))
    odd &= 1
    bits += odd
    bits += 0x7FFF
    np.right_shift(bits, 16, data.view(np.uint16), casting="unsafe")


def _write_f16(values: Array, data: Array) -> None:
    narrow = values.clip(-F16_MAX, F16_MAX, scratch("narrow", len(values), np.float32))
    if not math.isfinite(largest(values)):
        narrow[~np.isfinite(values)] = np.nan
    data.view(np.float16)[:] = narrow


def _quantize(rows: Array, peaks: Array, levels: int, scales: Array) -> None:
    """Turn each row into whole numbers within ±levels, in place, and write its scale."""
    narrow = peaks.astype(np.float32)
    broken = ~np.isfinite(narrow)
    scales[:] = np.where(broken, np.float32(np.nan), narrow)
    rows /= np.where(narrow > 0, narrow, 1).astype(rows.dtype)[:, None]
    rows[broken] = 0
    if rows.itemsize == 8:
        rows.clip(-1, 1, rows)  # a float32 scale can be below a float64 block's peak
    rows *= levels
    np.rint(rows, rows)


def _write_codes(bits: int, values: Array, data: Array) -> None:
    count = len(values)
    blocks = -(-count // BLOCK)
    work = scratch("magnitudes", blocks * BLOCK, values.dtype)
    np.abs(values, work[:count])
    work[count:] = 0
    peaks = np.maximum.reduceat(work.view(f"i{work.itemsize}"), np.arange(0, count, BLOCK)).view(work.dtype)
    work[:count] = values
    _quantize(work.reshape(blocks, BLOCK), peaks, 2 ** (bits - 1) - 1, data[: 4 * blocks].view(np.float32))
    codes = scratch("codes", len(work), np.int16 if bits == 16 else np.int8)
    codes[:] = work
    packed = codes.view(np.uint8)
    if bits < 8:
        packed &= 2**bits - 1
        fields = packed.view(np.uint64).reshape(blocks, 8 // bits, -1)
        words = scratch("packed", blocks * 2 * bits, np.uint64).reshape(blocks, -1)
        words[:] = fields[:, -1]
        for field in reversed(range(8 // bits - 1)):
            words <<= bits
            words |= fields[:, field]
        packed = words.reshape(-1).view(np.uint8)
    data[4 * blocks :] = packed[: len(data) - 4 * blocks]


def _read_codes(bits: int, data: Array, count: int, out: Array) -> Array:
    blocks = len(out) // BLOCK
    levels = 2 ** (bits - 1) - 1
    packed = scratch("packed", blocks * BLOCK * bits // 8, np.uint8)
    packed[: len(data) - 4 * blocks] = data[4 * blocks :]
    codes = packed.view(np.int16 if bits == 16 else np.int8)
    if bits < 8:
        codes = scratch("codes", len(out), np.int8)
        words = packed.view(np.uint64).reshape(blocks, -1)
        fields = codes.view(np.uint64).reshape(blocks, 8 // bits, -1)
        # Each field goes to the top of its byte, and comes down with its sign.
        for field in range(8 // bits):
            np.left_shift(words, 8 - bits * (field + 1), fields[:, field])
        np.right_shift(codes, 8 - bits, codes)
    _dequantize(codes, out.reshape(blocks, BLOCK), levels, data[: 4 * blocks].view(np.float32))
    return out[:count]


@np.errstate(under="ignore")
def _dequantize(codes: Array, rows: Array, levels: int, scales: Array) -> None:
    """Fill `rows` from as many codes, which it may change."""
    # No encoder writes the lowest code. Reading it as its neighbour keeps the scale a true bound.
    rows[:] = codes.clip(-levels, levels, codes).reshape(rows.shape)
    rows *= 1 / levels
    rows *= scales.astype(rows.dtype)[:, None]


def sparse_fields(data: Array, count: int) -> tuple[Array, Array, Array]:
    """The scales, indices and codes of `topk` data."""
    first = 4 * -(-count // SPARSE_BLOCK)
    second = first + (len(data) - first) // 3 * 2
    return data[:first].view(np.float32), data[first:second].view(np.uint16), data[second:].view(np.int8)


@np.errstate(all="ignore")
def select(values: Array, keep: int, data: Array) -> None:
    """Encode the `keep` largest magnitudes of each block; the last block keeps as many as fill `data`."""
    scales, indices, codes = sparse_fields(data, len(values))
    for block in range(len(scales)):
        part = values[block * SPARSE_BLOCK : (block + 1) * SPARSE_BLOCK]
        slots = slice(block * keep, (block + 1) * keep)
        wanted = len(codes[slots])
        order = np.abs(part).view(f"i{part.itemsize}")
        threshold = np.partition(order, -wanted)[-wanted]
        chosen = order > threshold
        chosen[np.flatnonzero(order == threshold)[: wanted - np.count_nonzero(chosen)]] = True
        indices[slots] = where = np.flatnonzero(chosen)
        kept = part[None, where]
        _quantize(kept, np.abs(kept).max(axis=1), 127, scales[block : block + 1])
        codes[slots] = kept[0]


def scatter(data: Array, keep: int, out: Array) -> None:
    scales, indices, codes = sparse_fields(data, len(out))
    padded = np.zeros(len(scales) * keep, np.int8)
    padded[: len(codes)] = codes
    kept = np.empty(len(padded), out.dtype)
    _dequantize(padded, kept.reshape(-1, keep), 127, scales)
    out[:] = 0
    for block in range(len(scales)):
        slots = slice(block * keep, min((block + 1) * keep, len(codes)))
        out[block * SPARSE_BLOCK :].put(indices[slots], kept[slots])


def nesterov(mean: Array, velocity: Array, change: Array, lr: float, momentum: float) -> None:
    velocity *= momentum
    velocity += mean
    step = np.multiply(velocity, momentum, scratch("decoded", len(mean), mean.dtype))
    step += mean
    add_scaled(step, change, lr)


def adam(
    mean: Array, first: Array, second: Array, change: Array, lr: float, beta1: float, beta2: float, tau: float
) -> None:
    work = scratch("decoded", len(mean), mean.dtype)
    first *= beta1
    first += np.multiply(mean, 1 - beta1, work)
    second *= beta2
    second += np.multiply(np.multiply(mean, mean, work), 1 - beta2, work)
    np.sqrt(second, work)
    work += tau
    add_scaled(np.divide(first, work, work), change, lr)


@lru_cache(maxsize=8)
def sorting_network(rows: int) -> Array:
    """Batcher's merge exchange: the pairs of rows to put in order, one pair after another."""
    pairs = []
    top = stride = 1 << (rows - 1).bit_length() >> 1
    while stride:
        span = top
        wanted = 0
        distance = stride
        while distance:
            pairs += [(row, row + distance) for row in range(rows - distance) if row & stride == wanted]
            span, wanted, distance = span >> 1, stride, span - stride
        stride >>= 1
    return np.array(pairs, np.int32).reshape(-1, 2)


def add_middle(table: Array, drop: int, change: Array) -> None:
    """Add each column's mean, without its `drop` lowest and highest values. Overwrites `table`."""
    total = scratch("decoded", len(change), change.dtype)
    rows = list(table)
    if len(rows) > _LARGEST_NETWORK:
        table.sort(axis=0)
    else:
        for low, high in sorting_network(len(rows)).tolist():
            np.minimum(rows[low], rows[high], out=total)
            np.maximum(rows[low], rows[high], out=rows[high])
            rows[low], total = total, rows[low]
    total[:] = 0  # starting from +0 hides which way round equal zeros were sorted
    for row in rows[drop : len(rows) - drop]:
        total += row
    total /= len(rows) - 2 * drop
    change += total
