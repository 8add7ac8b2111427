"""When a shard takes a checkpoint, and how fast."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from ...protocol.messages import Logged
from ...runtime.storage.disk import Checkpoint, Disk, KeptArrays, Slice
from .checkpoints import head_of, in_head
from .shard.executor import Shard
from .shard.slices import Bounds, slices_of, views_of

# An *interval* is this much journal or merging, which bounds both the disk and the time to replay.
JOURNAL_BYTES = 256 << 20
ENTRIES = 5_000
MERGED_ELEMENTS = 500_000_000
# For each element of a large state, which is not written more often than its journal repays.
JOURNAL_BYTES_OF_EACH = 6
MERGES_OF_EACH = 24
SPREAD = 0.5  # the part of an interval that slices are spread over, so that no round bears them all
_OVERDUE = 2  # intervals


class _Activity(Enum):
    IDLE = auto()
    RESTING = auto()  # the next slice is not yet due
    BUSY = auto()  # a callback will go on


@dataclass
class _Underway:
    head: Checkpoint
    keep_from: int
    waiting: list[Callable[[], None]]
    lateness: float  # in intervals, when it began
    slices: deque[tuple[int, int, Bounds]]  # those still to write: the state, the number and the bounds
    written: int = 0


class Checkpointer:
    """Takes one checkpoint at a time.

    Its head is of the point of the log at which it began, and is written last. Each slice is of the point
    at which it was copied, and replaces its older self at once. So the disk holds a large state only once,
    and no slice there is ever older than the head there.
    """

    def __init__(self, shard: Shard, tail: deque[Logged], disk: Disk) -> None:
        self._shard = shard
        self._tail = tail
        self._disk = disk
        self._activity = _Activity.IDLE
        self._waiting: list[Callable[[], None]] = []  # for the next one, since this one may be too old
        # What was replayed counts, or a broker that crashes often would never trim its journal.
        self._index = shard.restored_index
        self._journal_bytes = shard.replayed_bytes
        self._segment_bytes = 0
        shard.after_commit = partial(self.take_if_due, after_commit=True)

    def note_upload(self, size: int) -> None:
        self._journal_bytes += size
        self._segment_bytes += size
        if self._segment_bytes > JOURNAL_BYTES:
            self._rotate()  # a delta that is staged keeps its whole segment
        self.take_if_due()

    def take_if_due(self, after_commit: bool = False) -> None:
        shard = self._shard
        if self._activity is _Activity.BUSY:
            return
        if shard.shelving.has_pins:
            self.take()
        elif self._activity is _Activity.RESTING:
            self._go_on()
        elif shard.ledger.index - self._index > ENTRIES or (
            (self._journal_bytes > JOURNAL_BYTES or shard.merged_elements > MERGED_ELEMENTS)
            # A staged delta's merge is near, and then the journal can go up to there.
            and self._intervals > (_OVERDUE if shard.has_stagings and not after_commit else 1)
        ):
            self._begin(self._intervals - 1)

    def take(self, done: Callable[[], None] | None = None) -> None:
        """At full speed."""
        self._waiting.append(done or (lambda: None))
        if self._activity is not _Activity.BUSY:
            self._begin(math.inf)

    @property
    def _intervals(self) -> float:
        """Since the last checkpoint began."""
        shard = self._shard
        elements = sum(state.span.elements for state in shard.states.values()) or 1
        if_small = max(self._journal_bytes / JOURNAL_BYTES, shard.merged_elements / MERGED_ELEMENTS)
        if_large = max(self._journal_bytes / JOURNAL_BYTES_OF_EACH, shard.merged_elements / MERGES_OF_EACH)
        return max((shard.ledger.index - self._index) / ENTRIES, min(if_small, if_large / elements))

    def _rotate(self) -> None:
        self._segment_bytes = 0
        self._disk.rotate()

    def _begin(self, lateness: float) -> None:
        """One that was under way is given up, which costs nothing but time."""
        self._activity = _Activity.BUSY
        self._rotate()
        # By then every entry in the older segments has been applied, or pins its segment.
        self._disk.sync(partial(self._copy_head, self._disk.segment, self._waiting, lateness))
        self._waiting = []

    def _copy_head(self, segment: int, waiting: list[Callable[[], None]], lateness: float) -> None:
        shard = self._shard
        self._index = shard.ledger.index
        self._journal_bytes = 0
        shard.merged_elements = 0
        tail = (logged for logged in self._tail if logged.index <= self._index)
        head = head_of(shard.ledger, tail, {key: state.span.arrays for key, state in shard.states.items()})
        self._underway = _Underway(head, shard.oldest_segment(segment), waiting, lateness, deque())
        outstanding = len(shard.states) + 1

        def copied(key: int, arrays: KeptArrays) -> None:
            nonlocal outstanding
            head.arrays |= in_head(key, arrays)
            outstanding -= 1
            if not outstanding:
                self._go_on()

        for key, state in shard.states.items():
            span = state.span
            if key in head.sliced:
                parts = enumerate(slices_of(span.tensors, span.bounds))
                self._underway.slices += ((key, number, part) for number, part in parts)
            state.copy({} if key in head.sliced else span.arrays, partial(copied, key))
        copied(0, {})

    def _go_on(self) -> None:
        underway = self._underway
        slices = underway.slices
        states = self._shard.states
        self._activity = _Activity.BUSY
        while slices and slices[0][0] not in states:
            slices.popleft()  # a replay discards that state too
        if not slices:
            self._disk.save(underway.head, underway.keep_from, self._saved)
        elif self._waiting and not underway.waiting:
            self._begin(math.inf)
        elif (
            SPREAD * underway.written / (underway.written + len(slices)) > underway.lateness + self._intervals
        ):
            self._activity = _Activity.RESTING
        else:
            key, number, part = slices.popleft()
            underway.written += 1
            span = states[key].span
            save = partial(self._disk.save_slice, Slice(key, number, self._shard.ledger.index))
            views = views_of(part, span.tensors, span.bounds, span.arrays)
            states[key].copy(views, lambda arrays: save(arrays, self._go_on))

    def _saved(self) -> None:
        self._activity = _Activity.IDLE
        self._shard.shelving.unpin(self._index)
        self._underway.head.arrays.clear()
        for done in self._underway.waiting:
            done()
        if self._waiting:
            self._begin(math.inf)
