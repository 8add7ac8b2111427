"""A shard's history on disk: when to take a checkpoint, what it holds, and recovery."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from ...protocol.errors import ProtocolError, StorageError
from ...protocol.frames import decode, encode
from ...protocol.layout import Array
from ...protocol.messages import Logged, Order, Upload
from ...runtime.host import Disk
from ...runtime.storage.store import Checkpoint, Store
from ...runtime.timers import Timers
from .ledger import Ledger
from .shard.executor import Shard
from .shard.state import ServedState

# A checkpoint is due after this much journal or merging, which bounds both the disk and the time to replay.
JOURNAL_BYTES = 256 << 20
ENTRIES = 5_000
MERGED_ELEMENTS = 500_000_000


class _Meta(msgspec.Struct):
    ledger: Ledger
    tail: list[Logged]  # the leader's entries that another shard may still need


def array_name(state: int, tensor: int, name: str) -> str:
    return f"{state}/{tensor}/{name}"


def checkpoint_of(ledger: Ledger, tail: Iterable[Logged], arrays: dict[str, Array]) -> Checkpoint:
    return Checkpoint(encode(_Meta(ledger, list(tail))), arrays)


def recover(store: Store, timers: Timers) -> tuple[Shard, deque[Logged]]:
    """Load the last checkpoint and replay the journal."""
    try:
        shard, tail = _restore(store, timers)
        for extent, record in store.records():
            message = decode(record)
            if isinstance(message, Upload):
                shard.replay(message, extent)
            elif isinstance(message, Logged) and message.index > shard.ledger.index:
                if message.index != shard.ledger.index + 1:
                    raise ProtocolError(f"Entry {shard.ledger.index + 1} is missing.")
                shard.execute(Order(message))
                if shard.ledger.shards > 1 and shard.index == 0:
                    tail.append(message)
    except StorageError:
        raise
    except Exception as error:  # records are not validated again, so a senseless one can fail in any way
        raise StorageError(
            f"{store.directory} holds a history that this syncline cannot follow: {error!r}"
        ) from error
    return shard, tail


def _restore(store: Store, timers: Timers) -> tuple[Shard, deque[Logged]]:
    if (checkpoint := store.load()) is None:
        return Shard(store.id, timers), deque()
    meta = msgspec.msgpack.decode(checkpoint.meta, type=_Meta)
    shard = Shard(store.id, timers, meta.ledger)
    for key, state in shard.states.items():
        for tensor, arrays in state.span.arrays.items():
            for name, blank in arrays.items():
                stored = checkpoint.arrays.get(array_name(key, tensor, name))
                if stored is None or (stored.dtype, stored.shape) != (blank.dtype, blank.shape):
                    raise ProtocolError(f"Its checkpoint lacks {array_name(key, tensor, name)}.")
                arrays[name] = stored
    return shard, deque(meta.tail)


class Checkpointer:
    def __init__(self, shard: Shard, tail: deque[Logged], disk: Disk) -> None:
        self._shard, self._tail, self._disk = shard, tail, disk
        self._busy = False
        self._waiting: list[Callable[[], None]] = []
        # What was replayed counts, or a broker that crashes often would never trim its journal.
        self._index, self.journal_bytes = shard.restored_index, shard.replayed_bytes

    def take_if_due(self) -> None:
        shard = self._shard
        if self._busy:
            return
        due = shard.ledger.index - self._index > ENTRIES
        if not due and (self.journal_bytes > JOURNAL_BYTES or shard.merged_elements > MERGED_ELEMENTS):
            # A large state is not written more often than its journal repays.
            elements = sum(state.span.elements for state in shard.states.values())
            due = self.journal_bytes > 8 * elements or shard.merged_elements > 16 * elements
        if due:
            self.take()

    def take(self, done: Callable[[], None] | None = None) -> None:
        self._waiting += [done] if done else []
        if not self._busy:
            self._busy = True
            self._disk.rotate()
            # By then every entry in the older segments has been applied.
            self._disk.sync(partial(self._copy, self._disk.segment, self._waiting))
            self._waiting = []

    def _copy(self, segment: int, waiting: list[Callable[[], None]]) -> None:
        shard = self._shard
        self._index, self.journal_bytes, shard.merged_elements = shard.ledger.index, 0, 0
        checkpoint, keep_from = checkpoint_of(shard.ledger, self._tail, {}), shard.oldest_segment(segment)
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
                self._disk.save(checkpoint, keep_from, partial(self._saved, waiting))

        for key, state in shard.states.items():
            state.lane.add(None, partial(copy, key, state), state.span.elements, copied)
        copied({})

    def _saved(self, waiting: list[Callable[[], None]]) -> None:
        self._busy = False
        for done in waiting:
            done()
        if self._waiting:
            self.take()
