"""Deltas between their first byte and their merge: checked on arrival, and kept encoded."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ....protocol import rows
from ....protocol.codecs import CODECS, Codec, Raw
from ....protocol.errors import ProtocolError, RefusedError
from ....protocol.frames import codec_of, encoded_size, joined, split
from ....protocol.layout import MAX_MAGNITUDE, Array, Kind, Tensor
from ....protocol.messages import Form, Piece, Upload
from ....runtime.options import Settings
from ....runtime.rules import Iso
from ....runtime.storage.disk import Extent

_RAW = Raw()


class Part:
    """One uploaded frame. Its bytes are in memory, on disk, or both."""

    def __init__(self, upload: Upload, frame_bytes: int) -> None:
        self.pieces = upload.pieces
        self.size = frame_bytes
        self.data: Array | None = np.frombuffer(upload.data, np.uint8)
        self.extent: Extent | None = None  # set before `data` is dropped
        self.resident = False
        self._data_at = frame_bytes - len(upload.data)

    def read(self, offset: int, size: int) -> Array:
        if (data := self.data) is not None:
            return data[offset : offset + size]
        assert self.extent
        return np.frombuffer(self.extent.read(self._data_at + offset, size), np.uint8)


class Source(NamedTuple):
    """One piece of a committed delta."""

    piece: Piece
    part: Part
    offset: int
    share: float
    closing: bool = False  # as in its Commit

    def read(self, most: int | None = None) -> Array:
        return self.part.read(self.offset, min(self.piece.size, most or self.piece.size))


@dataclass
class Staging:
    """This shard's parts of one delta."""

    expected: int
    replace: bool
    segment: int  # the journal cannot be trimmed past its first part
    uploader: Hashable
    is_remainder: bool  # its pieces all have that form, or none has
    parts: dict[int, Part] = field(default_factory=dict)
    chunks: set[tuple[int, int]] = field(default_factory=set)
    roundings: set[tuple[int, int]] = field(default_factory=set)
    refusal: tuple[str, str] | None = None
    peak: float = 0.0  # the largest change of a parameter so far

    @property
    def complete(self) -> bool:
        return len(self.parts) == self.expected

    def sources(self, share: float, closing: bool) -> Iterator[Source]:
        for _, part in sorted(self.parts.items()):
            offset = 0
            for piece in part.pieces:
                yield Source(piece, part, offset, share, closing)
                offset += piece.size


def check_upload(
    upload: Upload,
    staging: Staging,
    tensors: list[Tensor],
    spans: dict[int, tuple[int, int]],
    settings: Settings,
) -> None:
    """Raise unless merging this part is safe. Nothing is checked again later."""
    if upload.part >= upload.parts or (upload.parts, upload.replace) != (staging.expected, staging.replace):
        raise _malformed("its parts disagree")
    if sum(piece.size for piece in upload.pieces) != len(upload.data):
        raise _malformed("its pieces do not add up to its data")
    for piece in upload.pieces:
        if piece.tensor not in spans or piece.stop <= piece.start:
            raise _malformed("a piece is empty or belongs to another shard")
        tensor = tensors[piece.tensor]
        if piece.codec and (settings.codec.lossless or CODECS.get(piece.codec, Raw).lossless):
            raise _malformed("a piece names a codec that this state cannot take")
        if piece.form is Form.ROUNDING and not (settings.codec.lossless and settings.rule.linear):
            raise _malformed("this state takes no roundings")
        if piece.form is not Form.ROWS:
            _check_chunk(tensor, piece, spans[piece.tensor], staging, codec_of(piece, settings.codec))
        elif (
            upload.replace
            or staging.is_remainder
            or tensor.kind is not Kind.PARAMETER
            or not settings.rule.linear
        ):
            raise _malformed("this state takes no rows")
    if not upload.replace:
        data = np.frombuffer(upload.data, np.uint8)
        staging.peak = max(staging.peak, _checked_peak(upload.pieces, data, tensors, spans, settings.codec))
    if len(staging.parts) + 1 < staging.expected:
        return
    if isinstance(settings.rule, Iso) and not staging.is_remainder:
        # Its step moves a whole band, but a patch has only the chunks that were sent.
        sent = {index for index, _ in staging.chunks}
        if len(staging.chunks) != sum(1 for index in sent for _ in tensors[index].chunks(*spans[index])):
            raise _malformed("it holds only some chunks of a tensor")
    if upload.replace:
        owned = sum(1 for index, span in spans.items() for _ in tensors[index].chunks(*span))
        if len(staging.chunks) != owned:
            raise _malformed("it replaces only some chunks")


def replayed_peak(
    staging: Staging, tensors: list[Tensor], spans: dict[int, tuple[int, int]], codec: Codec
) -> float:
    """Of parts that were checked before a restart."""
    parts = () if staging.replace else staging.parts.values()
    datas = ((part.pieces, part.read(0, sum(piece.size for piece in part.pieces))) for part in parts)
    return max((_checked_peak(pieces, data, tensors, spans, codec) for pieces, data in datas), default=0.0)


def _checked_peak(
    pieces: list[Piece], whole: Array, tensors: list[Tensor], spans: dict[int, tuple[int, int]], codec: Codec
) -> float:
    """Of the parameters. Buffers are checked too, but hold values and not changes."""
    largest = 0.0
    for piece, data in split(joined(pieces) if codec.lossless else pieces, whole):
        tensor = tensors[piece.tensor]
        if piece.form is Form.ROWS:
            data = _check_rows(tensor, piece, data, spans[piece.tensor])
        used = codec_of(piece, codec) if piece.form is Form.DELTA and tensor.kind is Kind.PARAMETER else _RAW
        peak = 0.0 if tensor.kind is Kind.EXACT else used.peak(data, piece.stop - piece.start, tensor.master)
        if not peak <= MAX_MAGNITUDE:
            raise RefusedError(
                f"The delta for {tensor.name!r} holds NaN, infinity or a magnitude above "
                f"{MAX_MAGNITUDE:g}, so none of it was applied. Training has probably diverged: "
                "lower the learning rate, or clip the gradients."
            )
        if tensor.kind is Kind.PARAMETER:
            largest = max(largest, float(peak))
    return largest


def _check_chunk(tensor: Tensor, piece: Piece, span: tuple[int, int], staging: Staging, codec: Codec) -> None:
    whole = span[0] <= piece.start < span[1] and piece.start == tensor.chunk_start(piece.start)
    if not whole or piece.stop != tensor.chunk_stop(piece.start):
        raise _malformed("a piece is not a chunk of this shard")
    if piece.form not in _forms(tensor, staging):
        raise _malformed("a piece has the wrong form")
    if piece.size != encoded_size(tensor, piece.form, piece.stop - piece.start, codec):
        raise _malformed("a piece has the wrong size")
    seen = staging.roundings if piece.form is Form.ROUNDING else staging.chunks
    if (piece.tensor, piece.start) in seen:
        raise _malformed("it holds a chunk twice")
    seen.add((piece.tensor, piece.start))


def _forms(tensor: Tensor, staging: Staging) -> tuple[Form, ...]:
    if staging.replace:
        return (Form.VALUE,)
    if staging.is_remainder:
        return (Form.REMAINDER,) if tensor.kind is Kind.PARAMETER else ()
    if tensor.kind is Kind.PARAMETER:
        return (Form.DELTA, Form.ROUNDING)
    return (Form.DELTA, Form.VALUE, Form.UNCHANGED) if tensor.kind is Kind.EXACT else (Form.DELTA, Form.VALUE)


def _check_rows(tensor: Tensor, piece: Piece, data: Array, span: tuple[int, int]) -> Array:
    """Returns the bytes of the values."""
    width = tensor.row_size
    index_bytes = piece.rows * rows.INDEX.itemsize
    sized = piece.size == index_bytes + (piece.stop - piece.start) * tensor.master.itemsize
    if not (sized and tensor.shape and piece.start < width and piece.rows == -(-piece.stop // width)):
        raise _malformed("a piece of rows has the wrong size")
    indices = data[:index_bytes].view(rows.INDEX)
    first = int(indices[0]) * width + piece.start
    last = int(indices[-1]) * width + (piece.stop - 1) % width
    if first < span[0] or last >= span[1] or not (indices[1:] > indices[:-1]).all():
        raise _malformed("its rows are out of range or out of order")
    return data[index_bytes:]


def _malformed(why: str) -> ProtocolError:
    return ProtocolError(f"A delta was malformed, so none of it was applied: {why}.")
