"""A further shard's link to its leader."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ...protocol.errors import Error, StorageError
from ...protocol.frames import encode
from ...protocol.messages import PROTOCOL, REVISION, Hello, MemoryForStates, Message, Order, Report, Welcome
from ...runtime.host import Host
from ...runtime.net.channel import Traffic
from ...runtime.net.link import Link, Locate
from ...runtime.storage.disk import Disk
from .shard.executor import Shard

logger = logging.getLogger("syncline")

_EXPLAIN_BEATS = 10


class UplinkOwner(Protocol):
    def leader_up(self, welcome: Welcome) -> None: ...

    def leader_down(self) -> None: ...

    def report(self) -> Report: ...

    def room(self) -> MemoryForStates | None: ...


class Uplink:
    """Owns the link, and hands the leader's orders to the shard and its journal.

    Entries are executed once each and in order: after a gap it dials again, and is sent what it lacks.
    It reports an entry as safe only once that is synced, since the leader may then forget it.
    """

    def __init__(
        self,
        host: Host,
        owner: UplinkOwner,
        shard: Shard,
        disk: Disk | None,
        *,
        leader: str,
        locate: Locate | None,
        own_address: str,
        traffic: Traffic,
        stopped: Callable[[Error | None], None],
    ) -> None:
        self._owner = owner
        self._shard = shard
        self._disk = disk
        self._own_address = own_address
        self._stopped = stopped
        self._incarnation = host.random_id()
        self._dials = 0
        self._beats = 0
        self._link = Link(host, self, leader, self._hello, traffic, locate)

    @property
    def enrolled(self) -> bool:
        """Whether the leader is there, and has given this shard its place."""
        return self._link.up and self._shard.index is not None

    @property
    def leader(self) -> str:
        return self._link.address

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
        if link.up:
            report = partial(self._report_safe, self._shard.ledger.index)
            self._disk.sync(report) if self._disk else report()
        elif self._beats % _EXPLAIN_BEATS == 0:
            logger.warning("Waiting for the leader at %s: %s.", link.address, link.hangup.value)

    def _report_safe(self, index: int) -> None:
        report = self._owner.report()
        report.index = index
        report.room = self._owner.room()
        self.send(report)

    def _hello(self) -> Hello:
        self._dials += 1
        ledger = self._shard.ledger
        return Hello(
            PROTOCOL,
            "shard",
            revision=REVISION,
            pid=self._incarnation,
            attempt=self._dials,
            store=self._shard.store,
            cluster=ledger.cluster,
            index=ledger.index,
            epoch=ledger.epoch,
            address=self._own_address,
            durable=bool(self._disk),
            room=self._owner.room(),
        )

    def link_up(self, link: Link) -> None:
        assert link.welcome
        self._owner.leader_up(link.welcome)
        self._shard.announce_all()

    def link_down(self, link: Link, fatal: Error | None) -> None:
        self._owner.leader_down()
        if fatal:
            self._stopped(fatal)

    def link_message(self, link: Link, order: Message) -> None:
        if not isinstance(order, Order):
            return
        if order.logged and order.logged.index != self._shard.ledger.index + 1:
            return link.reset()
        try:
            self._shard.execute(order)
        except StorageError as error:
            return link.reset(fatal=error)
        if order.logged and self._disk:
            self._disk.append(encode(order.logged))
        if order.stop:
            link.close()
            self._stopped(None)
