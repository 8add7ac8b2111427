"""A further shard's link to its leader."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from ...protocol.errors import Error, StorageError
from ...protocol.frames import encode
from ...protocol.messages import (
    PROTOCOL,
    REVISION,
    Hello,
    Legacy,
    Logged,
    MemoryForStates,
    Message,
    Order,
    Report,
    Seal,
    Welcome,
    Witnessed,
)
from ...runtime.host import Host
from ...runtime.net.addresses import on_one_machine
from ...runtime.net.channel import Traffic
from ...runtime.net.link import Link, Locate
from ...runtime.storage.disk import Disk
from .legacy import LegacyParts, bequeath, read_legacy
from .shard.executor import Shard

logger = logging.getLogger("syncline")

_EXPLAIN_BEATS = 10


class Heir(NamedTuple):
    """What a blank store is to replace."""

    shard: int
    term: int = 0  # from whoever decided that, and higher than any that it gave before. Or 0


class UplinkOwner(Protocol):
    def leader_up(self, welcome: Welcome, address: str) -> None: ...

    def leader_down(self) -> None: ...

    def report(self) -> Report: ...

    def room(self) -> MemoryForStates | None: ...


class Uplink:
    """Owns the link, and hands the leader's orders to the shard and its journal.

    Entries are executed once each and in order: after a gap it dials again, and is sent what it lacks.
    It reports an entry as safe only once that is synced, since the leader may then forget it. As a witness
    it also executes an entry only then, since that shows it.
    """

    def __init__(
        self,
        host: Host,
        owner: UplinkOwner,
        shard: Shard,
        tail: deque[Logged],
        disk: Disk | None,
        *,
        heir: Heir | None,
        leader: str,
        locate: Locate | None,
        own_address: str,
        machine: str,
        traffic: Traffic,
        stopped: Callable[[Error | None], None],
    ) -> None:
        self._owner = owner
        self._shard = shard
        self._tail = tail
        self._disk = disk
        self._heir = heir
        # The last entry in the journal, which the shard may not have executed yet.
        self._index = shard.ledger.index
        self._epoch = shard.ledger.epoch
        self._cluster = shard.ledger.cluster
        self._unsynced = 0  # steps that wait for the disk
        self._legacy = LegacyParts()
        self._is_beside = False  # as of the last dial
        self._is_led = False  # the link is up, and not to a leader's heir
        self._own_address = own_address
        self._machine = machine
        self._stopped = stopped
        self._incarnation = host.random_id()
        self._dials = 0
        self._beats = 0
        self._link = Link(host, self, leader, self._hello, traffic, locate)

    @property
    def enrolled(self) -> bool:
        """Whether the leader is there, and has given this shard its place."""
        return self._is_led and self._shard.index is not None

    @property
    def leader(self) -> str:
        return self._link.address

    def follow(self, leader: str) -> None:
        """Whoever runs this shard has named another address, though the old one may still answer."""
        self._link.move(leader)

    def advertise(self, address: str) -> None:
        """The leader learns of it from a new Hello, and tells the workers."""
        if address != self._own_address:
            logger.info("This shard is now at %s.", address)
            self._own_address = address
            self._link.reset()

    def send(self, message: Message) -> None:
        self._link.send(message)

    def close(self) -> None:
        self._link.close()

    def beat(self) -> None:
        link = self._link
        self._beats += 1
        link.beat()
        if self._is_led:
            report = partial(self._report_safe, self._shard.ledger.index)
            self._disk.sync(report) if self._disk else report()
        elif not link.up and self._beats % _EXPLAIN_BEATS == 0:
            logger.warning("Waiting for the leader at %s: %s.", link.address, link.hangup.value)

    def _report_safe(self, index: int) -> None:
        report = self._owner.report()
        report.index = index
        report.room = self._owner.room()
        self.send(report)

    def _hello(self, leader: str) -> Hello:
        self._dials += 1
        ledger = self._shard.ledger
        seat = self._shard.index
        heir = Heir(seat, ledger.terms.get(seat, 0)) if seat is not None else self._heir
        self._is_beside = on_one_machine(leader, self._own_address)
        return Hello(
            PROTOCOL,
            "shard",
            revision=REVISION,
            host=self._machine,
            pid=self._incarnation,
            attempt=self._dials,
            store=self._shard.store,
            cluster=self._cluster,
            index=self._index,
            epoch=self._epoch,
            address=self._own_address,
            durable=bool(self._disk),
            room=self._owner.room(),
            term=ledger.sealed,
            seat=heir.shard if heir else None,
            seat_term=heir.term if heir else 0,
            beside=self._is_beside,
        )

    def link_up(self, link: Link) -> None:
        assert link.welcome
        if link.welcome.term < self._shard.ledger.sealed:
            return link.reset()
        if link.welcome.sealing:
            return self._seal(link.welcome.term)
        self._is_led = True
        self._cluster = link.welcome.cluster
        self._legacy = LegacyParts()
        self._owner.leader_up(link.welcome, link.address)
        self._shard.announce_all()
        self._once_synced(self._witness, sync=True)

    def _seal(self, term: int) -> None:
        def answer(dial: int) -> None:
            if dial == self._dials:
                for part in bequeath(self._shard.ledger, self._tail):
                    self.send(part)

        assert self._disk
        self._shard.ledger.sealed = term
        self._disk.append(encode(Seal(term)))
        self._once_synced(partial(answer, self._dials), sync=True)

    def link_down(self, link: Link, fatal: Error | None) -> None:
        self._is_led = False
        self._owner.leader_down()
        if fatal:
            self._stopped(fatal)

    def link_message(self, link: Link, message: Message) -> None:
        if isinstance(message, Welcome) and message.sealing and not self._is_led:
            self._seal(max(message.term, self._shard.ledger.sealed))
        elif isinstance(message, Legacy) and not self._index:
            if whole := self._legacy.add(message):
                self._inherit(whole)
        elif isinstance(message, Order) and self._is_led:
            if logged := message.logged:
                if logged.index != self._index + 1:
                    return link.reset()
                self._index = logged.index
                self._epoch = logged.epoch
                if self._disk:
                    self._disk.append(encode(logged))
            self._once_synced(partial(self._execute, message), sync=bool(logged) and not self._is_beside)

    def _inherit(self, whole: Legacy) -> None:
        """Whatever the shard then stages follows it in the journal, so it need not wait for the disk."""
        assert self._disk
        legacy = read_legacy(whole)
        self._disk.append(encode(whole))
        self._shard.inherit(legacy.ledger)
        self._tail += legacy.tail
        self._index = legacy.ledger.index
        self._epoch = legacy.ledger.epoch
        self._once_synced(self._witness, sync=True)

    def _once_synced(self, step: Callable[[], None], sync: bool) -> None:
        def synced() -> None:
            self._unsynced -= 1
            step()

        if self._disk and (sync or self._unsynced):
            self._unsynced += 1
            self._disk.sync(synced)
        else:
            step()

    def _witness(self, index: int | None = None) -> None:
        if self._is_led and self._disk and not self._is_beside:
            self.send(Witnessed(self._shard.ledger.index if index is None else index))

    def _execute(self, order: Order) -> None:
        if order.logged:
            self._witness(order.logged.index)  # ahead of the patch, which would hold it up
        try:
            self._shard.execute(order)
        except StorageError as error:
            self.close()
            return self._stopped(error)
        self._tail += [order.logged] if order.logged else []
        while self._tail and self._tail[0].index < order.keep_from:
            self._tail.popleft()
        if order.stop:
            self.close()
            self._stopped(None)
