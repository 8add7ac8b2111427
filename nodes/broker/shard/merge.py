"""One shard's arrays of one state, and the jobs that merge into them or read them.

Planning is cheap and happens on the core's thread. A job runs later, in the lane, and returns frames.
"""

import copy
from collections.abc import Callable, Container, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ....protocol import rows
from ....protocol.codecs import Raw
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
from ....protocol.parts import parts_of
from ....runtime.host import Resources
from ....runtime.lane import INLINE_ELEMENTS
from ....runtime.options import Settings
from ....runtime.rules import Iso, add_remainders, add_step
from ....runtime.storage.disk import KeptArrays
from .bands import Chunks, band_batches, band_of, step_band
from .staging import Source
from .terms import by_content, in_one_codec, terms_of

ROUNDS = "rounds"  # the one array that has an element for each band: how often `iso` has stepped it
_ALIGNMENT = 64
_SAMPLED = 64  # values of each tensor
_RAW = Raw()


class FrameJob(NamedTuple):
    step: int | None  # jobs of one step touch different elements
    work: Callable[[], list[Frame]]
    elements: int
    patches: list[Patch]  # the frames that it returns, without their data


class PatchPlan(NamedTuple):
    jobs: list[FrameJob]
    size: int  # bytes of data in the frames that the jobs will return

    @property
    def tensors(self) -> set[int]:
        """A merge changes no others."""
        return {piece.tensor for job in self.jobs for patch in job.patches for piece in patch.pieces}


class _Pass(NamedTuple):
    """One step of a plan."""

    jobs: list[list[Piece]]  # each fills its pieces in order
    fill: Fill
    cost: int = 1  # how often an element is gone over
    inline: bool = True  # whether a small job may run on the core's thread


def arrays_for(tensor: Tensor, settings: Settings) -> list[str]:
    """What a broker keeps for each element of a tensor."""
    if tensor.kind is not Kind.PARAMETER:
        return ["values"]
    remainder = [] if settings.codec.lossless else ["remainder"]
    return ["values", *remainder, *(f"slot{number}" for number in range(settings.rule.slots))]


def is_banded(tensor: Tensor, settings: Settings) -> bool:
    """Whether it is stepped by bands, and so has `ROUNDS` beside those arrays."""
    return tensor.kind is Kind.PARAMETER and isinstance(settings.rule, Iso)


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
    for index, span in bounds.items():
        if is_banded(tensors[index], settings):
            arrays[index][ROUNDS] = np.zeros(len(tensors[index].bands(*span)), np.int64)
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
        # In a replay, by tensor and start: chunks whose slice is of a later entry, so they need no merge.
        self.awaited: set[tuple[int, int]] = set()

    def holding(self, arrays: dict[int, dict[str, Array]]) -> "Span":
        """The same span of another version, to be read."""
        twin = copy.copy(self)
        twin.arrays = arrays
        return twin

    def overwrite(self, arrays: dict[int, dict[str, Array]], with_memory: bool) -> None:
        """What `arrays` lacks is cleared."""
        for index, own in self.arrays.items():
            for name, array in own.items():
                array[:] = arrays[index].get(name, 0) if with_memory or name == "values" else 0

    def restore(self, read: Callable[[KeptArrays], KeptArrays], with_memory: bool) -> None:
        """From a kept version, which is read in place."""
        self.overwrite(read(self.arrays), with_memory)

    def _chunk(self, piece: Piece) -> list[Array]:
        return self._part(piece.tensor, piece.start, piece.stop)

    def _part(self, index: int, start: int, stop: int) -> list[Array]:
        origin = self.bounds[index][0]
        own = slice(start - origin, stop - origin)
        return [array[own] for name, array in self.arrays[index].items() if name != ROUNDS]

    def _value_piece(self, index: int, start: int, stop: int) -> Piece:
        return Piece(index, start, stop, Form.VALUE, (stop - start) * self.tensors[index].master.itemsize)

    def _plan(self, version: int, *passes: _Pass) -> PatchPlan:
        """Number the frames of one patch. It has at least one, which tells a worker that it is complete."""
        groups = [(step, pieces) for step, each in enumerate(passes) for pieces in each.jobs] or [(0, [])]
        jobs = []
        patches: list[Patch] = []
        for step, pieces in groups:
            _, fill, cost, inline = passes[step]
            first = len(patches)
            for batch in batches(pieces) or [[]]:
                patches.append(Patch(self._state, version, len(patches), False, batch, NO_DATA))
            elements = max(cost * elements_in(pieces), 0 if inline else INLINE_ELEMENTS + 1)
            own = patches[first:]
            jobs.append(FrameJob(step, partial(_build, own, fill, self._resources), elements, own))
        patches[-1].last = True
        return PatchPlan(jobs, sum(piece.size for _, pieces in groups for piece in pieces))

    # Reading

    def plan_whole(self, version: int) -> PatchPlan:
        pieces = (
            self._value_piece(index, *chunk)
            for index, span in self.bounds.items()
            for chunk in self.tensors[index].chunks(*span)
        )
        return self._plan(version, _Pass(batches(pieces), self._read_chunk))

    def plan_parts(self, version: int, wanted: Container[int]) -> PatchPlan:
        parts = enumerate(parts_of(self.tensors, self.bounds))
        pieces = (piece for number, part in parts if number in wanted for piece in part)
        return self._plan(version, _Pass(batches(pieces), self._read_chunk))

    def read_frame(self, patch: Patch) -> Frame:
        """For one whose pieces are all values."""
        return _build([patch], self._read_chunk, self._resources)[0]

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

        return self._plan(version, _Pass(batches(piece for piece, _ in found), fill))

    def _positions(self, piece: Piece, indices: Array) -> Array:
        return rows.positions(self.tensors[piece.tensor], piece, indices) - self.bounds[piece.tensor][0]

    def _read_rows(self, piece: Piece, indices: Array, data: Array) -> None:
        out_indices, out_values = rows.unpack(self.tensors[piece.tensor], piece, data)
        out_indices[:] = indices
        out_values[:] = self.arrays[piece.tensor]["values"][self._positions(piece, indices)]

    def typical_weight(self) -> float:
        """The parameters' root mean square, from a sample. It is only a guide: a merge may be under way."""
        sizes = []
        squares = []
        for index, arrays in self.arrays.items():
            if self.tensors[index].kind is Kind.PARAMETER and len(values := arrays["values"]):
                sizes.append(len(values))
                squares.append(np.square(values[:: len(values) // _SAMPLED | 1], dtype=np.float64).mean())
        return float(np.sqrt(np.average(squares, weights=sizes))) if sizes else 0.0

    def holds_back(self) -> bool:
        return any(arrays["remainder"].any() for arrays in self.arrays.values() if "remainder" in arrays)

    # Merging

    def plan_merge(self, commit: Commit, sources: Iterable[Source], round_size: int) -> PatchPlan:
        """Merge this shard's pieces of a version, and encode its patch. `round_size` is the ledger's."""
        by_chunk: dict[tuple[int, int, int], list[Source]] = {}
        if not (commit.deltas or commit.replace):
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
            if {source.piece.form for source in group} != {Form.UNCHANGED} and chunk[:2] not in self.awaited
        ]
        if isinstance(rule := self._settings.rule, Iso):
            chunks = [(piece, by_chunk[piece.tensor, piece.start, piece.stop]) for piece in dense]
            return self._plan(commit.version, self._pass_by_bands(rule, chunks, commit, round_size))
        plan = self._plan(
            commit.version,
            _Pass(batches(dense), merge, round_size + 1),
            _Pass(batches(source.piece for source in sparse), read_back),
        )
        if sparse:
            # Rows are added after the chunks are merged, and before the first of them is read back.
            at = next(number for number, job in enumerate(plan.jobs) if job.step == 1)
            elements = 4 * elements_in(source.piece for source in sparse)
            work = partial(self._add_rows, sparse, plan.jobs[at].work)
            plan.jobs[at] = FrameJob(None, work, elements, plan.jobs[at].patches)
        return plan

    def _pass_by_bands(self, rule: Iso, chunks: Chunks, commit: Commit, round_size: int) -> _Pass:
        """A band is stepped when its first piece is due, which leaves each piece only to be encoded."""
        bands: dict[tuple[int, int], Chunks] = {}
        for piece, sources in chunks:
            bands.setdefault(band_of(piece, self.tensors), []).append((piece, sources))
        sources_of = {id(piece): sources for piece, sources in chunks}

        def merge(piece: Piece, data: Array) -> None:
            sources = sources_of[id(piece)]
            if is_banded(self.tensors[piece.tensor], self._settings):
                if band := bands.pop(band_of(piece, self.tensors), None):
                    self._step_band(rule, band, commit)
                sources = sources if commit.replace else []
            self._merge_chunk(piece, sources, commit, round_size, data)

        jobs = band_batches([piece for piece, _ in chunks], self.tensors)
        return _Pass(jobs, merge, round_size + 1, inline=False)

    def _step_band(self, rule: Iso, chunks: Chunks, commit: Commit) -> None:
        index, start = band_of(chunks[0][0], self.tensors)
        tensor = self.tensors[index]
        rounds = self.arrays[index][ROUNDS][(start - self.bounds[index][0]) // tensor.band_size :][:1]
        if commit.replace:
            rounds.fill(0)
            return
        *_, change, velocity = self._part(index, start, start + tensor.band_size)
        with self._resources.one_blas_thread() if tensor.tile else nullcontext():
            step_band(rule, self._settings.codec, tensor, chunks, rounds, velocity, change)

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
            self._average_values(values, by_content(sources))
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
            add_remainders(rule, terms_of(added), len(added), slots, change)
        if deltas := [source for source in sources if source.piece.form is Form.DELTA]:
            codec, terms = in_one_codec(deltas, self._settings.codec, change)
            add_step(rule, codec, terms, len(commit.deltas), slots, change, file)
        for source in by_content([source for source in sources if source.piece.form is Form.ROUNDING]):
            _RAW.add(source.read(), change, source.share)
        # Where workers go on, their deltas hold their own remainders, and the rule picks among those.
        if not commit.deltas and (picked := [source for source in late if not source.share]):
            add_step(rule, _RAW, terms_of(picked), max(round_size, len(picked)), slots, change, file)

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

    def _add_rows(self, sources: list[Source], then: Callable[[], list[Frame]]) -> list[Frame]:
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
                order = step.argsort()  # by value, for the reason in by_content
                np.add.at(values, np.concatenate(places)[order], step[order])
        return then()


def _build(patches: list[Patch], fill: Fill, resources: Resources) -> list[Frame]:
    frames = []
    for patch in patches:
        frame, data = reserve(patch, resources.allocate)
        for piece, own in split(patch.pieces, data):
            fill(piece, own)
        frames.append(frame)
    return frames
