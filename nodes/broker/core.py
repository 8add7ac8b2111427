"""A whole broker without sockets, clock or files: a shard, and in the first process the leader too."""

import logging
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ...protocol.errors import Error, ProtocolError, StorageError, UsageError
from ...protocol.frames import Frame, decode, encode
from ...protocol.messages import (
    PROTOCOL,
    Announce,
    Bye,
    Found,
    Hello,
    Logged,
    Message,
    Order,
    Ping,
    Report,
    Upload,
    Welcome,
)
from ...protocol.status import Status
from ...runtime.host import Host
from ...runtime.limits import Limits
from ...runtime.net.channel import BEATS, WINDOW_BYTES, Channel, Traffic
from ...runtime.net.link import Link
from ...runtime.storage.disk import Disk, Extent
from .checkpoints import Checkpointer
from .leader.log import Follower, Log
from .leader.requests import Leader
from .leader.status import status_of
from .peer import Peer
from .shard.executor import Shard

logger = logging.getLogger("syncline")

_CREDIT_BYTES = 32 << 20  # shared among all data links
_LEAST_WINDOW_BYTES = 1 << 20
_BACKLOG_BYTES = 16 << 20  # no more credit is given while this much waits for the disk to leave memory
_EXPLAIN_BEATS = 10


class BrokerHost(Host, Protocol):
    def reply(self, route: Hashable, frame: Frame) -> None:
        """Send on an accepted connection. If it is closed, `BrokerCore.lost` is called soon."""

    def announce(self, frame: Frame) -> None: ...

    def spill(self, record: Frame, done: Callable[[Extent], None]) -> None: ...

    def stopped(self, error: Error | None) -> None:
        """The broker's work is over: it was asked to stop, or cannot go on."""


@dataclass(frozen=True)
class BrokerConfig:
    address: str = ""  # as workers should dial it
    announce: str = ""
    leader: str | None = None
    shards: int = 1
    liveness: float = 15.0
    limits: Limits = field(default_factory=Limits)


class BrokerCore:
    def __init__(
        self,
        host: BrokerHost,
        config: BrokerConfig,
        shard: Shard,
        tail: deque[Logged],
        disk: Disk | None,
    ) -> None:
        self._host = host
        self._config = config
        self.shard = shard
        self._disk = disk
        self._started = host.now()
        self._incarnation = host.random_id()
        self._traffic = Traffic()
        self._peers: dict[Hashable, Peer] = {}
        self._by_identity: dict[tuple[str, int | str], Peer] = {}
        self._starved: dict[Peer, None] = {}
        self._greeting = Welcome(
            config.liveness, config.limits.frame_bytes, 0, bool(disk), [], config.announce
        )
        self._beats = self._dials = self._safe_index = 0
        self.checkpointer = Checkpointer(shard, tail, disk) if disk else None
        self.leader: Leader | None = None
        self._uplink: Link | None = None
        self._check_role()
        if config.leader is None:
            log = Log(shard, tail, disk, host.random_id())
            self.leader = Leader(
                host,
                log,
                self._greeting,
                config.limits,
                self._announce,
                self.status,
                partial(host.stopped, None),
            )
            shard.start(host, disk, host.spill, config.limits, partial(self.leader.staged, 0))
            if not log.ledger.index:
                log.followers = {index: Follower() for index in range(1, config.shards)}
                log.append(Found(host.random_id(), config.shards, shard.store))
            shard.announce_all()
        else:
            self._uplink = Link(host, self, config.leader, self._hello, self._traffic)
            shard.start(host, disk, host.spill, config.limits, self._uplink.send)
        self._beat()

    def _check_role(self) -> None:
        ledger = self.shard.ledger
        leads = self._config.leader is None
        if ledger.index and leads != (self.shard.index == 0):
            advice = (
                "a further shard's: start it with --leader"
                if leads
                else "the leader's: start it without --leader"
            )
            raise UsageError(f"This directory is {advice}.")
        if ledger.index and leads and ledger.shards != self._config.shards:
            raise UsageError(
                f"This directory was written with --shards {ledger.shards}, not {self._config.shards}. Use "
                f"{ledger.shards}, or let `syncline run --shards {self._config.shards}` deal it out anew."
            )

    def status(self) -> Status:
        if self.leader is None:
            raise UsageError(f"This broker is a shard. Ask its leader, at {self._config.leader}.")
        now = self._host.now()
        return status_of(
            self.leader, self._report(), self._config.address, bool(self._disk), now - self._started, now
        )

    def _report(self) -> Report:
        return Report(
            self._host.stopwatch.seconds, self._traffic.sent, self._traffic.received, self._safe_index
        )

    def _announce(self, message: Announce) -> None:
        self._host.announce(encode(message))

    # Accepted connections

    def receive(self, route: Hashable, frame: Frame) -> None:
        peer = self._peers.get(route)
        try:
            message = decode(frame)
            if peer is None:
                self._admit(route, message, len(frame))
            elif isinstance(message, Bye) or not peer.channel.heard(message, len(frame)):
                self._drop(peer)
            else:
                peer.heard = self._host.now()
                self._dispatch(peer, message, frame)
        except Error as error:
            if str(error):
                logger.warning("Refused a peer: %s", error)
            bye = Bye(str(error), type(error).__name__) if str(error) else Bye()
            if peer := self._peers.get(route):
                self._drop(peer, bye)
            else:
                self._host.reply(route, encode(bye))

    def lost(self, route: Hashable) -> None:
        if peer := self._peers.get(route):
            self._drop(peer)

    def _dispatch(self, peer: Peer, message: Message, frame: Frame) -> None:
        if isinstance(message, Ping | Hello):
            return
        if isinstance(message, Upload) and (peer.hello.link == "data" or message.parts == 1):
            _, seconds = self._host.stopwatch.timed(partial(self._stage, peer, message, frame))
            self._host.stopwatch.charge("apply", seconds)
        elif peer.hello.link == "data":
            raise ProtocolError(f"A data link carries no {type(message).__name__}.")
        elif self.leader and peer.hello.link == "control":
            self.leader.from_client(peer, message)
        elif self.leader:
            self.leader.from_shard(peer, message)

    def _stage(self, peer: Peer, upload: Upload, frame: Frame) -> None:
        self.shard.stage(peer, upload, frame)
        if self.checkpointer:
            self.checkpointer.journal_bytes += len(frame)
            self.checkpointer.take_if_due()
        if peer.hello.link != "data":
            return
        if self.shard.unwritten_bytes > _BACKLOG_BYTES and not peer.gone:
            if not self._starved:
                self._host.call_at(self._host.now() + 0.01, self._feed_starved)
            self._starved[peer] = None
            peer.channel.grant(0)
        elif peer not in self._starved:
            peer.channel.window = self._window()

    def _window(self) -> int:
        return min(WINDOW_BYTES, max(_LEAST_WINDOW_BYTES, _CREDIT_BYTES // max(1, len(self.shard.peers))))

    def _share_credit(self) -> None:
        """Links that came early would otherwise keep the large windows of an empty broker."""
        if len(self.shard.peers) <= _CREDIT_BYTES // _LEAST_WINDOW_BYTES:
            for peer in self.shard.peers.values():
                if peer.channel.window > self._window():
                    peer.channel.grant(self._window())

    def _feed_starved(self) -> None:
        if self.shard.unwritten_bytes > _BACKLOG_BYTES // 2:
            return self._host.call_at(self._host.now() + 0.01, self._feed_starved)
        starved = self._starved
        self._starved = {}
        for peer in starved:
            peer.channel.grant(self._window())

    def _admit(self, route: Hashable, hello: Message, size: int) -> None:
        if isinstance(hello, Bye):
            return
        if not isinstance(hello, Hello):
            raise ProtocolError()  # a connection that this broker gave up on: the peer dials again
        if hello.protocol != PROTOCOL:
            raise ProtocolError(
                f"The broker speaks protocol version {PROTOCOL}, but this peer speaks {hello.protocol}. "
                "Install the same syncline release on both."
            )
        if hello.link != "data" and self.leader is None:
            raise UsageError(f"That address is a shard's. Use its leader's: {self._config.leader}.")
        if self._uplink and not (self._uplink.up and self.shard.index is not None):
            raise ProtocolError()
        if older := self._by_identity.get(_identity(hello)):
            if older.hello.pid == hello.pid and older.hello.attempt >= hello.attempt:
                raise ProtocolError()
            self._drop(older, returning=True)
        channel = Channel(partial(self._host.reply, route), self._traffic, bulk=hello.link == "data")
        channel.heard(hello, size)
        peer = Peer(route, hello, channel, self._host.now())
        if self.leader and hello.link != "data":
            (self.leader.add_client if hello.link == "control" else self.leader.add_shard)(peer)
        else:
            self.shard.peers[hello.client] = peer
            channel.window = self._window()
            channel.send(self._greeting)
            self._share_credit()
        self._peers[route] = self._by_identity[_identity(hello)] = peer
        channel.ping()

    def _drop(self, peer: Peer, bye: Bye | None = None, returning: bool = False) -> None:
        peer.gone = True
        peer.channel.close()
        del self._peers[peer.route], self._by_identity[_identity(peer.hello)]
        self._host.reply(peer.route, encode(bye or Bye()))
        if peer.hello.link == "data":
            del self.shard.peers[peer.hello.client]
            self.shard.forget_uploads_of(peer)
        elif self.leader and peer.hello.link == "control":
            self.leader.remove_client(peer, returning)
        elif self.leader:
            self.leader.remove_shard(peer)

    def _beat(self) -> None:
        self._beats += 1
        self._host.call_at(self._host.now() + self._greeting.liveness / BEATS, self._beat)
        for peer in list(self._peers.values()):
            if not peer.channel.beat():
                self._drop(peer)
        if self._beats % BEATS == 0:
            for state in self.shard.states.values():
                state.drop_cache()
        if self.checkpointer:
            self.checkpointer.take_if_due()
        if self.leader:
            self.leader.beat()
        elif uplink := self._uplink:
            uplink.beat()
            if uplink.up:
                report = partial(self._report_progress, self.shard.ledger.index)
                self._disk.sync(report) if self._disk else report()
            elif self._beats % _EXPLAIN_BEATS == 0:
                logger.warning("Waiting for the leader at %s: %s.", uplink.address, uplink.hangup.value)

    # A further shard's link to its leader

    def _report_progress(self, index: int) -> None:
        assert self._uplink
        self._safe_index = index
        self._uplink.send(self._report())

    def _hello(self) -> Hello:
        self._dials += 1
        ledger = self.shard.ledger
        return Hello(
            PROTOCOL,
            "shard",
            pid=self._incarnation,
            attempt=self._dials,
            store=self.shard.store,
            cluster=ledger.cluster,
            index=ledger.index,
            epoch=ledger.epoch,
            address=self._config.address,
            durable=bool(self._disk),
        )

    def link_up(self, link: Link) -> None:
        assert link.welcome
        self._greeting = Welcome(link.welcome.liveness, self._config.limits.frame_bytes)
        self.shard.announce_all()

    def link_down(self, link: Link, fatal: Error | None) -> None:
        # Orders may have been lost. Workers that dial again ask again for all that they still need.
        for peer in list(self._peers.values()):
            self._drop(peer)
        if fatal:
            self._host.stopped(fatal)

    def link_message(self, link: Link, order: Message) -> None:
        if not isinstance(order, Order):
            return
        if order.logged and order.logged.index != self.shard.ledger.index + 1:
            return link.reset()
        try:
            self.shard.execute(order)
        except StorageError as error:
            return link.reset(fatal=error)
        if order.logged and self._disk:
            self._disk.append(encode(order.logged))
        if order.stop:
            link.close()
            self._host.stopped(None)

    def close(self) -> None:
        if self._uplink:
            self._uplink.close()


def _identity(hello: Hello) -> tuple[str, int | str]:
    return hello.link, hello.store if hello.link == "shard" else hello.client
