"""What a lossy codec holds back on a worker, and what it is worth.

A remainder leaves with a later delta, or at the worker's end. By then the worker may count for more or less
of a round than it did: all of it, say, once the others have finished. So each remainder is kept beside its
*influence*, and their product is always what the state is owed.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...protocol.codecs import Q8, Q16, Codec, Raw
from ...protocol.layout import MAX_MAGNITUDE, Array, Kind, Layout, Tensor
from ...protocol.messages import Form, Piece
from ...protocol.scratch import scratch
from ...runtime.loan import Recall, SetAside, in_memory
from .local import Local
from .pieces import Pieces

# What a delta counts for in its round. None under a rule that picks values and does not weigh them.
Influence = float | None
# Gives a range of a tensor's remainder, or None if it has none.
ReadRemainder = Callable[[Tensor, int, int], Array | None]

_KEPT_EXACTLY = 4096  # elements; a copy of a smaller tensor is not worth compressing
_ROUNDING = 1e-5  # of a chunk's largest value: well above what a sync's own arithmetic leaves


class Reweighing(NamedTuple):
    """After a delta, the remainder is `old` times the one before it, plus `new` times what was left of it."""

    influence: Influence
    old: float = 0.0
    new: float = 1.0

    @classmethod
    def between(cls, before: Influence, now: Influence) -> "Reweighing":
        if before is None or now is None or before == now:
            return cls(now)
        after = max(now, before - now)  # as near to `now` as leaves both factors within 1
        return cls(after, (before - now) / after, now / after)

    @property
    def changes_nothing(self) -> bool:
        return (self.old, self.new) == (0.0, 1.0)


class PushRemainders:
    """Of `push`: an array and an influence for each tensor that has been pushed.

    They change in the lane, or while that is idle.
    """

    def __init__(self) -> None:
        self.arrays: dict[int, Array] = {}
        self.influences: dict[int, Influence] = {}
        self.version: int | None = None  # that took in the last of those pushes. Set on the core's thread

    def work_to_advance(self, left: Mapping[int, Array], influence: Influence) -> int:
        """In elements."""
        return sum(len(left[index]) for index in left if self.influences.get(index, influence) != influence)

    def advance(self, left: Mapping[int, Array], influence: Influence) -> None:
        for index, array in left.items():
            reweighing = Reweighing.between(self.influences.get(index), influence)
            if not reweighing.changes_nothing:
                self.arrays[index] *= reweighing.old
                array *= reweighing.new
                array += self.arrays[index]
            self.arrays[index] = array
            self.influences[index] = reweighing.influence

    def owed(self, tensor: Tensor, start: int, stop: int) -> Array | None:
        if tensor.index not in self.arrays:
            return None
        return weighted(self.arrays[tensor.index][start:stop], self.influences[tensor.index])

    def clear(self) -> None:
        self.arrays.clear()
        self.influences.clear()
        self.version = None


class RemainderCopy:
    """A compact copy of what one sync left in the caller's arrays, where later steps will mix with it."""

    def __init__(self, set_aside: SetAside = in_memory) -> None:
        self._set_aside = set_aside
        self._chunks: dict[tuple[int, int], Recall] = {}

    def blank(self) -> "RemainderCopy":
        return RemainderCopy(self._set_aside)

    @staticmethod
    def _codec(tensor: Tensor) -> Codec:
        return Raw() if tensor.size <= _KEPT_EXACTLY else Q8() if tensor.narrow else Q16()

    def note(self, tensor: Tensor, start: int, values: Array, base: Array, codec: Codec, sent: Array) -> None:
        """Keep `values − base − sent`, unless the broker is about to refuse `sent`."""
        if codec.peak(sent, len(values), tensor.master) <= MAX_MAGNITUDE:
            left = np.subtract(values, base, scratch("remainder", len(values), tensor.master))
            codec.add(sent, left, -1.0)
            self._keep(tensor, start, left)

    def _keep(self, tensor: Tensor, start: int, values: Array) -> None:
        codec = self._codec(tensor)
        data = scratch("kept", codec.size(len(values), tensor.master), np.uint8)
        codec.encode(values, data)
        self._chunks[tensor.index, start] = self._set_aside(data)

    def update(self, newer: "RemainderCopy") -> None:
        self._chunks |= newer._chunks

    def _add_to(self, out: Array, tensor: Tensor, start: int, factor: float) -> None:
        if recall := self._chunks.get((tensor.index, start)):
            self._codec(tensor).add(recall(), out, factor)

    def reweigh(self, tensor: Tensor, earlier: "RemainderCopy", by: Reweighing, local: Local) -> None:
        """Change this remainder, here and in the caller's arrays."""
        for start, stop in tensor.chunks():
            change = scratch("remainder", stop - start, tensor.master)
            change.fill(0)
            earlier._add_to(change, tensor, start, by.old)
            self._add_to(change, tensor, start, by.new - 1)
            if tensor.index not in local.tied:
                values = local.read(tensor, start, stop)
                values += change
                local.write_back(tensor, start, values)
            self._add_to(change, tensor, start, 1.0)
            self._keep(tensor, start, change)

    @np.errstate(all="ignore")  # the caller's arrays may hold anything
    def explains(self, tensor: Tensor, local: Local, base: Array) -> bool:
        """Whether the caller's array is the base plus this remainder, and so holds no further training."""
        for start, stop in tensor.chunks():
            rest = local.read(tensor, start, stop) - base[start:stop]
            allowed = _ROUNDING * np.abs(base[start:stop]).max() + np.abs(rest).max() / 100
            self._add_to(rest, tensor, start, -1.0)
            if not np.abs(rest).max() <= allowed < np.inf:
                return False
        return True


def weighted(remainder: Array, influence: Influence) -> Array:
    return remainder * (1.0 if influence is None else influence)


class Handover:
    """All that a worker owes the state, as lossless pieces. Chunks that are owed nothing are left out."""

    def __init__(self, layout: Layout, sources: list[ReadRemainder]) -> None:
        self._layout = layout
        self._sources = sources

    def _owed(self, tensor: Tensor, start: int, stop: int) -> Array | None:
        parts = [part for read in self._sources if (part := read(tensor, start, stop)) is not None]
        return sum(parts[1:], parts[0]) if parts else None

    def pieces(self) -> Pieces:
        return {
            shard: [
                Piece(index, start, stop, Form.REMAINDER, owed.nbytes)
                for index, span in spans.items()
                if (tensor := self._layout.tensors[index]).kind is Kind.PARAMETER
                for start, stop in tensor.chunks(*span)
                if (owed := self._owed(tensor, start, stop)) is not None and owed.any()
            ]
            for shard, spans in self._layout.spans.items()
        }

    def fill(self, piece: Piece, data: Array) -> None:
        tensor = self._layout.tensors[piece.tensor]
        data.view(tensor.master)[:] = self._owed(tensor, piece.start, piece.stop)


def in_parts(pieces: Pieces, most_bytes: int) -> list[Pieces]:
    """Of about that size. Each takes its share from every shard, so that all links are busy."""
    total = sum(piece.size for own in pieces.values() for piece in own)
    count = -(-total // most_bytes)
    parts = ({shard: own[part::count] for shard, own in pieces.items()} for part in range(count))
    return [part for part in parts if any(part.values())]
