"""The leader's log: an entry is synced, then shipped to every shard, and only then does anyone hear of it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ....protocol.errors import StorageError, UsageError
from ....protocol.frames import encode
from ....protocol.messages import REVISION, Enrol, Entry, Hello, Logged, MemoryForStates, Order, Report, Serve
from ....runtime.storage.disk import Disk
from ..ledger import Ledger
from ..peer import Peer
from ..shard.executor import Shard


@dataclass
class Follower:
    """A further shard, as the leader knows it."""

    peer: Peer | None = None
    address: str | None = None
    report: Report = field(default_factory=lambda: Report({}, 0, 0))
    room: MemoryForStates | None = None


class Log:
    """Owns the leader's ledger, the further shards, and the tail of entries that one of them may still lack.

    Entries, orders and `then` callbacks take effect in the order of their calls, each once all earlier
    entries are durable. So every shard, this process's too, executes one and the same sequence.
    """

    def __init__(self, shard: Shard, tail: deque[Logged], disk: Disk | None, epoch: int) -> None:
        self._shard = shard
        self._tail = tail
        self._disk = disk
        self._epoch = epoch
        # This ledger runs ahead of the shard's by what is not yet synced.
        self.ledger = msgspec.msgpack.decode(encode(shard.ledger), type=Ledger)
        self.followers = {index: Follower() for index in range(1, self.ledger.shards)}
        self._unsynced = 0

    @property
    def durable(self) -> bool:
        return self._disk is not None

    def append(self, entry: Entry, serves: list[Serve] | None = None) -> None:
        logged = Logged(self.ledger.index + 1, self._epoch, entry)
        self.ledger.apply(logged)
        if self._disk:
            self._disk.append(encode(logged))
        self.then(partial(self._ship, Order(logged, serves or [])), sync=True)

    def order(self, order: Order) -> None:
        self.then(partial(self._ship, order))

    def then(self, callback: Callable[[], None], sync: bool = False) -> None:
        """Call back once all entries so far are durable."""
        if self._disk and (sync or self._unsynced):
            self._unsynced += 1
            self._disk.sync(partial(self._synced, callback))
        else:
            callback()

    def _synced(self, callback: Callable[[], None]) -> None:
        self._unsynced -= 1
        callback()

    def _ship(self, order: Order) -> None:
        if self.followers:
            self._tail += [order.logged] if order.logged else []
            frame = encode(order)
            for follower in self.followers.values():
                if follower.peer:
                    follower.peer.channel.send_frame(frame)
        self._shard.execute(order)

    def admit(self, hello: Hello) -> tuple[int, list[Logged]]:
        """A shard's index and the entries that it lacks. Raises if its history is not part of ours."""
        ledger = self.ledger
        shipped = self._shard.ledger
        if hello.revision != REVISION:
            raise UsageError("This shard and its leader run different releases. Install the same on both.")
        if hello.durable != bool(self._disk):
            has = "has a directory" if self._disk else "has no directory"
            raise UsageError(f"The leader {has}. Give --dir to every shard, or to none.")
        if hello.index and hello.cluster != ledger.cluster:
            raise StorageError("This shard's history belongs to another leader. Check --dir on both.")
        if hello.store not in ledger.stores[1:] and len(ledger.stores) == ledger.shards:
            raise StorageError(
                f"The leader already has its {ledger.shards} shard(s), and this is none of them. "
                "Start each shard on the directory that it last used: a span cannot be rebuilt."
            )
        missing = [logged for logged in self._tail if logged.index > hello.index]
        epochs = {0: 0, shipped.index: shipped.epoch} | {logged.index: logged.epoch for logged in self._tail}
        if hello.index + len(missing) != shipped.index or epochs.get(hello.index) != hello.epoch:
            raise StorageError(
                f"This shard's history (to entry {hello.index}) is missing entries or conflicts with the "
                f"leader's (to entry {shipped.index}). Use directories that were stopped or copied together."
            )
        if hello.store not in ledger.stores:
            self.append(Enrol(hello.store))
            missing = [logged for logged in self._tail if logged.index > hello.index]
        return ledger.stores.index(hello.store), missing

    def trim(self) -> None:
        # The entry at a shard's position stays, so that its epoch can be compared.
        safe = min(follower.report.index for follower in self.followers.values())
        while self._tail and self._tail[0].index < safe:
            self._tail.popleft()

    def absent_shards(self) -> list[str]:
        """With their addresses, since a launcher numbers its processes in an order of its own."""
        return [
            f"shard {index}" + (f" at {follower.address}" if follower.address else "")
            for index, follower in self.followers.items()
            if follower.peer is None
        ]
