"""One state on one shard: merges in log order, and streams patches to the workers that follow it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from ....protocol.errors import Error, StorageError
from ....protocol.frames import encode
from ....protocol.messages import NO_VERSION, Begin, Commit, Fetch, Form, Inspected, Patch
from ....runtime.host import Host, Resources
from ....runtime.lane import NEVER_INLINE, Lane
from ....runtime.options import resolve
from ....runtime.rules import Iso
from ....runtime.storage.disk import KeptArrays
from .. import footprint
from ..ledger import StateRecord
from .merge import FrameJob, PatchPlan, Span
from .outbox import LiveFrame, Outbox, Outgoing, OutgoingPart, ReaderBudget
from .patches import Patches
from .slices import Bounds, chunks_in, views_of
from .staging import Source

_FEW_BYTES = 4096  # of an answer, which then needs no size for its reader's progress
_UNWANTED = StorageError("No reader was waiting for this frame when its values changed.")

Reader = tuple[Outbox, Fetch]
_StreamStart = Callable[[], None]  # sends a stream's Begin, and the frames that exist already


class ServedState:
    """Owns a span, the lane that orders all work on it, and the frames that readers are sent.

    Merges and reads enter the lane in the log's order, so a fetch gets the same version from every shard.
    A large span's values are not copied for readers. Instead `_before_changing` sets aside what those still
    lack. Any answer but the latest patches is charged to the budget or parked, and that is decided before the
    lane can make the next.
    """

    def __init__(
        self,
        state: int,
        record: StateRecord,
        shards: int,
        shard: int,
        host: Host | None,
        resources: Resources,
        budget: ReaderBudget,
    ) -> None:
        self._budget = budget
        self.key = state
        self.record = record
        self._shard = shard
        self._resources = resources
        self._stopwatch = resources.stopwatch
        self.settings = resolve(record.definition.options)
        layout = record.definition.layout(shards)
        self.takes_part = shard in layout.spans
        self.span = Span(state, layout, shard, self.settings, resources)
        self.footprint = footprint.Footprint.of(layout, shard, self.settings)
        self.lane = Lane(host)
        self.patches = Patches(state, self.span.nbytes, self.footprint.cache_bytes, budget)
        self._live: list[Outgoing] = []  # answers that may still have live frames
        self._whole: Outgoing | None = None  # the newest version's values, once made; this is one of its uses
        self._steps = 0
        resources.load_kernels(layout.traffic, layout.float_sizes)

    @property
    def can_serve(self) -> bool:
        return self.takes_part and self._shard not in self.record.hollow

    def merge(self, commit: Commit, sources: list[Source], readers: list[Reader]) -> int:
        """Queue a version's merge, and return the elements of work that it takes."""
        plan = self.span.plan_merge(commit, sources, self.record.round_size)
        plain = commit.replace or not commit.deltas or self.settings.codec.lossless
        dense = all(source.piece.form is not Form.ROWS for source in sources)
        # A patch of every chunk's values is a lossless copy already.
        is_whole = plain and dense and plan.size == self.span.nbytes
        # Not in a lossless round, whose frames leave faster from the merge itself.
        is_live = dense and (commit.replace or not commit.deltas)
        self._add_version(plan, readers, is_whole=is_whole, is_live=is_live)
        return sum(job.elements for job in plan.jobs)

    def roll_back(self, read: Callable[[KeptArrays], KeptArrays], rule: str) -> None:
        """`rule` is the one whose memory was kept. It means nothing to another."""
        with_memory = rule == self.settings.rule.name
        plan = self.span.plan_whole(self.record.version)
        self._add_version(
            plan, [], is_whole=True, is_live=True, first=partial(self.span.restore, read, with_memory)
        )

    def take_over(self, old: "ServedState") -> None:
        """From the same state under other options. Its patches go, since they are in the old codec."""
        self.lane = old.lane
        self.span.awaited = old.span.awaited
        with_memory = old.settings.rule.name == self.settings.rule.name
        self.lane.add(None, partial(self.span.overwrite, old.span.arrays, with_memory), self.span.elements)
        old._keep_whole(None)
        old.patches.clear(self.lane)

    def copy(self, arrays: KeptArrays, done: Callable[[KeptArrays], None]) -> None:
        """Some of the span's arrays, as they are once the lane has done what it has now."""

        def copies() -> KeptArrays:
            return {index: {name: a.copy() for name, a in own.items()} for index, own in arrays.items()}

        self.lane.add(None, copies, sum(own["values"].size for own in arrays.values()), done)

    def restore_slice(self, part: Bounds, read: Callable[[KeptArrays], None]) -> None:
        """In a replay. The patches that it has made so far lack this slice."""
        span = self.span
        read(views_of(part, span.tensors, span.bounds, span.arrays))
        span.awaited -= chunks_in(part, span.tensors)
        self._keep_whole(None)
        self.patches.clear(self.lane)

    def _before_changing(self, tensors: Collection[int]) -> None:
        """Queue the setting aside of what readers still need of these."""
        self._live = [answer for answer in self._live if answer.uses]
        for answer in self._live:
            fits = answer.charged or self._budget.charge(answer)
            self.lane.add(None, partial(self._replace_live, answer, tensors, fits), NEVER_INLINE)

    def _replace_live(self, answer: Outgoing, tensors: Collection[int], fits: bool) -> None:
        """Its version is no longer the newest, so it gets no further readers."""
        for index, part in enumerate(answer.parts):
            if not isinstance(part, LiveFrame) or part.tensors.isdisjoint(tensors):
                continue
            if answer.queued[index]:
                answer.parts[index] = part.make() if fits else self._budget.parked(part.make())
            else:
                answer.parts[index] = _UNWANTED

    def _add_version(
        self,
        plan: PatchPlan,
        readers: list[Reader],
        *,
        is_whole: bool,
        is_live: bool,
        first: Callable[[], None] | None = None,
    ) -> None:
        """`first` changes the arrays ahead of the plan's jobs."""
        patch = Outgoing(plan.size, is_live=is_live and plan.size > footprint.SMALL_BYTES)
        self._keep_whole(patch if is_whole else None)
        self.patches.add(patch, self.record.version, self.lane)
        self._before_changing(plan.tensors)
        if first:
            self.lane.add(None, first, NEVER_INLINE)
        listeners: dict[Outbox, _StreamStart] = {}
        others = []
        for outbox, fetch in readers:
            # A link carries one stream of a state at a time.
            if outbox not in listeners and (missing := self._missing_patches(fetch)):
                listeners[outbox] = self._stream_start(
                    outbox, fetch, missing[:-1], whole=False, coming=patch.size
                )
            else:
                others.append((outbox, fetch))
        with self._blas_held():
            self._run(plan, patch, listeners, "merge", park=False)
        for outbox, fetch in others:
            self.serve(outbox, fetch)

    @contextmanager
    def _blas_held(self) -> Iterator[None]:
        """Until the jobs queued within are done. Otherwise one that ends would free BLAS for the rest."""
        if not isinstance(self.settings.rule, Iso):
            yield
            return
        held = ExitStack()
        held.enter_context(self._resources.one_blas_thread())
        yield
        self.lane.then(held.close)

    def serve(self, outbox: Outbox, fetch: Fetch) -> None:
        version = self.record.version
        if fetch.rows is not None:
            self._read(self.span.plan_rows(version, fetch.rows), outbox, fetch)
        elif fetch.lacks is not None and version == 0:
            lacks = set(fetch.lacks.get(self._shard, ()))
            self._read(self.span.plan_parts(version, lacks), outbox, fetch)
        elif (missing := self._missing_patches(fetch)) is not None:
            self.lane.then(self._stream_start(outbox, fetch, missing, whole=False))
        elif self._whole and not self._whole.lost:
            self.lane.then(self._stream_start(outbox, fetch, [self._whole], whole=True))
        else:
            self._read(self.span.plan_whole(version), outbox, fetch)

    def serve_kept(
        self, outbox: Outbox, fetch: Fetch, read: Callable[[int, int, KeptArrays], KeptArrays]
    ) -> None:
        version = fetch.kept or 0
        begin = Begin(fetch.request, self.key, fetch.sender, version, 0.0, whole=True)

        def load() -> KeptArrays | Error:
            blank = {t: {"values": np.empty_like(own["values"])} for t, own in self.span.arrays.items()}
            try:
                return read(self.key, version, blank)
            except Error as error:
                return error

        def start() -> None:
            outbox.add_small(encode(begin))

        def send(arrays: KeptArrays | Error) -> None:
            if isinstance(arrays, Error):
                begin.error = type(arrays).__name__
                begin.text = str(arrays)
                return self.lane.then(start)
            values = {tensor: {"values": own["values"]} for tensor, own in arrays.items()}
            plan = self.span.holding(values).plan_whole(version)
            begin.size = plan.size
            answer = Outgoing(plan.size)
            self._run(plan, answer, {outbox: start}, "encode", park=not self._budget.charge(answer))

        try:
            begin.weight = self.record.kept.require(self.record.name, version).weight
        except Error as error:
            return send(error)
        self.lane.add(None, load, NEVER_INLINE, send)

    def inspect(self, report: Callable[[Inspected], None]) -> None:
        answer = partial(Inspected, self.key, self.record.version)
        self.lane.add(None, self.span.holds_back, self.span.elements, lambda held: report(answer(held)))

    def drop_cache(self) -> None:
        """Free a lossless copy that nobody is reading."""
        if self._whole and self._whole.uses == 1 and self._whole not in self.patches:
            self._keep_whole(None)

    def _keep_whole(self, answer: Outgoing | None) -> None:
        if self._whole:
            self._budget.release(self._whole)
        self._whole = answer
        if answer:
            answer.uses += 1

    def _missing_patches(self, fetch: Fetch) -> list[Outgoing] | None:
        if fetch.have == NO_VERSION or fetch.rows is not None:
            return None
        return self.patches.last(self.record.version - fetch.have)

    def _stream_start(
        self, outbox: Outbox, fetch: Fetch, ready: list[Outgoing], whole: bool, coming: int = 0
    ) -> _StreamStart:
        """`coming` is the size of an answer that follows those that are `ready`."""
        record = self.record
        begin = Begin(fetch.request, self.key, fetch.sender, record.version, record.weight, whole)
        begin.rollback = record.kept.rollback
        size = coming + sum(answer.size for answer in ready)
        begin.size = size if size > _FEW_BYTES else 0
        if receipt := record.receipts.get(fetch.sender):
            begin.share = receipt.share
            begin.count = receipt.count
            begin.committed = None if receipt.version == record.version else receipt.version
            begin.gaps = [gap for gap in record.gaps if gap.until > min(fetch.have, receipt.version)]
        if fetch.rows is None:
            outbox.versions[self.key] = record.version
        for answer in ready:
            answer.uses += 1

        def send() -> None:
            outbox.add_small(encode(begin))
            for answer in ready:
                for part in range(len(answer.parts)):
                    outbox.add(answer, part)
                self._budget.release(answer)

        return send

    def _read(self, plan: PatchPlan, outbox: Outbox, fetch: Fetch) -> None:
        answer = Outgoing(plan.size, is_live=fetch.rows is None and plan.size > footprint.SMALL_BYTES)
        if fetch.rows is None and plan.size == self.span.nbytes:
            self._keep_whole(answer)
        listeners = {outbox: self._stream_start(outbox, fetch, [], whole=True, coming=plan.size)}
        if answer.is_live:
            plan = PatchPlan([FrameJob(job.step, list, 0, job.patches) for job in plan.jobs], plan.size)
        self._run(plan, answer, listeners, "encode", park=not (answer.is_live or self._budget.charge(answer)))

    def _live_frame(self, patch: Patch) -> LiveFrame:
        tensors = frozenset(piece.tensor for piece in patch.pieces)
        return LiveFrame(tensors, partial(self.span.read_frame, patch))

    def _run(
        self,
        plan: PatchPlan,
        into: Outgoing,
        listeners: dict[Outbox, _StreamStart],
        phase: str,
        *,
        park: bool,
    ) -> None:
        def make(job: FrameJob) -> tuple[list[OutgoingPart], float]:
            frames, seconds = self._stopwatch.timed(job.work)
            if into.is_live:
                return [self._live_frame(patch) for patch in job.patches], seconds
            return [self._budget.parked(frame) if park else frame for frame in frames], seconds

        def done(result: tuple[list[OutgoingPart], float]) -> None:
            parts, seconds = result
            self._stopwatch.charge(phase, seconds)
            for part in parts:
                into.parts.append(part)
                for outbox, start in listeners.items():
                    if len(into.parts) == 1:
                        start()  # only now, so that one packet and one wake-up serve both
                    outbox.add(into, len(into.parts) - 1)
            self._budget.release(into)

        if into.is_live:
            self._live.append(into)
        self._steps += 1
        into.uses += len(plan.jobs)
        for job in plan.jobs:
            step = None if job.step is None else (self._steps, job.step)
            self.lane.add(step, partial(make, job), NEVER_INLINE if park else job.elements, done)
