"""The arithmetic of `sync`: the caller's arrays minus the base go out, and `patch − sent` comes back in."""

from collections.abc import Iterable

import numpy as np

from ...protocol import rows
from ...protocol.codecs import Codec, make_codec
from ...protocol.frames import codec_of, digest
from ...protocol.layout import Array, Kind, Layout, Tensor
from ...protocol.messages import Form, Piece
from ...protocol.scratch import scratch
from ...runtime.options import Settings
from .local import Local
from .pieces import chunk_pieces
from .remainders import RemainderCopy

Sent = dict[tuple[int, int], tuple[Form, Array]]  # by tensor and start of the chunk
Digests = dict[tuple[int, int], bytes]  # likewise, of the caller's values as a sync left them


class Synced:
    """What one sync sends of the arrays that are bound. `left` gets a copy of what the codec holds back.

    base + (values − base) rounds. `with_rounding` sends that too, so a lone delta's version is the values.
    """

    def __init__(
        self,
        layout: Layout,
        settings: Settings,
        codec: str,
        local: Local,
        base: list[Array],
        left: RemainderCopy | None,
        with_rounding: bool = False,
    ) -> None:
        self.left = left
        self._tensors = layout.tensors
        self.codec = make_codec(codec) if codec else settings.codec
        self.tensors = [layout.tensors[index] for index in local.arrays]
        self._local = local
        self._base = base
        self.sent: Sent = {}  # what has yet to come off the caller's arrays
        self._kept: Sent = {}  # all of it, until the sync has landed
        forms = {t.index: form for t in self.tensors if (form := self._form(t, settings)) is not None}
        if local.last_plan[:2] != (forms, codec):
            local.last_plan = forms, codec, chunk_pieces(layout, forms, self.codec, codec)
        self.pieces = local.last_plan[2]
        if with_rounding:
            forms = {t.index: Form.ROUNDING for t in self.tensors if t.kind is Kind.PARAMETER}
            roundings = chunk_pieces(layout, forms, self.codec)
            self.pieces = {shard: pieces + roundings[shard] for shard, pieces in self.pieces.items()}

    def _form(self, tensor: Tensor, settings: Settings) -> Form | None:
        """A constant, such as an attention mask or a table of indices, need not travel or be finite."""
        if tensor.kind is Kind.PARAMETER:
            return Form.DELTA
        if self._local.equals(tensor, self._base[tensor.index]):
            return None if tensor.kind is Kind.BUFFER else Form.UNCHANGED
        counter = tensor.kind is Kind.EXACT and settings.rule.name == "sum" and tensor.dtype.kind != "b"
        return Form.DELTA if counter else Form.VALUE

    def fill(self, piece: Piece, data: Array) -> None:
        if piece.form is Form.UNCHANGED:
            return
        tensor = self._tensors[piece.tensor]
        values = self._local.read(tensor, piece.start, piece.stop)
        base = self._base[piece.tensor][piece.start : piece.stop]
        if piece.form is Form.ROUNDING:
            np.subtract(values, base + (values - base), out=data.view(values.dtype))
            return
        if tensor.kind is Kind.PARAMETER:
            self.codec.encode(values, data, base)
            if self.left:
                self.left.note(tensor, piece.start, values, base, self.codec, data)
        else:
            data[:] = (values - base if piece.form is Form.DELTA else values).view(np.uint8)
        if piece.stop == tensor.chunk_stop(piece.start):
            self.sent[piece.tensor, piece.start] = piece.form, data
            return
        # A run of plain numbers. Patches may come chunk by chunk.
        for start, stop in tensor.chunks(piece.start, piece.stop):
            own = data[(start - piece.start) * values.itemsize : (stop - piece.start) * values.itemsize]
            self.sent[piece.tensor, start] = piece.form, own

    def encoded(self) -> None:
        self._base = []  # it may be replaced by a copy, and must not be kept twice
        self._kept = dict(self.sent)

    def decoded(self, chunks: Iterable[tuple[int, int]], factor: float) -> dict[tuple[int, int], Array]:
        """What was sent of these chunks' parameters, times a factor."""
        found = {}
        for index, start in self._kept.keys() & chunks:
            if (tensor := self._tensors[index]).kind is Kind.PARAMETER:
                found[index, start] = np.zeros(tensor.chunk_stop(start) - start, tensor.master)
                self.codec.add(self._kept[index, start][1], found[index, start], factor)
        return found

    def fold_into_remainders(self) -> None:
        """Once committed, a raw delta of 16-bit tensors need not be held beside a patch that is as large."""
        for index, start in list(self.sent):
            if (remainder := self._local.remainder(index)) is not None and index not in self._local.tied:
                self._kept.pop((index, start), None)
                sent = self.sent.pop((index, start))[1].view(remainder.dtype)
                remainder[start : start + len(sent)] -= sent


class Landing:
    """The mirror of one sync. What was sent of a chunk comes off the caller's array with its first patch."""

    def __init__(
        self, codec: Codec, local: Local, synced: Synced, overwrites: bool, digests: Digests | None
    ) -> None:
        self._digests = digests
        self.overwrites = overwrites
        self._codec = codec
        self._local = local
        self._sent = synced.sent
        self._sent_codec = synced.codec

    def follow(self, tensor: Tensor, piece: Piece, data: Array, held: Array) -> bool:
        if tensor.index in self._local.tied:
            return False
        exact = self.overwrites
        if piece.form is Form.ROWS:
            indices, values = rows.unpack(tensor, piece, data)
            positions = rows.positions(tensor, piece, indices)
            self._local.add_at(tensor, positions, values - held[positions], values if exact else None)
            self._digest_anew(tensor, positions)
            return False
        if exact or tensor.kind is Kind.BUFFER:  # adding to a buffer could make a variance negative
            for start, _ in tensor.chunks(piece.start, piece.stop):
                self._sent.pop((piece.tensor, start), None)
            self._local.write(tensor, piece.start, data.view(tensor.master))
            return False
        sent = self._sent.pop((piece.tensor, piece.start), None)
        local = self._local.read(tensor, piece.start, piece.stop)
        fused = (
            piece.form is Form.DELTA and sent is not None and codec_of(piece, self._codec) == self._sent_codec
        )
        if sent and fused:
            self._sent_codec.follow(data, sent[1], held, local)
        elif tensor.kind is Kind.PARAMETER:
            local += self._step(piece, data, held, sent[1] if sent else None)
        else:
            _follow_exact(local, data.view(tensor.master), held, sent)
        self._local.write_back(tensor, piece.start, local)
        if self._digests is not None:
            self._digests[piece.tensor, piece.start] = digest(local)
        return fused

    def _digest_anew(self, tensor: Tensor, positions: Array) -> None:
        """Others' rows are no change of the caller's."""
        if self._digests:
            for start in np.unique(tensor.chunk_start(positions)).tolist():
                values = self._local.read(tensor, start, tensor.chunk_stop(start))
                self._digests[tensor.index, start] = digest(values)

    def _step(self, piece: Piece, data: Array, held: Array, sent: Array | None) -> Array:
        step = scratch("step", len(held), held.dtype)
        if piece.form is Form.DELTA:
            codec_of(piece, self._codec).patch_codec.decode(data, step)
        else:
            np.subtract(data.view(held.dtype), held, out=step)
        if sent is not None:
            self._sent_codec.add(sent, step, -1.0)
        return step


def _follow_exact(local: Array, new: Array, held: Array, sent: tuple[Form, Array] | None) -> None:
    """Keep what the caller has changed since the sync began."""
    then = held if sent is None else sent[1].view(held.dtype)
    if sent and sent[0] is Form.DELTA:
        then = held + then
    if local.dtype.kind == "b":
        np.copyto(local, new, where=local == then)
    else:
        local += new - then
