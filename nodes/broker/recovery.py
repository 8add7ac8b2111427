"""A shard as its directory left it: the last checkpoint, and the journal after it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ...protocol.errors import ProtocolError, StorageError
from ...protocol.frames import decode
from ...protocol.messages import Legacy, Logged, Order, Seal, Upload
from ...runtime.host import Resources
from ...runtime.storage.store import Store
from .checkpoints import CheckpointMeta, array_name
from .ledger import Ledger
from .legacy import read_legacy
from .shard.executor import Shard


def recover(store: Store, resources: Resources) -> tuple[Shard, deque[Logged]]:
    """Load the last checkpoint and replay the journal."""
    with _following(store):
        shard, tail = _restore(store, resources)
        for extent, record in store.records():
            message = decode(record)
            if isinstance(message, Upload):
                shard.replay(message, extent)
            elif isinstance(message, Logged) and message.index > shard.ledger.index:
                if message.index != shard.ledger.index + 1:
                    raise ProtocolError(f"Entry {shard.ledger.index + 1} is missing.")
                shard.execute(Order(message))
                if shard.ledger.shards > 1:
                    tail.append(message)
            elif isinstance(message, Seal):
                shard.ledger.sealed = max(shard.ledger.sealed, message.term)
            elif isinstance(message, Legacy) and not shard.ledger.index:
                legacy = read_legacy(message)
                shard.inherit(legacy.ledger)
                tail += legacy.tail
        shard.measure_replayed()
    return shard, tail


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
        for tensor, arrays in state.span.arrays.items():
            for name, blank in arrays.items():
                stored = checkpoint.arrays.get(array_name(key, tensor, name))
                if stored is None or (stored.dtype, stored.shape) != (blank.dtype, blank.shape):
                    raise ProtocolError(f"Its checkpoint lacks {array_name(key, tensor, name)}.")
                arrays[name] = stored
    return shard, deque(meta.tail)
