"""A worker's copy of a version, kept equal to the broker's by patches; and fetched rows."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
from msgspec import structs

from ...protocol import rows
from ...protocol.codecs import Codec
from ...protocol.frames import DIGEST_BYTES, Allocate, codec_of, digest, elements_in, joined, split
from ...protocol.layout import Array, Layout, Tensor
from ...protocol.messages import NO_VERSION, Form, Patch, Piece, Rollback
from ...runtime.lane import Lane
from ...runtime.loan import Loan, SetAside
from .download import Download

SpanCopy = dict[int, Array]  # by tensor


class Mirror(Protocol):
    """Moves the caller's arrays along with the replica."""

    @property
    def overwrites(self) -> bool:
        """Whether patches are plain values that replace the caller's, so that a piece may span chunks."""

    def follow(self, tensor: Tensor, piece: Piece, data: Array, held: Array) -> bool:
        """Apply a piece to `held` and to the caller's array. False leaves `held` to the replica."""


class Replica(Download):
    """Its arrays are flat. They may be shared with snapshots, and are then copied before a write."""

    def __init__(
        self,
        layout: Layout,
        codec: Codec,
        lane: Lane,
        place_aside: Callable[[], SetAside],
        arrays: list[Array] | None = None,
        version: int = NO_VERSION,
    ) -> None:
        super().__init__(layout.spans, version)
        self._layout = layout
        self._codec = codec
        self._lane = lane
        self._place_aside = place_aside
        self.arrays = arrays or [np.zeros(tensor.size, tensor.master) for tensor in layout.tensors]
        self.weight = 0.0
        self.rollback: Rollback | None = None  # the last up to its version
        self.whole_version = version  # what the arrays are; NO_VERSION while they are between versions
        self.damaged = False
        self._loans: list[Loan] = []
        self._shared: set[int] = set()
        self._mirror: Mirror | None = None
        # By shard, with the frames that are set aside: the last version to arrive whole, and chunks since.
        self._reached = dict.fromkeys(layout.spans, version)
        self._beyond: dict[int, dict[tuple[int, int], int]] = {shard: {} for shard in layout.spans}
        self._stash: list[tuple[int | None, Patch]] | None = None
        self._allocate: Allocate | None = None  # for the stash

    def fork(self) -> "Replica":
        """Only between downloads."""
        arrays = list(self.share())
        twin = Replica(self._layout, self._codec, self._lane, self._place_aside, arrays, self.version)
        twin.weight = self.weight
        twin.rollback = self.rollback
        twin.share()
        return twin

    def share(self) -> list[Array]:
        self._shared = set(range(len(self.arrays)))
        for array in self.arrays:
            array.flags.writeable = False
        return self.arrays

    def lend(self) -> Loan:
        loan = Loan(dict(enumerate(self.arrays)), self._place_aside())
        self._loans = [*(earlier for earlier in self._loans if not earlier.is_over), loan]
        return loan

    def pause(self, allocate: Allocate | None = None) -> None:
        """Keep arriving frames aside, as copies if `allocate` is given: the caller's arrays are not ours."""
        self._mirror = None
        self._stash = self._stash or []
        self._allocate = allocate

    @property
    def tensors_set_aside(self) -> set[int]:
        return {piece.tensor for _, patch in self._stash or [] for piece in patch.pieces}

    def resume(self, mirror: Mirror | None) -> None:
        stash = self._stash or []
        self._mirror = mirror
        self._stash = None
        for request, patch in stash:
            self._queue(request, patch)

    def forget(self) -> None:
        super().forget()
        self._reached = dict.fromkeys(self._reached, NO_VERSION)
        for chunks in self._beyond.values():
            chunks.clear()

    def version_in(self, shard: int) -> int:
        """The last of which `copy_span` has everything."""
        return NO_VERSION if self.damaged else self._reached[shard]

    def chunk_versions(self, shard: int) -> list[int]:
        return [
            self._beyond[shard].get((index, start), self._reached[shard])
            for index, span in self._layout.spans[shard].items()
            for start, _ in self._layout.tensors[index].chunks(*span)
        ]

    def copy_span(self, shard: int, done: Callable[[SpanCopy | None], None]) -> None:
        """With all frames that have arrived by now. None if the copy proves damaged."""
        spans = self._layout.spans[shard]
        stash = [patch for _, patch in self._stash or []]

        @np.errstate(all="ignore")
        def copy() -> SpanCopy | None:
            own = {index: self.arrays[index][start:stop].copy() for index, (start, stop) in spans.items()}
            is_sound = not self.damaged
            for piece, data in (pair for patch in stash for pair in split(patch.pieces, patch.data)):
                tensor = self._layout.tensors[piece.tensor]
                origin, end = spans.get(piece.tensor, (0, 0))
                if piece.form is Form.ROWS:
                    indices, values = rows.unpack(tensor, piece, data)
                    positions = rows.positions(tensor, piece, indices)
                    if len(positions) and origin <= positions[0] < end:
                        own[piece.tensor][positions - origin] = values
                elif origin <= piece.start < end:
                    held = own[piece.tensor][piece.start - origin : piece.stop - origin]
                    is_sound &= self._apply_piece(tensor, piece, data, held, None)
            if not is_sound:
                self.damaged = True
            return own if is_sound else None

        self._lane.add(None, copy, sum(stop - start for start, stop in spans.values()), done)

    def _take(self, shard: int, patch: Patch) -> None:
        if patch.last:
            self._reached[shard] = patch.version
            self._beyond[shard].clear()
        else:
            chunks = ((piece.tensor, piece.start) for piece in patch.pieces if piece.form is not Form.ROWS)
            self._beyond[shard] |= dict.fromkeys(chunks, patch.version)
        if self._stash is None:
            self._queue(self.request, patch)
        else:
            if self._allocate and patch.data:
                data = self._allocate(len(patch.data))
                data[:] = patch.data
                patch = structs.replace(patch, data=data)
            self._stash.append((self.request, patch))

    def _queue(self, request: int | None, patch: Patch) -> None:
        self.whole_version = NO_VERSION
        if self._shared or self._loans:
            self._make_writable({piece.tensor for piece in patch.pieces})
        # Chunks of one version never overlap, but rows may overlap anything.
        step = None if patch.pieces and patch.pieces[0].form is Form.ROWS else (request, patch.version)
        self._lane.add(step, partial(self._apply, patch, self._mirror), elements_in(patch.pieces))

    def _make_writable(self, tensors: set[int]) -> None:
        self._loans = [loan for loan in self._loans if not loan.is_over]
        for index in tensors:
            if index in self._shared:
                self._shared.remove(index)
                self._lane.add(None, partial(self._unshare, index), len(self.arrays[index]))
            for loan in self._loans:
                if loan.is_due(index):
                    self._lane.add(None, partial(loan.release, index), len(self.arrays[index]))

    def _unshare(self, index: int) -> None:
        self.arrays[index] = self.arrays[index].copy()

    @np.errstate(all="ignore")  # the caller's arrays may hold anything
    def _apply(self, patch: Patch, mirror: Mirror | None) -> None:
        pieces = joined(patch.pieces) if mirror and mirror.overwrites else patch.pieces
        for piece, data in split(pieces, patch.data):
            tensor = self._layout.tensors[piece.tensor]
            held = self.arrays[piece.tensor]
            if piece.form is not Form.ROWS:
                held = held[piece.start : piece.stop]
            if not self._apply_piece(tensor, piece, data, held, mirror):
                self.damaged = True

    def _apply_piece(
        self, tensor: Tensor, piece: Piece, data: Array, held: Array, mirror: Mirror | None
    ) -> bool:
        """Returns whether the result is the broker's, as far as that can be told."""
        body = data[:-DIGEST_BYTES] if piece.form is Form.DELTA else data
        if not (mirror and mirror.follow(tensor, piece, body, held)):
            self._apply_alone(tensor, piece, body, held)
        return piece.form is not Form.DELTA or digest(held) == data[-DIGEST_BYTES:].tobytes()

    def _apply_alone(self, tensor: Tensor, piece: Piece, data: Array, held: Array) -> None:
        if piece.form is Form.DELTA:
            codec_of(piece, self._codec).patch_codec.add(data, held)
        elif piece.form is Form.VALUE:
            held.view(np.uint8)[:] = data
        else:
            indices, values = rows.unpack(tensor, piece, data)
            held[rows.positions(tensor, piece, indices)] = values


class FetchedRows(Download):
    def __init__(self, layout: Layout, wanted: dict[Tensor, Array]) -> None:
        super().__init__(layout.spans)
        self._tensors = layout.tensors
        self._order = {
            tensor.index: np.unique(indices, return_inverse=True) for tensor, indices in wanted.items()
        }
        self.rows = {index: distinct.tobytes() for index, (distinct, _) in self._order.items()}
        self._values = {
            tensor.index: np.empty((len(self._order[tensor.index][0]), *tensor.shape[1:]), tensor.master)
            for tensor in wanted
        }

    def _take(self, shard: int, patch: Patch) -> None:
        for piece, data in split(patch.pieces, patch.data):
            tensor = self._tensors[piece.tensor]
            indices, values = rows.unpack(tensor, piece, data)
            first = int(self._order[piece.tensor][0].searchsorted(indices[0])) * tensor.row_size + piece.start
            self._values[piece.tensor].reshape(-1)[first : first + len(values)] = values

    def arrays(self) -> dict[str, Array]:
        """In the order, and with the repeats, that were asked for."""
        return {
            self._tensors[index].name: self._values[index][order].astype(
                self._tensors[index].dtype, copy=False
            )
            for index, (_, order) in self._order.items()
        }
