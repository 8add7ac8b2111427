"""Messages to and from bytes. One message is one msgpack frame."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import msgspec
import numpy as np
import xxhash

from . import layout
from .codecs import Codec, make_codec
from .errors import ProtocolError
from .layout import Array, Kind, Tensor
from .messages import Form, Message, Patch, Piece, Upload

Frame = bytes | memoryview
Fill = Callable[[Piece, Array], None]  # writes a piece's bytes

Allocate = Callable[[int], memoryview]

DIGEST_BYTES = 8
NO_DATA = memoryview(b"")
# Each frame costs several thread wake-ups, but a frame cannot start to travel until it is whole.
_DATA_BYTES = 3 << 19
_CHUNKS_OF_WORK = 6
_PIECES = 2048

encode = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode  # a name may be a numpy string
_decoder = msgspec.msgpack.Decoder(Message)


def decode(frame: Frame) -> Message:
    """Parse and type-check a frame. Its `data` is a view of the frame, not a copy."""
    try:
        message: Message = _decoder.decode(frame)
    except (ValueError, msgspec.MsgspecError, RecursionError, MemoryError, OverflowError) as error:
        raise ProtocolError(
            f"Received a frame that is not a syncline message: {str(error)[:200]!r}."
        ) from None
    return message


def allocate(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def reserve(message: Upload | Patch, allocate: Allocate = allocate) -> tuple[Frame, Array]:
    """Encode a message whose data is still to be written, so that kernels fill the frame in place."""
    size = sum(piece.size for piece in message.pieces)
    # Data is the last field: swap its empty bin 8 for a bin 32 of the real size.
    head = encode(message)[:-2] + b"\xc6" + size.to_bytes(4, "big")
    frame = allocate(len(head) + size)
    frame[: len(head)] = head
    return frame, np.frombuffer(frame, np.uint8, size, len(head))


def split(pieces: Iterable[Piece], data: Array | memoryview) -> Iterator[tuple[Piece, Array]]:
    """Pair each piece with its bytes."""
    whole = np.frombuffer(data, np.uint8) if isinstance(data, memoryview) else data
    offset = 0
    for piece in pieces:
        yield piece, whole[offset : offset + piece.size]
        offset += piece.size


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Neighbouring chunks as one piece, for data that is plain numbers. One long pass beats several short."""
    runs: list[Piece] = []
    for piece in pieces:
        last = runs[-1] if runs and piece.form is not Form.ROWS else None
        if last and (last.tensor, last.stop, last.form) == (piece.tensor, piece.start, piece.form):
            runs[-1] = Piece(piece.tensor, last.start, piece.stop, piece.form, last.size + piece.size)
        else:
            runs.append(piece)
    return runs


def batches(pieces: Iterable[Piece], length: int = 1) -> list[list[Piece]]:
    """Group pieces into frames."""
    groups: list[list[Piece]] = []
    size = work = 0
    for piece in pieces:
        size += piece.size
        work += piece.stop - piece.start
        full = size > _DATA_BYTES or work > length * _CHUNKS_OF_WORK * layout.CHUNK_ELEMENTS
        if not groups or full or len(groups[-1]) == _PIECES:
            groups.append([])
            size = piece.size
            work = piece.stop - piece.start
        groups[-1].append(piece)
    return groups


def codec_of(piece: Piece, usual: Codec) -> Codec:
    return _named(piece.codec) if piece.codec else usual


_named = cache(make_codec)


def encoded_size(tensor: Tensor, form: Form, count: int, codec: Codec) -> int:
    if form is Form.UNCHANGED:
        return 0
    coded = form is Form.DELTA and tensor.kind is Kind.PARAMETER
    return codec.size(count, tensor.master) if coded else count * tensor.master.itemsize


def elements_in(pieces: Iterable[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def digest(values: Any) -> bytes:
    return xxhash.xxh3_64_digest(values)
