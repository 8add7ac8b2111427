"""One shard's arrays of one state, and the jobs that merge into them or read them.

Planning is cheap and happens on the core's thread. A job runs later, in the lane, and returns a frame.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from ....protocol import rows
from ....protocol.codecs import Codec, Raw, Terms
from ....protocol.frames import (
    DIGEST_BYTES,
    NO_DATA,
    Fill,
    Frame,
    batches,
    codec_of,
    digest,
    elements_in,
    reserve,
    split,
)
from ....protocol.layout import Array, Kind, Layout, Tensor
from ....protocol.messages import Commit, Form, Patch, Piece
from ....runtime.host import Resources
from ....runtime.options import Settings
from ....runtime.rules import add_remainders, add_step
from .staging import Source

_SORT_PREFIX_BYTES = 64
_ALIGNMENT = 64
_RAW = Raw()


class FrameJob(NamedTuple):
    step: int | None  # jobs of one step touch different elements
    work: Callable[[], Frame]
    elements: int


class PatchPlan(NamedTuple):
    jobs: list[FrameJob]
    size: int  # bytes of data in the frames that the jobs will return


def arrays_for(tensor: Tensor, settings: Settings) -> list[str]:
    """What a broker keeps for each element of a tensor."""
    if tensor.kind is not Kind.PARAMETER:
        return ["values"]
    remainder = [] if settings.codec.lossless else ["remainder"]
    return ["values", *remainder, *(f"slot{number}" for number in range(settings.rule.slots))]


def _blank_arrays(
    tensors: list[Tensor], bounds: dict[int, tuple[int, int]], settings: Settings
) -> dict[int, dict[str, Array]]:
    """Parts of one block. malloc would clear many small ones at once, but the kernel does so on first use."""
    places = []
    size = 0
    for index, (start, stop) in bounds.items():
        nbytes = (stop - start) * tensors[index].master.itemsize
        for name in arrays_for(tensors[index], settings):
            places.append((index, name, slice(size, size + nbytes)))
            size += nbytes + -nbytes % _ALIGNMENT
    block = np.zeros(size, np.uint8)
    arrays: dict[int, dict[str, Array]] = {index: {} for index in bounds}
    for index, name, place in places:
        arrays[index][name] = block[place].view(tensors[index].master)
    return arrays


class Span:
    """Owns the arrays. Values plus remainder are what the rule has made of every delta so far."""

    def __init__(
        self, state: int, layout: Layout, shard: int, settings: Settings, resources: Resources
    ) -> None:
        self._resources = resources
        self._state = state
        self._settings = settings
        self.tensors = layout.tensors
        self.bounds = layout.spans.get(shard, {})
        self.arrays = _blank_arrays(self.tensors, self.bounds, settings)
        self.elements = sum(stop - start for start, stop in self.bounds.values())
        self.nbytes = sum(arrays["values"].nbytes for arrays in self.arrays.values())

    def _chunk(self, piece: Piece) -> list[Array]:
        origin = self.bounds[piece.tensor][0]
        return [
            array[piece.start - origin : piece.stop - origin] for array in self.arrays[piece.tensor].values()
        ]

    def _value_piece(self, index: int, start: int, stop: int) -> Piece:
        return Piece(index, start, stop, Form.VALUE, (stop - start) * self.tensors[index].master.itemsize)

    def _plan(self, version: int, *steps: tuple[Iterable[Piece], Fill, int]) -> PatchPlan:
        """Number the frames of one patch. It has at least one, which tells a worker that it is complete."""
        groups = [
            (number, batch, fill, passes)
            for number, (pieces, fill, passes) in enumerate(steps)
            for batch in batches(pieces)
        ] or [(0, [], steps[0][1], 0)]
        jobs = []
        for part, (number, batch, fill, passes) in enumerate(groups):
            patch = Patch(self._state, version, part, part == len(groups) - 1, batch, NO_DATA)
            jobs.append(
                FrameJob(number, partial(_build, patch, fill, self._resources), passes * elements_in(batch))
            )
        return PatchPlan(jobs, sum(piece.size for _, batch, _, _ in groups for piece in batch))

    # Reading

    def plan_whole(self, version: int) -> PatchPlan:
        pieces = (
            self._value_piece(index, *chunk)
            for index, span in self.bounds.items()
            for chunk in self.tensors[index].chunks(*span)
        )
        return self._plan(version, (pieces, self._read_chunk, 1))

    def _read_chunk(self, piece: Piece, data: Array) -> None:
        data[:] = self._chunk(piece)[0].view(np.uint8)

    def plan_rows(self, version: int, wanted: dict[int, bytes]) -> PatchPlan:
        found = [
            (piece, own)
            for index, indices in wanted.items()
            if index in self.bounds
            for piece, own, _ in rows.cut(
                self.tensors[index], np.frombuffer(indices, rows.INDEX), self.bounds[index]
            )
        ]
        indices_of = {id(piece): own for piece, own in found}

        def fill(piece: Piece, data: Array) -> None:
            self._read_rows(piece, indices_of[id(piece)], data)

        return self._plan(version, ([piece for piece, _ in found], fill, 1))

    def _positions(self, piece: Piece, indices: Array) -> Array:
        return rows.positions(self.tensors[piece.tensor], piece, indices) - self.bounds[piece.tensor][0]

    def _read_rows(self, piece: Piece, indices: Array, data: Array) -> None:
        out_indices, out_values = rows.unpack(self.tensors[piece.tensor], piece, data)
        out_indices[:] = indices
        out_values[:] = self.arrays[piece.tensor]["values"][self._positions(piece, indices)]

    def holds_back(self) -> bool:
        return any(arrays["remainder"].any() for arrays in self.arrays.values() if "remainder" in arrays)

    # Merging

    def plan_merge(self, commit: Commit, sources: Iterable[Source], round_size: int) -> PatchPlan:
        """Merge this shard's pieces of a version, and encode its patch. `round_size` is the ledger's."""
        by_chunk: dict[tuple[int, int, int], list[Source]] = {}
        if not commit.deltas:
            lossy = (index for index, arrays in self.arrays.items() if "remainder" in arrays)
            by_chunk = {
                (index, *chunk): []
                for index in lossy
                for chunk in self.tensors[index].chunks(*self.bounds[index])
            }
        sparse: list[Source] = []
        for source in sources:
            piece = source.piece
            if piece.form is Form.ROWS:
                sparse.append(source)
            elif not (commit.replace and piece.form is Form.REMAINDER):
                by_chunk.setdefault((piece.tensor, piece.start, piece.stop), []).append(source)
        source_of = {id(source.piece): source for source in sparse}

        def merge(piece: Piece, data: Array) -> None:
            self._merge_chunk(
                piece, by_chunk[piece.tensor, piece.start, piece.stop], commit, round_size, data
            )

        def read_back(piece: Piece, data: Array) -> None:
            indices = source_of[id(piece)].read(piece.rows * rows.INDEX.itemsize).view(rows.INDEX)
            self._read_rows(piece, indices, data)

        dense = [
            self._patch_piece(*chunk, commit, group)
            for chunk, group in sorted(by_chunk.items())
            if {source.piece.form for source in group} != {Form.UNCHANGED}
        ]
        plan = self._plan(
            commit.version,
            (dense, merge, round_size + 1),
            ([source.piece for source in sparse], read_back, 1),
        )
        if sparse:
            # Rows are added after the chunks are merged, and before the first of them is read back.
            at = next(number for number, job in enumerate(plan.jobs) if job.step == 1)
            elements = 4 * elements_in(source.piece for source in sparse)
            plan.jobs[at] = FrameJob(None, partial(self._add_rows, sparse, plan.jobs[at].work), elements)
        return plan

    def _patch_piece(self, index: int, start: int, stop: int, commit: Commit, sources: list[Source]) -> Piece:
        """Where the deltas' codecs differ, the patch takes the smallest."""
        tensor = self.tensors[index]
        codec = self._settings.codec
        if commit.replace or not commit.deltas or codec.lossless or tensor.kind is not Kind.PARAMETER:
            return self._value_piece(index, start, stop)
        smallest = min((source.piece for source in sources), key=attrgetter("size", "codec"))
        size = codec_of(smallest, codec).patch_codec.size(stop - start, tensor.master)
        return Piece(index, start, stop, Form.DELTA, size + DIGEST_BYTES, codec=smallest.codec)

    def _merge_chunk(
        self, piece: Piece, sources: list[Source], commit: Commit, round_size: int, data: Array
    ) -> None:
        values, *memory = self._chunk(piece)
        kind = self.tensors[piece.tensor].kind
        codec = self._settings.codec
        if commit.replace:
            values.view(np.uint8)[:] = sources[0].read()
            for array in memory:
                array.fill(0)
        elif kind is Kind.PARAMETER:
            change, *slots = [values, *memory] if codec.lossless else memory
            self._step(sources, commit, round_size, slots, change)
            if piece.form is Form.DELTA:
                codec_of(piece, codec).patch_codec.emit(change, data[:-DIGEST_BYTES], values)
                data.data[-DIGEST_BYTES:] = digest(values)
                return
            if not codec.lossless:
                _RAW.emit(change, data, values)
        elif kind is Kind.BUFFER:
            self._average_values(values, _by_content(sources))
        else:
            self._merge_exact(values, sources)
        data[:] = values.view(np.uint8)

    def _step(
        self, sources: list[Source], commit: Commit, round_size: int, slots: list[Array], change: Array
    ) -> None:
        rule = self._settings.rule
        file = self._resources.temporary_file
        late = [source for source in sources if source.piece.form is Form.REMAINDER]
        if added := [source for source in late if source.share]:
            add_remainders(rule, _terms(added), len(added), slots, change)
        if deltas := [source for source in sources if source.piece.form is Form.DELTA]:
            codec, terms = _in_one_codec(deltas, self._settings.codec, change)
            add_step(rule, codec, terms, len(commit.deltas), slots, change, file)
        # Where workers go on, their deltas hold their own remainders, and the rule picks among those.
        if not commit.deltas and (picked := [source for source in late if not source.share]):
            add_step(rule, _RAW, _terms(picked), max(round_size, len(picked)), slots, change, file)

    def _average_values(self, values: Array, sources: list[Source]) -> None:
        old = values.astype(np.float64)
        # What the shares leave over stays with the old value: in async mode, or where a delta omits it.
        left = 1 - sum(source.share for source in sources)
        total = old * (left if left > 1e-12 else 0.0)
        for source in sources:
            sent = source.read().view(values.dtype).astype(np.float64)
            total += source.share * (sent if source.piece.form is Form.VALUE else old + sent)
        values[:] = total

    def _merge_exact(self, values: Array, sources: list[Source]) -> None:
        old = values.copy()
        summed = self._settings.rule.name == "sum"
        for number, source in enumerate(sources):
            unchanged = source.piece.form is Form.UNCHANGED
            sent = np.zeros_like(old) if unchanged else source.read().view(values.dtype)
            if summed:
                values += sent
                continue
            candidate = sent if source.piece.form is Form.VALUE else old + sent
            # In async mode the old value stands for the other workers.
            alone = number == 0 and self._settings.mode == "rounds"
            values[:] = candidate if alone else np.maximum(values, candidate)

    def _add_rows(self, sources: list[Source], then: Callable[[], Frame]) -> Frame:
        by_tensor = sorted(sources, key=lambda source: source.piece.tensor)
        for index, group in groupby(by_tensor, lambda source: source.piece.tensor):
            tensor = self.tensors[index]
            places = []
            steps = []
            for source in group:
                indices, sent = rows.unpack(tensor, source.piece, source.read())
                places.append(self._positions(source.piece, indices))
                steps.append(sent * tensor.master.type(self._settings.rule.coefficient(source.share)))
            values = self.arrays[index]["values"]
            if len(steps) == 1:
                values[places[0]] += steps[0]
            else:
                step = np.concatenate(steps)
                order = step.argsort()  # by value, for the reason in _by_content
                np.add.at(values, np.concatenate(places)[order], step[order])
        return then()


def _build(patch: Patch, fill: Fill, resources: Resources) -> Frame:
    frame, data = reserve(patch, resources.allocate)
    for piece, own in split(patch.pieces, data):
        fill(piece, own)
    return frame


def _terms(sources: list[Source]) -> Terms:
    return ((source.read(), source.share) for source in _by_content(sources))


def _in_one_codec(sources: list[Source], usual: Codec, like: Array) -> tuple[Codec, Terms]:
    """A rule takes one codec, so a round that mixes several is decoded for it."""
    if len({source.piece.codec for source in sources}) == 1:
        return codec_of(sources[0].piece, usual), _terms(sources)

    def decoded(source: Source) -> Array:
        values = np.empty_like(like)
        codec_of(source.piece, usual).decode(source.read(), values)
        return values.view(np.uint8)

    return _RAW, ((decoded(source), source.share) for source in _by_content(sources))


def _by_content(sources: list[Source]) -> list[Source]:
    """Float addition depends on order. This order depends on neither arrival, ids nor shards."""
    if len(sources) == 1:
        return sources
    keyed = [((source.share, source.read(_SORT_PREFIX_BYTES).tobytes()), source) for source in sources]
    keyed.sort(key=itemgetter(0))
    ordered: list[Source] = []
    for _, pairs in groupby(keyed, itemgetter(0)):
        tied = [source for _, source in pairs]
        ordered += tied if len(tied) == 1 else sorted(tied, key=lambda source: digest(source.read()))
    return ordered
