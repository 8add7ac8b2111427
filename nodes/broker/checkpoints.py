"""When a shard takes a checkpoint, and what that holds."""

from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial

import msgspec

from ...protocol.frames import encode
from ...protocol.layout import Array
from ...protocol.messages import Logged
from ...runtime.loan import Loan
from ...runtime.storage.disk import Checkpoint, Disk
from . import footprint
from .ledger import Ledger
from .shard.executor import Shard
from .shard.state import ServedState

# A checkpoint is due after this much journal or merging, which bounds both the disk and the time to replay.
JOURNAL_BYTES = 256 << 20
ENTRIES = 5_000
MERGED_ELEMENTS = 500_000_000
MERGES_OF_EACH = 16  # of a large state's elements
_OVERDUE = 2  # times as much


class CheckpointMeta(msgspec.Struct):
    ledger: Ledger
    tail: list[Logged]  # the entries that another shard may still need


def array_name(state: int, tensor: int, name: str) -> str:
    return f"{state}/{tensor}/{name}"


def checkpoint_of(ledger: Ledger, tail: Iterable[Logged], arrays: dict[str, Array]) -> Checkpoint:
    return Checkpoint(encode(CheckpointMeta(ledger, list(tail))), arrays)


class CheckpointStage(Enum):
    IDLE = auto()
    SEALING = auto()  # the journal's older segments are being synced
    COPYING = auto()
    WRITING = auto()


class Checkpointer:
    """Takes one checkpoint at a time. Its ledger and all its arrays are of one point of the log."""

    def __init__(self, shard: Shard, tail: deque[Logged], disk: Disk) -> None:
        self._shard = shard
        self._tail = tail
        self._disk = disk
        self._stage = CheckpointStage.IDLE
        self._waiting: list[Callable[[], None]] = []  # for the next one, since this one may be too old
        # What was replayed counts, or a broker that crashes often would never trim its journal.
        self._index = shard.restored_index
        self.journal_bytes = shard.replayed_bytes
        shard.after_commit = partial(self.take_if_due, after_commit=True)

    def take_if_due(self, after_commit: bool = False) -> None:
        """A delta that is staged keeps its whole segment, and its merge is near. So this waits for that."""
        shard = self._shard
        if self._stage is not CheckpointStage.IDLE:
            return
        due = shard.ledger.index - self._index > ENTRIES or shard.shelving.has_pins
        if not due and (self.journal_bytes > JOURNAL_BYTES or shard.merged_elements > MERGED_ELEMENTS):
            # A large state is not written more often than its journal repays.
            elements = sum(state.span.elements for state in shard.states.values())
            due = self.journal_bytes > 8 * elements or shard.merged_elements > MERGES_OF_EACH * elements
            if shard.has_stagings and not after_commit:
                due = self.journal_bytes > _OVERDUE * max(JOURNAL_BYTES, 8 * elements)
        if due:
            self.take()

    def take(self, done: Callable[[], None] | None = None) -> None:
        self._waiting += [done] if done else []
        if self._stage is CheckpointStage.IDLE:
            self._stage = CheckpointStage.SEALING
            self._disk.rotate()
            # By then every entry in the older segments has been applied, or pins its segment.
            self._disk.sync(partial(self._copy, self._disk.segment, self._waiting))
            self._waiting = []

    def _copy(self, segment: int, waiting: list[Callable[[], None]]) -> None:
        shard = self._shard
        self._stage = CheckpointStage.COPYING
        self._index = shard.ledger.index
        self.journal_bytes = 0
        shard.merged_elements = 0
        checkpoint = checkpoint_of(shard.ledger, (e for e in self._tail if e.index <= self._index), {})
        keep_from = shard.oldest_segment(segment)
        outstanding = len(shard.states) + 1

        def copy(key: int, state: ServedState) -> dict[str, Array]:
            return {
                array_name(key, tensor, name): array.copy()
                for tensor, arrays in state.span.arrays.items()
                for name, array in arrays.items()
            }

        def copied(arrays: dict[str, Array]) -> None:
            nonlocal outstanding
            checkpoint.arrays.update(arrays)
            outstanding -= 1
            if not outstanding:
                self._stage = CheckpointStage.WRITING
                self._disk.save(checkpoint, keep_from, partial(self._saved, waiting))

        is_small = sum(each.footprint.array_bytes for each in shard.states.values()) <= footprint.COPIED_BYTES
        if not is_small:
            self._borrow(checkpoint)
        for key, state in shard.states.items():
            if is_small:
                state.lane.add(None, partial(copy, key, state), state.span.elements, copied)
            else:
                state.lane.then(partial(copied, {}))
        copied({})

    def _borrow(self, checkpoint: Checkpoint) -> None:
        """Have it written straight from the arrays, ahead of the merges that will change them."""
        loans: dict[str, tuple[Loan[tuple[int, str]], tuple[int, str]]] = {}
        for key, state in self._shard.states.items():
            loan = state.lend()
            for tensor in state.tensors_by_age:
                for name, array in state.span.arrays[tensor].items():
                    checkpoint.arrays[array_name(key, tensor, name)] = array
                    loans[array_name(key, tensor, name)] = loan, (tensor, name)
        checkpoint.blocks = lambda name: loans[name][0].blocks(loans[name][1])

    def _saved(self, waiting: list[Callable[[], None]]) -> None:
        self._stage = CheckpointStage.IDLE
        self._shard.shelving.unpin(self._index)
        for done in waiting:
            done()
        if self._waiting:
            self.take()
