"""Evens out a matrix's singular values, with the same bits under every BLAS.

A BLAS adds in an order of its own, so every product here is made exact. Each factor is first rounded to
whole multiples of a power of two. By Cauchy-Schwarz, no partial sum exceeds the length of a row times that of
a column, which is below 2^53 of the product's steps. The lengths need no measuring: singular values bound
them, and the iteration maps those from [0, 1.26] into [0, 1.21].

    X·Xᵀ    1.21² · 2^(26 + 26)
    M·M     1.18² · 2^(26 + 26)
    Q·X     3.45 · 1.21 · 2^(24 + 26)
"""

import math

import numpy as np

from ..scratch import Array, scratch

_ITERATIONS = 5
# X becomes Q·X, where Q = a + b·A + c·A² and A = X·Xᵀ. With the square completed, Q = c·M² + offset.
_A = 3.4445
_B = -4.7750
_C = 2.0315
_SHIFT = _B / (2 * _C)
_OFFSET = _A - _B * _B / (4 * _C)


def evened(matrix: Array, factor: float) -> Array:
    """`factor` times F(matrix), in a float64 work array that lasts until this thread's next call."""
    x = scratch("evened", matrix.size, np.float64).reshape(matrix.shape)
    spare = scratch("spare", matrix.size, np.float64).reshape(matrix.shape)
    x[:] = matrix
    peak = max(float(matrix.max()), -float(matrix.min()))
    if not peak:
        return x
    x /= peak  # so that no square overflows, and the largest do not vanish
    squares = np.square(x, spare).reshape(-1)
    norm = math.sqrt(np.add.accumulate(squares, out=squares)[-1])  # unlike `sum`, it has a defined order
    x /= norm
    if len(x) > len(x.T):
        x, length = _iterated(x.T, spare.T)
        x = x.T
    else:
        x, length = _iterated(x, spare)
    x *= factor * norm / length * peak
    return x


def work_bytes(rows: int, columns: int) -> int:
    return 2 * 8 * (rows * columns + min(rows, columns) ** 2)


def _iterated(x: Array, spare: Array) -> tuple[Array, float]:
    """The result, in one of the two arrays, and its Frobenius norm."""
    side = len(x)
    squares = scratch("gram", 2 * side * side, np.float64).reshape(2, -1)
    m_diagonal, q_diagonal = squares[:, :: side + 1]
    m, q = squares.reshape(2, side, side)
    _round(x, 26)
    for _ in range(_ITERATIONS):
        np.matmul(x, x.T, m)
        m_diagonal += _SHIFT
        _round(m, 26)
        np.matmul(m, m.T, q)
        q *= _C
        q_diagonal += _OFFSET
        _round(q, 24)
        x, spare = np.matmul(q, x, spare), x
        _round(x, 26)
    return x, math.sqrt(math.fsum(np.einsum("ij,ij->i", x, x).tolist()))


def _round(values: Array, bits: int) -> None:
    """To multiples of 2^-bits, which is all that a float64 this large can hold. No zero keeps its sign."""
    large = 1.5 * 2.0 ** (52 - bits)
    values += large
    values -= large
