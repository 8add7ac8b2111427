"""The connections that a broker has accepted: who is on each, whether it lives, and how much it may send."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import Protocol

from ...protocol.errors import Error, ProtocolError
from ...protocol.frames import Frame, decode, encode
from ...protocol.messages import PROTOCOL, Bye, Hello, Message
from ...runtime.host import Host, Progress
from ...runtime.net.channel import WINDOW_BYTES, Channel, Traffic
from .peer import Peer

logger = logging.getLogger("syncline")

_CREDIT_BYTES = 32 << 20  # divided among all data links
_LEAST_WINDOW_BYTES = 1 << 20
_BACKLOG_BYTES = 16 << 20  # no more credit is given while this much waits for the disk to leave memory
_BACKLOG_POLL_SECONDS = 0.01


class PeerOwner(Protocol):
    """An `Error` from any of these turns the peer away. One without a text makes it dial again."""

    def check_hello(self, hello: Hello) -> None: ...

    def peer_up(self, peer: Peer) -> None: ...

    def peer_message(self, peer: Peer, message: Message, frame: Frame) -> None: ...

    def peer_down(self, peer: Peer, returning: bool) -> None:
        """`returning` if a newer connection of the same peer is about to take its place."""


class Admission:
    """Owns the peers and their credit.

    One client or shard has at most one connection of each kind, its newest. The owner hears `peer_down`
    exactly once for each `peer_up` that returned, and messages only in between.
    """

    def __init__(
        self,
        host: Host,
        owner: PeerOwner,
        reply: Callable[[Hashable, Frame], None],
        progress: Callable[[Hashable], Progress],
        traffic: Traffic,
        backlog: Callable[[], int],
    ) -> None:
        self._host = host
        self._owner = owner
        self._reply = reply
        self._progress = progress
        self._traffic = traffic
        self._backlog = backlog  # bytes of uploads that wait in memory for the disk
        self._by_route: dict[Hashable, Peer] = {}
        self._by_identity: dict[tuple[str, int | str], Peer] = {}
        # These two are sets, in the order of arrival.
        self._data_links: dict[Peer, None] = {}
        self._starved: dict[Peer, None] = {}

    def receive(self, route: Hashable, frame: Frame) -> None:
        peer = self._by_route.get(route)
        try:
            message = decode(frame)
            if peer is None:
                self._admit(route, message, len(frame))
            elif isinstance(message, Bye) or not peer.channel.heard(message, len(frame)):
                self._drop(peer)
            else:
                peer.heard = self._host.now()
                if not isinstance(message, Hello):
                    self._owner.peer_message(peer, message, frame)
        except Error as error:
            if str(error):
                logger.warning("Refused a peer: %s", error)
            bye = Bye(str(error), type(error).__name__) if str(error) else Bye()
            if peer := self._by_route.get(route):
                self._drop(peer, bye)
            else:
                self._reply(route, encode(bye))

    def lost(self, route: Hashable) -> None:
        if peer := self._by_route.get(route):
            self._drop(peer)

    def beat(self) -> None:
        backlogged = {who for (_, who), peer in self._by_identity.items() if peer.channel.backlogged}
        for (_, who), peer in list(self._by_identity.items()):
            if not peer.channel.beat(excused=who in backlogged):
                self._drop(peer)

    def turn_away(self, peer: Peer, error: Error) -> None:
        self._drop(peer, Bye(str(error), type(error).__name__))

    def drop_all(self) -> None:
        for peer in list(self._by_route.values()):
            self._drop(peer)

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
        self._owner.check_hello(hello)
        if older := self._by_identity.get(_identity(hello)):
            if older.hello.pid == hello.pid and older.hello.attempt >= hello.attempt:
                raise ProtocolError()
            self._drop(older, returning=True)
        progress = partial(self._progress, route)
        channel = Channel(partial(self._reply, route), progress, self._traffic, bulk=hello.link == "data")
        channel.heard(hello, size)
        peer = Peer(route, hello, channel, self._host.now())
        self._owner.peer_up(peer)
        self._by_route[route] = peer
        self._by_identity[_identity(hello)] = peer
        if hello.link == "data":
            self._data_links[peer] = None
            channel.window = self._window()
            self._shrink_windows()
        channel.ping()

    def _drop(self, peer: Peer, bye: Bye | None = None, returning: bool = False) -> None:
        peer.gone = True
        peer.channel.close()
        del self._by_route[peer.route]
        del self._by_identity[_identity(peer.hello)]
        self._data_links.pop(peer, None)
        self._reply(peer.route, encode(bye or Bye()))
        self._owner.peer_down(peer, returning)

    # Credit

    def uploaded(self, peer: Peer) -> None:
        """Renew a data link's credit, unless the disk is behind."""
        if self._backlog() > _BACKLOG_BYTES and not peer.gone:
            if not self._starved:
                self._host.call_at(self._host.now() + _BACKLOG_POLL_SECONDS, self._feed_starved)
            self._starved[peer] = None
            peer.channel.grant(0)
        elif peer not in self._starved:
            peer.channel.window = self._window()

    def _window(self) -> int:
        return min(WINDOW_BYTES, max(_LEAST_WINDOW_BYTES, _CREDIT_BYTES // max(1, len(self._data_links))))

    def _shrink_windows(self) -> None:
        """Links that came early would otherwise keep the large windows of an empty broker."""
        if len(self._data_links) <= _CREDIT_BYTES // _LEAST_WINDOW_BYTES:
            for peer in self._data_links:
                if peer.channel.window > self._window():
                    peer.channel.grant(self._window())

    def _feed_starved(self) -> None:
        if self._backlog() > _BACKLOG_BYTES // 2:
            return self._host.call_at(self._host.now() + _BACKLOG_POLL_SECONDS, self._feed_starved)
        starved = self._starved
        self._starved = {}
        for peer in starved:
            peer.channel.grant(self._window())


def _identity(hello: Hello) -> tuple[str, int | str]:
    return hello.link, hello.store if hello.link == "shard" else hello.client
