"""The formats `n2` and `n3` in numpy. This form defines the bits; docs/rules-and-codecs.md has the layout.

A block's magnitudes are first rounded to 255ths of its largest. Every sum over a block is then a whole number
below 2**24, which float32 holds exactly in any order.
"""

import numpy as np

from ..scratch import Array, scratch

BLOCK = 128
HEAD = 4  # bytes of the chunk's reference
FULL = 255  # a block's largest magnitude, once rounded
TOP = 64  # the highest level, which decodes to the block's scale

# By [bits - 2, set]. Set 0 is Lloyd and Max's for a normal distribution. Set 1 has a zero.
LEVELS = np.array([[[19, 64, 0, 0], [0, 64, 0, 0]], [[7, 22, 40, 64], [0, 13, 32, 64]]], np.uint8)
MIDDLES = (LEVELS[..., :-1] + LEVELS[..., 1:]) / (2 * TOP)
# Where the highest level is expected, over the block's sum of squares divided by its sum of magnitudes.
REACH = np.array([[1.2, 1.0], [1.72, 2.4]])
# The scale of least squares shrinks a block, and so holds part of every delta back for a round. The scale
# used undoes that, up to this factor. Below 2, the error stays smaller than the block.
MOST_GAIN = 4 / 3

# A block's scale is the reference times one of these: eight an octave, then one an octave, then zero.
FINE_STEPS = 96
ZERO_STEP = 127
ONE_BITS = 0x3F800000
_EIGHTHS = np.arange(ZERO_STEP) + 7 * (np.arange(ZERO_STEP) - FINE_STEPS).clip(0)
STEPS = np.append((ONE_BITS - (_EIGHTHS << 20)).astype(np.int32).view(np.float32), np.float32(0))


def size(bits: int, count: int) -> int:
    return HEAD + -(-count // BLOCK) + bits * -(-count // 8)


def _fields(bits: int, data: Array, count: int) -> tuple[Array, Array, Array]:
    """The reference, each block's byte, and the planes of bits: the signs, then the levels' numbers."""
    end = HEAD + -(-count // BLOCK)
    return data[:HEAD].view(np.float32), data[HEAD:end], data[end:].reshape(bits, -1)


def _rows(purpose: str, count: int, dtype: type) -> Array:
    return scratch(purpose, count + -count % BLOCK, dtype).reshape(-1, BLOCK)


@np.errstate(all="ignore")
def encode_normal(bits: int, values: Array, minus: Array | None, data: Array) -> None:
    count = len(values)
    reference, headers, planes = _fields(bits, data, count)
    sizes = _rows("magnitudes", count, np.float32)
    flat = sizes.reshape(-1)
    flags = _rows("flags", count, np.bool_).reshape(-1)[:count]
    if minus is None:
        flat[:count] = values
    else:
        np.subtract(values, minus, flat[:count])
    flat[count:] = 0
    planes[0] = np.packbits(np.less(flat[:count], 0, flags), bitorder="little")
    np.abs(sizes, sizes)
    starts = np.arange(0, count, BLOCK)
    peaks = np.maximum.reduceat(flat.view(np.int32), starts).view(np.float32)
    if not np.isfinite(peaks).all():
        data[:] = 0
        reference[0] = np.nan
        return
    has_zero = np.minimum.reduceat(flat[:count].view(np.int32), starts) == 0
    sizes /= np.where(peaks > 0, peaks, 1)[:, None]
    sizes *= FULL
    np.rint(sizes, sizes)

    numbers, sets, shares = _choose(bits, sizes, count, has_zero)
    for plane in range(1, bits):
        np.bitwise_and(numbers.reshape(-1)[:count], 1 << plane - 1, flags.view(np.uint8))
        planes[plane] = np.packbits(flags.view(np.uint8), bitorder="little")
    scales = peaks * shares
    reference[0] = scales.max()
    headers[:] = _nearest_steps(scales / (reference[0] or 1)) | sets << 7


def _choose(bits: int, sizes: Array, count: int, has_zero: Array) -> tuple[Array, Array, Array]:
    """Each value's level number; each block's set of levels, and its scale as a share of its peak."""
    totals = np.einsum("ij->i", sizes)
    typical = _dots(sizes, sizes) / totals.clip(1)
    rounded = _rows("rounded", count, np.uint8)
    rounded[:] = sizes
    numbers, dots, norms = _fit(bits, 0, rounded, sizes, typical, count)
    other_numbers, other_dots, other_norms = _fit(bits, 1, rounded, sizes, typical, count)
    # With the scale of least squares, the squared error is the signal's less dot² / norm.
    sets = has_zero | (other_dots * other_dots * norms > dots * dots * other_norms)
    np.copyto(numbers, other_numbers, where=sets[:, None])
    dots = np.where(sets, other_dots, dots)
    norms = np.where(sets, other_norms, norms)
    shares = np.minimum(typical * totals / dots.clip(1), MOST_GAIN * dots / norms.clip(1)) * TOP / FULL
    return numbers, sets, shares.clip(0, 1).astype(np.float32)


def _fit(
    bits: int, which: int, rounded: Array, sizes: Array, typical: Array, count: int
) -> tuple[Array, Array, Array]:
    """The nearest levels' numbers in one set; and each block's levels·sizes and levels·levels."""
    levels = LEVELS[bits - 2, which].tolist()
    highest = (typical * REACH[bits - 2, which]).clip(0, FULL)
    numbers = _rows(f"numbers {which}", count, np.uint8)
    chosen = _rows("levels", count, np.uint8)
    above = _rows("above", count, np.uint8)
    numbers[:] = 0
    chosen[:] = levels[0]
    for number in range(1, 1 << bits - 1):
        middle = highest * MIDDLES[bits - 2, which, number - 1]
        np.greater(rounded, middle.astype(np.uint8)[:, None], above.view(np.bool_))
        numbers += above
        above *= levels[number] - levels[number - 1]
        chosen += above
    wide = _rows("wide levels", count, np.float32)
    wide[:] = chosen
    wide.reshape(-1)[count:] = 0
    return numbers, _dots(wide, sizes), _dots(wide, wide)


def _dots(left: Array, right: Array) -> Array:
    dots: Array = np.einsum("ij,ij->i", left, right).astype(np.int64)
    return dots


def _nearest_steps(ratios: Array) -> Array:
    """A float's bits are a logarithm that is the same on every machine."""
    eighths = (ONE_BITS + (1 << 19) - ratios.view(np.int32)) >> 20
    steps: Array = np.minimum(eighths, FINE_STEPS + ((eighths - FINE_STEPS + 4).clip(0) >> 3))
    return steps.clip(0, ZERO_STEP)


@np.errstate(under="ignore")
def read_normal(bits: int, data: Array, count: int, out: Array) -> Array:
    """Decode into `out`, which has room for whole blocks."""
    reference, headers, planes = _fields(bits, data, count)
    levels = LEVELS[bits - 2].view(np.int8)[headers >> 7]
    numbers = _rows("numbers 0", count, np.int8)
    chosen = _rows("levels", count, np.int8)
    above = _rows("above", count, np.int8)
    numbers[:] = 0
    for plane in reversed(range(1, bits)):
        numbers += numbers
        numbers += _unpack(planes[plane], numbers.shape)
    chosen[:] = levels[:, :1]
    for number in range(1, 1 << bits - 1):
        np.greater_equal(numbers, number, above.view(np.bool_))
        above *= (levels[:, number] - levels[:, number - 1])[:, None]
        chosen += above
    np.multiply(_unpack(planes[0], numbers.shape), -2, above)
    above += 1
    chosen *= above
    narrow = out.reshape(-1, BLOCK) if out.itemsize == 4 else _rows("wide levels", count, np.float32)
    narrow[:] = chosen
    narrow *= 1 / TOP
    narrow *= (reference * STEPS[headers & ZERO_STEP])[:, None]
    if out.itemsize == 8:
        out[:] = narrow.reshape(-1)
    return out[:count]


def _unpack(plane: Array, shape: tuple[int, ...]) -> Array:
    return np.unpackbits(plane, count=shape[0] * BLOCK, bitorder="little").view(np.int8).reshape(shape)
