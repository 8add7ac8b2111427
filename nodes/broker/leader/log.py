"""The leader's log: an entry is synced here and on another machine, and only then does anyone hear of it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ....protocol.errors import StorageError, UsageError
from ....protocol.frames import Frame, encode
from ....protocol.messages import (
    REVISION,
    Enrol,
    Entry,
    Evict,
    Hello,
    Logged,
    MemoryForStates,
    Message,
    Order,
    Placed,
    Report,
    Serve,
)
from ....runtime.storage.disk import Disk
from ..ledger import Ledger
from ..legacy import bequeath
from ..peer import Peer
from ..shard.executor import Shard


@dataclass
class Follower:
    """A further shard, as the leader knows it."""

    peer: Peer | None = None
    fed: Peer | None = None  # `peer`, once it has been sent what it lacked
    address: str | None = None
    is_beside: bool = False  # on the leader's machine, so that it is no witness
    report: Report = field(default_factory=lambda: Report({}, 0, 0))
    room: MemoryForStates | None = None


class Log:
    """Owns the leader's ledger, the further shards, and the tail of entries that one of them may still lack.

    Entries, orders and `then` callbacks take effect in the order of their calls. So every shard, this
    process's too, executes one and the same sequence.

    A *witness* is a shard on another machine. It is sent an entry once that is synced here, and syncs it
    before it acts on it. Everything on this machine waits until one witness has. So all that anyone has seen
    outlives this machine, and a leader that is cut off shows nothing new.
    """

    def __init__(self, shard: Shard, tail: deque[Logged], disk: Disk | None, epoch: int) -> None:
        self._shard = shard
        self._tail = tail
        self._disk = disk
        self._epoch = epoch
        # This ledger runs ahead of the shard's by what is not yet synced and witnessed.
        self.ledger = msgspec.msgpack.decode(encode(shard.ledger), type=Ledger)
        self.followers = {index: Follower() for index in range(1, self.ledger.shards)}
        self._unsynced = 0
        self._shipped = (self.ledger.index, self.ledger.epoch)  # the last entry that is synced here
        self._witnessed = 0
        self._unwitnessed: deque[tuple[int, Callable[[], None]]] = deque()  # with the entry that each needs
        self._is_releasing = False

    @property
    def durable(self) -> bool:
        return self._disk is not None

    def typical_weight(self, state: int) -> float:
        """In this process's part of a state."""
        served = self._shard.states.get(state)
        return served.span.typical_weight() if served else 0.0

    def append(self, entry: Entry, serves: list[Serve] | None = None) -> None:
        logged = Logged(self.ledger.index + 1, self._epoch, entry)
        self.ledger.apply(logged)
        if self._disk:
            self._disk.append(encode(logged))
            self._shard.unexecuted.append(self._disk.segment)
        self.once_synced(partial(self._ship, Order(logged, serves or [])), sync=True)

    def order(self, order: Order) -> None:
        self.once_synced(partial(self._ship, order))

    def then(self, callback: Callable[[], None]) -> None:
        """Call back once all entries so far may be shown."""
        self.once_synced(partial(self._once_witnessed, callback))

    def once_synced(self, callback: Callable[[], None], sync: bool = False) -> None:
        """For what shows no entry, and must not wait for a shard that is down."""
        if self._disk and (sync or self._unsynced):
            self._unsynced += 1
            self._disk.sync(partial(self._synced, callback))
        else:
            callback()

    def _synced(self, callback: Callable[[], None]) -> None:
        self._unsynced -= 1
        callback()

    def _ship(self, order: Order) -> None:
        if order.logged:
            self._shipped = (order.logged.index, order.logged.epoch)
        if self.followers:
            self._tail += [order.logged] if order.logged else []
            order.keep_from = self._tail[0].index if self._tail else 0
            frame = encode(order)
            for follower in self.followers.values():
                if follower.fed:
                    self._send(follower.fed, frame)
        self._once_witnessed(partial(self._execute, order))

    def _execute(self, order: Order) -> None:
        if order.logged and self._disk:
            self._shard.unexecuted.popleft()
        self._shard.execute(order)

    def _send(self, peer: Peer, frame: Frame) -> None:
        if peer.hello.beside:
            self._once_witnessed(partial(peer.channel.send_frame, frame))
        else:
            peer.channel.send_frame(frame)

    # Witnesses

    def witnessed(self, peer: Peer, index: int) -> None:
        if not peer.hello.beside:
            self._witnessed = max(self._witnessed, index)
            self._release()

    def _may_show(self, index: int) -> bool:
        if index <= self._witnessed or not self._disk:
            return True
        return all(follower.is_beside for follower in self.followers.values())

    def _once_witnessed(self, callback: Callable[[], None]) -> None:
        self._unwitnessed.append((self._shipped[0], callback))
        self._release()

    def _release(self) -> None:
        if self._is_releasing:
            return
        self._is_releasing = True
        try:
            while self._unwitnessed and self._may_show(self._unwitnessed[0][0]):
                self._unwitnessed.popleft()[1]()
        finally:
            self._is_releasing = False

    @property
    def is_stalled(self) -> bool:
        """Whether something waits for a witness, and none is there."""
        witnesses = (each for each in self.followers.values() if each.peer and not each.is_beside)
        return bool(self._unwitnessed) and not any(witnesses)

    # Shards that arrive

    def admit(self, peer: Peer, greeting: Message) -> int:
        """Give a shard its index and what it lacks. Raises if its history is not part of ours."""
        hello = peer.hello
        ledger = self.ledger
        check_fit(hello, self.durable)
        if hello.index and hello.cluster != ledger.cluster:
            raise StorageError("This shard's history belongs to another leader. Check --dir on both.")
        is_known = hello.store in ledger.stores[1:]
        if not is_known and len(ledger.stores) == ledger.shards:
            if hello.index:
                raise replaced_error(hello.seat or 0)
            raise StorageError(
                f"The leader already has its {ledger.shards} shard(s), and this is none of them. Start each "
                "shard on the directory that it last used. If that is lost for good, add --replace."
            )
        inherits = is_known and not hello.index and ledger.stores.index(hello.store) in ledger.terms
        if not inherits:
            self._check_history(hello)
        if not is_known:
            self.append(Enrol(hello.store))
        index = ledger.stores.index(hello.store)
        follower = self.followers[index]
        follower.peer = peer
        follower.fed = None
        follower.is_beside = hello.beside
        peer.channel.send(greeting)
        if inherits:
            self.once_synced(partial(self._bequeath, follower, peer, encode(ledger)))
        else:
            self._feed(follower, peer, [Order(each) for each in self._tail if each.index > hello.index])
        return index

    def _check_history(self, hello: Hello) -> None:
        index, epoch = self._shipped
        missing = sum(logged.index > hello.index for logged in self._tail)
        epochs = {0: 0, index: epoch} | {logged.index: logged.epoch for logged in self._tail}
        if hello.index + missing != index or epochs.get(hello.index) != hello.epoch:
            raise StorageError(
                f"This shard's history (to entry {hello.index}) is missing entries or conflicts with the "
                f"leader's (to entry {index}). Use directories that were stopped or copied together."
            )

    def _bequeath(self, follower: Follower, peer: Peer, ledger: bytes) -> None:
        """`ledger` is of the entry that was shipped last."""
        self._feed(follower, peer, [*bequeath(msgspec.msgpack.decode(ledger, type=Ledger), self._tail)])

    def _feed(self, follower: Follower, peer: Peer, lacking: list[Message]) -> None:
        if follower.peer is peer:
            follower.fed = peer
            for message in lacking:
                self._send(peer, encode(message))
            self._release()

    def replace(self, hello: Hello) -> Peer | None:
        """Give a blank store the seat that it asks for. Returns the shard that is still connected there."""
        ledger = self.ledger
        seat = hello.seat or 0
        check_fit(hello, self.durable)
        if not 0 < seat < len(ledger.stores):
            raise UsageError(
                f"The leader has no shard {seat} to replace. `syncline status` lists its shards."
            )
        evicted = self.followers[seat].peer
        if evicted and not hello.seat_term:
            raise UsageError(
                f"Shard {seat} is up, so it is not replaced. `syncline status` shows which is down."
            )
        before = ledger.terms.get(seat, 0)
        if 0 < hello.seat_term <= before:
            raise replaced_error(seat)
        self.followers[seat] = Follower()
        self.append(Evict(seat, hello.store, hello.seat_term or before + 1))
        return evicted

    def place(self, place: Placed) -> None:
        if self.ledger.places.get(place.shard) != place:
            self.append(place)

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


def check_fit(hello: Hello, durable: bool) -> None:
    if hello.revision != REVISION:
        raise UsageError("This shard and its leader run different releases. Install the same on both.")
    if hello.durable != durable:
        has = "has a directory" if durable else "has no directory"
        raise UsageError(f"The leader {has}. Give --dir to every shard, or to none.")


def replaced_error(seat: int) -> StorageError:
    return StorageError(
        f"Shard {seat} has been replaced, so this directory is out of date. To take that place again, stop "
        f"the shard that has it, and start this one on a copy of its directory."
    )
