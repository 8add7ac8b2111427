"""How a large state's first values are cut into parts, which any worker that has the same bits can send."""

from collections.abc import Mapping, Sequence

from .frames import DIGEST_BYTES, batches
from .layout import Layout, Tensor
from .messages import Form, Piece

COMPARED_BYTES = 4 << 20  # a smaller state is sent in less time than comparing it would save

Parts = list[list[Piece]]


def is_compared(layout: Layout) -> bool:
    return layout.nbytes >= COMPARED_BYTES


def parts_of(tensors: Sequence[Tensor], spans: Mapping[int, tuple[int, int]]) -> Parts:
    """Of one shard's span. No part holds two tensors, so one that differs costs only its own bytes."""
    parts: Parts = []
    for index, span in spans.items():
        itemsize = tensors[index].master.itemsize
        chunks = tensors[index].chunks(*span)
        parts += batches(
            Piece(index, start, stop, Form.VALUE, (stop - start) * itemsize) for start, stop in chunks
        )
    return parts or [[]]  # a shard with an empty span must still stage something


def bytes_in(part: list[Piece]) -> int:
    return sum(piece.size for piece in part)


def digest_at(digests: bytes, part: int) -> bytes:
    """`digests` has those of all of a shard's parts, end to end."""
    return digests[part * DIGEST_BYTES : (part + 1) * DIGEST_BYTES]
