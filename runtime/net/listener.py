"""A broker's sockets: ROUTER for requests and data, PUB for hints, and the gate that admits keys."""

import asyncio
import errno
import hmac
import ipaddress
import os
import socket as plain
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import zmq
from zmq.utils import z85

from ...protocol.errors import UsageError
from ...protocol.frames import Frame
from ..host import Hangup, Progress
from .addresses import has_name, is_wildcard, split_address, tcp_address
from .buffers import sendable
from .descriptors import Descriptor, describe, progress
from .forks import withhold_port
from .keys import Keys, public_key
from .names import look_up, numbers_of, own_number_towards
from .sockets import DONTWAIT, LINGER_MS, Context, SocketReader, make_socket, next_event
from .tcp import Tuner, accept_unpaced

_SNDMORE = int(zmq.SNDMORE) | DONTWAIT
_QUEUED_REPLIES = 100_000  # far more than a peer's credit admits
_CURVE_BYTES = 64
_REMEMBERED_ROUTES = 50_000


def resolved(address: str) -> str:
    """ZeroMQ binds to numbers and interfaces, but not to host names."""
    if not has_name(address):
        return address
    host, port = split_address(address)
    if isinstance(found := look_up(host), Hangup):
        raise UsageError(f"Cannot listen on {address}: {found.value}. Check the name, or use an IP address.")
    return tcp_address(found[0], port)


def as_seen_from(peer: str, address: str) -> str:
    """A wildcard address with the host that leads to `peer`; `*` if the peer is on this machine."""
    if not is_wildcard(address):
        return address
    numbers = numbers_of(split_address(peer)[0]) if peer.startswith("tcp://") else []
    own = next(filter(None, map(own_number_towards, numbers)), None)
    host = own if own and not ipaddress.ip_address(own).is_loopback else "*"
    return tcp_address(host, split_address(address)[1])


class _Accepted(NamedTuple):
    descriptor: Descriptor | None
    tuner: Tuner


class Listener:
    """Listens from its making until `close`, and reads from `start`. A route names one connection."""

    def __init__(
        self,
        context: Context,
        loop: asyncio.AbstractEventLoop,
        address: str,
        announce_port: int | None,
        keys: Keys | None,
        frame_bytes: int,
    ) -> None:
        self._context = context
        self._loop = loop
        self._keys = keys
        self._readers: list[SocketReader] = []
        self._sockets: list[zmq.Socket[bytes]] = []
        self._files: list[str] = []
        self._reader: SocketReader | None = None
        self._accepted: dict[Hashable, _Accepted] = {}  # by route; ZeroMQ does not say when one closes
        self.announce_address = ""
        # Only with a key: a machine that NAT hides on IPv4 may be open to the world on IPv6.
        if keys and address.startswith("tcp://*:") and plain.has_dualstack_ipv6():
            address = address.replace("*", "[::]")
        try:
            if keys:
                self._admitted = z85.decode(public_key(keys.worker_secret).encode())
                self._gate = make_socket(context, zmq.REP, "", -1)
                self._sockets.append(self._gate)
                self._gate.bind("inproc://zeromq.zap.01")
                self._readers.append(SocketReader(loop, self._gate, self._judge))
            self._router = self._server(zmq.ROUTER, address, frame_bytes + _CURVE_BYTES * bool(keys))
            self._router.router_mandatory = 1
            self._router.sndhwm = _QUEUED_REPLIES
            self._router.backlog = 4096
            self.address = self._bind(self._router, address)
            if announce_port is not None:
                self._publisher = self._server(zmq.PUB, address, 4096)
                if address.startswith("ipc://"):
                    self.announce_address = self._bind(self._publisher, address + ".pub")
                else:
                    bound = self._bind(self._publisher, f"{address.rpartition(':')[0]}:{announce_port}")
                    self.announce_address = f"tcp://*:{split_address(bound)[1]}"
        except BaseException:
            self.close()
            raise

    def _server(self, kind: int, address: str, frame_bytes: int) -> zmq.Socket[bytes]:
        self._sockets.append(socket := make_socket(self._context, kind, address, frame_bytes))
        if self._keys:
            # Without both of these, CURVE would admit anyone who knows the public key.
            socket.zap_domain = b"syncline"
            socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
            socket.curve_server = True
            socket.curve_secretkey = self._keys.broker_secret.encode()
        return socket

    def _bind(self, socket: zmq.Socket[bytes], address: str) -> str:
        path = address.removeprefix("ipc://") if address.startswith("ipc://") else None
        try:
            if path and _is_taken(path):  # ZeroMQ would replace the file without a word
                raise zmq.ZMQError(errno.EADDRINUSE)
            withhold_port(self._context, partial(_listen, socket, address))
        except zmq.ZMQError as error:
            if error.errno == errno.EADDRINUSE:
                cause = "it is already in use. Stop what listens there, or choose another port with --bind."
            else:
                cause = f"{error.strerror}. Give --bind an address of this machine."
            raise UsageError(f"Cannot listen on {address}: {cause}") from None
        if path and not path.startswith("@"):
            self._files.append(path)
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _judge(self) -> None:
        request = self._gate.recv_multipart()
        known = (
            len(request) == 7 and request[5] == b"CURVE" and hmac.compare_digest(request[6], self._admitted)
        )
        self._gate.send_multipart([b"1.0", request[1], b"200" if known else b"400", b"", b"", b""])

    def start(self, on_frame: Callable[[Hashable, Frame], None], shards: Callable[[], int]) -> None:
        def read() -> None:
            route = router.recv(DONTWAIT)
            frame = router.recv(DONTWAIT, copy=False)
            whole = not frame.more
            while frame.more:
                frame = router.recv(DONTWAIT, copy=False)
            accepted = self._accepted.get(route) or self._remember(route, frame)
            accepted.tuner.heard(frame, shards())
            on_frame(route, frame.buffer if whole else b"")

        router = self._router
        self._reader = SocketReader(self._loop, router, read)
        self._readers.append(self._reader)

    def _remember(self, route: bytes, frame: zmq.Frame) -> _Accepted:
        if len(self._accepted) > _REMEMBERED_ROUTES:
            self._accepted.clear()  # most have closed, and the others come back with their next frame
        descriptor = None
        with suppress(zmq.ZMQError):
            descriptor = describe(int(frame.get(zmq.SRCFD)))
        self._accepted[route] = _Accepted(descriptor, Tuner())
        return self._accepted[route]

    def progress(self, route: Hashable) -> Progress:
        accepted = self._accepted.get(route)
        return progress(accepted.descriptor) if accepted else Progress()

    def reply(self, route: Hashable, frame: Frame) -> bool:
        """False if that connection has closed, or is hopelessly behind."""
        assert isinstance(route, bytes)
        try:
            self._router.send(route, _SNDMORE)
            self._router.send(sendable(frame), DONTWAIT)
        except zmq.ZMQError:
            return False
        finally:
            if self._reader:
                self._reader.look_again()
        return True

    def announce(self, frame: Frame) -> None:
        self._publisher.send(frame, DONTWAIT)

    def stop_reading(self) -> None:
        for reader in self._readers:
            reader.stop()

    def close(self) -> None:
        self.stop_reading()
        for socket in self._sockets:
            socket.close(LINGER_MS)
        for path in self._files:
            with suppress(OSError):
                os.unlink(path)


def _listen(socket: zmq.Socket[bytes], address: str) -> int:
    """Returns the listening descriptor."""
    with socket.get_monitor_socket(zmq.EVENT_LISTENING) as events:
        socket.bind(address)
        _, listening = next_event(events)
        socket.disable_monitor()
    if socket.type == zmq.ROUTER:  # hints are too small to be paced
        accept_unpaced(listening)
    return listening


def _is_taken(path: str) -> bool:
    if os.path.isfile(path):
        return True
    with suppress(OSError), plain.socket(plain.AF_UNIX) as probe:
        probe.connect(path)
        return True
    return False
