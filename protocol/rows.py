"""Some rows of a tensor: the user's value, and how they are cut into pieces along shard boundaries."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import layout
from .errors import UsageError
from .layout import Array, Tensor, as_array
from .messages import Form, Piece

INDEX = np.dtype("<i8")


@dataclass(frozen=True, eq=False)
class Rows:
    """A delta for some rows of a tensor: `values[i]` is added to row `indices[i]`."""

    indices: ArrayLike
    values: ArrayLike


def checked_indices(tensor: Tensor, indices: Any) -> Array:
    if not tensor.shape:
        raise UsageError(f"{tensor.name!r} is a scalar, so it has no rows. Use the whole tensor.")
    array = as_array(tensor.name, indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(
            f"Row indices of {tensor.name!r} must be a flat list of integers, "
            f"not {array.dtype.name}{list(array.shape)}."
        )
    outside = (array < 0) | (array >= tensor.shape[0])
    if outside.any():
        raise UsageError(
            f"Row index {array[outside][0]} is out of range: "
            f"{tensor.name!r} has rows 0 to {tensor.shape[0] - 1}."
        )
    return array.astype(INDEX)


def cut(tensor: Tensor, rows: Array, span: tuple[int, int]) -> Iterator[tuple[Piece, Array, int]]:
    """Cut sorted rows to a shard's span.

    Yields each piece, its rows, and where its elements start among all the rows laid end to end.
    """
    width = tensor.row_size

    def elements_before(position: int) -> int:
        row, within = divmod(position, width)
        count = int(rows.searchsorted(row))
        return count * width + (within if count < len(rows) and rows[count] == row else 0)

    low = elements_before(span[0])
    high = elements_before(span[1])
    step = layout.CHUNK_ELEMENTS // 2  # the other half is room for indices
    for first in range(low, high, step):
        count = min(step, high - first)
        own = rows[first // width : (first + count - 1) // width + 1]
        size = own.nbytes + count * tensor.master.itemsize
        start = first % width
        yield Piece(tensor.index, start, start + count, Form.ROWS, size, len(own)), own, first


def unpack(tensor: Tensor, piece: Piece, data: Array) -> tuple[Array, Array]:
    """A piece's row indices and values, as views of its bytes."""
    boundary = piece.rows * INDEX.itemsize
    return data[:boundary].view(INDEX), data[boundary:].view(tensor.master)


def positions(tensor: Tensor, piece: Piece, rows: Array) -> Array:
    """Where a piece's elements lie in the flattened tensor."""
    width = tensor.row_size
    if piece.start == 0 and piece.stop == len(rows) * width:
        whole: Array = (rows[:, None] * width + np.arange(width)).ravel()
        return whole
    row, within = np.divmod(np.arange(piece.start, piece.stop), width)
    clipped: Array = rows[row] * width + within
    return clipped
