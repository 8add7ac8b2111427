"""A shard as its directory left it: the last checkpoint, and the journal after it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from ...protocol.errors import ProtocolError, StorageError
from ...protocol.frames import decode
from ...protocol.messages import Legacy, Logged, Order, Seal, Upload
from ...runtime.host import Resources
from ...runtime.storage.disk import Slice
from ...runtime.storage.files import RESTORE
from ...runtime.storage.store import Store
from .checkpoints import CheckpointMeta, array_name
from .ledger import Ledger
from .legacy import read_legacy
from .shard.executor import Shard
from .shard.slices import Bounds, chunks_in, slices_of


def recover(store: Store, resources: Resources) -> tuple[Shard, deque[Logged]]:
    """Load the last checkpoint and replay the journal."""
    with _following(store):
        shard, tail = _restore(store, resources)
        slices = _AwaitedSlices(store, shard)
        slices.restore_due()
        for extent, record in store.records():
            message = decode(record)
            if isinstance(message, Upload):
                shard.replay(message, extent)
            elif isinstance(message, Logged) and message.index > shard.ledger.index:
                if message.index != shard.ledger.index + 1:
                    raise ProtocolError(f"Entry {shard.ledger.index + 1} is missing.")
                shard.execute(Order(message))
                slices.restore_due()
                if shard.ledger.shards > 1:
                    tail.append(message)
            elif isinstance(message, Seal):
                shard.ledger.sealed = max(shard.ledger.sealed, message.term)
            elif isinstance(message, Legacy) and not shard.ledger.index:
                legacy = read_legacy(message)
                shard.inherit(legacy.ledger)
                tail += legacy.tail
        slices.require_all()
        shard.measure_replayed()
    return shard, tail


class _AwaitedSlices:
    """Each is read when the replay has come to the entry that it was copied after."""

    def __init__(self, store: Store, shard: Shard) -> None:
        self._files = store.slices
        self._shard = shard
        self._left: dict[tuple[int, int], Bounds] = {}  # by state and number
        self._by_index: dict[int, list[Slice]] = {}
        for key, state in shard.states.items():
            if state.span.awaited:
                for number, part in enumerate(slices_of(state.span.tensors, state.span.bounds)):
                    self._left[key, number] = part
                    if found := store.slices.find(key, number):
                        self._by_index.setdefault(found.entry, []).append(found)

    def restore_due(self) -> None:
        for found in self._by_index.pop(self._shard.ledger.index, []):
            part = self._left.pop((found.state, found.number))
            self._shard.states[found.state].restore_slice(part, partial(self._files.read, found))

    def require_all(self) -> None:
        """A state that was discarded during a checkpoint never got all of its own."""
        for state, number in self._left:
            if state in self._shard.states:
                path = self._files.path(state, number)
                how = "is of another time than the journal" if path.exists() else "is missing"
                raise StorageError(f"{path} {how}. {RESTORE}")


def read_ledger(store: Store) -> Ledger:
    """The ledger that `recover` would give, without merging anything."""
    with _following(store):
        meta = checkpoint.meta if (checkpoint := store.load(with_arrays=False)) else None
        ledger = msgspec.msgpack.decode(meta, type=CheckpointMeta).ledger if meta else Ledger()
        for _, record in store.records():
            message = decode(record)
            if isinstance(message, Logged) and message.index > ledger.index:
                ledger.apply(message)
            elif isinstance(message, Legacy) and not ledger.index:
                ledger = read_legacy(message).ledger
    return ledger


@contextmanager
def _following(store: Store) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # records are not validated again, so a senseless one can fail in any way
        raise StorageError(
            f"{store.directory} holds a history that this syncline cannot follow: {error!r}"
        ) from error


def _restore(store: Store, resources: Resources) -> tuple[Shard, deque[Logged]]:
    if (checkpoint := store.load()) is None:
        return Shard(store.id, resources, shelf=store.shelf), deque()
    meta = msgspec.msgpack.decode(checkpoint.meta, type=CheckpointMeta)
    shard = Shard(store.id, resources, meta.ledger, store.shelf)
    for key, state in shard.states.items():
        span = state.span
        places = [
            (own, name, array_name(key, tensor, name)) for tensor, own in span.arrays.items() for name in own
        ]
        if not any(place in checkpoint.arrays for _, _, place in places):
            span.awaited = chunks_in(span.bounds, span.tensors)
            continue
        for own, name, place in places:
            stored = checkpoint.arrays.get(place)
            if stored is None or (stored.dtype, stored.shape) != (own[name].dtype, own[name].shape):
                raise ProtocolError(f"Its checkpoint lacks {place}.")
            own[name] = stored
    return shard, deque(meta.tail)
